"""Operations on batches of indices in which -1 marks an empty slot or an unknown ID."""

from collections.abc import Callable

import tensorflow as tf


def gather_flags(flags: tf.Tensor, indices: tf.Tensor) -> tf.Tensor:
    """Return `flags[indices]`, with false for index -1."""
    return (indices >= 0) & tf.gather(flags, tf.maximum(indices, 0))


def count_valid(indices: tf.Tensor) -> tf.Tensor:
    """Return the float32 number [B] of valid indices in each row of `indices` [B, L]."""
    return tf.reduce_sum(tf.cast(indices >= 0, tf.float32), 1)


def flatten_valid(indices: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Return the batch positions and the values of the valid entries of `indices` [B, L], in row-major order."""
    coordinates = tf.where(indices >= 0)
    return tf.cast(coordinates[:, 0], tf.int32), tf.gather_nd(indices, coordinates)


def mask_duplicates(indices: tf.Tensor) -> tf.Tensor:
    """Replace all but the last occurrence of each value in a row of `indices` [B, L] with -1."""
    length = tf.shape(indices)[1]
    # TopKV2 is the only sort among the allowed ops. It is stable, so the padding column stays last.
    values, order = tf.math.top_k(tf.pad(indices, [(0, 0), (0, 1)], constant_values=-1), length + 1)
    distinct = tf.where(values[:, :-1] != values[:, 1:], values[:, :-1], -1)
    inverse_order = tf.math.top_k(-order[:, :-1], length).indices
    return tf.gather(distinct, inverse_order, batch_dims=1)


def select_where(mask: tf.Tensor, *tensors: tf.Tensor) -> list[tf.Tensor]:
    """Return the entries of each tensor where `mask`, of the same shape, is true. `tf.boolean_mask` needs more ops."""
    coordinates = tf.where(mask)
    return [tf.gather_nd(tensor, coordinates) for tensor in tensors]


def map_tensors[T](function: Callable[[tf.Tensor], tf.Tensor], structure: T) -> T:
    """Apply `function` to each leaf of a nest that is not None."""
    return tf.nest.map_structure(lambda leaf: None if leaf is None else function(leaf), structure)
