"""The base class of the trust models that factorize the trust matrix jointly with the ratings."""

import math
from typing import Any

import numpy as np
import tensorflow as tf

from configs.models.trust import SocialLossSettings
from preprocessing.columns import count_rows
from preprocessing.dataset.training_data import TrainingData
from trainer.layers.id_embedding import IdEmbedding
from trainer.layers.ops.vectors import compute_dots
from trainer.layers.sampling import sample_indices
from trainer.models.base.phase import Batch
from trainer.models.trust.factorization import Factorization


class LinkFactorization(Factorization):
    """A factorization that also fits a target t_uv for each trust link from a truster u to a trustee v.

    Each step samples the same fraction of the links as of the training rows.
    """

    settings: SocialLossSettings
    required_tables = ("follows",)

    def __init__(self, settings: SocialLossSettings, data: TrainingData, seed: int, **kwargs: Any) -> None:
        super().__init__(settings, data, seed, **kwargs)
        self.truster_indices, self.trustee_indices = (axis.astype(np.int32) for axis in data.follows.tocoo().coords)
        self.out_degrees = data.follows.sum(1)
        self.in_degrees = data.follows.sum(0)
        self.link_targets = np.ones(len(self.truster_indices), np.float32)

    def sample_step_inputs(self, rng: np.random.Generator) -> Batch:
        num_links = len(self.link_targets)
        links = sample_indices(rng, num_links, math.ceil(num_links * self.batch_size / count_rows(self.rows)))
        return {
            "truster": self.truster_indices[links],
            "trustee": self.trustee_indices[links],
            "link_target": self.link_targets[links],
        }

    def compute_link_loss(self, trusters: IdEmbedding, trustees: IdEmbedding, batch: Batch) -> tf.Tensor:
        """Estimate  `settings.social_weight` * sum_uv (t_uv - g(trusters_u . trustees_v))^2  from the sampled links."""
        scores = compute_dots(trusters(batch["truster"]), trustees(batch["trustee"]))
        errors = batch["link_target"] - self.apply_activation(scores)
        return self.settings.social_weight * len(self.link_targets) * tf.reduce_mean(tf.square(errors))
