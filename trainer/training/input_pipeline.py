"""The `tf.data` pipeline that prepares a phase's next batches while the current step runs."""

import itertools
import queue
import weakref
from collections.abc import Generator, Iterator
from typing import Any

import tensorflow as tf

PREFETCH_BATCH_COUNT = 2


class InputPipeline:
    """Prefetches batches, which are nests of arrays with a fixed structure and fixed dtypes, on a background thread.

    Batches come from a NumPy generator in order and on one thread, so training is deterministic, and a checkpoint needs
    only the generator's initial state and a step count. Creating a `tf.data` iterator takes about 15 ms, as long as an
    epoch on a small dataset, so one iterator serves all epochs.
    """

    def __init__(self) -> None:
        self._stream: _BatchStream | None = None

    def prefetch_batches[T](self, batches: Iterator[T], batch_count: int) -> Generator[T]:
        """Yield the next `batch_count` of `batches` as tensors. No later batch is requested from `batches`.

        An exception from `batches` propagates with its original type.
        """
        if not batch_count:
            return
        if self._stream is None:
            example = next(batches)
            batches = itertools.chain([example], batches)
            self._stream = _BatchStream(example)
            # A blocked producer thread would hang the iterator's destructor, even at interpreter exit.
            self._close_stream = weakref.finalize(self, self._stream.close)
        stream = self._stream
        stream.submit_batches(itertools.islice(batches, batch_count))
        try:
            for _ in range(batch_count):
                yield stream.read_batch()
        except BaseException:  # Includes GeneratorExit: unread batches must not reach the next epoch.
            self.close()
            raise

    def close(self) -> None:
        """Stop the background thread. A later call of `prefetch_batches` starts a new one."""
        if self._stream is not None:
            self._stream = None
            self._close_stream()


class _BatchStream:
    """A `tf.data` iterator over the concatenation of the submitted batches."""

    def __init__(self, example: Any) -> None:
        self._structure = tf.nest.map_structure(lambda _: None, example)
        self._producer = _BatchProducer()
        # Elements are flat tuples, because `tf.data` would stack a list of arrays into one tensor.
        signature = tuple(tf.TensorSpec(None, tf.as_dtype(leaf.dtype)) for leaf in tf.nest.flatten(example))
        options = tf.data.Options()
        options.autotune.enabled = False
        options.threading.private_threadpool_size = 1  # The producer blocks, and must not occupy an inter-op thread.
        dataset = tf.data.Dataset.from_generator(self._producer.generate_batches, output_signature=signature)
        self._iterator = iter(dataset.prefetch(PREFETCH_BATCH_COUNT).with_options(options))

    def submit_batches(self, batches: Iterator[Any]) -> None:
        self._producer.sources.put(batches)

    def read_batch(self) -> Any:
        leaves = next(self._iterator, None)
        if leaves is None:
            error, self._producer.error = self._producer.error, None
            raise error or RuntimeError("The input pipeline was closed before its last batch.")
        return tf.nest.pack_sequence_as(self._structure, leaves)

    def close(self) -> None:
        self._producer.is_closed = True
        self._producer.sources.put(None)
        for _ in self._iterator:  # Wait until the producer has returned.
            pass


class _BatchProducer:
    """The state of the background thread. It is separate because TensorFlow never releases a dataset's generator."""

    def __init__(self) -> None:
        self.sources: queue.SimpleQueue[Iterator[Any] | None] = queue.SimpleQueue()
        self.is_closed = False
        self.error: Exception | None = None

    def generate_batches(self) -> Iterator[tuple[Any, ...]]:
        try:
            for batch in itertools.chain.from_iterable(iter(self.sources.get, None)):
                if self.is_closed:
                    return
                yield tuple(tf.nest.flatten(batch))
        except Exception as error:  # TensorFlow would convert it to an `UnknownError`.
            self.error = error
