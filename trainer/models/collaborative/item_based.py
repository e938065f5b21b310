"""The scorer of item-based models, which multiply a user's history by item-to-item weights."""

import scipy.sparse

from serving.scoring.scorers.linear import LinearScorer
from trainer.layers.linear.item_weights import densify_weights
from trainer.models.collaborative.popularity import TIE_BREAK_WEIGHT, build_popularity_factors


def build_item_based_scorer(positives: scipy.sparse.csr_array, weights: scipy.sparse.csr_array) -> LinearScorer:
    """Build the scorer R W. A small popularity term orders the items that a user's history does not reach."""
    popularity = build_popularity_factors(positives, TIE_BREAK_WEIGHT)
    return LinearScorer.from_products((positives, densify_weights(weights)), popularity)
