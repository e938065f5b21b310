"""Scorers that are defined outside the package evaluate and export, and the built-in scorers compose."""

import dataclasses

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse import csr_array

from configs.job import ExportConfig
from preprocessing.columns import DataSplit
from serving.retrieval.ranker import Ranker
from serving.saved_model.publisher import publish_version
from serving.saved_model.servable import RequestError
from serving.scoring.ops.csr_matrix import CsrMatrix
from serving.scoring.ops.top_k import NO_SCORE, compute_padded_width, find_top_k
from serving.scoring.query import Query
from serving.scoring.scorer import Scorer
from serving.scoring.scorers.ensemble import FEATURES_PER_MEMBER, EnsembleNetwork, EnsembleScorer
from serving.scoring.scorers.linear import LinearScorer
from serving.scoring.scorers.two_stage import TwoStageScorer
from tests.support.helpers import Export, make_model, make_settings
from trainer.evaluation.ranking import evaluate_ranker
from trainer.export.builder import build_recommender
from trainer.privacy.social_terms import restrict_social_terms

EMPTY_INPUTS = {name: np.array([[""]], object) for name in ("recent_items", "follows", "exclude", "categories")}


@dataclasses.dataclass(frozen=True)
class TableScorer(Scorer):
    """The minimal scorer: it looks up each user's row of `scores` [N, W]."""

    scores: tf.Tensor

    def score_items(self, query, catalog):
        return tf.gather(self.scores, query.clamped_user_indices)


@dataclasses.dataclass(frozen=True)
class SequenceScorer(TableScorer):
    """Adds the last three indices of the history as base-100 digits, so that every score encodes their order."""

    reads_history: bool = True

    def score_items(self, query, catalog):
        scores = super().score_items(query, catalog)
        if query.is_plain:
            return scores
        digits = tf.cast(tf.pad(tf.maximum(query.history, 0), [(0, 0), (3, 0)])[:, -3:], tf.float32)
        return scores + tf.reduce_sum(digits * [10_000.0, 100.0, 1.0], 1, keepdims=True)


@dataclasses.dataclass(frozen=True)
class FeatureScorer(TableScorer):
    """Scores item i as `i * slope + sum(offsets)`, from request features."""

    @property
    def feature_defaults(self):
        return {"slope": tf.constant(0.0), "offsets": tf.zeros([2], tf.int64)}

    def can_personalize(self, query):
        return query.features["slope"] != 0

    def score_items(self, query, catalog):
        if not query.features:
            return super().score_items(query, catalog)
        offsets = tf.cast(tf.reduce_sum(query.features["offsets"], 1, keepdims=True), tf.float32)
        return query.features["slope"][:, None] * tf.range(catalog.padded_width, dtype=tf.float32) + offsets


@pytest.fixture(scope="module")
def data(tiny):
    return tiny.load_training_data(DataSplit.TRAIN)


@pytest.fixture(scope="module")
def zero_scores(data):
    return tf.zeros([data.num_users, compute_padded_width(data.num_items)])


@pytest.fixture
def export_scorer(tiny, data, tmp_path):
    def build_export(scorer):
        ranker = Ranker.from_scorer(scorer, data.positives, data.excluded)
        module, _ = build_recommender(ranker, [make_settings("ials")], tiny, data, ExportConfig())
        return Export(publish_version(module, str(tmp_path), tiny.read_ids("user")[0], {}), tiny)

    return build_export


def build_ensemble(members, shape, member_index, num_candidates):
    """Build an ensemble whose logit is asinh of one member's score."""
    feature_count = FEATURES_PER_MEMBER * len(members) + 1 + 2
    skip_kernel = tf.one_hot(2 * len(members) + member_index, feature_count)[:, None]
    network = EnsembleNetwork(tf.zeros([feature_count, 1]), tf.zeros([1]), tf.zeros([1, 1]), skip_kernel)
    user_activity = tf.zeros([shape[0], 2])
    return EnsembleScorer.from_members(members, user_activity, tf.zeros([shape[1], 1]), num_candidates, network)


