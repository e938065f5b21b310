"""End-to-end tests of the rating task."""

import itertools

import numpy as np
import pytest

from configs.errors import UserError
from preprocessing.columns import DataSplit
from preprocessing.dataset.reader import Dataset
from serving.saved_model.servable import Servable
from serving.scoring.ops.top_k import NO_SCORE
from tests.support.helpers import request_top_items, run_training, write_config
from trainer.evaluation.metrics import compute_rating_metrics


def request_ratings(version, user_ids, item_ids):
    request = {"user_id": np.array(user_ids, object), "item_ids": np.array(item_ids, object)}
    return Servable(version).predict("rank", request)


def write_synthetic_ratings(directory, transform=lambda stars: stars):
    """Write ratings generated from biases and one latent factor, and return the config's path.

    The item "rare" has a single top rating, and the item "unrated" has none. `transform` maps 1 to 5 stars to the
    rating that is written.
    """
    rng = np.random.default_rng(0)
    users, items = np.nonzero(rng.random((120, 40)) < 0.5)
    user_biases, user_factors = rng.normal(0, [[0.5], [0.9]], (2, 120))
    item_biases, item_factors = rng.normal(0, [[0.5], [0.9]], (2, 40))
    scores = 3 + user_biases[users] + item_biases[items] + user_factors[users] * item_factors[items]
    stars = np.clip(np.rint(scores), 1, 5)
    rows = [f"u{user},i{item},{transform(value)}" for user, item, value in zip(users, items, stars, strict=True)]
    links = [f"u{follower},u{followee}" for follower, followee in itertools.pairwise(np.argsort(user_factors))]
    files = {
        "a.csv": "\n".join(["user,item,rating", *rows, f"u0,rare,{transform(5)}", "u1,unrated,"]),
        "f.csv": "\n".join(["follower,followee", *links]),
    }
    directory.mkdir(exist_ok=True)
    return write_config(directory, files, interactions="a.csv", follows="f.csv")


def test_rating_metrics_match_worked_example():
    metrics = compute_rating_metrics(np.array([2.0, 4, 3]), np.array([1.0, 4, 5]))
    assert metrics == pytest.approx({"mse": 5 / 3, "rmse": (5 / 3) ** 0.5, "mae": 1, "r2": 1 - 15 / 26, "ratings": 3})


@pytest.mark.parametrize("name", ["pmf", "sorec", "rste", "socialmf", "trustmf", "trustsvd"])
@pytest.mark.slow
def test_served_ratings_reproduce_reported_errors_and_beat_baseline(tmp_path, name):
    overrides = f"model.name={name}", "model.search={}", "train.refit=false", "train.epochs=30"
    version, metrics = run_training(write_synthetic_ratings(tmp_path), tmp_path / "job", *overrides)
    dataset = Dataset(str(tmp_path / "job/dataset"))
    rows = dataset.read_interactions(DataSplit.TEST)
    user_ids, item_ids = (np.array(dataset.read_ids(kind))[rows[kind]] for kind in ("user", "item"))
    errors = request_ratings(version, user_ids, item_ids[:, None])["scores"][:, 0] - rows["rating"]
    assert np.nanmean(errors**2) == pytest.approx(metrics["test"]["mse"], rel=1e-5)
    assert np.nanmean(abs(errors)) == pytest.approx(metrics["test"]["mae"], rel=1e-5)
    assert metrics["test"]["mse"] < 0.75 * metrics["popularity"]["test"]["mse"]
    assert metrics["validation"]["r2"] == pytest.approx(max(metrics["history"]["scores"]), abs=1e-5)


def test_predictions_use_input_scale_and_unknown_ids_fall_back_to_biases(tmp_path):
    item_ids = [[*(f"i{item}" for item in range(40)), "unknown-item", ""]] * 2
    responses = []
    for name, transform in (("stars", lambda stars: stars), ("points", lambda stars: 25 * stars - 75)):
        config = write_synthetic_ratings(tmp_path / name, transform)
        version, _ = run_training(config, tmp_path / name / "job", "model.name=pmf", "model.search={}")
        responses.append(request_ratings(version, ["u5", "unknown-user"], item_ids))
    stars, points = (response["scores"][:, :-1] for response in responses)
    np.testing.assert_allclose(points, 25 * stars - 75, atol=0.05)
    assert 1 <= stars.min() < stars.max() <= 5
    assert stars[1, -1] == pytest.approx(3, abs=0.3)
    assert stars[1].std() > 0.2
    assert responses[0]["known"][0, -3:].tolist() == [True, False, False]
    assert (responses[0]["scores"][:, -1] == NO_SCORE).all()
    assert not any("rare" in row[:5] for row in request_top_items(version, [f"u{user}" for user in range(120)]))


def test_task_is_inferred_from_data_unless_set(tmp_path):
    config = write_synthetic_ratings(tmp_path)
    overrides = "model.name=pmf", "model.search={}", "train.epochs=1"
    for task_override in ("task=ranking", "data.interactions.rating=false"):
        _, metrics = run_training(config, tmp_path / "job", *overrides, task_override)
        assert metrics["protocol"]["task"] == "ranking"
        assert "mse" not in metrics["test"]
    with pytest.raises(UserError, match="no training row has one"):
        run_training(config, tmp_path / "job", *overrides, "task=rating", "data.interactions.rating=false")
    with pytest.raises(UserError, match="'ials' only ranks"):
        run_training(config, tmp_path / "job", "model.name=ials", "task=rating")


@pytest.mark.parametrize("name", ["pmf", "sorec"])
def test_constant_ratings_are_predicted_exactly(tmp_path, name):
    config = write_synthetic_ratings(tmp_path, lambda stars: 4)
    version, metrics = run_training(config, tmp_path / "job", f"model.name={name}", "model.search={}", "train.epochs=2")
    assert metrics["test"]["mse"] == 0
    assert len(set(request_top_items(version, ["u3"])[0][:5])) == 5
