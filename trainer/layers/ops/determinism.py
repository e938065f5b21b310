"""Deterministic floating-point summation on a CPU."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import tensorflow as tf
from tensorflow.python.framework import op_callbacks


@contextmanager
def pin_summation_order() -> Iterator[None]:
    """Make the float sums of a `tf.function` that is traced and called in this context deterministic on a CPU.

    The CPU kernel of AddN moves the first input whose buffer it can reuse to index 0. Whether a buffer is reusable
    depends on which other ops have finished, so with 3 or more inputs the rounding depends on thread scheduling.
    AddN has two sources: tracing (gradient aggregation and `tf.add_n`), where it is replaced with binary additions,
    and Grappler's arithmetic optimizer, which would merge those again and is disabled. Ops still run in parallel.

    Not reentrant. With a GPU it does nothing, because GPU segment sums are nondeterministic in any case.
    """
    if tf.config.list_logical_devices("GPU"):
        yield
        return
    previous = tf.config.optimizer.get_experimental_options().get("arithmetic_optimization")
    tf.config.optimizer.set_experimental_options({"arithmetic_optimization": False})
    op_callbacks.add_op_callback(_expand_add_n)
    try:
        yield
    finally:
        op_callbacks.remove_op_callback(_expand_add_n)
        tf.config.optimizer.set_experimental_options({"arithmetic_optimization": previous})


def _expand_add_n(
    op_type: str | bytes, inputs: Sequence[tf.Tensor], *_: object, graph: tf.Graph | None = None, **__: object
) -> list[tf.Tensor] | None:
    """Return the outputs that replace a traced AddN, or None to keep the op. `graph` is None for eager ops."""
    if graph is None or tf.compat.as_str(op_type) != "AddN" or len(inputs) < 3 or not inputs[0].dtype.is_floating:
        return None
    return [functools.reduce(tf.add, inputs)]
