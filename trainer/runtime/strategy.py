"""Selects the `tf.distribute` strategy for the devices of one machine."""

import functools

import tensorflow as tf

from configs.errors import UserError


@functools.cache  # Two mirrored strategies in one process would reuse each other's collective keys.
def choose_strategy(name: str) -> tf.distribute.Strategy:
    """Return the strategy for `name`, a value of `train.strategy`, in a job that has no other workers."""
    if name == "multi_worker":
        raise UserError("train.strategy is multi_worker, but TF_CONFIG names no other worker. Set it on each of them.")
    gpus = tf.config.list_logical_devices("GPU")
    if name == "mirrored" or (name == "auto" and len(gpus) > 1):
        return tf.distribute.MirroredStrategy(gpus or tf.config.list_logical_devices("CPU"))
    return tf.distribute.get_strategy()
