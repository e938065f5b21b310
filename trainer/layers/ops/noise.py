"""Stateless dropout and noise, which are identical across replicas, resumed runs and compute policies."""

import math

import numpy as np
import scipy.special
import tensorflow as tf

BYTE_VALUES = 256


def sample_seed(rng: np.random.Generator) -> np.ndarray:
    """Sample the seed [2] that one step passes to `apply_dropout` and `sample_normal_noise`."""
    return rng.integers(1 << 30, size=2)


def apply_dropout(values: tf.Tensor, rate: float, seed: tf.Tensor | None, stream: int) -> tf.Tensor:
    """Apply inverted dropout, with a mask that depends only on `seed` and `stream`.

    Args:
        values: A tensor with a static shape.
        rate: Probability of dropping an entry, rounded to a multiple of 1/256.
        seed: [2] the step's seed. None disables dropout.
        stream: Distinguishes the masks that share one seed.
    """
    if seed is None or rate == 0:
        return values
    threshold = min(round(rate * BYTE_VALUES), BYTE_VALUES - 1)
    random_bytes = _sample_bytes(values.shape, seed + [0, stream])  # noqa: RUF005
    return values * (tf.cast(random_bytes >= threshold, values.dtype) * (BYTE_VALUES / (BYTE_VALUES - threshold)))


def sample_normal_noise(shape: tf.TensorShape, seed: tf.Tensor) -> tf.Tensor:
    """Sample from 256 equally likely quantiles of the standard normal distribution."""
    quantiles = scipy.special.ndtri((np.arange(BYTE_VALUES) + 0.5) / BYTE_VALUES).astype(np.float32)
    return tf.gather(quantiles, tf.cast(_sample_bytes(shape, seed), tf.int32))


def _sample_bytes(shape: tf.TensorShape, seed: tf.Tensor) -> tf.Tensor:
    # Random bytes cost a quarter of random floats and, unlike floats, are the same with and without XLA.
    byte_count = shape.num_elements()
    words = tf.random.stateless_uniform([math.ceil(byte_count / 4)], seed, None, None, tf.uint32)
    return tf.reshape(tf.reshape(tf.bitcast(words, tf.uint8), [-1])[:byte_count], shape)
