"""A hot user, item or pair is processed in chunks of bounded size, with the same result as in one chunk."""

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import csv

from preprocessing.columns import count_rows
from preprocessing.pipeline.vocabulary import Vocabulary
from preprocessing.readers import batches
from preprocessing.splitting import external_sort
from tests.support.dataset_snapshot import read_contents
from tests.support.helpers import build_dataset, write_config

NUM_ROWS = 4000


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    """A bot has most rows, and most of those are one pair. One item has every tag, and one user most follows."""
    directory = tmp_path_factory.mktemp("skewed")
    rng = np.random.default_rng(0)

    def sample_ids(prefix, count, hot_fraction):
        indices = np.where(rng.random(NUM_ROWS) < hot_fraction, 0, rng.integers(count, size=NUM_ROWS))
        return np.char.add(prefix, indices.astype(str))

    def add_nulls(values):
        return pa.array(values, mask=rng.random(NUM_ROWS) < 0.05)

    def sample_times():
        return add_nulls(1_700_000_000 + rng.integers(300, size=NUM_ROWS))

    def sample_clicks():
        return {
            "user": sample_ids("u", 20, 0.9),
            "item": sample_ids("i", 150, 0.6),
            "time": sample_times(),
            "rating": add_nulls(rng.integers(1, 6, NUM_ROWS)),
            "plays": rng.integers(5, size=NUM_ROWS),
            "review": rng.choice(["good tea", "bad jam", "so so", ""], NUM_ROWS),
        }

    tables = {
        "clicks": sample_clicks(),
        "test": sample_clicks(),
        "tags": {
            "item": sample_ids("i", 1, 1),
            "tag": sample_ids("t", 900, 0.5),
            "user": rng.choice(["", "u0"], NUM_ROWS),
            "time": sample_times(),
        },
        "follows": {
            "follower": sample_ids("u", 50, 0.9),
            "followee": sample_ids("u", 900, 0.3),
            "time": sample_times(),
        },
    }
    for name, columns in tables.items():
        csv.write_csv(pa.table(columns), directory / f"{name}.csv")
    return write_config(
        directory,
        {},
        interactions={"path": "clicks.csv", "weight": "plays"},
        tags="tags.csv",
        follows={"path": "follows.csv", "mutual": True},
    )


@pytest.mark.parametrize(
    "overrides",
    [
        ["data.interactions.text=review"],
        ["data.repeats=true"],
        ["data.split.kind=random", "data.min_rating=3"],
        ["data.split.kind=random", "data.repeats=true", "data.interactions.text=review"],
        ["data.split.test=test.csv"],
        ["data.split.kind=items"],
    ],
    ids=" ".join,
)
def test_chunks_are_bounded_and_give_the_same_dataset(config, monkeypatch, overrides):
    sizes = []
    read_spilled_rows = external_sort.read_spilled_rows

    def record_size(spilled_batches):
        rows = read_spilled_rows(spilled_batches)
        sizes.append(count_rows(rows))
        return rows

    monkeypatch.setattr(external_sort, "read_spilled_rows", record_size)
    monkeypatch.setattr(batches, "BLOCK_BYTES", 8192)
    expected = read_contents(build_dataset(config, *overrides))
    assert max(sizes) >= NUM_ROWS
    sizes.clear()
    monkeypatch.setattr(external_sort, "CHUNK_BYTES", 8192)
    assert read_contents(build_dataset(config, *overrides)) == expected
    assert max(sizes) < NUM_ROWS / 3


def test_packed_keys_sort_as_their_columns_do():
    rng = np.random.default_rng(0)
    columns = [
        rng.integers(-2, 2, 500, np.int8),
        rng.integers(-2, 2, 500) << 62,
        rng.integers(4, size=500, dtype=np.uint64) << 62,
    ]
    order = np.argsort(external_sort.pack_sort_keys(columns), kind="stable")
    assert order.tolist() == np.lexsort(columns[::-1]).tolist()


@pytest.mark.parametrize("count", [1, 40], ids=["searched", "scanned"])
def test_binary_search_and_scan_give_the_same_indices(count):
    known = [f"i{number}" for number in range(100)]
    vocabulary = Vocabulary.from_ids(pa.array(known, pa.large_string()), pa.array(known[:50]), shuffle=True)
    queried = ["a", "zz", "i5x", *known[:count], "i99", "i0"]
    indices = {name: index for index, name in enumerate(vocabulary.list_ids().to_pylist())}
    actual = vocabulary.encode_ids(pa.array(queried).dictionary_encode())
    assert actual.tolist() == [indices.get(name, -1) for name in queried]
