"""The tensors of an export, and top-k retrieval on indices. The signatures convert IDs to and from indices."""

from typing import NamedTuple

import tensorflow as tf

from serving.retrieval.explanations import Explainer
from serving.retrieval.ivf_index import IvfIndex
from serving.retrieval.ranker import Ranker
from serving.scoring.ops.csr_matrix import CsrMatrix
from serving.scoring.ops.indexing import flatten_valid, gather_flags, map_tensors
from serving.scoring.ops.top_k import NO_SCORE, find_top_k, mask_items
from serving.scoring.query import Query
from serving.scoring.similarity import ItemSimilarity

type TopItems = tuple[tf.Tensor, tf.Tensor]
"""[B, k] item indices, padded with -1, and their [B, k] scores."""


class Filters(NamedTuple):
    """A request's restrictions on the recommended items. Index -1 is an empty slot."""

    excluded_items: tf.Tensor
    """[B, L]"""
    categories: tf.Tensor
    """[B, C]. If a row has any, an item must have one of them. An unknown category has no items."""


class Recommender(NamedTuple):
    """Everything that the signatures compute their responses from."""

    ranker: Ranker
    positives: CsrMatrix
    """[N, M] training positives."""
    group_indices: tf.Tensor
    """[N] the account group that represents each followed account, or -1."""
    category_items: CsrMatrix
    """Categories by items, with an empty last row for unknown categories."""
    has_embedding: tf.Tensor
    """[M] whether the model has a representation of each item."""
    item_similarity: ItemSimilarity
    explainer: Explainer
    ivf_index: IvfIndex | None
    precomputed: TopItems | None = None
    """The recommendations of user -1 and then of every user, for a scorer that is expensive."""

    def build_query(
        self,
        user_indices: tf.Tensor,
        history: tf.Tensor,
        follows: tf.Tensor,
        features: dict[str, tf.Tensor],
        min_follows: int,
    ) -> Query:
        """Build a request query, in which the items of `history` that have no embedding are empty slots."""
        history = tf.where(tf.gather(self.has_embedding, tf.maximum(history, 0)), history, -1)
        return Query.from_request(
            user_indices,
            history,
            follows,
            features,
            positives=self.positives,
            is_known=self.ranker.is_known,
            group_indices=self.group_indices,
            min_follows=min_follows,
        )

    def recommend_for_users(self, user_indices: tf.Tensor, k: int) -> TopItems:
        """Return the top `k` items for plain users. `k` must be the width of `precomputed`, if that is set."""
        if self.precomputed is None:
            return self.recommend_items(Query.from_users(user_indices), k)
        items, scores = self.precomputed
        return tf.gather(items, user_indices + 1), tf.gather(scores, user_indices + 1)

    def recommend_items(self, query: Query, k: int, filters: Filters | None = None) -> TopItems:
        """Return the top `k` items for each query."""
        if self.ivf_index:
            return self._search_approximately(query, k, filters)
        return self._search_exactly(query, k, filters)

    def find_similar_items(self, items: tf.Tensor, k: int) -> TopItems:
        """Return the `k` most similar other items for each of `items` [B]. An item without an embedding has none."""
        clamped_items = tf.maximum(items, 0)
        scores = self.item_similarity.score_similar_items(clamped_items, self.ranker.catalog)
        has_embedding = self.ranker.catalog.pad_items(self.has_embedding)
        scores = tf.where(has_embedding & gather_flags(has_embedding, items)[:, None], scores, NO_SCORE)
        return find_top_k(mask_items(scores, tf.range(tf.size(items)), clamped_items), k)

    def _search_approximately(self, query: Query, k: int, filters: Filters | None) -> TopItems:
        """Use the index, and exact search for rows with categories, no personalization or fewer than `k` results."""
        dot_product = self.ranker.dot_product
        assert self.ivf_index
        assert dot_product
        positions, excluded_items = self.ranker.catalog.gather_excluded(query.user_indices)
        needs_exact_search = ~self.ranker.is_personalized(query)
        if filters:
            filter_positions, filter_items = flatten_valid(filters.excluded_items)
            positions = tf.concat([positions, filter_positions], 0)
            excluded_items = tf.concat([excluded_items, filter_items], 0)
            needs_exact_search |= tf.reduce_any(filters.categories >= 0, 1)
        items, scores = self.ivf_index.search_top_k(dot_product.encode_query(query), positions, excluded_items, k)
        exact_rows = tf.where(needs_exact_search | (items[:, -1] < 0))

        def replace_exact_rows() -> TopItems:
            row_query, row_filters = map_tensors(lambda tensor: tf.gather(tensor, exact_rows[:, 0]), (query, filters))
            exact_items, exact_scores = self._search_exactly(row_query, k, row_filters)
            return (
                tf.tensor_scatter_nd_update(items, exact_rows, exact_items),
                tf.tensor_scatter_nd_update(scores, exact_rows, exact_scores),
            )

        return tf.cond(tf.size(exact_rows) > 0, replace_exact_rows, lambda: (items, scores))

    def _search_exactly(self, query: Query, k: int, filters: Filters | None) -> TopItems:
        """Score all items. `filters` apply to the final scores, so they cannot change the order."""
        scores = self.ranker.score_items(query)
        if filters:
            scores = mask_items(scores, *flatten_valid(filters.excluded_items))
            scores = self._filter_categories(scores, filters.categories)
        return find_top_k(scores, k)

    def _filter_categories(self, scores: tf.Tensor, categories: tf.Tensor) -> tf.Tensor:
        has_filter = tf.reduce_any(categories >= 0, 1, keepdims=True)

        def mask_other_categories() -> tf.Tensor:
            positions, rows = flatten_valid(categories)
            offsets = tf.searchsorted(positions, tf.range(tf.shape(categories)[0] + 1))
            match_counts = self.category_items.sum_rows(rows, tf.ones_like(rows, tf.float32), offsets, scores.shape[1])
            return tf.where(has_filter & ~(match_counts > 0), NO_SCORE, scores)

        return tf.cond(tf.reduce_any(has_filter), mask_other_categories, lambda: scores)
