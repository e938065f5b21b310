"""Recommendation with social trust ensemble (RSTE): Ma, King and Lyu, SIGIR 2009."""

from typing import Any

from configs.models.trust import RsteSettings
from preprocessing.dataset.training_data import TrainingData
from trainer.layers.graph.propagation import FixedProduct, normalize_rows
from trainer.layers.precision import ComputePolicy
from trainer.models.trust.factorization import Factorization, Factors


class Rste(Factorization):
    """Interpolates between a user's embedding and the mean embedding of their trustees v.

        score = (alpha p_u + (1 - alpha) mean_v p_v) . q_i

    Symbols:
        p, q: `users` and `items`.
        alpha: `settings.own_share`.
    """

    settings: RsteSettings
    settings_class = RsteSettings
    required_tables = ("follows",)

    def __init__(self, settings: RsteSettings, data: TrainingData, seed: int, **kwargs: Any) -> None:
        super().__init__(settings, data, seed, **kwargs)
        self.users = self.create_regularized_embedding("users", "user", self.user_counts)
        self.items = self.create_regularized_embedding("items", "item", self.item_counts)
        self._average_trustees = FixedProduct(normalize_rows(data.follows))

    def compute_factors(self, policy: ComputePolicy) -> list[Factors]:
        alpha = self.settings.own_share
        users = self.users.embeddings
        interpolated = alpha * users + (1 - alpha) * self._average_trustees(users, policy)
        return [self.add_prior_means(interpolated, self.items.embeddings)]
