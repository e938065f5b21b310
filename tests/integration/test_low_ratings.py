"""By default, a rating below the midpoint of the scale is neither a positive nor a target."""

from collections import Counter

import numpy as np
import pytest

from configs.errors import UserError
from preprocessing.columns import DataSplit
from preprocessing.dataset.rating_threshold import infer_min_rating
from preprocessing.dataset.reader import Dataset
from tests.support.helpers import Export, build_dataset, run_training, write_config


@pytest.mark.parametrize(
    ("rating_counts", "expected"),
    [
        ({1: 5, 2: 10, 3: 30, 4: 35, 5: 20}, 3),
        ({0.5: 5, 2: 20, 4: 75}, 2.25),
        ({4: 60, 5: 40}, 3),
        ({1: 50, 3: 500, 5: 450, 99: 1}, 3),
        ({0: 995, 1: 5}, 0.5),
        ({-1: 10, 1: 90}, 0),
        ({1: 100}, 0.5),
        ({}, None),
    ],
)
def test_the_threshold_is_the_midpoint_of_the_scale(rating_counts, expected):
    assert infer_min_rating(Counter(rating_counts)) == expected


def test_counts_in_the_rating_column_are_rejected():
    with pytest.raises(UserError, match=r"If they are counts, set `data\.interactions\.weight`"):
        infer_min_rating(Counter({1: 700, 2: 200, 10: 80, 500: 20}))


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    rng = np.random.default_rng(0)
    rows = ["user,item,rating"]
    for user in range(120):
        genre = ("horror", "comedy")[user % 2]
        rows += [f"{user},{genre}{item},{rng.integers(4, 6)}" for item in rng.choice(40, 14, replace=False)]
    rows += [f"critic,horror{item},1" for item in range(10)] + [f"critic,comedy{item},5" for item in range(3)]
    return write_config(tmp_path_factory.mktemp("ratings"), {"a.csv": "\n".join(rows)}, interactions="a.csv")


def test_low_rating_is_excluded_but_neither_positive_nor_target(config):
    for overrides, expected in (((), 3), (("data.min_rating=null",), 13)):
        dataset = build_dataset(config, *overrides)
        user = dataset.read_ids("user").index("critic")
        data = dataset.load_training_data(DataSplit.UNMEASURED)
        assert data.positives[user].sum() == expected
        assert sum(dataset.read_targets(split)[user].sum() for split in DataSplit) == expected
        assert data.excluded[user].sum() == 13


@pytest.mark.parametrize("name", ["ials", "ease"])
def test_a_disliked_genre_is_neither_recommended_nor_cited(config, tmp_path, name):
    version, _ = run_training(config, tmp_path, f"model.name={name}", "model.search={}")
    export = Export(version, Dataset(str(tmp_path / "dataset")))
    assert all(item.startswith("comedy") for item in export.recommend("critic", 10))
    response = export("explain", user_id=["critic"] * len(export.items), item_id=export.items)
    is_cited = response["subjects"] != ""
    assert set(response["subjects"][is_cited]) == {"comedy0", "comedy1", "comedy2"}
    assert (response["weights"][is_cited] > 0).all()
