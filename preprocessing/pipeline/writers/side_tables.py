"""Filters and deduplicates one bucket of a side table, and assigns its rows to splits."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from configs.errors import UserError
from preprocessing.columns import (
    BEFORE_LOG,
    NO_TIME,
    Columns,
    DataSplit,
    count_rows,
    encode_pairs,
    mark_run_starts,
    select_rows,
)
from preprocessing.schema import TABLES
from preprocessing.splitting.external_sort import SpilledPartition, partition_by_range
from preprocessing.splitting.plan import SplitPlan

YEAR_1971_MICROSECONDS = 365 * 86_400_000_000


def split_side_table(
    table: str,
    partition: SpilledPartition,
    plan: SplitPlan,
    is_mutual: bool,
    interactions: Columns | None,
    dropped_counts: Counter[str],
) -> Iterator[Columns]:
    """Yield the chunks of distinct, valid rows to store, with their `split`.

    Args:
        table: The table's name.
        partition: The table's rows in one bucket.
        plan: Supplies the cutoffs of a time split.
        is_mutual: Whether to store each follow in both directions.
        interactions: The bucket's merged interactions, if the table is keyed by pair and the bucket has any.
        dropped_counts: Receives the number of dropped rows by cause.
    """
    schema = TABLES[table]
    latest_times = []

    def drop_rows(rows: Columns, mask: np.ndarray, cause: str) -> Columns:
        dropped_counts[cause] += int(mask.sum())
        return select_rows(rows, ~mask)

    def prepare_rows(rows: Columns) -> Columns:
        for field, kind in schema.ids.items():
            if field not in schema.optional_fields:
                cause = "entity not in triples" if kind == "entity" else f"{kind} not in interactions"
                rows = drop_rows(rows, rows[field] < 0, cause)
        rows["split"] = np.zeros(count_rows(rows), np.int8)
        if plan.cutoffs and "time" in rows:
            latest_times.append(int(rows["time"].max(initial=NO_TIME)))
            rows["split"] = plan.split_by_time(np.maximum(rows["time"], BEFORE_LOG))  # Undated rows predate the log.
        if interactions is not None:
            rows["split"] = np.maximum(rows["split"], _find_pair_splits(rows, interactions))
        if table in ("follows", "item_links"):
            source, target = schema.endpoints
            rows = drop_rows(rows, rows[source] == rows[target], "self-loop")
        if is_mutual:
            rows["follower"], rows["followee"] = np.sort([rows["follower"], rows["followee"]], axis=0)
        return rows

    def get_id_columns(rows: Columns) -> list[np.ndarray]:
        return [rows[field] for field in schema.ids]

    def drop_duplicates(rows: Columns) -> Columns:
        keys = [*get_id_columns(rows), *(rows[field] for field in ("split", "position") if field in rows)]
        rows = select_rows(rows, np.lexsort(keys[::-1]))
        return drop_rows(rows, ~mark_run_starts(*get_id_columns(rows)), "repeated")

    partition = partition.replace_chunks(drop_duplicates(prepare_rows(rows)) for rows in partition)
    if plan.cutoffs and latest_times:
        _check_time_units(table, max(latest_times), plan.cutoffs[1])
    if len(partition) > 1:  # No chunk has duplicates now, so no key range can be large.
        (partition,) = partition_by_range(get_id_columns, partition)
        partition = partition.replace_chunks(map(drop_duplicates, partition))
    yield from partition
    if is_mutual:
        yield from (rows | {"follower": rows["followee"], "followee": rows["follower"]} for rows in partition)


def split_reviews(reviews: SpilledPartition, interactions: SpilledPartition) -> Iterator[Columns]:
    """Yield the reviews with the split, and in the order, of the interactions at the same input `position`."""

    def enumerate_interactions() -> Iterator[Columns]:
        start = 0
        for rows in interactions:
            stop = start + count_rows(rows)
            yield {"position": rows["position"], "split": rows["split"], "rank": np.arange(start, stop)}
            start = stop

    def join_on_position(review_rows: Columns, interaction_rows: Columns) -> Columns:
        order = np.argsort(interaction_rows["position"])
        matches = order[np.searchsorted(interaction_rows["position"][order], review_rows["position"])]
        return review_rows | select_rows(interaction_rows, matches)

    ranked_interactions = interactions.replace_chunks(enumerate_interactions())
    aligned_partitions = partition_by_range(lambda rows: [rows["position"]], reviews, ranked_interactions)
    joined = reviews.replace_chunks(map(join_on_position, *aligned_partitions, strict=True))
    (joined,) = partition_by_range(lambda rows: [rows["rank"]], joined)
    for rows in joined:
        yield select_rows(rows, np.argsort(rows["rank"], kind="stable"))


def _check_time_units(table: str, latest_time: int, cutoff: int) -> None:
    """Reject a mix of dates and plain numbers. Counters and spreadsheet day numbers are parsed as early 1970."""
    if latest_time != NO_TIME and (latest_time < YEAR_1971_MICROSECONDS) != (cutoff < YEAR_1971_MICROSECONDS):
        raise UserError(
            f"Of data.{table} and data.interactions, one has dates and the other plain numbers, such as spreadsheet "
            "day numbers, so one time cutoff cannot split both. Write both as dates, as in 2024-01-31."
        )


def _find_pair_splits(rows: Columns, interactions: Columns) -> np.ndarray:
    """Return the last evaluated split that contains each row's pair, or `TRAIN` for a pair without interactions."""
    is_first = mark_run_starts(interactions["user"], interactions["item"])
    interactions = select_rows(interactions, is_first | (interactions["split"] != DataSplit.UNMEASURED))
    interaction_keys = encode_pairs(interactions["user"], interactions["item"])
    row_keys = encode_pairs(rows["user"], rows["item"])
    indices = np.searchsorted(interaction_keys, row_keys, "right") - 1
    return np.where(interaction_keys[indices] == row_keys, interactions["split"][indices], np.int8(DataSplit.TRAIN))
