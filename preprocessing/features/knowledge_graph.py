"""The knowledge graph, with items and entities as nodes."""

import dataclasses
import functools

import numpy as np
import scipy.sparse

from preprocessing.columns import Columns, decode_pairs, encode_pairs, mark_run_starts, select_rows
from preprocessing.dataset.training_data import TrainingData
from preprocessing.sparse import count_pairs

KNOWLEDGE_TABLES = ("triples", "attributes")


@dataclasses.dataclass(frozen=True)
class KnowledgeGraph:
    """Distinct triples, sorted by head and relation. Node i is item i, and the other entities follow the items."""

    heads: np.ndarray
    relations: np.ndarray
    tails: np.ndarray
    num_nodes: int
    relation_indices: np.ndarray
    """Each relation's index in the dataset. Inverses are offset by the vocabulary size, and -1 is a synthetic one."""
    entity_nodes: np.ndarray
    """The node of each entity of the dataset, or -1 if it was pruned."""

    @classmethod
    def from_data(
        cls, data: TrainingData, hops: int, inverses: bool = True, min_links: int = 1, roots: np.ndarray | None = None
    ) -> KnowledgeGraph:
        """Build the graph of the triples that are reachable from the items.

        Args:
            data: The source of the `triples`, `attributes` and `item_entities` tables.
            hops: The maximum length of a path from an item or a root.
            inverses: Whether to add a reverse triple, with an inverse relation, for each triple that has none.
            min_links: Entities with fewer neighbors are pruned, unless they are items or roots.
            roots: Indices of entities at which paths also start.
        """
        node_mapping = _build_node_mapping(data)
        entity_nodes = node_mapping.indices[node_mapping.indptr[data.num_items : -1]]
        is_root = np.arange(node_mapping.shape[0]) < data.num_items
        if roots is not None:
            is_root[entity_nodes[roots]] = True
        triples = _prune_entities(_read_node_triples(data, node_mapping), is_root, min_links)
        if inverses:
            triples = _add_inverses(triples, data.counts["relation"])
        heads, relations, tails = triples["head"], triples["relation"], triples["tail"]

        is_reached = is_root.copy()
        is_traversed = np.zeros(len(heads), bool)
        for _ in range(hops):
            is_traversed = is_reached[heads]
            is_reached[tails[is_traversed]] = True
        order = np.flatnonzero(is_traversed)
        order = order[np.lexsort([tails[order], relations[order], heads[order]])]
        order = order[mark_run_starts(heads[order], relations[order], tails[order])]
        nodes = np.where(is_reached, np.cumsum(is_reached) - 1, -1).astype(np.int32)
        relation_indices, relations = np.unique(relations[order], return_inverse=True)
        return cls(
            heads=nodes[heads[order]],
            relations=relations.astype(np.int32),
            tails=nodes[tails[order]],
            num_nodes=int(is_reached.sum()),
            relation_indices=relation_indices if len(relation_indices) else np.array([-1]),
            entity_nodes=nodes[entity_nodes],
        )

    @property
    def num_relations(self) -> int:
        return len(self.relation_indices)

    @functools.cached_property
    def offsets(self) -> np.ndarray:
        """[num_nodes + 1] CSR offsets: node n is the head of the triples `offsets[n]:offsets[n + 1]`."""
        return np.searchsorted(self.heads, np.arange(self.num_nodes + 1))

    @property
    def degrees(self) -> np.ndarray:
        """[num_nodes] out-degrees."""
        return np.diff(self.offsets)

    @property
    def adjacency(self) -> scipy.sparse.csr_array:
        """[num_nodes, num_nodes] whether any relation links a head to a tail."""
        values = np.ones(len(self.heads), bool)
        return scipy.sparse.csr_array((values, (self.heads, self.tails)), (self.num_nodes, self.num_nodes))

    def get_entities_after(self, num_items: int) -> np.ndarray:
        """Return the entity index of each node that follows the items."""
        return np.flatnonzero(self.entity_nodes >= num_items)

    def add_links(self, heads: np.ndarray, tails: np.ndarray, num_nodes: int | None = None) -> KnowledgeGraph:
        """Return a copy with additional triples of one new, synthetic relation. Each is last among its head's."""
        relations = np.pad(self.relations, (0, len(heads)), constant_values=self.num_relations)
        heads = np.append(self.heads, heads)
        tails = np.append(self.tails, tails)
        order = np.argsort(heads, kind="stable")
        heads, relations, tails = (column[order].astype(np.int32) for column in (heads, relations, tails))
        relation_indices = np.append(self.relation_indices, -1)
        return KnowledgeGraph(heads, relations, tails, num_nodes or self.num_nodes, relation_indices, self.entity_nodes)

    def corrupt_tails(self, rng: np.random.Generator, triple_indices: np.ndarray) -> Columns:
        """Return `head`, `relation`, `tail` and a `corrupted_tail`, sampled from the tails of the same relation."""
        tails, offsets = self._tails_by_relation
        relations = self.relations[triple_indices]
        return {
            "head": self.heads[triple_indices],
            "relation": relations,
            "tail": self.tails[triple_indices],
            "corrupted_tail": tails[rng.integers(offsets[relations], offsets[relations + 1])],
        }

    def sample_head_triples(self, rng: np.random.Generator, heads: np.ndarray) -> np.ndarray:
        """Sample the index of one triple for each of `heads`."""
        return rng.integers(self.offsets[heads], self.offsets[heads + 1])

    @functools.cached_property
    def _tails_by_relation(self) -> tuple[np.ndarray, np.ndarray]:
        relations, tails = decode_pairs(np.unique(encode_pairs(self.relations, self.tails)))
        return tails.astype(np.int32), np.searchsorted(relations, np.arange(self.num_relations + 1))


