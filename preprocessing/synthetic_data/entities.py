"""Samples the shop's items, users, follow graph and knowledge graph."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from preprocessing.synthetic_data import word_lists

ITEMS_PER_BRAND = 15
BRAND_STYLE_PROBABILITY = 0.85
NUM_LEADERS = 8
FRIENDS_PER_USER = 3
LEADERS_PER_USER = 1


@dataclass(frozen=True)
class Catalog:
    """The items and brands. Topics, materials, styles and brands are indices.

    The `item_` arrays have shape [num_items], and the `brand_` arrays [num_brands].
    """

    item_ids: np.ndarray
    item_topic: np.ndarray
    item_material: np.ndarray
    item_brand: np.ndarray
    item_style: np.ndarray
    item_popularity: np.ndarray
    brand_ids: np.ndarray
    brand_style: np.ndarray

    def to_table(self) -> pa.Table:
        """Return the `items` table."""
        return pa.table(
            {
                "item": self.item_ids,
                "title": np.char.title(np.char.replace(self.item_ids, "-", " ")),
                "category": np.array(list(word_lists.CATEGORIES))[self.item_topic],
                "brand": self.brand_ids[self.item_brand],
            }
        )


@dataclass(frozen=True)
class GroundTruth:
    """The latent variables that generate the purchases.

    The `user_` arrays have shape [num_users] and hold each user's preferences. The `item_` arrays have shape
    [num_items], and `item_popularity` sums to 1.
    """

    user_ids: np.ndarray
    user_topic: np.ndarray
    user_brand: np.ndarray
    user_style: np.ndarray
    user_is_leader: np.ndarray
    item_ids: np.ndarray
    item_topic: np.ndarray
    item_brand: np.ndarray
    item_style: np.ndarray
    item_popularity: np.ndarray


def sample_catalog(rng: np.random.Generator, num_items: int) -> Catalog:
    """Sample items with power-law popularity. Most have the style of their brand."""
    products_by_topic = [products for products, _ in word_lists.CATEGORIES.values()]
    item_ids, material, product = _sample_names(rng, num_items, word_lists.MATERIALS, "-", " ".join(products_by_topic))
    product_counts = [len(products.split()) for products in products_by_topic]
    topic_of_product = np.repeat(np.arange(len(products_by_topic)), product_counts)
    popularity = rng.permutation(1 / (np.arange(num_items) + 12.0))

    num_brands = max(num_items // ITEMS_PER_BRAND, 2)
    num_styles = len(word_lists.STYLES.split())
    brand_ids, _, _ = _sample_names(rng, num_brands, word_lists.BRAND_PREFIXES, "-", word_lists.BRAND_SUFFIXES)
    item_brand = rng.permutation(num_items) % num_brands
    brand_style = rng.permutation(num_brands) % num_styles
    has_brand_style = rng.random(num_items) < BRAND_STYLE_PROBABILITY
    return Catalog(
        item_ids=item_ids,
        item_topic=topic_of_product[product],
        item_material=material,
        item_brand=item_brand,
        item_style=np.where(has_brand_style, brand_style[item_brand], rng.integers(num_styles, size=num_items)),
        item_popularity=popularity / popularity.sum(),
        brand_ids=brand_ids,
        brand_style=brand_style,
    )


def sample_ground_truth(rng: np.random.Generator, catalog: Catalog, num_users: int) -> GroundTruth:
    """Sample users and their preferences."""
    # Preferences are copied from existing items, so that every user has matching items even in a tiny catalog.
    topic_items, brand_items = rng.integers(len(catalog.item_ids), size=(2, num_users))
    user_ids, _, _ = _sample_names(rng, num_users, word_lists.FIRST_NAMES, ".", word_lists.SURNAMES)
    return GroundTruth(
        user_ids=user_ids,
        user_topic=catalog.item_topic[topic_items],
        user_brand=catalog.item_brand[brand_items],
        user_style=catalog.item_style[brand_items],
        user_is_leader=np.arange(num_users) < min(NUM_LEADERS, num_users // 10),
        item_ids=catalog.item_ids,
        item_topic=catalog.item_topic,
        item_brand=catalog.item_brand,
        item_style=catalog.item_style,
        item_popularity=catalog.item_popularity,
    )


def sample_triples(rng: np.random.Generator, catalog: Catalog) -> pa.Table:
    """Return the knowledge graph: the attributes of items and brands, and a random town for each brand."""
    styles = np.array(word_lists.STYLES.split())
    relations = (
        (catalog.item_ids, "made_by", catalog.brand_ids[catalog.item_brand]),
        (catalog.item_ids, "material", np.array(word_lists.MATERIALS.split())[catalog.item_material]),
        (catalog.item_ids, "style", styles[catalog.item_style]),
        (catalog.brand_ids, "known_for", styles[catalog.brand_style]),
        (catalog.brand_ids, "based_in", rng.choice(word_lists.TOWNS.split(), len(catalog.brand_ids))),
    )
    return pa.concat_tables(
        pa.table({"head": heads, "relation": pa.repeat(relation, len(heads)), "tail": tails})
        for heads, relation, tails in relations
    )


def sample_follows(rng: np.random.Generator, is_leader: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the follower and followee indices of distinct edges, sorted by follower.

    Edges are independent of preferences, so friends are similar only through the purchases that they copy.
    """
    num_users = len(is_leader)
    edge_keys = []
    for is_candidate, mean_degree in ((~is_leader, FRIENDS_PER_USER), (is_leader, LEADERS_PER_USER)):
        degrees = rng.poisson(mean_degree if is_candidate.any() else 0, num_users)
        followers = np.repeat(np.arange(num_users), degrees)
        edge_keys.append(followers * num_users + rng.choice(np.flatnonzero(is_candidate), len(followers)))
    followers, followees = np.divmod(np.unique(np.concatenate(edge_keys)), num_users)
    is_self_loop = followers == followees
    return followers[~is_self_loop], followees[~is_self_loop]


def _sample_names(
    rng: np.random.Generator, count: int, prefixes: str, separator: str, suffixes: str
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Sample unique two-word names. A number is appended once all pairs are used.

    Returns:
        The names, and the index of each name's words in the space-separated `prefixes` and `suffixes`.
    """
    prefix_words = np.array(prefixes.split())
    suffix_words = np.array(suffixes.split())
    num_pairs = len(prefix_words) * len(suffix_words)
    repetition, pair_index = np.divmod(np.arange(count), num_pairs)
    prefix_index, suffix_index = np.divmod(rng.permutation(num_pairs)[pair_index], len(suffix_words))
    number = np.where(repetition > 0, separator + (repetition + 1).astype(str), "")
    return prefix_words[prefix_index] + separator + suffix_words[suffix_index] + number, prefix_index, suffix_index
