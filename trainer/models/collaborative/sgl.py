"""SGL with edge dropout: Wu, Wang, Feng, He, Chen, Lian and Xie, SIGIR 2021."""

import numpy as np
import tensorflow as tf

from configs.models.collaborative import SglSettings
from trainer.layers.graph.interaction_graph import InteractionGraph
from trainer.models.base.contrastive import ContrastiveModel
from trainer.models.base.phase import Batch
from trainer.models.collaborative.lightgcn import LightGcn


class Sgl(ContrastiveModel, LightGcn):
    """LightGCN with a contrastive loss between two views of the graph, which are resampled every epoch.

    Each view drops each interaction with probability rho, `edge_dropout`.
    """

    settings_class = SglSettings
    settings: SglSettings
    memory_coefficients = None  # LightGCN's do not cover the two views.

    def sample_views(self, rng: np.random.Generator, graph: InteractionGraph, epoch_inputs: Batch) -> Batch:
        edge_masks = rng.random((2, len(graph.users))) >= self.settings.edge_dropout
        return {"edge_weights": [graph.compute_edge_weights(mask) for mask in edge_masks]}

    def encode_view(self, batch: Batch, view: int) -> tf.Tensor:
        edge_weights = batch["edge_weights"][view]
        return self.convolution(self.nodes.embeddings, self.get_graph(batch), edge_weights, policy=self.policy)
