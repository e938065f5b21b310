"""Releases a trained model's graphs, so that a search or a refit keeps one model in memory at a time."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

from tensorflow.python.framework.ops import gradient_registry


@contextmanager
def release_custom_gradients() -> Iterator[None]:
    """On exit, unregister the custom gradients that were traced in this context.

    Tracing a `tf.custom_gradient` adds it to a global registry, which keeps its graph and every captured variable
    alive. TensorFlow has no public API to remove an entry, so this uses the private one. `test_training.py` fails if
    an upgrade changes it or makes it unnecessary.
    """
    existing_names = set(gradient_registry.list())
    try:
        yield
    finally:
        for name in set(gradient_registry.list()) - existing_names:
            if name.startswith("CustomGradient-"):
                del gradient_registry._registry[name]
        gc.collect()
