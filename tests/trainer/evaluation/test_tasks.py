"""Each task's per-user metric and stopping criterion, and the JSON form of the gate's result."""

import numpy as np
import pytest

from configs.tasks import Task
from preprocessing.columns import DataSplit, select_rated_rows
from serving.scoring.rating_scale import RatingScale
from serving.scoring.scorers.linear import LinearScorer
from trainer.evaluation.evaluator import Evaluator
from trainer.evaluation.gate import GateComparison, GateResult


def make_evaluator(dataset, task):
    data = dataset.load_training_data(DataSplit.TRAIN, task)
    return Evaluator(dataset, DataSplit.VALIDATION, data, data)


def make_scorer(scores, data):
    """Return a scorer whose [N, M] score matrix is `scores`."""
    rating_scale = None
    if data.task.predicts_ratings:
        rating_scale = RatingScale.from_ratings(select_rated_rows(data.interactions), scores.shape)
    return LinearScorer.from_products((np.eye(len(scores)), scores), rating_scale=rating_scale)


def sample_scores(data):
    return np.random.default_rng(0).uniform(2, 4, data.positives.shape).astype(np.float32)


@pytest.mark.parametrize(("task", "metric_name"), [(Task.RANKING, "ndcg@20"), (Task.RATING, "r2"), (Task.CLICK, "auc")])
def test_validator_returns_the_reported_stopping_metric(tiny, task, metric_name):
    evaluator = make_evaluator(tiny, task)
    scorer = make_scorer(sample_scores(evaluator.training_data), evaluator.training_data)
    validator = evaluator.build_validator()
    assert validator.metric_name == metric_name
    assert validator(scorer) == pytest.approx(evaluator.evaluate_scorer(scorer, [20]).metrics["model"][metric_name])


@pytest.mark.parametrize("task", [Task.RANKING, Task.CLICK])
def test_user_metric_is_one_for_an_ideal_ranking(tiny, task):
    evaluator = make_evaluator(tiny, task)
    data = evaluator.training_data
    scorer = make_scorer(evaluator.targets[:, : data.num_items].toarray(), data)
    assert (evaluator.metric_name, evaluator.task.sign) == ("NDCG@20", 1)
    np.testing.assert_allclose(evaluator.compute_user_metrics(scorer, evaluator.scored_users), 1)


def test_rating_user_metric_is_negated_mean_squared_error(tiny):
    evaluator = make_evaluator(tiny, Task.RATING)
    data = evaluator.training_data
    scores = sample_scores(data)
    rows = tiny.read_interactions(DataSplit.VALIDATION)
    squared_errors = (scores[rows["user"], rows["item"]] - rows["rating"]) ** 2
    # An item without a training rating gets the baseline instead of its score.
    fallback_users = rows["user"][~np.isin(rows["item"], data.interactions["item"])]
    users = np.setdiff1d(evaluator.scored_users, fallback_users)
    expected = [-squared_errors[rows["user"] == user].mean() for user in users]
    assert len(users) > 10
    assert (evaluator.metric_name, evaluator.task.sign) == ("MSE", -1)
    np.testing.assert_allclose(evaluator.compute_user_metrics(make_scorer(scores, data), users), expected, atol=1e-5)


def test_popularity_auc_matches_pairwise_definition(tiny):
    evaluator = make_evaluator(tiny, Task.CLICK)
    data = evaluator.training_data
    rows = evaluator.impressions
    popularity = (data.positives > 0).sum(0)[rows["item"]]
    differences = popularity[rows["label"], None] - popularity[~rows["label"]]
    metrics = evaluator.evaluate_scorer(make_scorer(sample_scores(data), data), [20]).metrics
    assert metrics["popularity"]["auc"] == pytest.approx((np.sign(differences).mean() + 1) / 2)


def test_gate_result_has_the_documented_json_keys():
    assert GateResult(False, "Too few users.").to_json() == {"passed": False, "verdict": "Too few users."}
    comparison = GateComparison("MSE", row_count=40, new_value=0.9, live_value=1.0, margin=0.05)
    assert GateResult(True, "Better.", comparison).to_json() == {
        "passed": True,
        "verdict": "Better.",
        "metric": "MSE",
        "rows": 40,
        "new": 0.9,
        "live": 1.0,
        "margin": 0.05,
    }
