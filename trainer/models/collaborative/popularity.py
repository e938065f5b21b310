"""The non-personalized baseline."""

import numpy as np
import scipy.sparse

from configs.models.collaborative import PopularitySettings
from serving.retrieval.ranker import compute_item_popularity
from serving.scoring.scorers.linear import LinearScorer
from serving.scoring.terms import Matrix
from trainer.models.base.model import Model

TIE_BREAK_WEIGHT = 1e-6
"""The weight of a popularity term that only breaks ties."""


class Popularity(Model):
    """score(u, i) = the fraction of users who have i as a positive."""

    settings_class = PopularitySettings

    def build_scorer(self) -> LinearScorer:
        return LinearScorer.from_products(build_popularity_factors(self.data.positives))


def build_popularity_factors(positives: scipy.sparse.csr_array, weight: float = 1.0) -> tuple[Matrix, Matrix]:
    """Build the factors [N, 1] and [1, M] whose product is `weight` times each item's popularity."""
    return np.full((positives.shape[0], 1), weight), compute_item_popularity(positives)[None]
