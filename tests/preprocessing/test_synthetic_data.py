"""The synthetic shop is reproducible, and its effects can be measured from its tables."""

import hashlib
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
import yaml
from pyarrow import csv

from preprocessing.synthetic_data import CATEGORIES, Shop, generate_shop
from preprocessing.synthetic_data.entities import NUM_LEADERS
from preprocessing.synthetic_data.purchases import GOOD_RATING


@pytest.fixture(scope="module")
def shop() -> Shop:
    return generate_shop()


def find_indices(column: pa.ChunkedArray, ids: np.ndarray) -> np.ndarray:
    return pc.index_in(column, pa.array(ids)).to_numpy()


def get_purchase_indices(shop: Shop) -> tuple[np.ndarray, np.ndarray]:
    purchases = shop.purchases
    return find_indices(purchases["user"], shop.truth.user_ids), find_indices(purchases["item"], shop.truth.item_ids)


def build_purchase_matrix(shop: Shop, mask: np.ndarray | slice = slice(None)) -> np.ndarray:
    user, item = get_purchase_indices(shop)
    matrix = np.zeros((len(shop.truth.user_ids), len(shop.truth.item_ids)), np.float32)
    matrix[user[mask], item[mask]] = 1
    return matrix


def compute_co_purchase_lift(shop: Shop, label: np.ndarray, item_mask: np.ndarray | slice = slice(None)) -> float:
    """Return the co-purchase rate of items with equal labels relative to other pairs, adjusted for popularity."""
    matrix, label = build_purchase_matrix(shop)[:, item_mask], label[item_mask]
    observed, expected = matrix.T @ matrix, np.outer(matrix.sum(0), matrix.sum(0))
    same_label, different_label = (label[:, None] == label) & ~np.eye(len(label), dtype=bool), label[:, None] != label
    return (observed[same_label].sum() / expected[same_label].sum()) / (
        observed[different_label].sum() / expected[different_label].sum()
    )


def compute_follow_lift(shop: Shop, to_leaders: bool, source_purchases: np.ndarray) -> float:
    """Return how often followers buy their followees' `source_purchases`, relative to all users."""
    follower, followee = (find_indices(column, shop.truth.user_ids) for column in shop.follows.columns)
    mask = np.isin(followee, np.argsort(np.bincount(followee))[-NUM_LEADERS:]) == to_leaders
    matrix = build_purchase_matrix(shop)
    follower_items, followee_items = matrix[follower[mask]], source_purchases[followee[mask]]
    return (follower_items * followee_items).sum() / (
        follower_items.sum(1) @ (followee_items @ matrix.sum(0)) / matrix.sum()
    )


def compute_topic_lift(shop: Shop) -> float:
    return compute_co_purchase_lift(shop, shop.items["category"].to_numpy())


def compute_rare_item_brand_lift(shop: Shop) -> float:
    made_by = shop.knowledge.filter(pc.field("relation") == "made_by")
    brand = made_by["tail"].to_numpy()[np.argsort(find_indices(made_by["head"], shop.truth.item_ids))]
    buyers = build_purchase_matrix(shop).sum(0)
    return compute_co_purchase_lift(shop, brand, item_mask=buyers <= np.quantile(buyers, 0.75))


def compute_friend_lift(shop: Shop) -> float:
    return compute_follow_lift(shop, to_leaders=False, source_purchases=build_purchase_matrix(shop))


def compute_leader_lift(shop: Shop) -> float:
    return compute_follow_lift(
        shop,
        to_leaders=True,
        source_purchases=build_purchase_matrix(shop, shop.purchases["rating"].to_numpy() >= GOOD_RATING),
    )


def compute_topic_word_lift(shop: Shop) -> float:
    reviews = shop.purchases.join(shop.items, "item").filter(pc.field("category") == "kitchen")["review"]
    words = pc.list_flatten(pc.list_slice(pc.ascii_split_whitespace(reviews), 1))
    return np.isin(words.to_numpy(), CATEGORIES["kitchen"][1].split()).mean() * len(CATEGORIES)


