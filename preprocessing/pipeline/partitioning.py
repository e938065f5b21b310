"""The second pass: encodes IDs, and partitions rows so that all of a user's rows are in one bucket."""

import dataclasses
import math
from collections.abc import Iterable, Mapping

import numpy as np
import pyarrow as pa

from preprocessing.columns import NO_TIME, Columns
from preprocessing.dataset import tfrecords
from preprocessing.dataset.documents import Documents
from preprocessing.pipeline.input_statistics import TableBatch
from preprocessing.pipeline.vocabulary import Vocabulary
from preprocessing.schema import TABLES
from preprocessing.splitting.external_sort import spill_by_label
from preprocessing.storage.scratch_files import SpilledBatch, Workspace

BUCKET_ROWS = 1 << 20
DEFAULT_VALUES = {"rating": np.nan, "weight": 1, "label": 1, "time": NO_TIME, "title": b"", "category": b""}
"""The values for a file that lacks a column which other files of its table have."""


@dataclasses.dataclass(frozen=True)
class PipelineContext:
    """The settings that every step of the pipeline receives."""

    workspace: Workspace
    fields: dict[str, list[str]]
    """The fields of each input table."""
    has_mutual_follows: bool
    min_rating: float | None
    """If `infers_min_rating` is set, this is None until the first pass has finished."""
    infers_min_rating: bool
    bucket_rows: int = dataclasses.field(default_factory=lambda: BUCKET_ROWS)


@dataclasses.dataclass(frozen=True)
class Bucket:
    """One hash partition of a group of co-partitioned tables."""

    index: int
    batches: dict[str, list[SpilledBatch]]
    """The encoded rows of each table."""


def partition_batch(
    batch: TableBatch,
    context: PipelineContext,
    vocabularies: Mapping[str, Vocabulary],
    weighted_row_counts: Mapping[str, int],
) -> dict[int, SpilledBatch]:
    """Encode the IDs of `batch`, spill its rows by bucket, and return their locations by bucket index."""
    rows = _encode_rows(batch, context, vocabularies)
    group = _get_table_group(batch.table)
    group_row_count = sum(count for table, count in weighted_row_counts.items() if _get_table_group(table) == group)
    num_buckets = max(1, math.ceil(group_row_count / context.bucket_rows))
    keys = _compute_partition_keys(batch.table, rows, context)
    return spill_by_label(context.workspace, rows, keys % num_buckets, num_buckets)


def collect_buckets(partitioned_batches: Iterable[tuple[str, dict[int, SpilledBatch]]]) -> list[Bucket]:
    """Group (table, result of `partition_batch`) pairs into buckets."""
    buckets: dict[tuple[str, int], Bucket] = {}
    for table, batches in partitioned_batches:
        for index, spilled in batches.items():
            bucket = buckets.setdefault((_get_table_group(table), index), Bucket(index, {}))
            bucket.batches.setdefault(table, []).append(spilled)
    return [buckets[key] for key in sorted(buckets)]


def _encode_rows(batch: TableBatch, context: PipelineContext, vocabularies: Mapping[str, Vocabulary]) -> Columns:
    schema = TABLES[batch.table]
    columns = batch.spilled.read_batch()
    rows = {field: vocabularies[kind].encode_ids(columns[field]) for field, kind in schema.ids.items()}
    for field in columns.schema.names:
        column = columns[field]
        if field in schema.lists:
            indices = vocabularies[schema.lists[field]].encode_ids(column.flatten())
            rows[field] = Documents(indices, column.offsets.to_numpy()).pack()
        elif field not in schema.ids:
            rows[field] = np.asarray(column.cast(pa.binary()) if column.type == pa.string() else column)
    for field in context.fields.get(batch.table, ()):
        if field in DEFAULT_VALUES and field not in rows:
            rows[field] = np.full(len(columns), DEFAULT_VALUES[field], tfrecords.FIELD_TYPES[field])
    return rows


def _compute_partition_keys(table: str, rows: Columns, context: PipelineContext) -> np.ndarray:
    if table == "follows" and context.has_mutual_follows:
        return np.minimum(rows["follower"], rows["followee"])  # Both directions of an edge must share a bucket.
    if TABLES[table].is_keyed_by_pair:
        return np.where(rows["user"] < 0, rows["item"], rows["user"])
    return rows[next(iter(TABLES[table].ids))]


def _get_table_group(table: str) -> str:
    """Return the name of the group of tables that `table` is co-partitioned with."""
    return "interactions" if TABLES[table].is_keyed_by_pair else table