@given(st.lists(st.integers(-1, 5), max_size=12))
def test_query_keeps_the_request_order(history):
    query = Query.from_request(
        tf.constant([0, -1]),
        tf.constant([history, history], tf.int32),
        tf.zeros([2, 0], tf.int32),
        {},
        positives=CsrMatrix.from_scipy(csr_array([[0, 0, 1, 0, 0, 0]])),
        is_known=tf.constant([True]),
        group_indices=tf.constant([-1]),
        min_follows=3,
    )
    last_occurrences = [-1 if item in history[index + 1 :] else item for index, item in enumerate(history)]
    assert query.history.numpy().tolist() == [history, history]
    assert query.new_items.numpy().tolist() == [
        [-1 if item == 2 else item for item in last_occurrences],
        last_occurrences,
    ]


def test_recent_items_reach_a_scorer_in_request_order(export_scorer, data, zero_scores):
    export = export_scorer(SequenceScorer(zero_scores))
    seen_item = data.positives[[0]].indices[0]
    for user in (export.users[0], "new"):
        for history in ([3, 17, 9], [9, 17, 3], [17, seen_item, 17]):
            response = export.request_recommendations(user, 1, recent_items=export.items[history])
            assert response["scores"][0] == np.dot(history, [10_000, 100, 1])


@pytest.mark.parametrize("is_reranker", [False, True])
def test_named_features_reach_a_scorer(export_scorer, data, zero_scores, is_reranker):
    scorer = FeatureScorer(zero_scores)
    export = export_scorer(TwoStageScorer(scorer, scorer, 5) if is_reranker else scorer)

    def send_request(slope, offsets):
        inputs = {"user_id": np.array(["new"], object), "k": np.array([1], np.int32), **EMPTY_INPUTS}
        features = {"slope": np.array(slope, np.float32), "offsets": np.array(offsets, np.int64)}
        return export.servable.predict("recommend", inputs | features)

    response = send_request([2], [[100, 20]])
    assert response["source"][0] == b"request"
    assert response["item_ids"][0, 0].decode() == export.items[data.num_items - 1]
    assert response["scores"][0, 0] == pytest.approx(2 * (data.num_items - 1) + 120)
    assert send_request([-1], [[0, 0]])["item_ids"][0, 0].decode() == export.items[0]
    assert send_request([0], [[0, 0]])["source"][0] == b"popular"
    with pytest.raises(RequestError, match="slope needs one value for each user_id"):
        send_request([1, 1], [[0, 0]])


def test_feature_cannot_have_the_name_of_a_standard_input(export_scorer, zero_scores, monkeypatch):
    monkeypatch.setattr(FeatureScorer, "feature_defaults", {"k": tf.constant(0)})
    with pytest.raises(ValueError, match=r"inputs of `recommend`: \['k'\]"):
        export_scorer(FeatureScorer(zero_scores))


def test_minimal_scorer_evaluates_and_exports_with_the_item_to_item_fallback(export_scorer, data, zero_scores):
    scores = np.random.default_rng(0).random(zero_scores.shape, np.float32)
    scorer = TableScorer(tf.constant(scores))
    unseen_scores = np.where(data.excluded.toarray(), -1, scores[:, : data.num_items])
    top_items = unseen_scores.argmax(1)
    users = np.flatnonzero(np.diff(data.positives.indptr))
    targets = csr_array(np.eye(data.num_items)[top_items])
    ranker = Ranker.from_scorer(scorer, data.positives, data.excluded)
    assert evaluate_ranker(ranker, targets, users, [1])["ndcg@1"] == 1

    export = export_scorer(scorer)
    user_ids = export.users[users]
    assert (
        export("serving_default", user_id=user_ids)["item_ids"][:, 0].tolist()
        == export.items[top_items[users]].tolist()
    )
    pair_scores = export("rank", user_id=user_ids[:1], item_ids=[export.items[:5]])["scores"]
    np.testing.assert_allclose(pair_scores[0], scores[users[0], :5])
    assert "history" in export("explain", user_id=user_ids, item_id=export.items[top_items[users]])["kinds"]

    item = data.positives.sum(0).argmax()
    similar = export("similar_items", item_id=[export.items[item]])
    neighbor = export.items.tolist().index(similar["item_ids"][0, 0])
    assert (data.positives.T @ data.positives)[item, neighbor] > 0
    response = export.request_recommendations("new", data.num_items, recent_items=[export.items[item]])
    neighbor_score = response["scores"][response["item_ids"] == export.items[neighbor]]
    assert neighbor_score == pytest.approx(scores[0, neighbor] + similar["scores"][0, 0], abs=1e-5)


