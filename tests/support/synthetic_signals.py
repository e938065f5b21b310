"""Pairs of synthetic datasets with the same test split: one contains a signal, and the other has it shuffled."""

import dataclasses
import functools

import numpy as np
import pyarrow as pa

from preprocessing.synthetic_data import generate_shop
from tests.support.content_fixtures import write_catalog
from tests.support.helpers import build_dataset

generate_default_shop = functools.partial(generate_shop, 2, 700, 600, purchases_per_user=8)
generate_social_shop = functools.partial(generate_default_shop, friends=6, leaders=6)
# Each item has few ratings, so only the reviews reveal its topic.
generate_review_shop = functools.partial(
    generate_shop, 2, 100, 2000, purchases_per_user=50, graph=0, friends=0, leaders=0, reviews=2
)


def generate_leader_shop():
    """Generate the structure that GoRec assumes: each topic and each brand has one leader, whom its users follow."""
    shop = generate_default_shop()
    truth = shop.truth
    leaders = [np.argmax(groups[:, None] == groups, 1) for groups in (truth.user_topic, truth.user_brand)]
    follows = pa.table({"follower": np.tile(truth.user_ids, 2), "followee": truth.user_ids[np.concatenate(leaders)]})
    return dataclasses.replace(shop, follows=follows)


def generate_homophily_shop():
    """Generate the structure that the trust models assume: users follow others who share their topic."""
    shop = generate_default_shop()
    truth = shop.truth
    shares_topic = truth.user_topic[:, None] == truth.user_topic
    followers, followees = np.nonzero(shares_topic & (np.random.default_rng(0).random(shares_topic.shape) < 0.12))
    follows = pa.table({"follower": truth.user_ids[followers], "followee": truth.user_ids[followees]})
    return dataclasses.replace(shop, follows=follows)


def shuffle_column(table, column):
    order = np.random.default_rng(0).permutation(len(table))
    return table.set_column(table.column_names.index(column), column, table[column].take(order))


def resample_column(table, column, values):
    samples = np.random.default_rng(0).choice(values, len(table))
    return table.set_column(table.column_names.index(column), column, [samples])


def shuffle_followers(shop):
    return {"follows": shuffle_column(shop.follows, "follower")}


# For each signal: the function that generates its shop, and the function that returns the tables without the signal.
SIGNALS = {
    "popularity": (
        generate_homophily_shop,
        lambda shop: {"purchases": resample_column(shop.purchases, "item", shop.truth.item_ids)},
    ),
    "interactions": (generate_homophily_shop, lambda shop: {"purchases": shuffle_column(shop.purchases, "user")}),
    "triples": (generate_homophily_shop, lambda shop: {"knowledge": shuffle_column(shop.knowledge, "head")}),
    "trust": (generate_homophily_shop, shuffle_followers),
    "leaders": (generate_leader_shop, shuffle_followers),
    "follows": (generate_social_shop, shuffle_followers),
    "catalog": (generate_default_shop, lambda shop: {}),  # `write_catalog` shuffles this signal.
    "mean": (
        generate_review_shop,
        lambda shop: {"purchases": resample_column(shop.purchases, "rating", [1, 2, 3, 4, 5])},
    ),
    "ratings": (generate_review_shop, lambda shop: {"purchases": shuffle_column(shop.purchases, "rating")}),
    "reviews": (generate_review_shop, lambda shop: {"purchases": shuffle_column(shop.purchases, "review")}),
}


@functools.cache
def build_signal_dataset(signal, is_shuffled, root):
    """Build the dataset of `signal` under the directory `root`. The last quarter of the purchases is the test split."""
    generate, remove_signal = SIGNALS[signal]
    # Signals with the same shop share one unshuffled dataset.
    first_signal = next(name for name in SIGNALS if SIGNALS[name][0] is generate)
    if not is_shuffled and first_signal != signal:
        return build_signal_dataset(first_signal, False, root)

    shop = generate()
    directory = root / f"{signal}-{is_shuffled}"
    train_count = len(shop.purchases) * 3 // 4
    dataclasses.replace(shop, purchases=shop.purchases.slice(train_count)).write(directory / "future")
    train_shop = dataclasses.replace(shop, purchases=shop.purchases.slice(0, train_count))
    if is_shuffled:
        train_shop = dataclasses.replace(train_shop, **remove_signal(train_shop))
    config = train_shop.write(directory)
    overrides = ["data.split={test: future/purchases.csv, validation_share: 0}", "data.min_rating=null"]
    if signal == "catalog":
        overrides += [*write_catalog(shop.truth, directory, is_shuffled), "data.triples=null"]
    return build_dataset(config, *overrides)
