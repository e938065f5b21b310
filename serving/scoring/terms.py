"""The terms of a linear scorer. Each is a product `left @ right` of dense or sparse matrices, users by items.

A sparse `left` holds the users' histories, unless `is_social` is set, so a request's items are added to its rows.
"""

from typing import NamedTuple, TypeGuard

import numpy as np
import scipy.sparse
import tensorflow as tf

from serving.scoring.fold_in import FoldIn
from serving.scoring.ops.csr_matrix import CsrMatrix
from serving.scoring.ops.sparse_products import (
    SparseBatch,
    compute_dense_product,
    compute_dense_product_adaptively,
    compute_sparse_product,
    expand_rows,
)
from serving.scoring.ops.top_k import compute_padded_width
from serving.scoring.query import Query

type Matrix = np.ndarray | scipy.sparse.sparray


class Factors(NamedTuple):
    """The product of `user_embeddings` [N, d] and the transpose of `item_embeddings` [W, d]."""

    user_embeddings: tf.Tensor
    item_embeddings: tf.Tensor
    fold_in: FoldIn | None = None

    def encode_query(self, query: Query) -> tf.Tensor:
        """Return [B, d] query embeddings."""
        if query.is_plain:
            return tf.gather(self.user_embeddings, query.clamped_user_indices)
        assert self.fold_in, "A request query requires Scorer.fit_fold_in."
        return self.fold_in.encode_query(query, self.user_embeddings, self.item_embeddings)

    def score_items(self, query: Query, width: int) -> tf.Tensor:
        return tf.matmul(self.encode_query(query), self.item_embeddings, transpose_b=True)

    def compute_dimension_scores(self, user: tf.Tensor, item: tf.Tensor) -> tf.Tensor:
        """Return the [d] contribution of each dimension to the score of one user and one item."""
        return tf.gather(self.user_embeddings, user) * tf.gather(self.item_embeddings, item)


class SparseByDense(NamedTuple):
    """The product of histories `left` [N, M] and dense item weights `right` [M, W]."""

    left: CsrMatrix
    right: tf.Tensor
    group_histories: CsrMatrix | None = None

    def score_items(self, query: Query, width: int) -> tf.Tensor:
        if query.is_plain:
            return compute_dense_product(_gather_user_rows(query, self.left), self.right, query.batch_size)
        history = _gather_history(query, self.left, self.group_histories)
        return compute_dense_product_adaptively(history, self.right, query.batch_size)

    def compute_contributions(self, history: tf.Tensor, item: tf.Tensor) -> tf.Tensor:
        """Return what each item of `history` [H] adds to the score of one `item`, at a sample weight of 1."""
        return tf.gather_nd(self.right, tf.stack([history, tf.zeros_like(history) + item], 1))


class DenseBySparse(NamedTuple):
    """The product of a symmetric `left` [N, N] and a sparse [N, W] matrix, stored as its transpose's coordinates."""

    left: tf.Tensor
    indices: tf.Tensor
    values: tf.Tensor
    item_users: CsrMatrix | None = None
    """[M, N] the weights with which a request's item adds the rows of `left`. Its entries align with `values`."""
    group_histories: CsrMatrix | None = None

    def score_items(self, query: Query, width: int) -> tf.Tensor:
        transposed = tf.SparseTensor(self.indices, self.values, [width, self.left.shape[1]])
        return tf.transpose(tf.sparse.sparse_dense_matmul(transposed, tf.transpose(self._compute_left_rows(query))))

    def compute_contributions(self, history: tf.Tensor, item: tf.Tensor) -> tf.Tensor:
        """Return what each item of `history` [H] adds to the score of one `item`, at a sample weight of 1."""
        assert self.item_users
        entries = self.item_users.get_entry_range(item)
        users = tf.cast(tf.gather(self.indices, entries)[:, 1], tf.int32)
        right_column = SparseBatch(tf.zeros_like(users), users, tf.gather(self.values, entries))
        user_scores = compute_dense_product(right_column, self.left, 1)[0]
        positions, users, weights = self.item_users.gather_rows(history)
        return tf.math.unsorted_segment_sum(weights * tf.gather(user_scores, users), positions, tf.size(history))

    def _compute_left_rows(self, query: Query) -> tf.Tensor:
        if query.is_plain:
            return tf.gather(self.left, query.clamped_user_indices)
        assert self.item_users
        history = _gather_history(query, None, self.group_histories)
        # Items have most of their users in common, so those are merged before each expands to a row of `left`.
        weights = compute_sparse_product(history, self.item_users, query.batch_size, self.left.shape[0])
        coordinates = tf.where(weights != 0)
        positions, users = tf.unstack(tf.cast(coordinates, tf.int32), axis=1)
        merged = SparseBatch(positions, users, tf.gather_nd(weights, coordinates))
        rows = compute_dense_product_adaptively(merged, self.left, query.batch_size)
        return rows + compute_dense_product(_select_known_users(query), self.left, query.batch_size)


