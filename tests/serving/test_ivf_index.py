"""Approximate search, alone and in an export."""

import json

import numpy as np
import pytest
import scipy.sparse

from preprocessing.columns import DataSplit
from serving.retrieval import ivf_index
from serving.retrieval.ranker import Ranker
from serving.scoring.scorers.linear import LinearScorer
from tests.serving.helpers import IALS_OVERRIDES, export_model


def build_index(items, rng):
    """Index the embeddings `items` for 200 users, each of whom is close to an item and has seen their best one."""
    users = items[rng.integers(len(items), size=200)] + 0.1 * rng.normal(size=(200, items.shape[1]))
    seen = scipy.sparse.csr_array((np.ones(200), (np.arange(200), (users @ items.T).argmax(1))), (200, len(items)))
    ranker = Ranker.from_scorer(LinearScorer.from_products((users, items.T)), seen, seen)
    return ivf_index.build_ivf_index(ranker, ranker.dot_product, 0.95)


def test_index_is_accepted_for_clustered_embeddings_and_rejected_for_noise():
    rng = np.random.default_rng(0)
    noise = rng.normal(size=(20_000, 48))
    index, recall = build_index(rng.normal(size=(60, 48))[rng.integers(60, size=len(noise))] + 0.3 * noise, rng)
    assert recall >= 0.95
    assert index.num_probes < len(index.items) / 10
    assert sorted(index.items[index.items >= 0].numpy()) == list(range(len(noise)))
    index, recall = build_index(noise, rng)
    assert index is None
    assert recall < 0.95


def test_approximate_export_applies_exclusions_and_filters(topic_shop_config, ials_export, tmp_path, monkeypatch):
    monkeypatch.setattr(ivf_index, "LIST_SIZE", 32)
    monkeypatch.setattr(ivf_index, "MAX_PROBED_FRACTION", 0.5)
    export = export_model(
        topic_shop_config, tmp_path, *IALS_OVERRIDES, "export.approximate_from=1", "export.min_recall=0.8"
    )
    users = [*export.users, "new"]
    approximate = export("serving_default", user_id=users)["item_ids"]
    exact = ials_export("serving_default", user_id=users)["item_ids"]
    recall = (approximate[:, :, None] == exact[:, None]).any(1).mean()
    search = json.loads((tmp_path / "metrics.json").read_text())["search"]
    assert search["kind"] == "approximate"
    assert recall == pytest.approx(search["approximate_recall@20"], abs=0.03)

    excluded = export.dataset.load_training_data(DataSplit.VALIDATION).excluded
    for user_index, items in enumerate(approximate[:-1]):
        assert not set(items) & {"", *export.items[excluded[[user_index]].indices]}
    assert approximate[-1].tolist() == exact[-1].tolist()
    assert export.recommend(users[0], 5, exclude=approximate[0, :3]) == approximate[0, 3:8].tolist()
    for filters in ({"categories": ["music"]}, {"exclude": export.items[10:]}):
        assert export.recommend(users[0], 30, **filters) == ials_export.recommend(users[0], 30, **filters)
