"""Encoded rows as NumPy columns, and the rules that define splits, repeats and positives."""

import enum
import itertools
from collections.abc import Iterable, Iterator

import numpy as np

Columns = dict[str, np.ndarray]
"""A table, as arrays of equal length keyed by field name."""

NO_TIME = np.iinfo(np.int64).min
"""The timestamp of a row whose time is missing."""
BEFORE_LOG = NO_TIME + 1
"""The timestamp of a row that predates the log, such as a click in a user's initial history."""


class DataSplit(enum.IntEnum):
    """The split that a row belongs to. A model trains on a prefix of these, in this order."""

    TRAIN = 0
    VALIDATION = 1
    TEST = 2
    UNMEASURED = 3
    """Later repeats of a pair, and undated rows of a time split. Only the refit trains on them."""

    @property
    def label(self) -> str:
        """The name in file names and in the manifest."""
        return self.name.lower()


def list_splits_through(last_split: DataSplit) -> list[DataSplit]:
    """List the splits up to and including `last_split`."""
    return [split for split in DataSplit if split <= last_split]


def count_rows(rows: Columns) -> int:
    return len(next(iter(rows.values())))


def select_rows(rows: Columns, selection: np.ndarray | slice) -> Columns:
    """Index every column with a mask, an index array or a slice."""
    return {name: column[selection] for name, column in rows.items()}


def concatenate_rows(chunks: Iterable[Columns]) -> Columns:
    """Concatenate one or more tables, keeping the columns of the first."""
    chunks = list(chunks)
    return {name: np.concatenate([chunk[name] for chunk in chunks]) for name in chunks[0]}


def mark_run_starts(*sorted_keys: np.ndarray) -> np.ndarray:
    """Return a mask of the first row and of the rows at which any key changes."""
    is_start = np.ones(len(sorted_keys[0]), bool)
    is_start[1:] = np.logical_or.reduce([key[1:] != key[:-1] for key in sorted_keys])
    return is_start


def find_run_bounds(labels: np.ndarray) -> Iterator[tuple[int, int]]:
    """Yield the start and stop index of each run of equal `labels`."""
    return itertools.pairwise([*np.flatnonzero(mark_run_starts(labels)), len(labels)])


def compute_run_positions(is_start: np.ndarray) -> np.ndarray:
    """Return each row's zero-based position within its run, given the mask from `mark_run_starts`."""
    indices = np.arange(len(is_start))
    return indices - np.maximum.accumulate(np.where(is_start, indices, 0))


def encode_pairs(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Pack pairs of indices into int64 keys that sort by `first` and then by `second`."""
    return (first.astype(np.int64) << 32) | second


def decode_pairs(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Invert `encode_pairs`."""
    return np.divmod(keys, 1 << 32)


def sort_by_pair(rows: Columns, tie_breakers: tuple[str, ...]) -> Columns:
    """Sort interactions by user, item, and then those columns of `tie_breakers` that exist."""
    keys = encode_pairs(rows["user"], rows["item"])
    order = np.argsort(keys)
    is_start = mark_run_starts(keys[order])
    is_unique = is_start & np.append(is_start[1:], True)
    repeated = np.flatnonzero(~is_unique)  # Only these need the slower `lexsort`.
    columns = [rows[name] for name in reversed(tie_breakers) if name in rows] + [keys]
    order[repeated] = order[repeated][np.lexsort([column[order[repeated]] for column in columns])]
    return select_rows(rows, order)


def merge_repeats(rows: Columns, is_start: np.ndarray) -> Columns:
    """Merge each run that `is_start` marks: sum the weights, take the maximum label and time, and the last rating."""
    if is_start.all():
        return rows
    offsets = np.flatnonzero(is_start)
    merged = select_rows(rows, offsets)
    for name, reduction in (("weight", np.add), ("label", np.maximum), ("time", np.maximum)):
        if name in rows:
            merged[name] = reduction.reduceat(rows[name], offsets, dtype=rows[name].dtype)
    if "rating" in rows:
        rated_indices = np.where(np.isnan(rows["rating"]), -1, np.arange(len(is_start)))
        merged["rating"] = rows["rating"][np.maximum(np.maximum.reduceat(rated_indices, offsets), offsets)]
    return merged


def is_positive(rows: Columns, min_rating: float | None) -> np.ndarray:
    """Return a mask of the interactions that have neither a label of 0 nor a rating below `min_rating`."""
    mask = rows["label"] > 0 if "label" in rows else np.ones(count_rows(rows), bool)
    if min_rating is not None:
        mask &= ~(rows["rating"] < np.float32(min_rating))
    return mask


def select_rated_rows(rows: Columns) -> Columns:
    """Return the `user`, `item` and `rating` of the interactions that have a rating."""
    ratings = rows.get("rating", np.full(count_rows(rows), np.nan, np.float32))
    return select_rows({"user": rows["user"], "item": rows["item"], "rating": ratings}, ~np.isnan(ratings))
