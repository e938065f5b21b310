"""Applies the rules that all models have in common to a scorer: exclusions, the rating scale and fallbacks."""

from typing import NamedTuple

import numpy as np
import scipy.sparse
import tensorflow as tf

from serving.scoring.catalog import Catalog
from serving.scoring.ops.csr_matrix import CsrMatrix
from serving.scoring.ops.indexing import gather_flags
from serving.scoring.ops.top_k import NO_SCORE
from serving.scoring.query import Query
from serving.scoring.scorer import DotProduct, Scorer
from serving.scoring.terms import Term, score_term_pairs


class Ranker(NamedTuple):
    """A scorer with its catalog. A query that the scorer cannot personalize is scored by popularity."""

    scorer: Scorer
    catalog: Catalog
    is_known: tf.Tensor
    """[N] whether the scorer can score each user without a request's inputs."""
    history_fallback: Term | None = None
    """Scores a request's items, for a scorer that does not read them. It is 0 for a query without any."""

    @classmethod
    def from_scorer(cls, scorer: Scorer, positives: scipy.sparse.csr_array, excluded: scipy.sparse.csr_array) -> Ranker:
        """Create a ranker.

        Args:
            scorer: The fitted model's scorer.
            positives: [N, M] training positives, which determine the known users and the items' popularity.
            excluded: [N, M] the items that are not recommended to each user.
        """
        catalog = Catalog(tf.constant(compute_item_popularity(positives)), CsrMatrix.from_scipy(excluded))
        return cls(scorer, catalog, tf.constant(np.diff(positives.indptr) > 0)).replace_scorer(scorer)

    def replace_scorer(self, scorer: Scorer) -> Ranker:
        """Return a ranker for another scorer of the same data."""
        is_known = self.is_known if scorer.cold_start_users is None else self.is_known | scorer.cold_start_users
        catalog = self.catalog._replace(eligible_items=scorer.eligible_items)
        return self._replace(scorer=scorer, catalog=catalog, is_known=is_known)

    def restrict_items(self, is_allowed: np.ndarray) -> Ranker:
        """Return a ranker that recommends only the items that are true in `is_allowed` [M]."""
        eligible_items = tf.constant(is_allowed)
        if self.catalog.eligible_items is not None:
            eligible_items &= self.catalog.eligible_items
        return self._replace(catalog=self.catalog._replace(eligible_items=eligible_items))

    @property
    def num_items(self) -> int:
        return self.catalog.num_items

    @property
    def scores_per_user(self) -> int:
        """The number of scores that are held for each query of a batch, which bounds the batch size."""
        return self.num_items * self.scorer.score_matrix_count

    @property
    def dot_product(self) -> DotProduct | None:
        """The dot product that alone orders the recommendations of personalized queries, if there is one."""
        return None if self.scorer.rating_scale or self.history_fallback else self.scorer.dot_product

    def is_personalized(self, query: Query) -> tf.Tensor:
        """Return [B] whether each query gets the scorer's scores, rather than popularity."""
        if query.is_plain:
            return gather_flags(self.is_known, query.user_indices)
        return query.is_known | self.scorer.can_personalize(query)

    def score_items(self, query: Query) -> tf.Tensor:
        """Return [B, W] scores, with `NO_SCORE` for padding and for items that may not be recommended."""
        popularity = self.catalog.pad_items(self.catalog.popularity)
        model_scores = self.scorer.score_items(query, self.catalog)
        if self.history_fallback and not query.is_plain:
            model_scores += self.history_fallback.score_items(query, self.catalog.padded_width)
        if self.scorer.rating_scale:
            model_scores = self.scorer.rating_scale.compute_ranking_scores(model_scores, popularity)
        is_personalized = self.is_personalized(query)
        is_masked = self.scorer.masks_scores and not self.scorer.rating_scale

        def apply_popularity_fallback() -> tf.Tensor:
            scores = tf.where(is_personalized[:, None], model_scores, popularity)
            return self.catalog.mask_scores(scores, query.user_indices) if is_masked else scores

        # The condition saves a pass over the scores when every query is personalized.
        scores = tf.cond(tf.reduce_all(is_personalized), lambda: model_scores, apply_popularity_fallback)
        return scores if is_masked else self.catalog.mask_scores(scores, query.user_indices)

    def score_pairs(self, query: Query, items: tf.Tensor) -> tf.Tensor:
        """Return the [B, L] scores or ratings of `items` [B, L], including excluded ones.

        Item -1 gets the baseline rating from a rating model, and `NO_SCORE` from any other.
        """
        clamped_items = tf.maximum(items, 0)
        scores = self.scorer.score_pairs(query, clamped_items, self.catalog)
        if self.scorer.rating_scale:
            return self.scorer.rating_scale.predict_ratings(scores, query.user_indices, items)
        popularity = tf.gather(self.catalog.popularity, clamped_items)
        scores = tf.where(self.is_personalized(query)[:, None], scores, popularity)
        return tf.where(items >= 0, scores, NO_SCORE)

    def score_named_terms(self, query: Query, items: tf.Tensor) -> dict[str, tf.Tensor]:
        """Return each named term's [B, L] contribution to `score_pairs`, with 0 where a fallback applies."""
        has_user = query.user_indices >= 0 if self.scorer.rating_scale else self.is_personalized(query)
        is_modeled = has_user[:, None] & (items >= 0)
        clamped_items = tf.maximum(items, 0)
        return {
            name: tf.where(is_modeled, score_term_pairs(term, query, clamped_items, self.catalog.padded_width), 0.0)
            for name, term in self.scorer.components.named_terms.items()
        }


def compute_item_popularity(positives: scipy.sparse.csr_array) -> np.ndarray:
    """Return [M] the fraction of the users with any positive who have each item."""
    user_counts = np.bincount(positives.indices, minlength=positives.shape[1])
    return (user_counts / np.count_nonzero(np.diff(positives.indptr))).astype(np.float32)