def compute_topic_rating_lift(shop: Shop) -> float:
    user, item = get_purchase_indices(shop)
    match = shop.truth.user_topic[user] == shop.truth.item_topic[item]
    rating = shop.purchases["rating"].to_numpy()
    return 1 + rating[match].mean() - rating[~match].mean()


@pytest.mark.parametrize(
    ("effect", "compute_lift"),
    [
        ("topics", compute_topic_lift),
        ("friends", compute_friend_lift),
        ("leaders", compute_leader_lift),
        ("graph", compute_rare_item_brand_lift),
        ("reviews", compute_topic_word_lift),
        ("reviews", compute_topic_rating_lift),
    ],
)
def test_effect_is_present_and_absent_at_scale_zero(
    shop: Shop, effect: str, compute_lift: Callable[[Shop], float]
) -> None:
    assert compute_lift(shop) > 1.3
    assert compute_lift(generate_shop(**{effect: 0})) == pytest.approx(1, abs=0.15)


def test_followers_do_not_copy_low_rated_purchases(shop: Shop) -> None:
    low_rated = build_purchase_matrix(shop) - build_purchase_matrix(
        shop, shop.purchases["rating"].to_numpy() >= GOOD_RATING
    )
    assert compute_follow_lift(shop, to_leaders=True, source_purchases=low_rated) < 1.1


def test_seed_determines_the_tables(shop: Shop) -> None:
    repeated, other = generate_shop(), generate_shop(seed=1)
    for table in ("purchases", "follows", "items", "knowledge"):
        assert getattr(shop, table).equals(getattr(repeated, table))
        assert not getattr(shop, table).equals(getattr(other, table))


def test_output_for_a_seed_is_stable(tmp_path: Path) -> None:
    """The figures in the docs and the thresholds of the model tests depend on the exact output."""
    generate_shop(1, 90, 70).write(tmp_path)
    content = b"".join(path.read_bytes() for path in sorted(tmp_path.glob("*.[ct]sv")))
    assert hashlib.sha256(content).hexdigest().startswith("9e6ed8d258dff9b2")


def test_time_split_has_mostly_known_and_some_cold_start_users(shop: Shop) -> None:
    user, _ = get_purchase_indices(shop)
    early, late = np.split(user[np.argsort(shop.purchases["time"].to_numpy())], [int(0.8 * len(user))])
    assert 0.9 < np.isin(np.unique(late), early).mean() < 1


def test_a_few_purchases_are_repeats(shop: Shop) -> None:
    assert 0 < 1 - build_purchase_matrix(shop).sum() / len(shop.purchases) < 0.05


@pytest.mark.parametrize(("num_users", "num_items"), [(2, 3), (4000, 2500)])
def test_any_size_has_unique_ids_and_the_requested_purchase_count(num_users: int, num_items: int) -> None:
    shop = generate_shop(num_users=num_users, num_items=num_items, purchases_per_user=5)
    assert len(shop.purchases) == 5 * num_users
    assert len(shop.purchases["user"].unique()) == num_users
    assert len(shop.items["item"].unique()) == num_items


def test_written_config_refers_to_the_written_tables(shop: Shop, tmp_path: Path) -> None:
    config = shop.write(tmp_path / "shop").read_text()
    assert "synthetic" in config.splitlines()[0]
    data = yaml.safe_load(config)["data"]
    tables = {"interactions": shop.purchases, "follows": shop.follows, "items": shop.items, "triples": shop.knowledge}
    for key, table in tables.items():
        path = tmp_path / "shop" / data[key]["path"]
        parsing = csv.ParseOptions(delimiter="\t" if path.suffix == ".tsv" else ",")
        read = csv.read_csv(path, parse_options=parsing, convert_options=csv.ConvertOptions(column_types=table.schema))
        assert read.equals(table)
