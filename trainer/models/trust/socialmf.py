"""SocialMF: Jamali and Ester, RecSys 2010."""

from typing import Any

import numpy as np
import tensorflow as tf

from configs.models.trust import SocialMfSettings
from preprocessing.dataset.training_data import TrainingData
from trainer.layers.graph.propagation import FixedProduct, normalize_rows
from trainer.layers.ops.vectors import compute_dots
from trainer.layers.precision import ComputePolicy
from trainer.models.base.phase import Batch
from trainer.models.trust.factorization import Factorization, Factors


class SocialMf(Factorization):
    """Regularizes a user's embedding toward the mean embedding of their trustees v.

        score = p_u . q_i
        social loss = sum_u |p_u - mean_v p_v|^2,  over the users who have a trustee

    Symbols:
        p, q: `users` and `items`.
    """

    settings: SocialMfSettings
    settings_class = SocialMfSettings
    required_tables = ("follows",)

    def __init__(self, settings: SocialMfSettings, data: TrainingData, seed: int, **kwargs: Any) -> None:
        super().__init__(settings, data, seed, **kwargs)
        self.users = self.create_regularized_embedding("users", "user", self.user_counts)
        self.items = self.create_regularized_embedding("items", "item", self.item_counts)
        self._average_trustees = FixedProduct(normalize_rows(data.follows))
        self._has_trustees = np.minimum(data.follows.sum(1), 1)

    def compute_factors(self, policy: ComputePolicy) -> list[Factors]:
        return [self.add_prior_means(self.users.embeddings, self.items.embeddings)]

    def compute_social_loss(self, batch: Batch) -> tf.Tensor:
        users = self.users.embeddings
        residuals = users - self._average_trustees(users, self.policy)
        return self.settings.social_weight * compute_dots(self._has_trustees, compute_dots(residuals, residuals))
