"""External sorting of one table's rows in one bucket, which a hot user or item can make too large for memory."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa

from preprocessing.columns import Columns, concatenate_rows, count_rows, find_run_bounds, select_rows
from preprocessing.storage.scratch_files import SpilledBatch, Workspace

CHUNK_BYTES = 1 << 25
MAX_MERGED_CHUNKS = 3
"""A partition of at most this many times `CHUNK_BYTES` is read as one chunk. Only a hot key makes a bucket larger."""
SAMPLES_PER_CHUNK = 64

SortKey = Callable[[Columns], Sequence[np.ndarray]]
"""Returns integer columns to sort by, the most significant first."""


@dataclasses.dataclass(frozen=True)
class SpilledPartition:
    """A re-iterable sequence of chunks of rows, each of which is in memory or in scratch files."""

    workspace: Workspace
    chunks: Sequence[Columns | Sequence[SpilledBatch]]

    @classmethod
    def from_batches(cls, workspace: Workspace, batches: Sequence[SpilledBatch]) -> SpilledPartition:
        """Group consecutive `batches` into chunks of about `CHUNK_BYTES`."""
        cumulative_bytes = np.cumsum([batch.num_bytes for batch in batches])
        if cumulative_bytes[-1] <= MAX_MERGED_CHUNKS * CHUNK_BYTES:
            return cls(workspace, [batches])
        return cls(workspace, [batches[start:stop] for start, stop in find_run_bounds(cumulative_bytes // CHUNK_BYTES)])

    def __len__(self) -> int:
        return len(self.chunks)

    def __iter__(self) -> Iterator[Columns]:
        for chunk in self.chunks:
            yield dict(chunk) if isinstance(chunk, dict) else read_spilled_rows(chunk)

    def replace_chunks(self, chunks: Iterable[Columns]) -> SpilledPartition:
        """Return a partition of `chunks` in the same workspace. The first stays in memory, and the rest are spilled."""
        chunks = iter(chunks)
        first_chunk = next(chunks)
        spilled_chunks = [self.workspace.spill_batches([pa.record_batch(rows)]) for rows in chunks]
        return SpilledPartition(self.workspace, [first_chunk, *spilled_chunks])


def read_spilled_rows(spilled_batches: Iterable[SpilledBatch]) -> Columns:
    """Read and concatenate one or more spilled batches."""
    batches = (spilled.read_batch() for spilled in spilled_batches)
    return concatenate_rows({name: np.asarray(batch[name]) for name in batch.schema.names} for batch in batches)


def spill_by_label(workspace: Workspace, rows: Columns, labels: np.ndarray, num_labels: int) -> dict[int, SpilledBatch]:
    """Spill one batch for each label that occurs, preserving the order of its rows."""
    order = np.argsort(labels.astype(np.min_scalar_type(num_labels)), kind="stable")  # Small types use radix sort.
    batch = pa.record_batch(select_rows(rows, order))
    counts = np.bincount(labels, minlength=num_labels)
    offsets = counts.cumsum() - counts
    used_labels = np.flatnonzero(counts).tolist()
    spilled_batches = workspace.spill_batches(batch.slice(offsets[label], counts[label]) for label in used_labels)
    return dict(zip(used_labels, spilled_batches, strict=True))


def partition_by_range(key: SortKey, *partitions: SpilledPartition) -> Sequence[SpilledPartition]:
    """Redistribute each partition's rows into chunks that cover the same ascending ranges of `key`.

    Corresponding chunks fit in memory together. Rows with equal keys are in one chunk, in their original order.
    """
    if all(len(partition) == 1 for partition in partitions):
        return partitions
    boundaries = _sample_boundaries(key, itertools.chain(*partitions))
    return [_split_at_boundaries(key, partition, boundaries) for partition in partitions]


def pack_sort_keys(columns: Sequence[np.ndarray]) -> np.ndarray:
    """Pack integer columns into one byte string per row, which sorts in the same lexicographic order."""
    packed = np.empty((len(columns[0]), len(columns)), ">u8")
    for index, column in enumerate(columns):
        sign_bit = np.uint64(1 << 63 if column.dtype.kind == "i" else 0)
        packed[:, index] = column.astype(np.uint64) ^ sign_bit
    return packed.view(f"S{8 * len(columns)}").ravel()


def _sample_boundaries(key: SortKey, chunks: Iterable[Columns]) -> np.ndarray:
    """Estimate keys that are about `CHUNK_BYTES` apart, by sampling rows in proportion to their size."""
    rng = np.random.default_rng(0)
    samples = []
    for rows in chunks:
        cumulative_bytes = np.cumsum(_compute_row_bytes(rows))
        total_bytes = int(cumulative_bytes[-1]) if len(cumulative_bytes) else 0
        byte_offsets = rng.random(math.ceil(total_bytes * SAMPLES_PER_CHUNK / CHUNK_BYTES)) * total_bytes
        samples.append(pack_sort_keys(key(select_rows(rows, np.searchsorted(cumulative_bytes, byte_offsets)))))
    return np.unique(np.sort(np.concatenate(samples))[SAMPLES_PER_CHUNK::SAMPLES_PER_CHUNK])


def _split_at_boundaries(key: SortKey, partition: SpilledPartition, boundaries: np.ndarray) -> SpilledPartition:
    ranges: list[list[SpilledBatch]] = [[] for _ in range(len(boundaries) + 1)]
    for rows in partition:
        labels = np.searchsorted(boundaries, pack_sort_keys(key(rows)), "right")
        for label, spilled in spill_by_label(partition.workspace, rows, labels, len(ranges)).items():
            ranges[label].append(spilled)
    empty_chunk = select_rows(rows, np.arange(0))
    return SpilledPartition(partition.workspace, [batches or empty_chunk for batches in ranges])


def _compute_row_bytes(rows: Columns) -> np.ndarray:
    fixed_bytes = np.full(count_rows(rows), sum(column.itemsize for column in rows.values()))
    text_bytes = (np.fromiter(map(len, column), np.int64) for column in rows.values() if column.dtype == object)
    return sum(text_bytes, fixed_bytes)
