"""Host-side sampling and grouping of training examples."""

import math
from collections.abc import Callable

import numpy as np
import scipy.sparse

from preprocessing.columns import Columns, compute_run_positions, count_rows, encode_pairs, mark_run_starts, select_rows

MAX_REJECTION_ROUNDS = 50


def sample_excluding(sample: Callable[[int], np.ndarray], anchors: np.ndarray, excluded_keys: np.ndarray) -> np.ndarray:
    """Sample one value for each anchor by rejection.

    The number of rounds is bounded, because an anchor may exclude every value. Its last sample is then kept.

    Args:
        sample: Returns the requested number of random values.
        anchors: [B] indices, such as users.
        excluded_keys: The sorted `encode_pairs(anchor, value)` of the pairs to reject.
    """
    values = np.zeros(len(anchors), np.int32)
    pending = np.arange(len(anchors))
    for _ in range(MAX_REJECTION_ROUNDS):
        values[pending] = sample(len(pending))
        keys = encode_pairs(anchors[pending], values[pending])
        positions = np.minimum(np.searchsorted(excluded_keys, keys), len(excluded_keys) - 1)
        pending = pending[excluded_keys[positions] == keys]
        if not len(pending):
            break
    return values


def sample_indices(rng: np.random.Generator, population_size: int, max_count: int) -> np.ndarray:
    """Sample `max_count` indices without replacement, or return all indices if there are no more than that."""
    if max_count >= population_size:
        return np.arange(population_size, dtype=np.int32)
    return rng.choice(population_size, max_count, replace=False).astype(np.int32)


def sample_negatives(
    rng: np.random.Generator, users: np.ndarray, items: np.ndarray, pool: int | np.ndarray, negative_count: int
) -> np.ndarray:
    """Sample uniform negative items for each positive pair.

    Args:
        rng: The source of randomness.
        users: [E] the users of the positive pairs, which are sorted by user and item.
        items: [E] their items. None of a user's items is sampled for that user.
        pool: The items to sample from, or their count.
        negative_count: K, the number of negatives for each pair.

    Returns:
        [E, K] item indices.
    """
    anchors = users.repeat(negative_count)
    negatives = sample_excluding(lambda count: rng.choice(pool, count), anchors, encode_pairs(users, items))
    return negatives.reshape(-1, negative_count)


class WeightedSampler:
    """Samples indices, with replacement, with probabilities proportional to `weights`."""

    def __init__(self, weights: np.ndarray) -> None:
        self._cumulative_weights = np.cumsum(weights, dtype=np.float64)

    def __call__(self, rng: np.random.Generator, count: int) -> np.ndarray:
        points = rng.uniform(0, self._cumulative_weights[-1], count)
        return np.searchsorted(self._cumulative_weights, points, "right").astype(np.int32)


def sample_columns(
    rng: np.random.Generator, matrix: scipy.sparse.csr_array, rows: np.ndarray, count: int
) -> np.ndarray:
    """Sample `count` columns for each of `rows` [B], with probabilities proportional to the entries of `matrix`.

    Returns:
        [B, count] column indices, which are -1 for an empty row.
    """
    cumulative = np.append(0, np.cumsum(matrix.data, dtype=np.float64))
    start = matrix.indptr[rows, None]
    stop = matrix.indptr[rows + 1, None]
    points = cumulative[start] + rng.random((len(rows), count)) * (cumulative[stop] - cumulative[start])
    entries = np.clip(np.searchsorted(cumulative, points, "right") - 1, start, stop - 1)
    return np.where(stop > start, np.append(matrix.indices, -1)[entries], -1).astype(np.int32)


def choose_group_size(row_count: int, key_count: int, max_size: int) -> int:
    """Choose a size for `group_rows`: half the mean number of rows per key, which needs little padding."""
    return min(math.ceil(row_count / key_count / 2), max_size)


def group_rows(rows: Columns, key: str, sort_values: np.ndarray, group_size: int) -> Columns:
    """Split the rows that share a value of the column `key` into padded groups.

    Args:
        rows: Columns of equal length.
        key: The name of the column to group by.
        sort_values: Orders the rows that share a key.
        group_size: G, the number of rows in a group.

    Returns:
        The column `key` as [groups], and the others as [groups, G]. The added column `weight` is 0 for padding and
        sums to 1 over an average group.
    """
    rows = select_rows(rows, np.argsort(encode_pairs(rows[key], sort_values)))
    offsets = np.flatnonzero(compute_run_positions(mark_run_starts(rows[key])) % group_size == 0)
    lengths = np.diff(offsets, append=count_rows(rows))[:, None]
    positions = np.arange(group_size)
    groups = select_rows(rows, offsets[:, None] + np.minimum(positions, lengths - 1))
    weights = ((positions < lengths) / lengths.mean()).astype(np.float32)
    return groups | {key: rows[key][offsets], "weight": weights}
