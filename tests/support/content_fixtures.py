"""Titles, text, images, tags and links for a synthetic shop, which reveal each item's topic and brand."""

import itertools
import string

import numpy as np
import pyarrow as pa
from PIL import Image
from pyarrow import csv

TOPIC_WORDS = np.array([f"topic{letter}" for letter in string.ascii_lowercase])
BRAND_WORDS = np.array([f"brand{first}{second}" for first, second in itertools.product("abcdefgh", repeat=2)])


def write_catalog(truth, directory, shuffle=False, image_count=0):
    """Write the `items`, `tags` and `item_links` tables, and return the config overrides that read them.

    Args:
        truth: The shop's `GroundTruth`.
        directory: The directory of the shop's config.
        shuffle: Whether to permute the item IDs, which makes the content uninformative.
        image_count: The number of items that have an image.
    """
    rng = np.random.default_rng(0)
    item_ids = rng.permutation(truth.item_ids) if shuffle else truth.item_ids
    topics = TOPIC_WORDS[truth.item_topic]
    brands = BRAND_WORDS[truth.item_brand]
    topic_colors = rng.integers(256, size=(len(TOPIC_WORDS), 3))
    for index in range(image_count):
        pixels = topic_colors[truth.item_topic[index]] + rng.integers(-20, 20, (40, 30, 3))
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(directory / f"{index}.png")
    items = [
        {
            "item": item_id,
            "title": f"{brand} fine {topic}",
            "text": f"a {topic} by {brand}, like every {topic}" if index % 7 else "",
            "image": f"{index}.png" if index < image_count else "",
            "entities": f"Q{brand}:{brand}" if index % 3 else "",
            "category": topic,
        }
        for index, (item_id, brand, topic) in enumerate(zip(item_ids, brands, topics, strict=True))
    ]
    tags = {
        "item": np.tile(item_ids, 2),
        "tag": np.append(topics, brands),
        "user": rng.choice([*truth.user_ids[:5], ""], 2 * len(item_ids)),
    }
    order = np.argsort(brands, kind="stable")  # The items of each brand are linked in a chain.
    is_linked = brands[order][1:] == brands[order][:-1]
    links = {"source": item_ids[order][1:][is_linked], "target": item_ids[order][:-1][is_linked]}
    tables = {"items": pa.Table.from_pylist(items), "tags": pa.table(tags), "item_links": pa.table(links)}
    for name, table in tables.items():
        csv.write_csv(table, directory / f"rich-{name}.csv")
    return [f"data.{name}=rich-{name}.csv" for name in tables]
