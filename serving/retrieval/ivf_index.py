"""An inverted file index for approximate maximum inner product search, built from core ops.

Items are clustered, and each cluster is stored in inverted lists of a fixed size. A query probes only the lists whose
centroids score highest.
"""

import math
from typing import NamedTuple

import numpy as np
import scipy.sparse
import tensorflow as tf

from serving.retrieval.ranker import Ranker
from serving.scoring.ops.top_k import ITEM_GROUP_SIZE, NO_SCORE, find_top_k, mask_items
from serving.scoring.query import Query
from serving.scoring.scorer import DotProduct

LIST_SIZE = 2 * ITEM_GROUP_SIZE
TRAINING_ITEMS_PER_CLUSTER = 40
K_MEANS_ITERATIONS = 6
MAX_PROBED_FRACTION = 0.25
"""Probing a list copies it, so above this fraction of the lists exact search is as fast."""
METRIC_USER_COUNT = 10_000
RECALL_USER_COUNT = 256
RECALL_CUTOFF = 20
SCORES_PER_BLOCK = 1 << 23


class IvfIndex(NamedTuple):
    """C inverted lists of `LIST_SIZE` items."""

    centroids: tf.Tensor
    """[C, d] the mean embedding of each list's cluster."""
    embeddings: tf.Tensor
    """[C, LIST_SIZE, d]"""
    items: tf.Tensor
    """[C, LIST_SIZE] item indices, padded with -1."""
    item_slots: tf.Tensor
    """[M] each item's flat index in `items`, or -1."""
    num_probes: int

    def search_top_k(
        self, query_embeddings: tf.Tensor, excluded_positions: tf.Tensor, excluded_items: tf.Tensor, k: int
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Find the best items of the probed lists.

        Args:
            query_embeddings: [B, d].
            excluded_positions: [E] the batch position of each exclusion.
            excluded_items: [E] the item of each exclusion.
            k: The number of items for each query.

        Returns:
            [B, k] item indices, padded with -1, and their [B, k] scores.
        """
        centroid_scores = tf.matmul(query_embeddings, self.centroids, transpose_b=True)
        probed_lists = tf.math.top_k(centroid_scores, self.num_probes).indices
        width = self.num_probes * LIST_SIZE
        items = tf.reshape(tf.gather(self.items, probed_lists), [-1, width])

        def score_lists(row: tuple[tf.Tensor, tf.Tensor]) -> tf.Tensor:
            list_indices, query_embedding = row
            return tf.linalg.matvec(tf.reshape(tf.gather(self.embeddings, list_indices), [width, -1]), query_embedding)

        # One query at a time, to bound the memory of the copied lists.
        scores = tf.map_fn(
            score_lists, (probed_lists, query_embeddings), fn_output_signature=tf.float32, parallel_iterations=1
        )
        slots = tf.gather(self.item_slots, excluded_items)
        is_probed = tf.gather(probed_lists, excluded_positions) == slots[:, None] // LIST_SIZE
        hits = tf.cast(tf.where(is_probed), tf.int32)
        exclusion_indices = hits[:, 0]
        columns = hits[:, 1] * LIST_SIZE + tf.gather(slots, exclusion_indices) % LIST_SIZE
        scores = tf.where(items >= 0, scores, NO_SCORE)
        scores = mask_items(scores, tf.gather(excluded_positions, exclusion_indices), columns)
        top_columns, top_scores = find_top_k(scores, k)
        top_items = tf.gather(items, tf.maximum(top_columns, 0), batch_dims=1)
        return tf.where(top_columns >= 0, top_items, -1), top_scores


def build_ivf_index(ranker: Ranker, dot_product: DotProduct, min_recall: float) -> tuple[IvfIndex | None, float]:
    """Build the index with the fewest probes that reaches `min_recall` of the exact top `RECALL_CUTOFF`.

    Returns:
        The index, or None if it does not reach `min_recall`, and its recall. The recall is measured on other users
        than those that selected the number of probes.
    """
    users = np.random.default_rng(0).permutation(np.flatnonzero(ranker.is_known)).astype(np.int32)
    is_eligible = ranker.catalog.eligible_items
    index = _build_inverted_lists(
        dot_product.item_embeddings.numpy(),
        np.arange(ranker.num_items) if is_eligible is None else np.flatnonzero(is_eligible),
        ranker.num_items,
        dot_product.encode_query(Query.from_users(tf.constant(users[:METRIC_USER_COUNT]))).numpy(),
    )

    def measure_recall(index: IvfIndex, users: np.ndarray, exact_items: np.ndarray) -> float:
        is_valid = exact_items >= 0
        if not is_valid.any():
            return 1.0
        query = Query.from_users(tf.constant(users))
        positions, excluded_items = ranker.catalog.gather_excluded(query.user_indices)
        items, _ = index.search_top_k(dot_product.encode_query(query), positions, excluded_items, RECALL_CUTOFF)
        return float((items.numpy()[:, :, None] == exact_items[:, None]).any(1)[is_valid].mean())

    tuning_users, test_users = np.array_split(users[: 2 * RECALL_USER_COUNT], 2)
    if not len(test_users):
        test_users = tuning_users
    tuning_items = _search_exactly(ranker, tuning_users)
    # A target halfway to 1 leaves a margin for the test users.
    target_recall = (1 + min_recall) / 2
    max_probes = max(int(MAX_PROBED_FRACTION * len(index.items)), 1)
    probe_count = 8.0
    while True:
        index = index._replace(num_probes=min(round(probe_count), max_probes))
        if index.num_probes == max_probes or measure_recall(index, tuning_users, tuning_items) >= target_recall:
            break
        probe_count *= 1.5
    recall = measure_recall(index, test_users, _search_exactly(ranker, test_users))
    return (index if recall >= min_recall else None), recall


def _search_exactly(ranker: Ranker, users: np.ndarray) -> np.ndarray:
    block_count = min(1 + len(users) * ranker.num_items // SCORES_PER_BLOCK, len(users))
    queries = (Query.from_users(tf.constant(block)) for block in np.array_split(users, block_count))
    return np.concatenate([find_top_k(ranker.score_items(query), RECALL_CUTOFF)[0] for query in queries])


def _build_inverted_lists(
    item_embeddings: np.ndarray, eligible_items: np.ndarray, num_items: int, user_embeddings: np.ndarray
) -> IvfIndex:
    # In this metric, two items are close if users score them similarly.
    eigenvalues, eigenvectors = np.linalg.eigh(user_embeddings.T.astype(np.float64) @ user_embeddings)
    projection = eigenvectors * np.sqrt(eigenvalues.clip(0) / len(user_embeddings))
    points = item_embeddings[eligible_items] @ projection.astype(np.float32)
    cluster_count = math.ceil(min(len(points) / LIST_SIZE, 4 * math.sqrt(len(points))))
    clusters = _assign_clusters(points, _fit_k_means(points, cluster_count))

    cluster_sizes = np.bincount(clusters, minlength=cluster_count)
    list_counts = -(-cluster_sizes // LIST_SIZE)
    padding_sizes = list_counts * LIST_SIZE - cluster_sizes
    preceding_padding = (padding_sizes.cumsum() - padding_sizes).repeat(cluster_sizes)
    item_slots = np.full(num_items, -1, np.int32)
    item_slots[eligible_items[np.argsort(clusters, kind="stable")]] = np.arange(len(points)) + preceding_padding
    items = np.full((list_counts.sum(), LIST_SIZE), -1, np.int32)
    items.flat[item_slots[eligible_items]] = eligible_items
    centroids = _compute_centroids(item_embeddings[eligible_items], clusters, cluster_count).repeat(list_counts, 0)
    return IvfIndex(
        tf.constant(centroids), tf.constant(item_embeddings[items]), tf.constant(items), tf.constant(item_slots), 1
    )


def _fit_k_means(points: np.ndarray, cluster_count: int) -> np.ndarray:
    """Run Lloyd's algorithm on a sample. `scipy.cluster.vq.kmeans2` holds all point-centroid distances at once."""
    sample = points[np.random.default_rng(0).permutation(len(points))[: TRAINING_ITEMS_PER_CLUSTER * cluster_count]]
    centroids = sample[:cluster_count]
    for _ in range(K_MEANS_ITERATIONS):
        clusters = _assign_clusters(sample, centroids)
        has_points = np.bincount(clusters, minlength=cluster_count)[:, None] > 0
        centroids = np.where(has_points, _compute_centroids(sample, clusters, cluster_count), centroids)
    return centroids


def _assign_clusters(points: np.ndarray, centroids: np.ndarray) -> np.ndarray:
    """Return each point's nearest centroid, which maximizes `point . centroid - |centroid|^2 / 2`."""
    keys = np.c_[centroids, -np.sum(centroids**2, 1) / 2].T
    blocks = np.array_split(points, 1 + len(points) * len(centroids) // (SCORES_PER_BLOCK // 8))
    return np.concatenate([(np.pad(block, [(0, 0), (0, 1)], constant_values=1) @ keys).argmax(1) for block in blocks])


def _compute_centroids(points: np.ndarray, clusters: np.ndarray, cluster_count: int) -> np.ndarray:
    weights = (1 / np.bincount(clusters)[clusters]).astype(np.float32)
    averaging = scipy.sparse.csr_array((weights, (clusters, np.arange(len(points)))), (cluster_count, len(points)))
    return averaging @ points
