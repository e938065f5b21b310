"""The knowledge graph as one-hop triples (item, relation, entity)."""

import dataclasses

import numpy as np

from preprocessing.columns import mark_run_starts
from preprocessing.dataset.training_data import TrainingData
from preprocessing.features.cache import cache_per_data
from preprocessing.features.knowledge_graph import build_entity_item_matrix


@dataclasses.dataclass(frozen=True)
class ItemTriples:
    """Distinct triples, sorted by item. Entities and relations are reindexed over those that occur."""

    items: np.ndarray
    relations: np.ndarray
    entities: np.ndarray
    entity_indices: np.ndarray
    """The dataset's index of each entity."""
    relation_indices: np.ndarray
    """The dataset's index of each relation. The inverse of relation r has the index r + the number of relations."""

    @classmethod
    def from_data(cls, data: TrainingData) -> ItemTriples:
        """Collect each item's attributes and its linked entities' triples, inverted where the item is the tail."""
        attributes = data.read_edges("attributes")
        chunks = [[attributes["item"], attributes["relation"], attributes["value"]]]
        if "triples" in data.tables:
            triples = data.read_edges("triples")
            entity_items = build_entity_item_matrix(data)
            for source, target, relation_offset in (("head", "tail", 0), ("tail", "head", data.counts["relation"])):
                indices, items = entity_items[triples[source]].tocoo().coords
                chunks.append([items, triples["relation"][indices] + relation_offset, triples[target][indices]])
        items, relations, entities = np.concatenate(chunks, 1)
        order = np.lexsort([entities, relations, items])
        order = order[mark_run_starts(items[order], relations[order], entities[order])]
        relation_indices, relations = np.unique(relations[order], return_inverse=True)
        entity_indices, entities = np.unique(entities[order], return_inverse=True)
        columns = items[order], relations, entities, entity_indices, relation_indices
        return cls(*(column.astype(np.int32) for column in columns))

    def select_triples(self, indices: np.ndarray) -> ItemTriples:
        """Select triples by index or by mask, without reindexing entities and relations."""
        return dataclasses.replace(
            self, items=self.items[indices], relations=self.relations[indices], entities=self.entities[indices]
        )

    def sample_per_item(self, rng: np.random.Generator, max_count: int, shared_first: bool) -> ItemTriples:
        """Sample at most `max_count` triples of each item. `shared_first` prefers entities that recur."""
        is_deferred = (np.bincount(self.entities) == 1)[self.entities] & shared_first
        order = np.lexsort([rng.random(len(self.items)), is_deferred, self.items])
        ranks = np.arange(len(order)) - np.searchsorted(self.items, self.items)
        return self.select_triples(order[ranks < max_count])


@cache_per_data
def get_item_triples(data: TrainingData) -> ItemTriples:
    """Return the triples of `data`, which are computed once for all trials of a search."""
    return ItemTriples.from_data(data)
