"""Products of a small sparse matrix, with one row for each query, and a large dense or sparse matrix."""

from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from serving.scoring.ops.csr_matrix import CsrMatrix
from serving.scoring.ops.indexing import count_valid, flatten_valid

CHUNK_ENTRIES = 1 << 23
DENSE_SPEEDUP = 16
"""The ratio of a dense matrix product's speed to a sparse one's, for each multiplication."""


class SparseBatch(NamedTuple):
    """A sparse matrix in coordinate format, with one row for each query and ascending `positions`."""

    positions: tf.Tensor
    columns: tf.Tensor
    values: tf.Tensor

    @classmethod
    def from_indices(cls, indices: tf.Tensor) -> SparseBatch:
        """Create the matrix that has a 1 for each valid entry of `indices` [B, L]."""
        positions, columns = flatten_valid(indices)
        return cls(positions, columns, tf.ones_like(columns, tf.float32))

    @classmethod
    def from_averaged_indices(cls, indices: tf.Tensor) -> SparseBatch:
        """Create the matrix that averages the valid entries of each row of `indices` [B, L]."""
        positions, columns = flatten_valid(indices)
        return cls(positions, columns, 1 / tf.gather(count_valid(indices), positions))

    @classmethod
    def from_sum(cls, batches: Sequence[SparseBatch]) -> SparseBatch:
        """Create the sum of `batches`, without merging entries that have the same coordinates."""
        positions, columns, values = (tf.concat(field, 0) for field in zip(*batches, strict=True))
        order = tf.math.top_k(-positions, tf.size(positions)).indices
        return cls(tf.gather(positions, order), tf.gather(columns, order), tf.gather(values, order))


def expand_rows(batch: SparseBatch, matrix: CsrMatrix) -> SparseBatch:
    """Return the sparse product `batch @ matrix`, without merging entries that have the same coordinates."""
    segment_indices, columns, values = matrix.gather_rows(batch.columns)
    values *= tf.gather(batch.values, segment_indices)
    return SparseBatch(tf.gather(batch.positions, segment_indices), columns, values)


def compute_sparse_product(batch: SparseBatch, matrix: CsrMatrix, batch_size: tf.Tensor, width: int) -> tf.Tensor:
    """Return `batch @ matrix` for a sparse `matrix`, as a dense [batch_size, width] tensor."""
    # Each entry expands to a row of `matrix`. Chunks bound the memory, and a deadline can cancel between them.
    chunk_indices = tf.cumsum(tf.cast(matrix.count_entries(batch.columns), tf.int64), exclusive=True) // CHUNK_ENTRIES

    def compute_chunk_product(chunk_index: tf.Tensor) -> tf.Tensor:
        entries = tf.where(chunk_indices == chunk_index)[:, 0]
        offsets = tf.searchsorted(tf.gather(batch.positions, entries), tf.range(batch_size + 1))
        return matrix.sum_rows(tf.gather(batch.columns, entries), tf.gather(batch.values, entries), offsets, width)

    first_chunk = tf.zeros([], tf.int64)
    last_chunk = tf.reduce_max(chunk_indices)
    _, product = tf.while_loop(
        lambda chunk_index, _: chunk_index < last_chunk,
        lambda chunk_index, total: (chunk_index + 1, total + compute_chunk_product(chunk_index + 1)),
        (first_chunk, compute_chunk_product(first_chunk)),
        parallel_iterations=1,
    )
    return product


def compute_dense_product(batch: SparseBatch, matrix: tf.Tensor, batch_size: tf.Tensor | int) -> tf.Tensor:
    """Return the [batch_size, width] product `batch @ matrix` for a dense `matrix`."""
    indices = tf.stack([batch.positions, batch.columns], 1)
    shape = tf.cast(tf.stack([batch_size, matrix.shape[0]]), tf.int64)
    product = tf.raw_ops.SparseTensorDenseMatMul(a_indices=indices, a_values=batch.values, a_shape=shape, b=matrix)
    return tf.reshape(product, [-1, matrix.shape[1]])


def compute_dense_product_adaptively(batch: SparseBatch, matrix: tf.Tensor, batch_size: tf.Tensor) -> tf.Tensor:
    """Return `compute_dense_product(...)`, densifying `batch` first if it has enough entries for that to be faster."""
    row_count = matrix.shape[0]

    def compute_densified_product() -> tf.Tensor:
        flat_indices = batch.positions * row_count + batch.columns
        densified = tf.math.unsorted_segment_sum(batch.values, flat_indices, batch_size * row_count)
        return tf.reshape(densified, [-1, row_count]) @ matrix

    is_dense = tf.size(batch.columns) // row_count > batch_size // DENSE_SPEEDUP
    return tf.cond(is_dense, compute_densified_product, lambda: compute_dense_product(batch, matrix, batch_size))
