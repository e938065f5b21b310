"""The immutable view of a dataset that a model trains on. It contains nothing from later splits."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import scipy.sparse
import tensorflow_gnn as tfgnn

from configs.tasks import Task
from preprocessing.columns import (
    Columns,
    DataSplit,
    concatenate_rows,
    count_rows,
    encode_pairs,
    is_positive,
    list_splits_through,
    mark_run_starts,
    merge_repeats,
    select_rows,
    sort_by_pair,
)
from preprocessing.dataset.manifest import Manifest
from preprocessing.parsing.value_parsers import CATEGORY_SEPARATOR, split_lists
from preprocessing.schema import TABLES

if TYPE_CHECKING:
    from preprocessing.dataset.reader import Dataset


@dataclasses.dataclass(frozen=True, eq=False)
class _Lazy:
    """Base class whose pickles and copies omit cached properties."""

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}


@dataclasses.dataclass(frozen=True, eq=False)
class _InteractionTable(_Lazy):
    """The interactions and their matrices, shared by `TrainingData` instances that differ only in side tables."""

    dataset: Dataset
    last_split: DataSplit
    shape: tuple[int, int]
    replacement: Columns | None = None

    @functools.cached_property
    def rows(self) -> Columns:
        if self.replacement is not None:
            return self.replacement
        rows = concatenate_rows(map(self._read_split, list_splits_through(self.last_split)))
        rows = sort_by_pair(rows, ("time", "split"))
        return merge_repeats(rows, mark_run_starts(rows["user"], rows["item"]))

    @functools.cached_property
    def seen(self) -> scipy.sparse.csr_array:
        # The rows are already in CSR order, so the matrix shares their item column.
        users, items = self.rows["user"], self.rows["item"]
        offsets = np.searchsorted(users, np.arange(self.shape[0] + 1, dtype=users.dtype))
        offsets = offsets.astype(scipy.sparse.get_index_dtype(maxval=len(items)))
        return scipy.sparse.csr_array((np.ones(len(items), np.float32), items, offsets), self.shape)

    @functools.cached_property
    def positives(self) -> scipy.sparse.csr_array:
        mask = is_positive(self.rows, self.dataset.manifest.min_rating)
        if "weight" not in self.rows and mask.all():
            return self.seen
        rows = {field: column[mask] for field, column in self.rows.items() if field in ("user", "item", "weight")}
        if "weight" not in rows:
            return _build_matrix(rows, self.shape)
        sample_weights = 1 + np.log1p(rows["weight"])
        return _build_matrix(rows, self.shape, sample_weights / sample_weights.mean())

    @functools.cached_property
    def excluded(self) -> scipy.sparse.csr_array:
        if self.dataset.manifest.repeats:
            return _build_matrix(select_rows(self.rows, slice(0)), self.shape)
        return self.seen

    @functools.cached_property
    def is_warm(self) -> np.ndarray:
        return np.bincount(self.rows["item"], minlength=self.shape[1]) > 0

    def _read_split(self, split: DataSplit) -> Columns:
        rows = self.dataset.read_interactions(split)
        return rows | {"split": np.full(count_rows(rows), split, np.int8)}


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class TrainingData(_Lazy):
    """The tables that a model may train on, read lazily. Create one with `Dataset.load_training_data`."""

    last_split: DataSplit
    task: Task
    num_users: int
    num_items: int
    """Includes the items without interactions only if `new_items` was requested."""
    tables: frozenset[str]
    """The names of the tables that have rows."""
    _dataset: Dataset
    _interactions: _InteractionTable
    _replaced_tables: Mapping[str, Columns]

    @classmethod
    def from_dataset(cls, dataset: Dataset, last_split: DataSplit, task: Task, new_items: bool) -> TrainingData:
        """See `Dataset.load_training_data`."""
        num_items = dataset.num_items - (0 if new_items else dataset.manifest.new_items)
        tables = frozenset(name for name, report in dataset.manifest.tables.items() if report.stored)
        interactions = _InteractionTable(dataset, last_split, (dataset.num_users, num_items))
        return cls(last_split, task, dataset.num_users, num_items, tables, dataset, interactions, {})

    def replace_tables(self, **tables: Columns) -> TrainingData:
        """Return a copy with other rows in `tables`. `interactions` needs one row per pair, sorted by user and item."""
        interactions = self._interactions
        if "interactions" in tables:
            interactions = dataclasses.replace(interactions, replacement=tables["interactions"])
        nonempty_names = {name for name, rows in tables.items() if count_rows(rows)}
        return dataclasses.replace(
            self,
            tables=self.tables.difference(tables) | nonempty_names,
            _interactions=interactions,
            _replaced_tables={**self._replaced_tables, **tables},
        )

    @property
    def manifest(self) -> Manifest:
        return self._dataset.manifest

    @property
    def counts(self) -> dict[str, int]:
        """The size of each vocabulary."""
        return self.manifest.counts | {"item": self.num_items}

    @property
    def interactions(self) -> Columns:
        """One row per distinct pair, sorted by user and item."""
        return self._interactions.rows

    @property
    def is_positive(self) -> np.ndarray:
        """Whether each row of `interactions` is a positive."""
        return is_positive(self.interactions, self.manifest.min_rating)

    @property
    def positives(self) -> scipy.sparse.csr_array:
        """[num_users, num_items] sample weights: 1, or with a weight column 1 + ln(1 + weight), scaled to mean 1."""
        return self._interactions.positives

    @property
    def excluded(self) -> scipy.sparse.csr_array:
        """[num_users, num_items] the seen items, positive or not, which are not recommended. Empty with `repeats`."""
        return self._interactions.excluded

    @property
    def is_warm(self) -> np.ndarray:
        """[num_items] whether each item has an interaction, positive or not."""
        return self._interactions.is_warm

    @functools.cached_property
    def follows(self) -> scipy.sparse.csr_array:
        """[num_users, num_users] the follow graph, with one row per follower."""
        edges = self.read_edges("follows")
        values = np.ones(count_rows(edges), np.float32)
        shape = self.num_users, self.num_users
        return scipy.sparse.csr_array((values, (edges["follower"], edges["followee"])), shape)

    def compute_log_popularity(self, is_new_typical: bool) -> np.ndarray:
        """Return ln(1 + number of positives) per item. If `is_new_typical`, cold items get the mean of warm items."""
        log_counts = np.log1p(np.bincount(self.positives.indices, minlength=self.num_items))
        if not is_new_typical:
            return log_counts
        return np.where(self.is_warm, log_counts, log_counts[self.is_warm].mean())

    def build_matrix(self, rows: Columns, values: np.ndarray | None = None) -> scipy.sparse.csr_array:
        """Build a [num_users, num_items] matrix with `values`, by default ones, at the pairs of `rows`."""
        return _build_matrix(rows, (self.num_users, self.num_items), values)

    def get_positive_rows(self) -> Columns:
        """Return `positives` as the columns `user`, `item` and `sample_weight`, sorted by user and item."""
        entries = self.positives.tocoo(copy=False)
        users, items = (indices.astype(np.int32, copy=False) for indices in entries.coords)
        return {"user": users, "item": items, "sample_weight": entries.data}

    def read_ids(self, kind: str) -> list[str]:
        """Read the external IDs of `kind`, in index order. Items without interactions are always included."""
        return self._dataset.read_ids(kind)

    def read_leaders(self) -> np.ndarray:
        """Read the sorted user indices of the `leaders` table."""
        return np.sort(self._dataset.read_rows("leaders")["user"])

    def read_catalog(self, table: str, *extra_fields: str) -> Columns:
        """Read `items`, `titles`, `descriptions` or `images`: at most one row per item, sorted by item."""
        rows = self._replaced_tables.get(table)
        if not rows:
            rows = self._drop_unknown_items(table, self._dataset.read_rows(table, extra_fields=extra_fields))
        return select_rows(rows, np.argsort(rows["item"]))

    def read_categories(self) -> tuple[list[str], scipy.sparse.csr_array]:
        """Read the category names and the boolean [num_items, num_categories] membership matrix."""
        rows = self.read_catalog("items")
        row_indices, names = split_lists(pa.array(rows.get("category", []), pa.string()), CATEGORY_SEPARATOR)
        names = names.dictionary_encode()
        coordinates = rows["item"][row_indices], names.indices.to_numpy()
        shape = self.num_items, len(names.dictionary)
        membership = scipy.sparse.csr_array((np.ones(len(row_indices), bool), coordinates), shape)
        return names.dictionary.to_pylist(), membership

    def read_reviews(self, *extra_fields: str) -> Columns:
        """Read `user`, `item`, packed `words` and `extra_fields` (`text`, `votes`), sorted by user and item."""
        if "reviews" in self._replaced_tables:
            rows = self._replaced_tables["reviews"]
        else:
            splits = list_splits_through(self.last_split)
            rows = concatenate_rows(self._dataset.read_rows("reviews", split, extra_fields) for split in splits)
        rows = {field: rows[field] for field in ("user", "item", "words", *extra_fields)}
        if "votes" in rows and self.manifest.split.kind == "time" and self.last_split < DataSplit.TEST:
            rows["votes"] = np.zeros_like(rows["votes"])  # Votes accumulate after the cutoff, so they would leak.
        return select_rows(rows, np.argsort(encode_pairs(rows["user"], rows["item"]), kind="stable"))

    def read_edges(self, table: str) -> Columns:
        """Read one edge set as columns named after the table's fields. An absent table has no rows."""
        schema = TABLES[table]
        if table in self._replaced_tables:
            return self._replaced_tables[table]
        if table not in self.tables:
            return {field: np.zeros(0, np.int32) for field in schema.ids}
        edges = self.read_graph(table).edge_sets[table]
        columns = [edges.adjacency.source, edges.adjacency.target, *(edges[name] for name in schema.features)]
        return self._drop_unknown_items(table, dict(zip(schema.ids, map(np.asarray, columns), strict=True)))

    def read_graph(self, *edge_sets: str) -> tfgnn.GraphTensor:
        """Read the stored graph, in which only `edge_sets` have edges."""
        return self._dataset.read_graph(self.last_split, edge_sets)

    def _drop_unknown_items(self, table: str, rows: Columns) -> Columns:
        masks = [rows[field] < self.num_items for field, kind in TABLES[table].ids.items() if kind == "item"]
        return select_rows(rows, np.logical_and.reduce(masks)) if masks else rows


def _build_matrix(rows: Columns, shape: tuple[int, int], values: np.ndarray | None = None) -> scipy.sparse.csr_array:
    values = np.ones(count_rows(rows), np.float32) if values is None else values
    return scipy.sparse.csr_array((values, (rows["user"], rows["item"])), shape=shape)
