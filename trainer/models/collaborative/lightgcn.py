"""LightGCN: He, Deng, Wang, Li, Zhang and Wang, SIGIR 2020."""

from typing import Any, ClassVar

import tensorflow as tf

from configs.models import ModelSettings
from configs.models.collaborative import GraphSettings, LightGcnSettings
from preprocessing.dataset.training_data import TrainingData
from preprocessing.features.subgraphs import Subgraphs
from trainer.layers.graph.interaction_graph import LightGraphConvolution
from trainer.models.base.graph import GraphModel
from trainer.models.base.memory import MemoryCoefficients
from trainer.models.base.phase import Batch
from trainer.runtime.id_hashing import get_vocabulary


class LightGcn(GraphModel):
    """The embeddings are the mean of layers 0 .. L, where

        P^(l+1) = Rn Q^l        Q^(l+1) = Rn^T P^l        Rn_ui = r_ui / sqrt(deg(u) deg(i))

    L is `num_layers`, and `nodes` holds the only parameters, P^0 and Q^0.
    """

    settings_class: ClassVar[type[ModelSettings]] = LightGcnSettings
    settings: GraphSettings
    patience = 4
    memory_coefficients: ClassVar[MemoryCoefficients | None] = MemoryCoefficients(
        vectors_per_node=11, vectors_per_example=8, bytes_per_edge=90
    )

    def __init__(
        self, settings: GraphSettings, data: TrainingData, seed: int, subgraphs: Subgraphs | None = None, **kwargs: Any
    ) -> None:
        super().__init__(settings, data, seed, subgraphs, **kwargs)
        self.nodes = self.create_node_embedding("nodes", get_vocabulary(data, "user", "item"))
        self.convolution = LightGraphConvolution(settings.num_layers)

    def get_base_embeddings(self) -> tf.Tensor:
        return self.nodes.embeddings

    def encode(self, batch: Batch | None) -> tf.Tensor:
        graph = self.get_graph(batch)
        return self.convolution(self.nodes.embeddings, graph, graph.weights, policy=self.get_policy(batch))
