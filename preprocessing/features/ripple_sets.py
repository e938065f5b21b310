"""Ripple sets: samples of the triples at each hop from a user's positive items."""

import numpy as np

from configs.models.knowledge import RippleNetSettings
from preprocessing.dataset.training_data import TrainingData
from preprocessing.features.cache import FeatureCache
from preprocessing.features.knowledge_graph import KnowledgeGraph


def sample_ripple_sets(
    data: TrainingData, settings: RippleNetSettings, seed: int, cache: FeatureCache
) -> tuple[KnowledgeGraph, np.ndarray]:
    """Sample every user's ripple sets, or read them from `cache`.

    Returns:
        The knowledge graph, and an array of shape [num_users, 2, num_hops, ripple_size]. Along axis 1 it has the index
        of a triple, and the item at which the path to that triple starts. Both are -1 if the user has no triples.
    """
    graph = KnowledgeGraph.from_data(data, settings.num_hops, settings.inverse_relations, settings.min_links)
    if settings.self_links or not len(graph.heads):
        graph = graph.add_links(np.arange(data.num_items), np.arange(data.num_items))
    arrays = data.positives.indptr, data.positives.indices, graph.offsets, graph.tails
    options = settings.num_hops, settings.ripple_size, settings.self_links
    return graph, cache.sample_array("ripples", _sample_block, data.num_users, seed, *arrays, *options)


def _sample_block(
    rng: np.random.Generator,
    users: np.ndarray,
    history_offsets: np.ndarray,
    history_items: np.ndarray,
    triple_offsets: np.ndarray,
    tails: np.ndarray,
    num_hops: int,
    ripple_size: int,
    self_links: bool,
) -> np.ndarray:
    user_offsets = history_offsets[users[0] : users[-1] + 2]
    origins = history_items[user_offsets[0] : user_offsets[-1]]
    frontier = origins
    user_offsets = user_offsets - user_offsets[0]
    hops = [np.full((len(users), 2, ripple_size), -1)]
    for hop in range(num_hops):
        starts, stops = triple_offsets[frontier], triple_offsets[frontier + 1]
        if self_links and hop == 0:  # An item's self-loop is its last triple.
            starts = stops - 1
        # Systematic sampling from a user's concatenated triples has no duplicates unless there are too few triples.
        node_offsets = np.append(0, np.cumsum(np.where(origins >= 0, stops - starts, 0)))
        triple_counts = np.diff(node_offsets[user_offsets])[:, None]
        phases = rng.integers(np.maximum(triple_counts, 1))
        strides = (phases + np.arange(ripple_size) * triple_counts) // ripple_size
        positions = node_offsets[user_offsets[:-1], None] + strides
        sources = np.searchsorted(node_offsets, positions, "right") - 1
        triple_indices = np.append(starts, 0)[sources] + positions - node_offsets[sources]
        samples = np.stack([triple_indices, np.append(origins, -1)[sources]], 1)
        hops.append(np.where(triple_counts[:, None] > 0, samples, hops[-1]))  # An empty hop repeats the previous one.
        frontier = tails[hops[-1][:, 0]].ravel()
        origins = hops[-1][:, 1].ravel()
        user_offsets = np.arange(len(users) + 1) * ripple_size
    return np.stack(hops[1:], 2)
