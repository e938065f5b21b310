"""Caches of the features that are derived from training data: on disk for Beam's output, and in memory otherwise."""

import dataclasses
import functools
import hashlib
import posixpath
import weakref
from collections.abc import Buffer, Callable, Hashable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Concatenate

import apache_beam as beam
import numpy as np
import tensorflow as tf

from preprocessing.dataset.manifest import FEATURE_CACHE_DIRECTORY
from preprocessing.dataset.reader import Dataset
from preprocessing.dataset.training_data import TrainingData
from preprocessing.runners.options import open_pipeline
from preprocessing.storage.locking import acquire_lock
from preprocessing.storage.scratch_files import Workspace, load_object

BLOCK_SIZE = 1 << 13
"""The number of users or items per file of `FeatureCache.sample_array`."""


def cache_per_data[**P, T](
    function: Callable[Concatenate[TrainingData, P], T],
) -> Callable[Concatenate[TrainingData, P], T]:
    """Memoize a function of a `TrainingData` and hashable arguments, so that the trials of a search share its results.

    A result is freed with its `TrainingData`, and therefore must not hold a reference to it.
    """
    results_by_data: weakref.WeakKeyDictionary[TrainingData, dict[Hashable, T]] = weakref.WeakKeyDictionary()

    @functools.wraps(function)
    def get_result(data: TrainingData, /, *args: P.args, **kwargs: P.kwargs) -> T:
        results = results_by_data.setdefault(data, {})
        key = args, frozenset(kwargs.items())
        if key not in results:
            results[key] = function(data, *args, **kwargs)
        return results[key]

    return get_result


@dataclasses.dataclass(frozen=True)
class FeatureCache:
    """A dataset's on-disk cache of Beam-built features, such as ripple sets, random walks and subgraphs.

    Features depend on the model's settings and on the split, so each entry is built on first use. It is keyed by a
    digest of all its inputs, so a model never receives features that were computed from held-out rows.
    """

    directory: str
    beam_options: tuple[str, ...] = ()

    @classmethod
    def from_dataset(cls, dataset: Dataset) -> FeatureCache:
        return cls(posixpath.join(dataset.directory, FEATURE_CACHE_DIRECTORY), dataset.beam_options)

    def ensure_entry(
        self,
        name: str,
        inputs: Iterable[Buffer],
        file_names: Sequence[str],
        write_files: Callable[[Workspace, list[str]], None],
    ) -> str:
        """Build a cache entry unless it is complete, and return its directory.

        Args:
            name: The prefix of the directory's name.
            inputs: Everything that the entry depends on. Their digest is the rest of the directory's name.
            file_names: The files of a complete entry.
            write_files: Called under the entry's lock with a workspace and the names of the missing files.
        """
        digest = hashlib.sha256()
        for buffer in inputs:
            digest.update(buffer)
        directory = posixpath.join(self.directory, f"{name}-{digest.hexdigest()[:16]}")
        if not _list_missing_files(directory, file_names):
            return directory
        with acquire_lock(posixpath.join(directory, "lock"), wait=True):  # Jobs and workers may share a dataset.
            workspace = Workspace(posixpath.join(directory, "scratch"), directory)
            tf.io.gfile.makedirs(workspace.scratch_directory)
            try:
                if missing_names := _list_missing_files(directory, file_names):
                    write_files(workspace, missing_names)
            finally:
                tf.io.gfile.rmtree(workspace.scratch_directory)
        return directory

    def open_pipeline(self, elements: Sequence, workspace: Workspace) -> AbstractContextManager[beam.PCollection]:
        """Open a Beam pipeline over `elements`, which runs on exit and may write to `workspace`."""
        return open_pipeline(elements, self.beam_options, [workspace.output_directory])

    def sample_array(
        self, name: str, sample_block: Callable[..., np.ndarray], num_rows: int, seed: int, *inputs: np.ndarray | int
    ) -> np.ndarray:
        """Return a cached int32 array of random samples, with one row per user or item.

        Args:
            name: The prefix of the entry's directory name.
            sample_block: `sample_block(rng, indices, *inputs)` returns the rows for consecutive `indices`.
            num_rows: The number of users or items.
            seed: Seeds each block's generator, together with the block's first index.
            *inputs: The other arguments of `sample_block`.
        """
        blocks = {
            f"{start:09d}.tfrecord": range(start, min(start + BLOCK_SIZE, num_rows))
            for start in range(0, num_rows, BLOCK_SIZE)
        }

        def write_blocks(workspace: Workspace, file_names: list[str]) -> None:
            # The inputs are passed by file, because runners limit the size of a serialized pipeline.
            sampler_path = workspace.save_object((sample_block, seed, inputs))
            missing_blocks = [(file_name, blocks[file_name]) for file_name in file_names]
            with self.open_pipeline(missing_blocks, workspace) as elements:
                _ = elements | "Sample" >> beam.ParDo(_SampleBlock(workspace, sampler_path))

        arrays = map(np.ascontiguousarray, (num_rows, seed, *inputs))
        buffers = (f"{array.dtype} {array.shape}".encode() + array.tobytes() for array in arrays)
        directory = self.ensure_entry(name, buffers, list(blocks), write_blocks)
        records = tf.data.TFRecordDataset([posixpath.join(directory, file_name) for file_name in blocks])
        return np.concatenate([tf.io.parse_tensor(record, tf.int32) for record in records])


class _SampleBlock(beam.DoFn):
    def __init__(self, workspace: Workspace, sampler_path: str) -> None:
        self._workspace = workspace
        self._sampler_path = sampler_path
        self._sampler: tuple | None = None

    def process(self, block: tuple[str, range]) -> None:
        self._sampler = self._sampler or load_object(self._sampler_path)
        sample_block, seed, inputs = self._sampler
        file_name, indices = block
        rng = np.random.default_rng([seed, indices.start])
        samples = sample_block(rng, np.arange(indices.start, indices.stop), *inputs)
        self._workspace.write_records([(file_name, tf.io.serialize_tensor(samples.astype(np.int32)).numpy())])


def _list_missing_files(directory: str, file_names: Sequence[str]) -> list[str]:
    return [name for name in file_names if not tf.io.gfile.exists(posixpath.join(directory, name))]
