"""SoRec: Ma, Yang, Lyu and King, CIKM 2008."""

from typing import Any

import numpy as np
import tensorflow as tf

from configs.models.trust import SoRecSettings
from preprocessing.dataset.training_data import TrainingData
from trainer.layers.precision import ComputePolicy
from trainer.models.base.phase import Batch
from trainer.models.trust.factorization import Factors
from trainer.models.trust.links import LinkFactorization


class SoRec(LinkFactorization):
    """Factorizes the rating matrix and the trust matrix with common user embeddings.

        score = p_u . q_i
        social loss = sum_uv (t_uv - sigmoid(p_u . z_v))^2,  with t_uv = sqrt(in(v) / (out(u) + in(v)))

    Symbols:
        p, q, z: `users`, `items` and `trustees`.
        in, out: degrees in the trust graph.
    """

    settings_class = SoRecSettings

    def __init__(self, settings: SoRecSettings, data: TrainingData, seed: int, **kwargs: Any) -> None:
        super().__init__(settings, data, seed, **kwargs)
        self.users = self.create_regularized_embedding("users", "user", self.user_counts)
        self.items = self.create_regularized_embedding("items", "item", self.item_counts)
        self.trustees = self.create_regularized_embedding("trusted", "user", self.in_degrees)
        in_degrees = self.in_degrees[self.trustee_indices]
        self.link_targets = np.sqrt(in_degrees / (self.out_degrees[self.truster_indices] + in_degrees))

    def compute_factors(self, policy: ComputePolicy) -> list[Factors]:
        return [self.add_prior_means(self.users.embeddings, self.items.embeddings)]

    def compute_social_loss(self, batch: Batch) -> tf.Tensor:
        return self.compute_link_loss(self.users, self.trustees, batch)
