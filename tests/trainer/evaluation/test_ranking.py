"""Scorers, top-k search and ranking metrics, compared with plain NumPy and Python."""

import math

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.sparse import csr_array

from serving.retrieval.ranker import Ranker
from serving.scoring.catalog import Catalog
from serving.scoring.ops import sparse_products
from serving.scoring.ops.top_k import NO_SCORE, find_top_k
from serving.scoring.query import Query
from serving.scoring.scorers.linear import LinearScorer
from tests.support.helpers import compute_dense_scores
from trainer.evaluation import ranking
from trainer.evaluation.metrics import compute_full_ranking_metrics, compute_ranking_metrics
from trainer.evaluation.ranking import evaluate_ranker, rank_by_popularity

UNSEEN, SEEN, TARGET = range(3)


def compute_reference_metrics(ranked_items, targets, k):
    hits = [item in targets for item in ranked_items[:k]]
    ranks = [ranked_items.index(item) + 1 for item in targets]
    precision = sum(hits) / k
    recall = sum(hits) / len(targets)
    max_hits = min(k, len(targets))
    dcg = sum(hit / math.log2(index + 2) for index, hit in enumerate(hits))
    ideal_dcg = sum(1 / math.log2(index + 2) for index in range(max_hits))
    return {
        f"recall@{k}": recall,
        f"precision@{k}": precision,
        f"f1@{k}": 2 * precision * recall / (precision + recall) if any(hits) else 0,
        f"ndcg@{k}": dcg / ideal_dcg,
        f"map@{k}": sum(hit * sum(hits[: index + 1]) / (index + 1) for index, hit in enumerate(hits)) / max_hits,
        f"hit_rate@{k}": any(hits),
        f"mrr@{k}": any(hits) / min(ranks),
        "mrr": 1 / min(ranks),
        "ncrr": sum(1 / rank for rank in ranks) / sum(1 / (index + 1) for index in range(len(targets))),
    }


@pytest.mark.parametrize("left_type", [np.asarray, csr_array])
@pytest.mark.parametrize("right_type", [np.asarray, csr_array])
def test_linear_scorer_sums_matrix_products(left_type, right_type, monkeypatch):
    monkeypatch.setattr(sparse_products, "CHUNK_ENTRIES", 50)
    rng = np.random.default_rng(0)
    left, right = (rng.normal(size=shape) * (rng.random(shape) < 0.3) for shape in [(9, 7), (7, 45)])
    left[2] = 0
    user_embeddings = rng.normal(size=(9, 3))
    item_embeddings = rng.normal(size=(3, 45))
    scorer = LinearScorer.from_products((left_type(left), right_type(right)), (user_embeddings, item_embeddings))
    expected = left @ right + user_embeddings @ item_embeddings
    np.testing.assert_allclose(compute_dense_scores(scorer, (9, 45)), expected, atol=1e-5)
    catalog = Catalog.from_shape((9, 45))
    for user, items in ((2, [44, 0]), (5, [3, 3])):
        scores = scorer.score_pairs(Query.from_users(tf.constant([user])), tf.constant([items]), catalog)
        np.testing.assert_allclose(scores[0], expected[user, items], atol=1e-5)


@given(st.integers(0, 999), st.sampled_from([32, 640, 4096]), st.sampled_from([1, 5, 40]), st.sampled_from([3, 10**6]))
def test_find_top_k_matches_stable_sort(seed, width, k, distinct_score_count):
    rng = np.random.default_rng(seed)
    scores = rng.integers(distinct_score_count, size=(3, width)).astype(np.float32)
    scores[0, rng.permutation(width)[3:]] = NO_SCORE
    items, _ = find_top_k(tf.constant(scores), k)
    for row, actual in zip(scores, items.numpy(), strict=True):
        expected = [item for item in np.argsort(-row, kind="stable")[:k] if row[item] > NO_SCORE]
        assert actual.tolist() == expected + [-1] * (k - len(expected))