def test_scorer_with_cold_start_users_must_implement_the_privacy_rule(data, zero_scores, monkeypatch):
    monkeypatch.setattr(TableScorer, "cold_start_users", tf.ones([data.num_users], bool))
    scorer = TableScorer(zero_scores)
    assert restrict_social_terms(scorer, data, None) is scorer
    for outer_scorer in (scorer, TwoStageScorer(scorer, scorer, 5), build_ensemble([scorer], (1, 1), 0, 5)):
        with pytest.raises(NotImplementedError, match=r"TableScorer .* must implement apply_follows_restriction"):
            restrict_social_terms(outer_scorer, data, 3)


def test_two_stage_scorer_is_an_ensemble_member():
    def build_linear(*scores):
        return LinearScorer.from_products((np.ones((1, 1)), np.array([scores], float)))

    # Item 0 is excluded, so the retriever's candidates are 1, 2 and 3. The reranker reverses them.
    two_stage = TwoStageScorer(build_linear(7, 6, 5, 4, 3, 2, 1), build_linear(9, 1, 2, 3, 9, 9, 9), num_candidates=3)
    ensemble = build_ensemble([build_linear(0, 1, 0, 0, 2, 3, 4), two_stage], (1, 7), 1, num_candidates=2)
    seen = csr_array(np.eye(1, 7, dtype=np.float32))
    query = Query.from_users(tf.constant([0]))
    for scorer, expected in ((two_stage, [3, 2, 1, 4, 5, 6, -1]), (ensemble, [3, 2, 5, 6, 4, 1, -1])):
        scores = tf.function(Ranker.score_items, autograph=False)(Ranker.from_scorer(scorer, seen, seen), query)
        assert find_top_k(scores, 7)[0].numpy().tolist() == [expected]
    # Items 3 and 2 come from the two-stage member, and 5 and 6 from the first. Items 4 and 1 are no candidates.
    ranker = Ranker.from_scorer(ensemble, seen, seen)
    pair_scores = ranker.score_pairs(query, tf.range(1, 7)[None])
    np.testing.assert_allclose(pair_scores, ranker.score_items(query)[:, 1:7])
    assert float(pair_scores[0, 2]) == pytest.approx(np.logaddexp(0, np.arcsinh(np.logaddexp(0, 3))))


def test_two_stage_popularity_fallback_applies_exclusions():
    linear = LinearScorer.from_products((np.ones((2, 1)), np.array([[1.0, 2, 3]])))
    positives = csr_array(np.array([[1, 0, 0], [0, 0, 0]], np.float32))
    excluded = csr_array(np.array([[1, 0, 0], [0, 1, 0]], np.float32))
    ranker = Ranker.from_scorer(TwoStageScorer(linear, linear, num_candidates=5), positives, excluded)
    items, _ = find_top_k(ranker.score_items(Query.from_users(tf.constant([0, 1, -1]))), 4)
    assert items.numpy().tolist() == [[2, 1, -1, -1], [0, 2, -1, -1], [0, 1, 2, -1]]


def test_ensemble_with_a_click_model_exports(export_scorer, tiny, data):
    members = [make_model(tiny, name).build_scorer() for name in ("ease", "ripplenet")]
    assert isinstance(members[1], TwoStageScorer)
    export = export_scorer(build_ensemble(members, data.positives.shape, 1, num_candidates=10))
    response = export.request_recommendations(export.users[0], 5)
    member_ranker = Ranker.from_scorer(members[1], data.positives, data.excluded)
    expected, _ = find_top_k(member_ranker.score_items(Query.from_users(tf.constant([0]))), 5)
    assert response["item_ids"].tolist() == export.items[expected[0]].tolist()
    assert (
        export("serving_default", user_id=export.users[:1])["item_ids"][0, :5].tolist() == response["item_ids"].tolist()
    )
    assert (export.request_recommendations("new", 5, recent_items=export.items[:2])["scores"] > NO_SCORE).all()
