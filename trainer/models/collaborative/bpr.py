"""BPR-MF: Rendle, Freudenthaler, Gantner and Schmidt-Thieme, UAI 2009."""

from typing import Any

import tensorflow as tf

from configs.models.collaborative import BprSettings
from preprocessing.dataset.training_data import TrainingData
from trainer.models.base.embedding import EmbeddingModel
from trainer.models.base.phase import Batch
from trainer.runtime.id_hashing import get_vocabulary


class Bpr(EmbeddingModel):
    """Matrix factorization: score(u, i) = p_u . q_i, where `nodes` holds the free parameters P and Q."""

    settings_class = BprSettings
    patience = 10

    def __init__(self, settings: BprSettings, data: TrainingData, seed: int, **kwargs: Any) -> None:
        super().__init__(settings, data, seed, **kwargs)
        self.nodes = self.create_node_embedding("nodes", get_vocabulary(data, "user", "item"))

    def get_base_embeddings(self) -> tf.Tensor:
        return self.nodes.embeddings

    def encode(self, batch: Batch | None) -> tf.Tensor:
        return self.nodes.embeddings
