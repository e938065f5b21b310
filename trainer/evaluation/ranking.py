"""Batched inference for evaluation: full-catalog ranking and the scores of given pairs."""

import dataclasses
import math
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import scipy.sparse
import tensorflow as tf

from preprocessing.columns import Columns, encode_pairs
from serving.retrieval.ranker import Ranker
from serving.scoring.ops.top_k import NO_SCORE, find_top_k
from serving.scoring.query import Query
from trainer.evaluation.metrics import Metrics, compute_coverage, compute_full_ranking_metrics, compute_ranking_metrics
from trainer.layers.sampling import choose_group_size, group_rows

SCORES_PER_BATCH = 1 << 23
PAIRS_PER_BATCH = 1 << 17
# Several ops of a batch are single-threaded, so batches run concurrently.
CONCURRENT_BATCHES = min(8, 1 + (os.cpu_count() or 1))
TARGETS_PER_CHUNK = 64
MAX_GROUP_ROWS = 256


@dataclasses.dataclass(frozen=True)
class Ranking:
    """The top-k recommendations of some users, and the ranks of their target items."""

    users: np.ndarray
    """[U] user indices."""
    targets: scipy.sparse.csr_array
    """[U, M] target items of `users`."""
    ranks: np.ndarray
    """1-based rank of each entry of `targets`. Infinity if it was not computed or the item is not eligible."""
    top_k_items: np.ndarray
    """[U, k] item indices, padded with -1."""
    num_items: int

    def compute_per_user(self, metric_name: str, k: int) -> np.ndarray:
        """Return the [U] values of a metric, such as `ndcg`, at cutoff `k`."""
        return compute_ranking_metrics(self.targets.indptr, self.ranks, [k])[f"{metric_name}@{k}"]

    def compute_metrics(self, cutoffs: Sequence[int], *, exact_ranks: bool) -> Metrics:
        """Average every metric over the users. If `ranks` are exact, `exact_ranks` adds MRR and NCRR."""
        if not len(self.users):
            return {"users": 0}
        per_user = compute_ranking_metrics(self.targets.indptr, self.ranks, cutoffs)
        if exact_ranks:
            per_user |= compute_full_ranking_metrics(self.targets.indptr, self.ranks)
        means = {name: float(values.mean()) for name, values in per_user.items()}
        coverage = {f"coverage@{k}": compute_coverage(self.top_k_items[:, :k], self.num_items) for k in cutoffs}
        return means | coverage | {"users": len(self.users)}


def evaluate_ranker(
    ranker: Ranker,
    targets: scipy.sparse.csr_array,
    users: np.ndarray,
    cutoffs: Sequence[int],
    *,
    exact_ranks: bool = True,
) -> Metrics:
    """Return the mean ranking metrics of `users` at each of `cutoffs`. See `rank_targets` for the other arguments."""
    ranking = rank_targets(ranker, targets, users, max(cutoffs), exact_ranks=exact_ranks)
    return ranking.compute_metrics(cutoffs, exact_ranks=exact_ranks)


def rank_targets(
    ranker: Ranker, targets: scipy.sparse.csr_array, users: np.ndarray, k: int, *, exact_ranks: bool
) -> Ranking:
    """Rank the full catalog for each user, and locate the user's target items.

    Args:
        ranker: The model and its exclusions.
        targets: [N, M] held-out positives of all users.
        users: [U] indices of the users to evaluate. Each has at least one target.
        k: Number of recommendations for each user.
        exact_ranks: Whether to compute ranks beyond `k`, which is slower. Otherwise they are infinity.
    """
    targets = targets[users]
    if not len(users):
        return Ranking(users, targets, np.zeros(0), np.zeros((0, k), np.int32), ranker.num_items)
    target_rows = np.repeat(np.arange(len(users)), np.diff(targets.indptr))
    user_batches = split_user_batches(users, ranker)
    batch_size = user_batches.shape[1]

    def rank_batch(batch_index: int) -> tuple[np.ndarray, np.ndarray]:
        top_k_items, scores = _recommend_batch(ranker, tf.constant(user_batches[batch_index]), k)
        top_k_items = top_k_items.numpy()
        start = batch_index * batch_size
        entries = slice(targets.indptr[start], targets.indptr[min(start + batch_size, len(users))])
        rows = target_rows[entries] - start
        items = targets.indices[entries]
        if exact_ranks:
            return top_k_items, _compute_exact_ranks(scores, rows, items)
        return top_k_items, find_top_k_ranks(top_k_items, rows, items)

    with ThreadPoolExecutor(CONCURRENT_BATCHES) as pool:
        # The first batch runs alone, because it traces the functions.
        results = [rank_batch(0), *pool.map(rank_batch, range(1, len(user_batches)))]
    top_k_items, ranks = map(np.concatenate, zip(*results, strict=True))
    return Ranking(users, targets, ranks, top_k_items[: len(users)], ranker.num_items)


