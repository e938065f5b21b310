"""The scratch files that carry rows between the steps of a Beam pipeline.

Only paths and small summaries pass through Beam's shuffles, because local runners hold those in memory. This module
never creates the scratch directory, so a worker that outlives a failed run cannot recreate it.
"""

import dataclasses
import pickle
import posixpath
import uuid
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import pyarrow as pa
import tensorflow as tf

from configs.errors import UserError
from preprocessing.storage.atomic_files import read_text, replace_atomically

ERROR_FILE = "error.txt"


@dataclasses.dataclass(frozen=True, slots=True)
class SpilledBatch:
    """The location of one Arrow batch in a scratch file."""

    path: str
    offset: int
    num_bytes: int

    def read_batch(self) -> pa.RecordBatch:
        with tf.io.gfile.GFile(self.path, "rb") as file:
            file.seek(self.offset)
            return pa.ipc.open_stream(file.read(self.num_bytes)).read_next_batch()


@dataclasses.dataclass(frozen=True)
class Workspace:
    """The directories of one pipeline run. Each output file appears atomically."""

    scratch_directory: str
    output_directory: str

    def spill_batches(self, batches: Iterable[pa.RecordBatch]) -> list[SpilledBatch]:
        """Write `batches` to one scratch file, and return their locations."""
        path = self._create_scratch_path()
        offset = 0
        spilled_batches = []
        with tf.io.gfile.GFile(path, "wb") as file:
            for batch in batches:
                sink = pa.BufferOutputStream()
                with pa.ipc.new_stream(sink, batch.schema) as writer:
                    writer.write_batch(batch)
                content = sink.getvalue().to_pybytes()
                file.write(content)
                spilled_batches.append(SpilledBatch(path, offset, len(content)))
                offset += len(content)
        return spilled_batches

    def save_object(self, value: object) -> str:
        """Pickle `value` to a scratch file, and return the path for `load_object`."""
        path = self._create_scratch_path()
        with tf.io.gfile.GFile(path, "wb") as file:
            file.write(pickle.dumps(value))
        return path

    def write_records(self, records: Iterable[tuple[str, bytes]]) -> dict[str, int]:
        """Write (file name, record) pairs to TFRecord output files, and return each file's size in bytes."""
        writers: dict[str, tf.io.TFRecordWriter] = {}
        with ExitStack() as stack:
            for name, record in records:
                if name not in writers:
                    path = stack.enter_context(self._open_output(name))
                    writers[name] = stack.enter_context(tf.io.TFRecordWriter(path))
                writers[name].write(record)
        return self._get_sizes(writers)

    def write_text(self, name: str, text: str) -> dict[str, int]:
        """Write the output file `name`, and return its size in bytes, keyed by `name`."""
        with self._open_output(name) as path, tf.io.gfile.GFile(path, "wb") as file:
            file.write(text.encode())
        return self._get_sizes([name])

    @contextmanager
    def record_user_errors(self) -> Iterator[None]:
        """Save the message of a `UserError` for `read_user_error`, since some runners propagate only a traceback."""
        try:
            yield
        except UserError as error:
            self.write_text(ERROR_FILE, str(error))
            raise

    def read_user_error(self) -> UserError | None:
        """Return the error that a worker recorded, if any."""
        message = read_text(posixpath.join(self.output_directory, ERROR_FILE))
        return UserError(message) if message else None

    def _open_output(self, name: str) -> AbstractContextManager[str]:
        # A runner may execute a step twice concurrently, so each attempt has its own temporary file.
        return replace_atomically(posixpath.join(self.output_directory, name), self._create_scratch_path())

    def _get_sizes(self, names: Iterable[str]) -> dict[str, int]:
        return {name: tf.io.gfile.stat(posixpath.join(self.output_directory, name)).length for name in names}

    def _create_scratch_path(self) -> str:
        return posixpath.join(self.scratch_directory, uuid.uuid4().hex)


def load_object(path: str) -> Any:
    """Read an object that `Workspace.save_object` wrote."""
    with tf.io.gfile.GFile(path, "rb") as file:
        return pickle.loads(file.read())
