"""Item similarity, which backs the `similar_items` signature and the `history` explanations."""

from typing import NamedTuple, Protocol

import numpy as np
import scipy.sparse
import tensorflow as tf

from serving.scoring.catalog import Catalog
from serving.scoring.fold_in import NORM_FLOOR, sample_active_users
from serving.scoring.query import Query
from serving.scoring.terms import Factors, HistoryTerm

MIN_PERSONALIZED_VARIANCE = 1e-4
"""The least fraction of the score variance that must differ between users for factors to define a similarity."""
TIE_BREAK_WEIGHT = 1e-7


class ItemSimilarity(Protocol):
    """A nest of tensors that compares items."""

    def score_similar_items(self, items: tf.Tensor, catalog: Catalog) -> tf.Tensor:
        """Return the [B, W] similarities of `items` [B] to every item."""

    def compute_attributions(self, item: tf.Tensor, history: tf.Tensor, sample_weights: tf.Tensor) -> tf.Tensor:
        """Return [H] how much each item of `history` [H], with its `sample_weights` [H], supports one `item`."""


class TermSimilarity(NamedTuple):
    """The item-to-item weights of `terms`. The attributions are exact contributions to the terms' score."""

    terms: tuple[HistoryTerm, ...]

    def score_similar_items(self, items: tf.Tensor, catalog: Catalog) -> tf.Tensor:
        query = Query.from_items(items)
        scores = tf.add_n([term.score_items(query, catalog.padded_width) for term in self.terms])
        return scores + TIE_BREAK_WEIGHT * catalog.pad_items(catalog.popularity)

    def compute_attributions(self, item: tf.Tensor, history: tf.Tensor, sample_weights: tf.Tensor) -> tf.Tensor:
        return sample_weights * tf.add_n([term.compute_contributions(history, item) for term in self.terms])


class FactorSimilarity(NamedTuple):
    """The correlation of two items' scores over the users.

    It is the cosine of (q_i - mean) and (q_j - mean) under the covariance of the user embeddings, so a component
    that all users have in common, such as a bias, has no effect.
    """

    item_embeddings: tf.Tensor
    """[W, d]"""
    item_mean: tf.Tensor
    """[d]"""
    user_covariance: tf.Tensor
    """[d, d]"""
    inverse_norms: tf.Tensor
    """[W]"""

    @classmethod
    def from_factors(cls, factors: Factors, positives: scipy.sparse.csr_array) -> FactorSimilarity | None:
        """Compute the similarity, or return None if `factors` rank the items identically for all users."""
        users = factors.user_embeddings.numpy()[sample_active_users(positives)]
        centered_users = users - users.mean(0, np.float64).astype(np.float32)
        covariance = centered_users.T @ centered_users / len(users)
        warm_items = np.unique(positives.indices)
        items = factors.item_embeddings.numpy()
        item_mean = items[warm_items].mean(0)
        items = items - item_mean
        variances = np.einsum("id,id->i", items @ covariance, items).clip(0)
        common_variance = np.var(items[warm_items] @ users.mean(0))
        if variances[warm_items].mean() <= MIN_PERSONALIZED_VARIANCE * common_variance + 1e-20:
            return None
        norms = np.sqrt(variances + NORM_FLOOR**2 * np.median(variances[warm_items]) + 1e-20)
        statistics = (tf.constant(value, tf.float32) for value in (item_mean, covariance, 1 / norms))
        return cls(factors.item_embeddings, *statistics)

    def score_similar_items(self, items: tf.Tensor, catalog: Catalog) -> tf.Tensor:
        return self._compute_cosines(items, self.item_embeddings, self.inverse_norms)

    def compute_attributions(self, item: tf.Tensor, history: tf.Tensor, sample_weights: tf.Tensor) -> tf.Tensor:
        embeddings = tf.gather(self.item_embeddings, history)
        return self._compute_cosines(item[None], embeddings, tf.gather(self.inverse_norms, history))[0]

    def _compute_cosines(self, items: tf.Tensor, embeddings: tf.Tensor, inverse_norms: tf.Tensor) -> tf.Tensor:
        """Return [B, H] for `items` [B] and other items with `embeddings` [H, d] and `inverse_norms` [H]."""
        queries = (tf.gather(self.item_embeddings, items) - self.item_mean) @ self.user_covariance
        queries *= tf.gather(self.inverse_norms, items)[:, None]
        return (tf.matmul(queries, embeddings, transpose_b=True) - queries @ self.item_mean[:, None]) * inverse_norms