def split_user_batches(users: np.ndarray, ranker: Ranker) -> np.ndarray:
    """Reshape `users` to [num_batches, batch_size], padding with the last user so that one trace serves all batches."""
    max_batch_size = max(1, SCORES_PER_BATCH // ranker.scores_per_user)
    num_batches = math.ceil(len(users) / max_batch_size)
    batch_size = math.ceil(len(users) / num_batches)
    return np.pad(users.astype(np.int32), (0, -len(users) % batch_size), "edge").reshape(-1, batch_size)


def rank_by_popularity(
    popularity: np.ndarray, excluded: scipy.sparse.csr_array, targets: scipy.sparse.csr_array, users: np.ndarray, k: int
) -> Ranking:
    """Return the exact ranking by popularity, without computing a score matrix.

    All users have the same item order, so an item's rank is its position in that order minus the number of the user's
    excluded items before it.

    Args:
        popularity: [M] score of each item.
        excluded: [N, M] items that are not recommended to each user.
        targets: [N, M'] held-out positives. Items beyond the first M are not eligible.
        users: [U] indices of the users to evaluate.
        k: Number of recommendations for each user.
    """
    num_items = len(popularity)
    targets = targets[users]
    excluded = excluded[users]
    order = np.argsort(-popularity, kind="stable")
    positions = np.append(np.argsort(order), np.full(targets.shape[1] - num_items, num_items))

    # Keys sort by (user, position). The sentinel keeps every search result in bounds.
    excluded_rows = excluded.tocoo().row
    excluded_keys = np.sort(encode_pairs(excluded_rows, positions[excluded.indices]))
    keys_with_sentinel = np.append(excluded_keys, np.iinfo(np.int64).max)

    target_rows = targets.tocoo().row
    target_keys = encode_pairs(target_rows, positions[targets.indices])
    insertion_points = np.searchsorted(keys_with_sentinel, target_keys)
    is_eligible = (keys_with_sentinel[insertion_points] != target_keys) & (targets.indices < num_items)
    num_excluded_before = insertion_points - excluded.indptr[target_rows]
    ranks = np.where(is_eligible, 1 + positions[targets.indices] - num_excluded_before, np.inf)

    # Recommendation j skips each excluded item that has at most j eligible items before it.
    eligible_before_keys = excluded_keys - (np.arange(excluded.nnz) - excluded.indptr[excluded_rows])
    slots = np.arange(k)
    slot_keys = encode_pairs(np.arange(len(users))[:, None], slots)
    num_skipped = np.searchsorted(eligible_before_keys, slot_keys, "right") - excluded.indptr[:-1, None]
    top_k_items = np.append(order, -1)[np.minimum(slots + num_skipped, num_items)]
    return Ranking(users, targets, ranks, top_k_items, num_items)


def score_pairs(ranker: Ranker, rows: Columns) -> np.ndarray:
    """Return the score or predicted rating of each (`user`, `item`) pair in `rows`."""
    row_count = len(rows["user"])
    if not row_count:
        return np.zeros(0, np.float32)
    # Rows are grouped by user, because some scorers score the full catalog for each user.
    pairs = {"user": rows["user"], "item": rows["item"], "index": np.arange(row_count)}
    group_size = choose_group_size(row_count, len(np.unique(rows["user"])), MAX_GROUP_ROWS)
    groups = group_rows(pairs, "user", pairs["index"], group_size)
    if ranker.scorer.scores_pairs_directly:
        num_batches = 1 + row_count // PAIRS_PER_BATCH
    else:
        num_batches = 1 + len(groups["user"]) * ranker.scores_per_user // SCORES_PER_BATCH
    batches = zip(np.array_split(groups["user"], num_batches), np.array_split(groups["item"], num_batches), strict=True)
    scores = np.empty(row_count, np.float32)
    scores[groups["index"]] = np.concatenate(
        [_score_pair_batch(ranker, tf.constant(users), tf.constant(items)) for users, items in batches]
    )
    return scores


def find_target_users(
    positives: scipy.sparse.csr_array, targets: scipy.sparse.csr_array
) -> tuple[np.ndarray, np.ndarray]:
    """Return the users who have a target: those with training `positives`, and the cold-start users."""
    is_known = np.diff(positives.indptr) > 0
    has_target = np.diff(targets.indptr) > 0
    return np.flatnonzero(has_target & is_known), np.flatnonzero(has_target & ~is_known)


def find_top_k_ranks(top_k_items: np.ndarray, rows: np.ndarray, items: np.ndarray) -> np.ndarray:
    """Return the 1-based rank of each `items[i]` in `top_k_items[rows[i]]`, or infinity if it is absent."""
    is_match = top_k_items[rows] == items[:, None]
    return np.where(is_match.any(1), is_match.argmax(1) + 1.0, np.inf)


@tf.function(autograph=False)
def _recommend_batch(ranker: Ranker, users: tf.Tensor, k: int) -> tuple[tf.Tensor, tf.Tensor]:
    scores = ranker.score_items(Query.from_users(users))
    return find_top_k(scores, k)[0], scores


@tf.function(autograph=False)
def _score_pair_batch(ranker: Ranker, users: tf.Tensor, items: tf.Tensor) -> tf.Tensor:
    return ranker.score_pairs(Query.from_users(users), items)


def _compute_exact_ranks(scores: tf.Tensor, rows: np.ndarray, items: np.ndarray) -> np.ndarray:
    pairs = np.pad(np.stack([rows, items], 1).astype(np.int32), [(0, -len(rows) % TARGETS_PER_CHUNK), (0, 0)])
    ranks = [_compute_chunk_ranks(scores, tf.constant(chunk)) for chunk in pairs.reshape(-1, TARGETS_PER_CHUNK, 2)]
    return np.concatenate(ranks)[: len(rows)].astype(np.float64)


@tf.function(autograph=False, jit_compile=True)
def _compute_chunk_ranks(scores: tf.Tensor, pairs: tf.Tensor) -> tf.Tensor:
    """Rank [T, 2] (row, item) pairs in [B, W] scores. XLA fuses the gather, so no row of scores is copied."""
    target_scores = tf.gather_nd(scores, pairs)
    row_scores = tf.gather(scores, pairs[:, 0])
    wins_tie = tf.range(scores.shape[1]) < pairs[:, 1:]
    is_ahead = tf.where(wins_tie, row_scores >= target_scores[:, None], row_scores > target_scores[:, None])
    return tf.where(target_scores > NO_SCORE, 1 + tf.reduce_sum(tf.cast(is_ahead, tf.float32), 1), np.inf)
