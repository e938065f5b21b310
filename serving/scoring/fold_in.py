"""Fold-in: embeds a request query in the space of a factor model's users, without retraining."""

from typing import NamedTuple

import numpy as np
import scipy.sparse
import tensorflow as tf

from serving.scoring.ops.indexing import count_valid, flatten_valid
from serving.scoring.ops.sparse_products import SparseBatch, compute_dense_product
from serving.scoring.query import Query
from serving.scoring.ridge import solve_ridge_regression

MAX_SAMPLED_USERS = 50_000
RIDGE_PENALTY = 0.1
SHRINKAGE_USER_COUNT = 5
"""An item with about this many users has half the weight. A rarer item's embedding mostly reflects those users."""
NORM_FLOOR = 0.25
"""A fraction of the median norm. It keeps normalization from amplifying a much shorter embedding, which is noise."""
FOLLOWS_WEIGHT = 5.0
"""All the accounts that a cold-start user follows have the combined weight of this many items."""


class AccountGroups(NamedTuple):
    """The aggregates that replace the accounts which a cold-start user follows."""

    group_indices: np.ndarray
    """[N] the group that represents each account, or -1."""
    averaging: scipy.sparse.csr_array
    """[G, N] the matrix that takes each group's mean over its members."""
    histories: scipy.sparse.csr_array
    """[G, M] each group's mean history."""


class FoldIn(NamedTuple):
    """A regression from items to a user embedding: mean(item_scales * item embeddings) @ weights + intercept."""

    item_scales: tf.Tensor
    """[M]"""
    weights: tf.Tensor
    """[d, d]"""
    intercept: tf.Tensor
    """[d]"""
    centroids: tf.Tensor
    """[G, d] the mean embedding of each account group."""

    @classmethod
    def from_embeddings(
        cls,
        user_embeddings: tf.Tensor,
        item_embeddings: tf.Tensor,
        positives: scipy.sparse.csr_array,
        groups: AccountGroups,
    ) -> FoldIn:
        """Fit the regression to a sample of the users who have `positives`."""
        users = sample_active_users(positives)
        items = item_embeddings.numpy()[: positives.shape[1]]
        histories = (positives[users] > 0).astype(np.float32)
        norms = np.linalg.norm(items, axis=1)
        floored_norms = norms + NORM_FLOOR * np.median(norms[histories.indices]) + 1e-12
        user_counts = 1 + np.bincount(positives.indices, minlength=len(items))
        item_scales = user_counts / (user_counts + SHRINKAGE_USER_COUNT) / floored_norms
        means = (histories * item_scales.astype(np.float32)) @ items / histories.sum(1)[:, None]
        weights, intercept = solve_ridge_regression(means, user_embeddings.numpy()[users], RIDGE_PENALTY)
        # Singleton groups reuse the users' tensor, which an export then stores once.
        is_singleton = groups.averaging.shape[0] == groups.averaging.nnz
        centroids = user_embeddings if is_singleton else groups.averaging @ user_embeddings.numpy()
        return cls._make(tf.cast(value, tf.float32) for value in (item_scales, weights, intercept, centroids))

    def encode_query(self, query: Query, user_embeddings: tf.Tensor, item_embeddings: tf.Tensor) -> tf.Tensor:
        """Return [B, d] embeddings: a weighted mean of the user's or followed groups' and that of the new items."""
        assert query.positive_counts is not None
        batch_size = query.batch_size
        new_item_counts = count_valid(query.new_items)
        positions, items = flatten_valid(query.new_items)
        scales = tf.gather(self.item_scales, items) / tf.gather(new_item_counts, positions)
        item_means = compute_dense_product(SparseBatch(positions, items, scales), item_embeddings, batch_size)
        from_items = item_means @ self.weights + self.intercept

        users = SparseBatch.from_indices(query.known_user_indices[:, None])
        groups = SparseBatch.from_averaged_indices(query.followed_groups)
        from_accounts = compute_dense_product(users, user_embeddings, batch_size)
        from_accounts += compute_dense_product(groups, self.centroids, batch_size)

        account_weights = tf.where(query.positive_counts > 0, query.positive_counts, FOLLOWS_WEIGHT)
        account_weights = tf.where(query.is_known | query.has_follows, account_weights, 0.0)
        account_fractions = (account_weights / tf.maximum(account_weights + new_item_counts, 1.0))[:, None]
        return account_fractions * from_accounts + (1 - account_fractions) * from_items


def sample_active_users(positives: scipy.sparse.csr_array) -> np.ndarray:
    """Return a fixed sample of the users who have a positive."""
    return np.random.default_rng(0).permutation(np.flatnonzero(np.diff(positives.indptr)))[:MAX_SAMPLED_USERS]
