"""The linear item filter: first-order Turbo-CF, of Park, Shin and Shin, SIGIR 2024."""

from configs.models.collaborative import ItemFilterSettings
from serving.scoring.scorers.linear import LinearScorer
from trainer.layers.linear.item_weights import compute_cooccurrence_weights
from trainer.models.base.model import Model
from trainer.models.collaborative.item_based import build_item_based_scorer


class ItemFilter(Model):
    """scores = R W for the interaction matrix R, without training, where

        X_ui = r_ui deg(u)^(-a) deg(i)^(a - 1)        W = (X^T X)^s elementwise

    a is `user_exponent` and s is `power`. Each row of W keeps as many neighbors as `memory_gb` allows.
    """

    settings_class = ItemFilterSettings
    settings: ItemFilterSettings

    def build_scorer(self) -> LinearScorer:
        weights = compute_cooccurrence_weights(
            self.data.positives,
            user_exponent=self.settings.user_exponent,
            power=self.settings.power,
            max_neighbors=self.settings.max_neighbours,
            memory_gb=self.settings.memory_gb,
        )
        return build_item_based_scorer(self.data.positives, weights)
