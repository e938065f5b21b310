"""The item graph, from explicit links or shared features, and random walks on it."""

import numpy as np
import scipy.sparse

from configs.errors import UserError
from configs.models.network import CdneSettings
from preprocessing.columns import find_run_bounds
from preprocessing.dataset.training_data import TrainingData
from preprocessing.features.cache import FeatureCache
from preprocessing.features.knowledge_graph import KnowledgeGraph
from preprocessing.sparse import keep_top_entries

MAX_NEIGHBORS = 20
MAX_ITEMS_PER_FEATURE = 1000
"""An attribute value or a user with more items is uninformative, and would link them all."""
BLOCK_PAIRS = 1 << 23
DEFAULT_MIN_SHARED = {"attributes": 1, "readers": 4}
TABLES_BY_SOURCE = {"given": {"item_links"}, "attributes": {"attributes", "triples"}, "readers": {"interactions"}}
"""The tables that can supply each value of `model.links`, in order of preference."""


def sample_random_walks(data: TrainingData, settings: CdneSettings, seed: int, cache: FeatureCache) -> np.ndarray:
    """Sample uniform random walks from every item, or read them from `cache`.

    Returns:
        The visited items, of shape [num_items, num_walks, walk_length]. The walks of an isolated item are all -1.
    """
    links = build_item_links(data, settings)
    inputs = links.indptr, links.indices, settings.num_walks, settings.walk_length
    return cache.sample_array("walks", _sample_block, data.num_items, seed, *inputs)


def build_item_links(data: TrainingData, settings: CdneSettings) -> scipy.sparse.csr_array:
    """Build the symmetric [num_items, num_items] adjacency matrix from the source that `settings.links` selects."""
    available_sources = [source for source, tables in TABLES_BY_SOURCE.items() if tables & data.tables]
    source = settings.links or available_sources[0]
    shape = data.num_items, data.num_items
    if source == "none":
        return scipy.sparse.csr_array(shape)
    if source not in available_sources:
        setting = "data.item_links" if source == "given" else "data.items.attributes"
        raise UserError(f"`model.links` is '{source}', which needs `{setting}`. Add it, or remove `model.links`.")
    if source == "given":
        edges = data.read_edges("item_links")
        links = scipy.sparse.csr_array((np.ones(len(edges["source"])), (edges["source"], edges["target"])), shape)
    else:
        if source == "readers":
            features = (data.positives.T > 0).tocsr()
        else:
            features = KnowledgeGraph.from_data(data, hops=1).adjacency[: data.num_items]
        links = _find_similar_items(features, settings.min_shared or DEFAULT_MIN_SHARED[source])
    return (links + links.T).tocsr().sorted_indices()


def _find_similar_items(features: scipy.sparse.csr_array, min_shared: int) -> scipy.sparse.csr_array:
    """Keep each item's nearest neighbors by cosine similarity, among the items with `min_shared` common features."""
    features = features[:, features.sum(0) <= MAX_ITEMS_PER_FEATURE].astype(np.float32)
    pair_counts = features @ features.sum(0)
    inverse_norms = np.maximum(features.sum(1), 1) ** -0.5
    transposed = features.T.tocsr()
    blocks = []
    for start, stop in find_run_bounds(np.cumsum(pair_counts, dtype=np.int64) // BLOCK_PAIRS):
        overlaps = (features[start:stop] @ transposed).tocoo()
        is_candidate = (overlaps.data >= min_shared) & (overlaps.row + start != overlaps.col)
        overlaps.data *= np.where(is_candidate, inverse_norms[overlaps.col], 0)
        overlaps.eliminate_zeros()
        blocks.append(keep_top_entries(overlaps.tocsr(), MAX_NEIGHBORS))
    return scipy.sparse.vstack(blocks, "csr")


def _sample_block(
    rng: np.random.Generator,
    items: np.ndarray,
    offsets: np.ndarray,
    neighbors: np.ndarray,
    num_walks: int,
    walk_length: int,
) -> np.ndarray:
    walks = np.full((len(items), num_walks, walk_length), -1)
    has_neighbors = offsets[items + 1] > offsets[items]
    nodes = items[has_neighbors, None].repeat(num_walks, 1)
    for step in range(walk_length):
        nodes = neighbors[rng.integers(offsets[nodes], offsets[nodes + 1])]
        walks[has_neighbors, :, step] = nodes
    return walks
