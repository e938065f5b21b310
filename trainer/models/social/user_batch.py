"""Sparse index tensors for a batch of users in social Poisson factorization."""

from typing import NamedTuple, Self

import numpy as np
import scipy.sparse
import tensorflow as tf

from preprocessing.columns import find_run_bounds

MAX_CHUNK_ENTRIES = 1 << 22


class SharedItems(NamedTuple):
    """One entry for each of the T pairs of a follow link and an item that both its follower and followee have."""

    positive_indices: np.ndarray
    """[T] index into the stored entries of the followers' matrix."""
    link_indices: np.ndarray
    """[T] index of the link, in ascending order."""
    followee_counts: np.ndarray
    """[T] the followee's count of the item."""


class UserBatch(NamedTuple):
    """S users with their E positives, L follow links and T shared items."""

    users: tf.Tensor
    """[S] user indices."""
    coordinates: tf.Tensor
    """[E, 2] index into `users` and item index of each positive."""
    counts: tf.Tensor
    """[E] r_ui."""
    item_order: tf.Tensor
    """[E] permutation that sorts `coordinates` by item."""
    transposed_coordinates: tf.Tensor
    """[E, 2] `coordinates` in `item_order`, with the two columns swapped."""
    links: tf.Tensor
    """[L] indices into the stored entries of the full follow matrix."""
    shared_positives: tf.Tensor
    """[T] indices into `coordinates`."""
    shared_links: tf.Tensor
    """[T] indices into `links`, in ascending order."""
    shared_counts: tf.Tensor
    """[T] the followee's count r_vi."""

    @classmethod
    def from_users(cls, users: np.ndarray, positives: scipy.sparse.csr_array, follows: scipy.sparse.csr_array) -> Self:
        """Select the rows `users` of `positives` [N, M] and `follows` [N, N]."""
        batch_positives = positives[users]
        links = _enumerate_entries(follows)[users].tocoo()
        coordinates = np.stack(batch_positives.tocoo().coords, 1).astype(np.int64)
        item_order = np.argsort(coordinates[:, 1], kind="stable").astype(np.int32)
        shared = find_shared_items(batch_positives, positives, *links.coords)
        return cls(
            users=tf.constant(users.astype(np.int32)),
            coordinates=tf.constant(coordinates),
            counts=tf.constant(batch_positives.data),
            item_order=tf.constant(item_order),
            transposed_coordinates=tf.constant(coordinates[item_order, ::-1]),
            links=tf.constant(links.data - 1),
            shared_positives=tf.constant(shared.positive_indices),
            shared_links=tf.constant(shared.link_indices),
            shared_counts=tf.constant(shared.followee_counts),
        )


def find_shared_items(
    follower_positives: scipy.sparse.csr_array,
    followee_positives: scipy.sparse.csr_array,
    followers: np.ndarray,
    followees: np.ndarray,
) -> SharedItems:
    """Find the items that both ends of each follow link have.

    Args:
        follower_positives: Users by items.
        followee_positives: Users by items, possibly with other rows.
        followers: [L] row of `follower_positives` for each link.
        followees: [L] row of `followee_positives` for each link.
    """
    # Each link expands to two matrix rows, so links are processed in chunks to bound the memory.
    link_sizes = np.diff(follower_positives.indptr)[followers] + np.diff(followee_positives.indptr)[followees]
    follower_entries = _enumerate_entries(follower_positives)
    followee_entries = _enumerate_entries(followee_positives)
    chunks = [np.zeros((3, 0), np.int32)]
    for start, stop in find_run_bounds(np.cumsum(link_sizes) // MAX_CHUNK_ENTRIES):
        followee_rows = followee_entries[followees[start:stop]]
        follower_matches = follower_entries[followers[start:stop]].multiply(followee_rows.sign())
        followee_matches = follower_matches.sign().multiply(followee_rows)
        chunk_links = start + follower_matches.tocoo().row
        chunks.append(np.stack([follower_matches.data - 1, chunk_links, followee_matches.data - 1]))
    positive_indices, link_indices, followee_indices = np.concatenate(chunks, 1, dtype=np.int32)
    return SharedItems(positive_indices, link_indices, followee_positives.data[followee_indices])


def _enumerate_entries(matrix: scipy.sparse.csr_array) -> scipy.sparse.csr_array:
    """Replace each stored value with its 1-based index, since a sparse product would drop the value 0."""
    numbers = np.arange(1, matrix.nnz + 1, dtype=np.int32)
    return scipy.sparse.csr_array((numbers, matrix.indices, matrix.indptr), matrix.shape)
