"""A sparse matrix whose rows can be gathered with core ops."""

from typing import NamedTuple

import numpy as np
import scipy.sparse
import tensorflow as tf


class CsrMatrix(NamedTuple):
    """Compressed sparse rows. Row `r` is the slice `offsets[r]:offsets[r + 1]` of `columns` and `values`."""

    offsets: tf.Tensor
    columns: tf.Tensor
    values: tf.Tensor

    @classmethod
    def from_scipy(cls, matrix: scipy.sparse.sparray) -> CsrMatrix:
        matrix = matrix.tocsr()
        return cls(
            tf.constant(matrix.indptr, tf.int32),
            tf.constant(matrix.indices, tf.int32),
            tf.constant(matrix.data.astype(np.float32, copy=False)),
        )

    def gather_rows(self, rows: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """Return the entries of `rows` [B] as three vectors: position in `rows`, column and value."""
        splits, columns = self._gather_ragged(self.columns, rows)
        _, values = self._gather_ragged(self.values, rows)
        return _compute_segment_indices(splits), columns, values

    def sum_rows(self, rows: tf.Tensor, weights: tf.Tensor, segment_offsets: tf.Tensor, width: int) -> tf.Tensor:
        """Compute dense weighted sums of rows.

        Args:
            rows: [B] row indices.
            weights: [B] the weight of each row.
            segment_offsets: [G + 1]. Sum `g` covers the slice `segment_offsets[g]:segment_offsets[g + 1]` of `rows`.
            width: The number of columns of the result.

        Returns:
            [G, width] sums.
        """
        splits, columns = self._gather_ragged(self.columns, rows)
        _, values = self._gather_ragged(self.values, rows)
        weighted_values = tf.cond(  # Weights are usually all 1, and applying them would double the cost.
            tf.reduce_all(weights == 1),
            lambda: values,
            lambda: values * tf.gather(weights, _compute_segment_indices(splits)),
        )
        splits = tf.cast(tf.gather(splits, segment_offsets), tf.int64)
        sums = tf.raw_ops.RaggedBincount(splits=splits, values=columns, size=width, weights=weighted_values)
        return tf.reshape(sums, [-1, width])

    def get_row(self, row: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Return the columns and values of one row."""
        entries = self.get_entry_range(row)
        return tf.gather(self.columns, entries), tf.gather(self.values, entries)

    def get_entry_range(self, row: tf.Tensor) -> tf.Tensor:
        """Return the indices of one row's entries in `columns` and `values`."""
        return tf.range(tf.gather(self.offsets, row), tf.gather(self.offsets, row + 1))

    def gather_column(self, rows: tf.Tensor, column: tf.Tensor) -> tf.Tensor:
        """Return the [B] values of `rows` [B] in one column."""
        positions, columns, values = self.gather_rows(rows)
        return tf.math.unsorted_segment_sum(tf.where(columns == column, values, 0.0), positions, tf.size(rows))

    def has_entries(self, rows: tf.Tensor, columns: tf.Tensor) -> tf.Tensor:
        """Return [B, L] whether each of `rows` [B] has an entry in its `columns` [B, L]. Rows must be sorted."""
        positions, stored_columns, _ = self.gather_rows(rows)
        stored_keys = tf.pad(_encode_keys(positions, stored_columns), [(0, 1)], constant_values=tf.int64.max)
        keys = _encode_keys(tf.range(tf.size(rows))[:, None], columns)
        indices = tf.searchsorted(stored_keys, tf.reshape(keys, [-1]))
        return tf.gather(stored_keys, tf.reshape(indices, tf.shape(keys))) == keys

    def count_entries(self, rows: tf.Tensor) -> tf.Tensor:
        return tf.gather(self.offsets, rows + 1) - tf.gather(self.offsets, rows)

    def _gather_ragged(self, flat_values: tf.Tensor, rows: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Return row splits and entries. `tf.RaggedTensor` adds dozens of ops, which slow tracing and loading."""
        (splits,), entries = tf.raw_ops.RaggedGather(
            params_nested_splits=[self.offsets], params_dense_values=flat_values, indices=rows, OUTPUT_RAGGED_RANK=1
        )
        return splits, entries


def _encode_keys(positions: tf.Tensor, columns: tf.Tensor) -> tf.Tensor:
    return tf.cast(positions, tf.int64) * (1 << 32) + tf.cast(columns, tf.int64)


def _compute_segment_indices(splits: tf.Tensor) -> tf.Tensor:
    """Return the segment index of each entry.

    `tf.repeat` would pad every segment to the longest. Here each segment is a range with its index in the high bits.
    """
    lengths = tf.cast(splits[1:] - splits[:-1], tf.int64)
    bases = tf.range(tf.size(lengths, tf.int64)) * (1 << 32)
    ranges = tf.raw_ops.RaggedRange(starts=bases, limits=bases + lengths, deltas=tf.constant(1, tf.int64))[1]
    return tf.cast(tf.bitwise.right_shift(ranges, 32), tf.int32)
