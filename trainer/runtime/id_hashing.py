"""64-bit hashes of external IDs, which identify a user, item or pair across datasets with different indices."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import scipy.sparse
import tensorflow as tf

from preprocessing.columns import Columns, DataSplit
from preprocessing.dataset.reader import Dataset
from preprocessing.dataset.training_data import TrainingData
from preprocessing.features.cache import cache_per_data
from preprocessing.features.knowledge_graph import KnowledgeGraph

type Vocabulary = np.ndarray
"""[V] uint64, the hash of the ID at each index."""

PAIR_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
"""Odd, so that multiplication modulo 2^64 is a bijection."""
PADDING = np.array([2**63], np.uint64)
"""The vocabulary of an index that has no ID. It is outside the range of `hash_ids`."""


def hash_ids(kind: str, ids: Sequence[str]) -> Vocabulary:
    """Hash each of `ids` together with `kind`. TensorFlow guarantees that the hash function never changes."""
    prefixed_ids = tf.strings.join([f"{kind} ", tf.constant(ids, tf.string)])
    return tf.strings.to_hash_bucket_fast(prefixed_ids, 2**63 - 1).numpy().astype(np.uint64)


@cache_per_data
def get_id_hashes(data: TrainingData, kind: str) -> Vocabulary:
    """Return the hashes of all the dataset's IDs of `kind`, including items that `data` omits."""
    return hash_ids(kind, data.read_ids(kind))


def get_vocabulary(data: TrainingData, *kinds: str) -> Vocabulary:
    """Return the hashes of the IDs in `data` of each of `kinds`, concatenated in that order."""
    return np.concatenate([get_id_hashes(data, kind)[: data.counts[kind]] for kind in kinds])


def get_node_vocabulary(data: TrainingData, graph: KnowledgeGraph) -> Vocabulary:
    """Return the vocabulary of the nodes of `graph`: the items, and then the entities that are not items."""
    entities = get_id_hashes(data, "entity")[graph.get_entities_after(data.num_items)]
    return np.concatenate([get_vocabulary(data, "item"), entities])


def get_relation_vocabulary(data: TrainingData, relation_indices: np.ndarray) -> Vocabulary:
    """Return the vocabulary of a graph's relations.

    Args:
        data: The data from which the graph was built.
        relation_indices: As in `KnowledgeGraph`: indices into the dataset's relations followed by their inverses, and
            -1 for a synthetic relation.
    """
    inverses = hash_ids("inverse relation", data.read_ids("relation"))
    stored = np.concatenate([get_id_hashes(data, "relation"), inverses])
    is_synthetic = relation_indices < 0
    synthetic = hash_ids("synthetic relation", [str(number) for number in range(is_synthetic.sum())])
    vocabulary = np.empty(len(relation_indices), np.uint64)
    vocabulary[~is_synthetic] = stored[relation_indices[~is_synthetic]]
    # Numbered from the end, because an empty graph has a placeholder relation before them.
    vocabulary[is_synthetic] = synthetic[::-1]
    return vocabulary


def get_link_vocabulary(data: TrainingData, links: scipy.sparse.csr_array) -> Vocabulary:
    """Return a hash for each stored entry of `links`, a [followers, followees] matrix."""
    users = get_id_hashes(data, "user")
    followers, followees = links.tocoo().coords
    return (users * PAIR_HASH_MULTIPLIER)[followers] ^ users[followees]


def pad_if_empty(vocabulary: Vocabulary) -> Vocabulary:
    """Return the vocabulary of an embedding table that has one unused row if `vocabulary` is empty."""
    return vocabulary if len(vocabulary) else PADDING


def hash_pairs(data: TrainingData, rows: Columns) -> np.ndarray:
    """Return a hash of the user ID and item ID of each of `rows`."""
    users = get_id_hashes(data, "user")
    items = get_id_hashes(data, "item")
    return (users * PAIR_HASH_MULTIPLIER)[rows["user"]] ^ items[rows["item"]]


def hash_pairs_by_split(dataset: Dataset) -> dict[str, np.ndarray]:
    """Return the pair hashes of each split's interactions, by the split's label."""
    data = dataset.load_training_data(DataSplit.TRAIN)
    return {split.label: hash_pairs(data, dataset.read_interactions(split)) for split in DataSplit}


def find_indices(hashes: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """Return the index in `reference` of each of `hashes`, or -1 where it is absent."""
    return pc.index_in(hashes, pa.array(reference)).fill_null(-1).to_numpy()
