"""The first pass: parses each file once, spills its rows, and collects IDs, times, ratings and row counts."""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from preprocessing.dataset.rating_threshold import count_ratings
from preprocessing.pipeline.vocabulary import merge_ids
from preprocessing.readers.row_validation import ValidatedBatch, read_validated_batches
from preprocessing.readers.sources import Source
from preprocessing.schema import TABLES
from preprocessing.splitting.time_histogram import TimeHistogram
from preprocessing.storage.scratch_files import SpilledBatch, Workspace

NOMINAL_ROW_BYTES = 64
WIDE_TABLES = ("reviews", "descriptions", "images")
MIN_PENDING_IDS = 1 << 22
MAX_PENDING_STATISTICS = 64


class TableBatch(NamedTuple):
    """Parsed rows of one table, before their IDs are encoded."""

    table: str
    spilled: SpilledBatch


@dataclasses.dataclass(frozen=True)
class InputStatistics:
    """A mergeable summary of some input rows, with the locations at which they were spilled."""

    ids: dict[tuple[str, str], pa.Array]
    """The distinct IDs of each (table, field)."""
    times: TimeHistogram
    rating_counts: Counter[float]
    row_counts: Counter[str]
    """The number of valid rows of each table."""
    dropped_counts: Counter[tuple[str, str]]
    """The number of dropped rows of each (table, cause)."""
    weighted_row_counts: Counter[str]
    """Like `row_counts`, but a row of `WIDE_TABLES` counts once per `NOMINAL_ROW_BYTES`."""
    batches: list[TableBatch]

    @classmethod
    def from_batch(cls, batch: ValidatedBatch, workspace: Workspace) -> InputStatistics:
        """Summarize `batch`, and spill its rows to `workspace`."""
        table = batch.name
        rows = batch.rows
        has_times = table == "interactions" and "time" in rows.column_names
        has_ratings = table == "interactions" and "rating" in rows.column_names
        id_columns = {field: rows[field] for field in TABLES[table].ids}
        id_columns |= {field: pc.list_flatten(rows[field]) for field in TABLES[table].lists}
        weighted_count = max(len(rows), rows.nbytes // NOMINAL_ROW_BYTES) if table in WIDE_TABLES else len(rows)
        return cls(
            ids={(table, field): _get_distinct_ids(column) for field, column in id_columns.items()},
            times=TimeHistogram.from_times(rows["time"].to_numpy()) if has_times else TimeHistogram.from_histograms([]),
            rating_counts=count_ratings(rows["rating"].to_numpy()) if has_ratings else Counter(),
            row_counts=Counter({table: len(rows)}),
            dropped_counts=Counter({(table, cause): count for cause, count in batch.dropped.items()}),
            weighted_row_counts=Counter({table: weighted_count}),
            batches=[TableBatch(table, spilled) for spilled in workspace.spill_batches(filter(len, rows.to_batches()))],
        )

    @property
    def num_ids(self) -> int:
        return sum(map(len, self.ids.values()))


def read_source(source: Source, workspace: Workspace) -> tuple[int, str]:
    """Parse one input file, and return its index and the path of its saved `InputStatistics`."""
    with workspace.record_user_errors():
        batches = read_validated_batches(source)
        statistics = merge_statistics(InputStatistics.from_batch(batch, workspace) for batch in batches)
        return source.index, workspace.save_object(statistics)


def merge_statistics(summaries: Iterable[InputStatistics]) -> InputStatistics:
    """Merge a stream of statistics, in memory proportional to the number of distinct IDs."""
    merged = _merge_all([])
    pending = []
    for summary in summaries:
        pending.append(summary)
        num_pending_ids = sum(statistics.num_ids for statistics in pending)
        if num_pending_ids > max(MIN_PENDING_IDS, 2 * merged.num_ids) or len(pending) > MAX_PENDING_STATISTICS:
            merged = _merge_all([merged, *pending])
            pending = []
    return _merge_all([merged, *pending])


def _merge_all(summaries: list[InputStatistics]) -> InputStatistics:
    id_arrays = defaultdict(list)
    for summary in summaries:
        for key, array in summary.ids.items():
            id_arrays[key].append(array)
    return InputStatistics(
        ids={key: arrays[0] if len(arrays) == 1 else merge_ids(arrays) for key, arrays in id_arrays.items()},
        times=TimeHistogram.from_histograms(summary.times for summary in summaries),
        rating_counts=sum((summary.rating_counts for summary in summaries), Counter()),
        row_counts=sum((summary.row_counts for summary in summaries), Counter()),
        dropped_counts=sum((summary.dropped_counts for summary in summaries), Counter()),
        weighted_row_counts=sum((summary.weighted_row_counts for summary in summaries), Counter()),
        batches=[batch for summary in summaries for batch in summary.batches],
    )


def _get_distinct_ids(column: pa.ChunkedArray) -> pa.Array:
    dictionaries = [chunk.dictionary for chunk in column.chunks]
    return dictionaries[0].cast(pa.large_string()) if len(dictionaries) == 1 else merge_ids(dictionaries)
