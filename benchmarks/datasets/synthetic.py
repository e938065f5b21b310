"""Seeded, skewed synthetic tables of any size.

Each user and item belongs to a cluster, which the interactions, follows, tags, titles and triples all reflect. Activity
is log-normal and popularity follows Zipf's law. One hot item and one hot user also have a fixed fraction of all rows.
`preprocessing.synthetic_data` simulates finer effects, but holds every row in memory and has no hot keys.
"""

import dataclasses
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

ROWS_PER_USER = 50
ROWS_PER_ITEM = 150
ITEMS_PER_CLUSTER = 200
IN_CLUSTER_PROBABILITY = 0.8
FOLLOWS_PER_USER = 5
ROWS_PER_TAG = 10
BATCH_ROWS = 1 << 21
START_TIMESTAMP = 1_735_689_600
DURATION_SECONDS = 365 * 86_400

CONFIG = """\
# Generated tables.
data:
  interactions: {path: interactions.csv}
  follows: {path: follows.csv}
  tags: {path: tags.csv}
  items: {path: items.csv, attributes: [brand, category]}
  triples: {path: triples.csv}
model: {name: lightgcn}
"""

type Batch = dict[str, pa.Array | np.ndarray]


@dataclasses.dataclass(frozen=True)
class Population:
    """The users or the items. Index n is in cluster `n % num_clusters`, and index 0 is the hot key."""

    id_prefix: str
    weights: np.ndarray
    """[cluster size] sampling weights, the same in every cluster."""
    num_clusters: int
    hot_fraction: float

    def __len__(self) -> int:
        return len(self.weights) * self.num_clusters

    def sample_indices(self, rng: np.random.Generator, anchors: np.ndarray) -> np.ndarray:
        """Sample an index for each of `anchors`, usually from the anchor's cluster."""
        count = len(anchors)
        random_clusters = rng.integers(self.num_clusters, size=count)
        clusters = np.where(rng.random(count) < IN_CLUSTER_PROBABILITY, anchors % self.num_clusters, random_clusters)
        ranks = rng.choice(len(self.weights), count, p=self.weights / self.weights.sum())
        return np.where(rng.random(count) < self.hot_fraction, 0, ranks * self.num_clusters + clusters)

    def format_ids(self, indices: np.ndarray) -> pa.Array:
        return _format_ids(self.id_prefix, indices)


def write_tables(
    output_directory: Path,
    num_rows: int,
    seed: int = 0,
    hot_user_fraction: float = 0.01,
    hot_item_fraction: float = 0.02,
) -> Path:
    """Write `num_rows` interactions and their side tables, and return the path of a config that reads them."""
    rng = np.random.default_rng(seed)
    num_clusters = max(2, num_rows // (ROWS_PER_ITEM * ITEMS_PER_CLUSTER))
    users_per_cluster = max(2, num_rows // (ROWS_PER_USER * num_clusters))
    items_per_cluster = max(2, num_rows // (ROWS_PER_ITEM * num_clusters))
    users = Population("u", rng.lognormal(0, 1, users_per_cluster), num_clusters, hot_user_fraction)
    items = Population("i", 1 / (np.arange(items_per_cluster) + 5.0), num_clusters, hot_item_fraction)

    def sample_user_batches(count: int) -> Iterator[np.ndarray]:
        for start in range(0, count, BATCH_ROWS):
            yield users.sample_indices(rng, rng.integers(num_clusters, size=min(BATCH_ROWS, count - start)))

    def sample_events(user: np.ndarray) -> tuple[np.ndarray, Batch]:
        # The hot user is a bot, which prefers no cluster.
        item = items.sample_indices(rng, np.where(user == 0, rng.integers(num_clusters, size=len(user)), user))
        time = START_TIMESTAMP + rng.integers(DURATION_SECONDS, size=len(user))
        return item, {"user": users.format_ids(user), "item": items.format_ids(item), "time": time}

    tables = {
        "interactions": (columns for _, columns in map(sample_events, sample_user_batches(num_rows))),
        "follows": (
            {"follower": users.format_ids(user), "followee": users.format_ids(users.sample_indices(rng, user))}
            for user in sample_user_batches(FOLLOWS_PER_USER * len(users))
        ),
        "tags": (
            columns | {"tag": _format_ids("t", item % num_clusters * 8 + rng.integers(8, size=len(item)))}
            for item, columns in map(sample_events, sample_user_batches(num_rows // ROWS_PER_TAG))
        ),
        "items": [_generate_catalog(rng, items)],
        "triples": _generate_triples(rng, items),
    }
    output_directory.mkdir(parents=True, exist_ok=True)
    for name, batches in tables.items():
        _write_csv(output_directory / f"{name}.csv", batches)
    config_path = output_directory / "config.yaml"
    config_path.write_text(CONFIG)
    return config_path


def _generate_catalog(rng: np.random.Generator, items: Population) -> Batch:
    item = np.arange(len(items))
    cluster = item % items.num_clusters
    # The tokenizer drops digits, so words consist of letters.
    words = pa.array(rng.integers(ord("a"), ord("z") + 1, (16 * items.num_clusters, 6), np.uint8).view("S6").ravel())
    title_words = (words.take(cluster * 16 + rng.integers(16, size=len(item))).cast(pa.string()) for _ in range(4))
    return {
        "item": items.format_ids(item),
        "title": pc.binary_join_element_wise(*title_words, " "),
        "category": _format_ids("c", cluster % 50),
        "brand": _format_ids("b", cluster * 10 + rng.integers(10, size=len(item))),
    }


def _generate_triples(rng: np.random.Generator, items: Population) -> Iterator[Batch]:
    item = np.arange(len(items))
    for relation in ("maker", "series", "theme", "place", "material"):
        tail = _format_ids(relation, items.sample_indices(rng, item))
        yield {"head": items.format_ids(item), "relation": pa.repeat(relation, len(item)), "tail": tail}


def _format_ids(prefix: str, indices: np.ndarray) -> pa.Array:
    return pc.binary_join_element_wise(prefix, pa.array(indices).cast(pa.string()), "")


def _write_csv(path: Path, batches: Iterable[Batch]) -> None:
    with path.open("wb") as file:
        for index, batch in enumerate(batches):
            options = csv.WriteOptions(include_header=index == 0, quoting_style="none", quoting_header="none")
            csv.write_csv(pa.table(batch), file, options)
