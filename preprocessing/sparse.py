"""Operations on sparse matrices that SciPy lacks."""

import numpy as np
import scipy.sparse


def count_pairs(rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]) -> scipy.sparse.csr_array:
    """Return the matrix that counts the occurrences of each (row, column) pair."""
    return scipy.sparse.csr_array((np.ones(len(rows), np.float32), (rows, columns)), shape)


def keep_top_entries(weights: scipy.sparse.csr_array, count: int) -> scipy.sparse.csr_array:
    """Keep the `count` entries of greatest magnitude in each row."""
    lengths = np.diff(weights.indptr)
    if lengths.max(initial=0) <= count:
        return weights
    rows = np.repeat(np.arange(len(lengths)), lengths)
    # Positive floats sort like their bit patterns, so one integer sort orders by row and then by magnitude.
    order = np.argsort((rows << 32) - np.abs(weights.data).view(np.int32))
    kept = np.sort(order[np.arange(len(order)) - weights.indptr[rows] < count])
    offsets = np.append(0, np.minimum(lengths, count).cumsum()).astype(weights.indptr.dtype)
    return scipy.sparse.csr_array((weights.data[kept], weights.indices[kept], offsets), weights.shape)
