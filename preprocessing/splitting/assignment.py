"""Applies a `SplitPlan` to one bucket of interactions, in bounded memory: a user or a pair may span many chunks."""

import dataclasses
from collections.abc import Iterator

import numpy as np

from preprocessing.columns import (
    Columns,
    DataSplit,
    compute_run_positions,
    concatenate_rows,
    count_rows,
    encode_pairs,
    mark_run_starts,
    merge_repeats,
    select_rows,
    sort_by_pair,
)
from preprocessing.splitting.external_sort import SpilledPartition, pack_sort_keys, partition_by_range
from preprocessing.splitting.plan import SplitPlan

ORDER_WITHIN_PAIR = ("split", "time", "position")


@dataclasses.dataclass(frozen=True)
class _HoldoutThresholds:
    """For each of the sorted `users`, the packed holdout keys below which a unit is in test, or in validation."""

    users: np.ndarray
    test: np.ndarray
    validation: np.ndarray

    def assign_splits(self, units: Columns, plan: SplitPlan) -> np.ndarray:
        keys = pack_sort_keys(plan.compute_holdout_keys(units))
        indices = np.searchsorted(self.users, units["user"])
        conditions = [keys < self.test[indices], keys < self.validation[indices]]
        return np.select(conditions, [DataSplit.TEST, DataSplit.VALIDATION], DataSplit.TRAIN)


def split_interactions(partition: SpilledPartition, plan: SplitPlan) -> SpilledPartition:
    """Set the final `split` of every interaction.

    Args:
        partition: All the interactions of some users.
        plan: The rules of the split.

    Returns:
        The same rows, sorted by user and item. The rows of one pair and split are in time order.
    """
    partition = _sort_partition(partition.replace_chunks(map(plan.assign_initial_splits, partition)))
    thresholds = _find_thresholds(partition, plan) if plan.holds_out_per_user else None

    def assign_splits(rows: Columns, units: Columns) -> Columns:
        splits = units["split"].copy()
        if thresholds:
            is_candidate = units["split"] == DataSplit.TRAIN
            splits[is_candidate] = thresholds.assign_splits(select_rows(units, is_candidate), plan)
        splits[rows["split"] > units["split"]] = DataSplit.UNMEASURED  # A repeat of a pair from an earlier split.
        return rows | {"split": splits}

    return partition.replace_chunks(assign_splits(rows, units) for rows, units in _iterate_units(partition, plan))


def merge_interactions(partition: SpilledPartition) -> Columns:
    """Merge the output of `split_interactions` into one row per pair and split, which bounds the rows of a hot user."""
    chunks = [_merge_chunk(rows) for rows in partition]
    return chunks[0] if len(chunks) == 1 else _merge_chunk(concatenate_rows(chunks))


def _merge_chunk(rows: Columns) -> Columns:
    is_repeat = ~mark_run_starts(rows["user"], rows["item"])
    if (is_repeat[1:] & (rows["split"][1:] < rows["split"][:-1])).any():  # Repeats were held out individually.
        rows = select_rows(rows, np.lexsort([rows["split"], encode_pairs(rows["user"], rows["item"])]))
    return merge_repeats(rows, ~is_repeat | mark_run_starts(rows["split"]))


def _sort_partition(partition: SpilledPartition) -> SpilledPartition:
    fields = "user", "item", *ORDER_WITHIN_PAIR
    (partition,) = partition_by_range(lambda rows: [rows[field] for field in fields if field in rows], partition)
    return partition.replace_chunks(sort_by_pair(rows, ORDER_WITHIN_PAIR) for rows in partition if count_rows(rows))


def _iterate_units(partition: SpilledPartition, plan: SplitPlan) -> Iterator[tuple[Columns, Columns]]:
    """Yield each sorted chunk and, aligned with its rows, the first row of their units, possibly from an earlier chunk.

    The units have two more columns: `occurrence`, and `is_first`, which is set on one row of each unit.
    """
    previous_unit: Columns = {}
    for rows in partition:
        units: Columns = {field: rows[field] for field in ("user", "item", "split", "time") if field in rows}
        units["occurrence"] = np.zeros(count_rows(rows), np.int64)
        if previous_unit:
            units = concatenate_rows([previous_unit, units])
        positions = compute_run_positions(mark_run_starts(units["user"], units["item"]))
        pair_starts = np.arange(len(positions)) - positions
        if plan.repeats:
            units["occurrence"] = units["occurrence"][pair_starts] + positions
        else:
            units = select_rows(units, pair_starts)
        previous_unit = select_rows(units, np.array([-1]))
        units["is_first"] = (positions == 0) | plan.repeats
        yield rows, select_rows(units, slice(-count_rows(rows), None))


def _find_thresholds(partition: SpilledPartition, plan: SplitPlan) -> _HoldoutThresholds | None:
    """Sort the training units by holdout key, and select the keys at the ranks where each user's splits change."""
    candidates = partition.replace_chunks(
        select_rows(units, units["is_first"] & (units["split"] == DataSplit.TRAIN))
        for _, units in _iterate_units(partition, plan)
    )
    users, unit_counts = _count_units_per_user(candidates)
    if not len(users):
        return None
    has_times = "time" in next(iter(candidates))
    ranks = unit_counts.cumsum() - unit_counts + plan.count_held_out_units(users, unit_counts, has_times)
    thresholds: tuple[list[np.ndarray], ...] = ([], [])
    (candidates,) = partition_by_range(plan.compute_holdout_keys, candidates)
    for units in candidates:
        sorted_keys = np.sort(pack_sort_keys(plan.compute_holdout_keys(units)))
        for split_ranks, split_thresholds in zip(ranks, thresholds, strict=True):
            split_thresholds.append(sorted_keys[split_ranks[(split_ranks >= 0) & (split_ranks < len(sorted_keys))]])
        ranks -= len(sorted_keys)
    return _HoldoutThresholds(users, *map(np.concatenate, thresholds))


def _count_units_per_user(partition: SpilledPartition) -> tuple[np.ndarray, np.ndarray]:
    chunk_results = [np.unique(units["user"], return_counts=True) for units in partition]
    users, counts = map(np.concatenate, zip(*chunk_results, strict=True))
    offsets = np.flatnonzero(mark_run_starts(users))
    return users[offsets], np.add.reduceat(counts, offsets)
