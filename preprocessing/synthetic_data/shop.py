"""Assembles the shop's tables, and writes them with a config."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from preprocessing.synthetic_data import entities
from preprocessing.synthetic_data.purchases import sample_purchases
from preprocessing.synthetic_data.reviews import sample_reviews

START_TIME = np.datetime64("2025-01-01T00:00:00")
CONFIG = """\
# This shop is synthetic: its users, items and purchases were generated, with known effects for models to recover.
data:
  interactions: {path: purchases.csv, text: review}
  follows: {path: follows.csv}
  items: {path: items.csv}
  triples: {path: knowledge.tsv}
model: {name: kgcl}
"""


@dataclass(frozen=True)
class Shop:
    """The input tables of a synthetic shop, its latent variables, and the `Cause` of each row of `purchases`."""

    purchases: pa.Table
    follows: pa.Table
    items: pa.Table
    knowledge: pa.Table
    truth: entities.GroundTruth
    causes: np.ndarray

    def write(self, directory: Path | str) -> Path:
        """Write the tables and a config that reads them, and return the config's path."""
        directory = Path(directory)
        directory.mkdir(parents=True, exist_ok=True)
        for name, table, delimiter in (
            ("purchases.csv", self.purchases, ","),
            ("follows.csv", self.follows, ","),
            ("items.csv", self.items, ","),
            ("knowledge.tsv", self.knowledge, "\t"),
        ):
            options = csv.WriteOptions(delimiter=delimiter, quoting_style="none", quoting_header="none")
            csv.write_csv(table, directory / name, options)
        config_path = directory / "shop.yaml"
        config_path.write_text(CONFIG)
        return config_path


def generate_shop(
    seed: int = 0,
    num_users: int = 1500,
    num_items: int = 600,
    *,
    purchases_per_user: int = 12,
    topics: float = 1.0,
    friends: float = 1.0,
    leaders: float = 1.0,
    graph: float = 1.0,
    reviews: float = 1.0,
) -> Shop:
    """Generate a shop with `num_users * purchases_per_user` purchases.

    Each of the following arguments scales one effect, and 0 removes it.

    Args:
        topics: Users buy within a preferred category, their topic.
        friends: Users buy what the accounts that they follow bought earlier.
        leaders: Users buy what the opinion leaders that they follow rated highly.
        graph: Users prefer one brand and its style, including items that few others buy.
        reviews: Review words come from the item's topic, and ratings are higher within the user's topic.
    """
    rng = np.random.default_rng(seed)  # All steps share it, so their order determines the output.
    catalog = entities.sample_catalog(rng, num_items)
    truth = entities.sample_ground_truth(rng, catalog, num_users)
    triples = entities.sample_triples(rng, catalog)
    followers, followees = entities.sample_follows(rng, truth.user_is_leader)
    cause_weights = np.array([0.03, 0.38 * topics, 0.3 * graph, 0.03 * graph, 0.14 * friends, 0.12 * leaders])
    purchases = sample_purchases(
        rng, truth, (followers, followees), purchases_per_user, cause_weights, topic_rating_bonus=1.2 * reviews
    )
    review_texts = sample_reviews(
        rng, truth.item_topic[purchases.items], purchases.ratings, on_topic_probability=1 - 0.25**reviews
    )

    user_ids = pa.array(truth.user_ids)
    items = catalog.to_table()
    purchase_columns = {
        "user": user_ids.take(purchases.users),
        "item": items["item"].take(purchases.items),
        "rating": purchases.ratings,
        "time": pc.replace_substring(pa.array(START_TIME + purchases.seconds).cast(pa.string()), " ", "T"),
        "review": review_texts,
    }
    follows = pa.table({"follower": user_ids.take(followers), "followee": user_ids.take(followees)})
    return Shop(pa.table(purchase_columns), follows, items, triples, truth, purchases.causes)
