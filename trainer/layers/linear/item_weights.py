"""Sparse item-to-item weights within a memory budget."""

import concurrent.futures
import os

import numpy as np
import scipy.sparse

from preprocessing.sparse import keep_top_entries

ENTRY_BYTES = 3 * 8
"""A column index and a value, and the copies that exporting makes of them."""
MAX_SPARSE_DENSITY = 0.25
BLOCKS_PER_BUDGET = 16
"""The blocks in progress hold about 1/16 of the budget before they are truncated."""


def compute_cooccurrence_weights(
    positives: scipy.sparse.csr_array,
    *,
    user_exponent: float = 0.7,
    power: float = 0.6,
    max_neighbors: int | None = None,
    memory_gb: float = 1.0,
) -> scipy.sparse.csr_array:
    """Compute W = (X^T X)^s elementwise, where X_ui = r_ui deg(u)^(-a) deg(i)^(a - 1).

    W is computed in blocks of rows, and each row is truncated to its largest entries.

    Args:
        positives: R [N, M].
        user_exponent: a.
        power: s.
        max_neighbors: The maximum number of entries in a row. None leaves the limit to `memory_gb`.
        memory_gb: The memory budget of the result.

    Returns:
        W [M, M].
    """
    num_items = positives.shape[1]
    user_scale = np.maximum(positives.sum(1), 1e-9) ** -user_exponent
    item_scale = np.maximum(positives.sum(0), 1e-9) ** (user_exponent - 1)
    normalized = (positives * user_scale[:, None] * item_scale).tocsr().astype(np.float32)
    transposed = normalized.T.tocsr()
    entry_budget = memory_gb * 1e9 / ENTRY_BYTES
    thread_count = os.cpu_count() or 1

    # Row i of W has at most as many entries as the users of item i have positives.
    max_row_lengths = np.minimum((transposed > 0) @ np.diff(positives.indptr).astype(np.int64), num_items)
    neighbor_count = min(_find_row_limit(max_row_lengths, entry_budget), max_neighbors or num_items)
    block_entries = max(entry_budget / BLOCKS_PER_BUDGET / thread_count, 1)
    offsets = np.flatnonzero(np.diff(np.cumsum(max_row_lengths) // block_entries, prepend=-1))

    def compute_block(start: int, stop: int) -> scipy.sparse.csr_array:
        return keep_top_entries(transposed[start:stop] @ normalized, neighbor_count).power(power)

    with concurrent.futures.ThreadPoolExecutor(thread_count) as pool:
        return scipy.sparse.vstack(list(pool.map(compute_block, offsets, [*offsets[1:], num_items])), "csr")


def densify_weights(weights: scipy.sparse.csr_array) -> scipy.sparse.csr_array | np.ndarray:
    """Convert `weights` to a dense array if their density exceeds `MAX_SPARSE_DENSITY`."""
    is_dense = weights.nnz > MAX_SPARSE_DENSITY * np.prod(weights.shape, dtype=float)
    return weights.toarray() if is_dense else weights


def _find_row_limit(row_lengths: np.ndarray, entry_budget: float) -> int:
    """Find the largest limit on `row_lengths` at which the rows have at most `entry_budget` entries in total."""
    longer_row_counts = len(row_lengths) - np.cumsum(np.bincount(row_lengths))
    limit = np.searchsorted(np.cumsum(longer_row_counts), entry_budget, "right")
    return max(1, int(min(limit, row_lengths.max())))
