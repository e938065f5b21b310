"""Probabilistic matrix factorization (PMF): Salakhutdinov and Mnih, NIPS 2007."""

from typing import Any

from configs.models.trust import PmfSettings
from preprocessing.dataset.training_data import TrainingData
from trainer.layers.precision import ComputePolicy
from trainer.models.trust.factorization import Factorization, Factors


class Pmf(Factorization):
    """Matrix factorization without trust links: score = p_u . q_i, where p is `users` and q is `items`."""

    settings_class = PmfSettings
    uses_sigmoid = False

    def __init__(self, settings: PmfSettings, data: TrainingData, seed: int, **kwargs: Any) -> None:
        super().__init__(settings, data, seed, **kwargs)
        self.users = self.create_regularized_embedding("users", "user", self.user_counts)
        self.items = self.create_regularized_embedding("items", "item", self.item_counts)

    def compute_factors(self, policy: ComputePolicy) -> list[Factors]:
        return [self.add_prior_means(self.users.embeddings, self.items.embeddings)]
