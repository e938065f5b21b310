"""Maps the external IDs of users, items, entities, relations, tags and words to indices."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from preprocessing.schema import TABLES

SCAN_RATIO = 8
"""Up to this ratio of vocabulary size to queried IDs, a hash-table scan is faster than binary search's cache misses."""

IdsByField = Mapping[tuple[str, str], pa.Array]
"""The distinct IDs of each (table, field)."""


class VocabularySize(NamedTuple):
    total: int
    joined: int


@dataclasses.dataclass(frozen=True)
class Vocabulary:
    """IDs and their indices. The first `num_joined` indices are of the IDs that are reachable from the interactions.

    Side tables only append IDs, so adding one changes neither the existing indices nor the split.
    """

    sorted_ids: pa.Array
    indices: np.ndarray
    """The index of each of `sorted_ids`."""
    num_joined: int

    @classmethod
    def from_ids(cls, ids: pa.Array, joined_ids: pa.Array, shuffle: bool = False) -> Vocabulary:
        """Index distinct `ids`: first those in `joined_ids`, sorted or shuffled, and then the others, sorted."""
        sorted_ids = ids.sort()
        is_joined = pc.is_in(sorted_ids, joined_ids).to_numpy(zero_copy_only=False)
        joined_positions = np.flatnonzero(is_joined)
        if shuffle:
            joined_positions = np.random.RandomState(0).permutation(joined_positions)
        indices = np.empty(len(ids), np.int32)
        indices[np.concatenate([joined_positions, np.flatnonzero(~is_joined)])] = np.arange(len(ids))
        return cls(sorted_ids, indices, len(joined_positions))

    def __len__(self) -> int:
        return len(self.indices)

    def list_ids(self) -> pa.Array:
        """Return the IDs in index order."""
        return self.sorted_ids.take(np.argsort(self.indices))

    def encode_ids(self, ids: pa.DictionaryArray) -> np.ndarray:
        """Return the index of each ID, or -1 if it is unknown. The dictionary of `ids` must have no duplicates."""
        if not len(self) or not len(ids):
            return np.full(len(ids), -1, np.int32)
        distinct_ids = ids.dictionary.cast(pa.large_string())
        if len(self) > SCAN_RATIO * len(distinct_ids):
            positions = np.minimum(pc.search_sorted(self.sorted_ids, distinct_ids).to_numpy(), len(self) - 1)
            is_known = pc.equal(self.sorted_ids.take(positions), distinct_ids).to_numpy(zero_copy_only=False)
            indices = np.where(is_known, self.indices[positions], np.int32(-1))
        else:
            indices = np.full(len(distinct_ids) + 1, -1, np.int32)  # The last element absorbs the IDs not queried.
            indices[pc.index_in(self.sorted_ids, distinct_ids).fill_null(-1).to_numpy()] = self.indices
        return indices[ids.indices.to_numpy()]


def merge_ids(arrays: Iterable[pa.Array]) -> pa.Array:
    """Return the distinct strings of all `arrays`."""
    return pa.chunked_array([array.cast(pa.large_string()) for array in arrays], pa.large_string()).unique()


def build_vocabularies(ids: IdsByField) -> dict[str, Vocabulary]:
    """Build the vocabulary of each kind of ID."""

    def get_field_ids(*keys: tuple[str, str]) -> pa.Array:
        return merge_ids(ids[key] for key in keys if key in ids)

    def collect_ids(kind: str) -> pa.Array:
        keys = [
            (name, field)
            for name, table in TABLES.items()
            for field in table.vocabulary_fields
            if table.kinds[field] == kind
        ]
        kind_ids = get_field_ids(*keys)
        return kind_ids.filter(pc.not_equal(kind_ids, ""))

    items = collect_ids("item")
    item_entities = merge_ids([ids.get(("item_entities", "entity"), items), get_field_ids(("titles", "entities"))])
    return {
        "user": Vocabulary.from_ids(collect_ids("user"), get_field_ids(("interactions", "user"))),
        # Equal scores are ranked by index, so shuffling breaks ties in a fixed random order.
        "item": Vocabulary.from_ids(items, get_field_ids(("interactions", "item")), shuffle=True),
        "entity": Vocabulary.from_ids(collect_ids("entity"), item_entities),
        **{kind: Vocabulary.from_ids(collect_ids(kind), get_field_ids()) for kind in ("relation", "tag", "word")},
    }