def test_ranking_metrics_match_worked_example():
    offsets = np.array([0, 2])
    ranks = np.array([4.0, 2.0])
    metrics = compute_ranking_metrics(offsets, ranks, [5]) | compute_full_ranking_metrics(offsets, ranks)
    expected = {"ncrr": 0.5, "map@5": 0.5, "ndcg@5": 0.6509, "mrr": 0.5}
    assert {name: metrics[name][0] for name in expected} == pytest.approx(expected, abs=1e-4)


@settings(max_examples=12)
@given(st.integers(0, 999), st.sampled_from([3, 20]))
def test_batched_evaluation_matches_reference_metrics(seed, k):
    rng = np.random.default_rng(seed)
    users = np.arange(11)
    scores = rng.integers(8, size=(11, 50)).astype(np.float32)  # Few distinct values, so that there are many ties.
    roles = rng.choice([UNSEEN, SEEN, TARGET], (11, 50), p=[0.7, 0.2, 0.1])
    roles[:, 0] = SEEN
    roles[:, 1] = TARGET
    seen = csr_array(roles == SEEN).astype(np.float32)
    targets = csr_array(roles == TARGET)
    ranker = Ranker.from_scorer(LinearScorer.from_products((np.eye(11), scores)), seen, seen)
    ranked_items = [
        [item for item in np.argsort(-scores[user], kind="stable") if roles[user, item] != SEEN] for user in users
    ]
    per_user = [
        compute_reference_metrics(ranked_items[user], np.flatnonzero(roles[user] == TARGET).tolist(), k)
        for user in users
    ]
    expected = {name: np.mean([metrics[name] for metrics in per_user]) for name in per_user[0]}
    expected |= {f"coverage@{k}": len({item for items in ranked_items for item in items[:k]}) / 50, "users": 11}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ranking, "SCORES_PER_BATCH", 200)
        all_metrics = evaluate_ranker(ranker, targets, users, [k], exact_ranks=True)
        top_k_metrics = evaluate_ranker(ranker, targets, users, [k], exact_ranks=False)
    assert all_metrics == pytest.approx(expected)
    assert top_k_metrics == pytest.approx({name: expected[name] for name in expected.keys() - {"mrr", "ncrr"}})


def test_cold_start_users_get_popular_unseen_items():
    positives = csr_array(np.array([[1, 1, 0, 0], [0, 1, 1, 0], [0, 1, 1, 0], [0, 0, 0, 0]], np.float32))
    excluded = positives + csr_array(([1.0], ([3], [1])), shape=(4, 4))
    scorer = LinearScorer.from_products((np.ones((4, 1)), np.array([[1.0, 2, 3, 4]])))
    ranker = Ranker.from_scorer(scorer, positives, excluded)
    items, _ = find_top_k(ranker.score_items(Query.from_users(tf.constant([0, 3, -1]))), 3)
    assert items.numpy().tolist() == [[3, 2, -1], [2, 0, 3], [1, 2, 0]]


@given(st.integers(0, 10_000), st.integers(1, 40), st.floats(0.1, 0.95))
def test_rank_by_popularity_matches_stable_sort(seed, num_items, density):
    rng = np.random.default_rng(seed)
    is_excluded = rng.random((6, num_items)) < density
    is_target = rng.random((6, num_items + 2)) < 0.3
    popularity = rng.integers(4, size=num_items)
    users = np.array([0, 2, 3, 5])
    actual = rank_by_popularity(popularity, csr_array(is_excluded), csr_array(is_target), users, 5)
    order = sorted(range(num_items), key=lambda item: -popularity[item])
    ranked_items = [[item for item in order if not is_excluded[user, item]] for user in users]
    assert actual.top_k_items.tolist() == [(items + [-1] * 5)[:5] for items in ranked_items]
    assert actual.ranks.tolist() == [
        items.index(item) + 1 if item in items else np.inf
        for user, items in zip(users, ranked_items, strict=True)
        for item in np.flatnonzero(is_target[user])
    ]
