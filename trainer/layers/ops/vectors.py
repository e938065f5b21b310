"""Operations on batches of vectors."""

from collections.abc import Callable

import tensorflow as tf

MASKED_LOGIT = -1e9


def compute_dots(left: tf.Tensor, right: tf.Tensor) -> tf.Tensor:
    """Compute dot products over the last axis."""
    return tf.reduce_sum(left * right, -1)


def normalize_vectors(vectors: tf.Tensor) -> tf.Tensor:
    """Scale the last axis to unit length."""
    return tf.math.l2_normalize(vectors, -1)


def map_rows(function: Callable[..., tf.Tensor], indices: tf.Tensor, *tables: tf.Tensor) -> tf.Tensor:
    """Apply a row-wise `function` to the rows `indices` [B] of `tables`.

    If the tables have no more than B rows, it is cheaper to apply `function` to all of them and gather the results.
    """
    if tables[0].shape[0] <= indices.shape[0]:
        return tf.gather(function(*tables), indices)
    return function(*(tf.gather(table, indices) for table in tables))


def compute_masked_softmax(logits: tf.Tensor, mask: tf.Tensor) -> tf.Tensor:
    """Compute a softmax over the entries of the last axis where `mask` is true. All other weights are 0."""
    return tf.nn.softmax(tf.where(mask, logits, MASKED_LOGIT)) * tf.cast(mask, tf.float32)
