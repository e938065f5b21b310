"""Encoding of a full catalog in bounded memory."""

import math
from collections.abc import Callable

import numpy as np
import tensorflow as tf


def map_batches(encode: Callable[[tf.Tensor], tf.Tensor], index_count: int, max_batch_size: int) -> tf.Tensor:
    """Apply `encode` to the indices `0 .. index_count - 1` in batches, and return [index_count, d].

    All batches have the same size, so `encode` is traced once.
    """
    batch_count = math.ceil(index_count / max_batch_size)
    batch_size = math.ceil(index_count / batch_count)
    batches = np.resize(np.arange(index_count, dtype=np.int32), (batch_count, batch_size))
    vectors = tf.map_fn(encode, batches, fn_output_signature=tf.float32, parallel_iterations=1)
    return tf.reshape(vectors, [-1, vectors.shape[-1]])[:index_count]