def build_entity_item_matrix(data: TrainingData) -> scipy.sparse.csr_array:
    """Build the [num_entities, num_items] matrix that is nonzero where an entity represents an item."""
    links = data.read_edges("item_entities")
    return count_pairs(links["entity"], links["item"], (data.counts["entity"], data.num_items))


def _build_node_mapping(data: TrainingData) -> scipy.sparse.csr_array:
    """Build a square matrix over items and then entities. It maps linked entities to items, and the rest to itself."""
    entities, items = build_entity_item_matrix(data).tocoo().coords
    num_nodes = data.num_items + data.counts["entity"]
    linked_nodes = entities + data.num_items
    other_nodes = np.setdiff1d(np.arange(num_nodes), linked_nodes)
    return count_pairs(np.append(linked_nodes, other_nodes), np.append(items, other_nodes), (num_nodes, num_nodes))


def _read_node_triples(data: TrainingData, node_mapping: scipy.sparse.csr_array) -> Columns:
    """Read the triples and attributes. A triple is repeated for each item that its head or tail represents."""
    entity_triples = data.read_edges("triples")
    attributes = data.read_edges("attributes")
    triples = {
        "head": np.append(entity_triples["head"] + data.num_items, attributes["item"]),
        "relation": np.append(entity_triples["relation"], attributes["relation"]),
        "tail": np.append(entity_triples["tail"], attributes["value"]) + data.num_items,
    }
    for endpoint in ("head", "tail"):
        triple_indices, nodes = node_mapping[triples[endpoint]].tocoo().coords
        triples = select_rows(triples, triple_indices) | {endpoint: nodes}
    return triples


def _prune_entities(triples: Columns, is_root: np.ndarray, min_links: int) -> Columns:
    undirected_edges = np.unique(encode_pairs(*np.sort([triples["head"], triples["tail"]], axis=0)))
    degrees = np.bincount(np.concatenate(decode_pairs(undirected_edges)), minlength=len(is_root))
    is_kept = is_root | (degrees >= min_links)
    return select_rows(triples, is_kept[triples["head"]] & is_kept[triples["tail"]])


def _add_inverses(triples: Columns, num_relations: int) -> Columns:
    heads, relations, tails = triples["head"], triples["relation"], triples["tail"]
    is_one_way = ~np.isin(encode_pairs(tails, heads), encode_pairs(heads, tails))
    return {
        "head": np.append(heads, tails[is_one_way]),
        "relation": np.append(relations, relations[is_one_way] + num_relations),
        "tail": np.append(tails, heads[is_one_way]),
    }