class SparseBySparse(NamedTuple):
    """The product of two sparse matrices."""

    left: CsrMatrix
    right: CsrMatrix
    is_social: bool = False
    """Whether `left` is users by followed accounts, and `right` accounts by items."""
    group_histories: CsrMatrix | None = None
    min_accounts: int = 1
    """An item scores 0 unless this many followed accounts have it."""
    indicator_values: tf.Tensor | None = None
    """A 1 for each entry of `right`, to count those accounts."""

    def require_accounts(self, min_accounts: int) -> SparseBySparse:
        return self._replace(min_accounts=min_accounts, indicator_values=tf.ones_like(self.right.values))

    def score_items(self, query: Query, width: int) -> tf.Tensor:
        batch_size = query.batch_size
        if query.is_plain:
            return self._compute_product(_gather_user_rows(query, self.left), batch_size, width)
        if not self.is_social:
            return self._compute_product(_gather_history(query, self.left, self.group_histories), batch_size, width)
        assert self.group_histories, "A request query requires Scorer.fit_fold_in."
        stored_follows = expand_rows(_select_known_users(query), self.left)
        groups = SparseBatch.from_indices(query.followed_groups)
        group_scores = compute_sparse_product(groups, self.group_histories, batch_size, width)
        return self._compute_product(stored_follows, batch_size, width) + group_scores

    def compute_contributions(self, history: tf.Tensor, item: tf.Tensor) -> tf.Tensor:
        """Return what each item of `history` [H] adds to the score of one `item`, at a sample weight of 1."""
        return self.right.gather_column(history, item)

    def _compute_product(self, batch: SparseBatch, batch_size: tf.Tensor, width: int) -> tf.Tensor:
        scores = compute_sparse_product(batch, self.right, batch_size, width)
        if self.indicator_values is None:
            return scores
        follows = batch._replace(values=tf.ones_like(batch.columns, tf.float32))
        indicators = self.right._replace(values=self.indicator_values)
        account_counts = compute_sparse_product(follows, indicators, batch_size, width)
        return tf.where(account_counts >= self.min_accounts, scores, 0.0)


type HistoryTerm = SparseByDense | DenseBySparse | SparseBySparse
"""A term to which each item of a history makes an exact, separate contribution, unless it is social."""
type Term = Factors | HistoryTerm


def build_term(left: Matrix, right: Matrix) -> Term:
    """Build the term `left @ right` from `left` [N, K] and `right` [K, M], each dense or sparse."""
    if isinstance(right, np.ndarray):
        padding = (0, compute_padded_width(right.shape[1]) - right.shape[1])
        if isinstance(left, np.ndarray):
            return Factors(_to_tensor(left), tf.pad(_to_tensor(right.T), [padding, (0, 0)]))
        return SparseByDense(CsrMatrix.from_scipy(left), tf.pad(_to_tensor(right), [(0, 0), padding]))
    if isinstance(left, np.ndarray):
        transposed = right.T.tocsr().tocoo()
        indices = tf.constant(np.stack(transposed.coords, 1), tf.int64)
        return DenseBySparse(_to_tensor(left), indices, _to_tensor(transposed.data))
    return SparseBySparse(CsrMatrix.from_scipy(left), CsrMatrix.from_scipy(right))


def score_term_pairs(term: Term, query: Query, items: tf.Tensor, width: int) -> tf.Tensor:
    """Return a term's [B, L] scores of `items` [B, L]. Only `Factors` avoid scoring the entire catalog."""
    if isinstance(term, Factors):
        return tf.reduce_sum(term.encode_query(query)[:, None] * tf.gather(term.item_embeddings, items), -1)
    return tf.gather(term.score_items(query, width), items, batch_dims=1)


def is_social_term(term: Term) -> TypeGuard[SparseBySparse]:
    return isinstance(term, SparseBySparse) and term.is_social


def _gather_user_rows(query: Query, matrix: CsrMatrix) -> SparseBatch:
    return SparseBatch(*matrix.gather_rows(query.clamped_user_indices))


def _select_known_users(query: Query) -> SparseBatch:
    return SparseBatch.from_indices(query.known_user_indices[:, None])


def _gather_history(query: Query, user_histories: CsrMatrix | None, group_histories: CsrMatrix | None) -> SparseBatch:
    """Sum the user's stored history, the mean history of the followed groups, and the request's new items."""
    summands = []
    if user_histories:
        summands.append(expand_rows(_select_known_users(query), user_histories))
    if group_histories:
        summands.append(expand_rows(SparseBatch.from_averaged_indices(query.followed_groups), group_histories))
    return SparseBatch.from_sum([*summands, SparseBatch.from_indices(query.new_items)])


def _to_tensor(array: np.ndarray) -> tf.Tensor:
    return tf.convert_to_tensor(np.ascontiguousarray(array, np.float32))
