"""The contract that every registered model must satisfy."""

import dataclasses
import json
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf
import tf_keras as keras

from configs.job import ExportConfig
from configs.models import get_settings_class
from configs.tasks import Task
from preprocessing.columns import DataSplit, count_rows, select_rows
from preprocessing.dataset.training_data import TrainingData
from preprocessing.features.cache import FeatureCache
from serving.retrieval.ranker import Ranker
from serving.saved_model.publisher import publish_version
from serving.saved_model.servable import build_session_config
from serving.scoring.catalog import Catalog
from serving.scoring.query import Query
from tests.support.helpers import (
    Export,
    compute_dense_scores,
    load_training_data,
    make_model,
    make_settings,
    make_trainer,
)
from tests.support.model_cases import CASES, RICH_CASES
from tests.support.synthetic_signals import build_signal_dataset
from tests.trainer.models.reference import get_reference
from trainer.evaluation.evaluator import Evaluator
from trainer.evaluation.metrics import compute_ranking_metrics
from trainer.evaluation.ranking import evaluate_ranker, score_pairs
from trainer.export.builder import build_recommender
from trainer.layers.precision import ComputePolicy
from trainer.models import MODELS, get_model_class
from trainer.models.base.model import GradientModel, SolverModel
from trainer.models.reviews.biases import Biases

# The signal that a model must learn from, where that is not its first required table or the interactions.
SIGNAL_OVERRIDES = {
    "popularity": "popularity",
    "gorec": "leaders",
    "offset": "mean",
    "biases": "ratings",
    "latent_factor": "ratings",
    **dict.fromkeys(("dkn", "nerm", "cdne"), "catalog"),
}
RATING_SIGNALS = ("mean", "ratings", "reviews")
EPOCHS = {"nerm": 30, "cdne": 4, "hft": 8, "review_encoder": 10}
# The signal datasets have no validation split, so these values replace the search for the social weight.
SEARCH_RESULTS = {
    "rste": {"own_share": 0.4},
    **{name: {"social_weight": 2} for name in ("sorec", "socialmf", "trustmf", "trustsvd")},
}
ALL_CASES = [(name, settings) for name in MODELS for settings in CASES.get(name, [{}])]
GRADIENT_MODELS = [name for name in MODELS if issubclass(get_model_class(name), GradientModel)]
GRADIENT_CASES = [(name, settings) for name, settings in ALL_CASES if name in GRADIENT_MODELS]
SOLVER_MODELS = [name for name in MODELS if issubclass(get_model_class(name), SolverModel)]


@pytest.fixture
def dataset(request, name):
    return request.getfixturevalue("rich" if name in RICH_CASES else "tiny")


def sample_batches(model, batch_size):
    """Yield each phase with one batch."""
    rng = np.random.default_rng(0)
    for phase in model.get_phases():
        examples, constants = phase.sample_examples(rng)
        indices = rng.integers(count_rows(examples), size=batch_size)
        yield phase, select_rows(examples, indices) | constants | phase.sample_step_inputs(rng)


def compute_loss(phase, batch):
    return phase.compute_loss(tf.nest.map_structure(tf.convert_to_tensor, batch))


def perturb_weights(model):
    """Move all weights, including zero biases, away from their initial values."""
    for variable in model.trainable_variables:
        variable.assign_add(np.random.default_rng(1).normal(0, 0.2, variable.shape))
    model.finish_epoch()


# Equations


@pytest.mark.parametrize(("name", "settings"), ALL_CASES)
def test_model_matches_reference(dataset, name, settings):
    model = make_model(dataset, name, **settings)
    reference = get_reference(name)
    if isinstance(model, GradientModel):
        perturb_weights(model)
        for batch_size in (16, 300):  # Smaller and larger than the number of nodes.
            for phase, batch in sample_batches(model, batch_size):
                expected = reference(model, phase.name, batch)
                np.testing.assert_allclose(compute_loss(phase, batch), expected, rtol=2e-4, atol=1e-5)
    elif isinstance(model, Biases):
        initial_objective = reference(model)
        reported_objective = float(model.run_iteration()) * len(model.rows["user"])
        assert reference(model) < initial_objective
        assert reported_objective == pytest.approx(initial_objective if name == "hft" else reference(model), rel=1e-5)
    elif isinstance(model, SolverModel):
        expected = reference(model)
        model.run_iteration()
        for variable, values in zip(model.weights, expected, strict=True):
            np.testing.assert_allclose(variable, values, rtol=1e-4, atol=1e-3)
    else:
        expected = reference(model)
        np.testing.assert_allclose(compute_dense_scores(model.build_scorer(), expected.shape), expected, atol=1e-4)


@pytest.mark.parametrize("name", SOLVER_MODELS)
def test_solver_updates_every_weight_and_lowers_objective(dataset, name):
    model = make_model(dataset, name, **CASES[name][0])
    initial_values = {variable.name: variable.numpy() for variable in model.weights}
    objectives = [float(model.run_iteration()) for _ in range(4)]
    unchanged = [weight.name for weight in model.weights if (weight.numpy() == initial_values[weight.name]).all()]
    assert unchanged in ([], ["influence_rates:0"])  # These rates depend only on the data.
    assert objectives == sorted(objectives, reverse=True)


@pytest.mark.parametrize(
    ("name", "case"),
    [
        *((name, 0) for name in GRADIENT_MODELS),
        *((name, 1) for name in ("gorec", "trustsvd", "ripplenet", "dkn")),
    ],
)
def test_gradients_match_finite_differences_of_reference(dataset, name, case):
    model = make_model(dataset, name, **CASES[name][case])
    reference = get_reference(name)
    batches = list(sample_batches(model, 64))
    with tf.GradientTape() as tape:
        loss = sum(tf.reduce_mean(compute_loss(phase, batch)) for phase, batch in batches)
    gradients = tape.gradient(loss, model.trainable_variables)
    for variable, gradient in zip(model.trainable_variables, gradients, strict=True):
        gradient = tf.convert_to_tensor(gradient).numpy()
        gradient_norm = np.linalg.norm(gradient)
        assert gradient_norm > 0, variable.name
        initial_value = variable.numpy()
        losses = []
        for step in (2e-4, -2e-4):
            variable.assign(initial_value + step * gradient / gradient_norm)
            losses.append(sum(reference(model, phase.name, batch).mean() for phase, batch in batches))
        variable.assign(initial_value)
        assert (losses[0] - losses[1]) / 4e-4 == pytest.approx(gradient_norm, rel=0.02), variable.name


# The Keras interface


@pytest.mark.parametrize("name", MODELS)
def test_model_declares_its_settings_class(name):
    assert get_model_class(name).settings_class is get_settings_class(name)


@pytest.mark.parametrize(("name", "settings"), GRADIENT_CASES)
def test_call_matches_scorer_and_is_differentiable(dataset, name, settings):
    model = make_model(dataset, name, **settings)
    perturb_weights(model)
    rng = np.random.default_rng(0)
    users = tf.constant(rng.choice(model.data.get_positive_rows()["user"], 12))
    items = tf.constant(rng.choice(model.data.get_positive_rows()["item"], 12))
    with tf.GradientTape() as tape:
        tape.watch(model.weights)  # CDNE scores with weights that are solved for, and so are not trainable.
        scores = model({"user": users, "item": items})
    assert any(gradient is not None for gradient in tape.gradient(scores, model.weights))

    scorer = model.build_scorer()
    catalog = Catalog.from_shape(model.data.positives.shape)
    expected = scorer.score_pairs(Query.from_users(users), items[:, None], catalog)[:, 0]
    np.testing.assert_allclose(tf.sigmoid(scores) if scorer.predicts_probabilities else scores, expected, atol=1e-4)


@pytest.mark.parametrize("name", GRADIENT_MODELS + SOLVER_MODELS)
def test_config_round_trips_through_json(dataset, name):
    default_model = make_model(dataset, name, **CASES[name][0])
    model_class = type(default_model)
    data_arguments = {"data": default_model.data, "features": default_model.features}
    policy = ComputePolicy(is_mixed=True)
    model = model_class(default_model.settings, seed=7, policy=policy, **data_arguments)

    restored = model_class.from_config(json.loads(json.dumps(model.get_config())), **data_arguments)
    assert (restored.settings.model_dump(), restored.seed, restored.policy) == (model.settings.model_dump(), 7, policy)
    weight_names = [weight.name for weight in model.weights]
    assert [weight.name for weight in restored.weights] == weight_names
    assert len(set(weight_names)) == len(weight_names)
    for actual, expected in zip(restored.get_weights(), model.get_weights(), strict=True):
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("name", GRADIENT_MODELS)
def test_sublayers_define_call_and_json_config(dataset, name):
    layers = list(make_model(dataset, name, **CASES[name][0]).submodules)
    for layer in filter(lambda module: isinstance(module, keras.layers.Layer), layers):
        assert type(layer).call is not keras.layers.Layer.call, type(layer)
        assert type(layer).get_config is not keras.layers.Layer.get_config, type(layer)
        assert json.loads(json.dumps(layer.get_config()))["name"] == layer.name


# Learning


class FittedModel(NamedTuple):
    name: str
    ranker: Ranker
    data: TrainingData
    test_users: np.ndarray
    metrics: dict[str, Any]
    quality: float
    """A positive test score for which higher is better."""


def get_signal(name):
    required_tables = get_model_class(name).required_tables
    signal = SIGNAL_OVERRIDES.get(name, required_tables[0] if required_tables else "interactions")
    return "trust" if signal == "follows" and Task.RATING in make_settings(name).tasks else signal


def fit_on_signal(name, is_shuffled, tmp_path_factory):
    signal = get_signal(name)
    dataset = build_signal_dataset(signal, is_shuffled, tmp_path_factory.getbasetemp())
    data = load_training_data(dataset, name, Task.RATING if signal in RATING_SIGNALS else Task.RANKING)
    settings = make_settings(name, **SEARCH_RESULTS.get(name, {})).replace()
    epochs = EPOCHS.get(name, 30 if name in SEARCH_RESULTS else 8)
    cache = FeatureCache.from_dataset(dataset)
    trainer = dataclasses.replace(make_trainer(tmp_path_factory.mktemp("fit")), feature_cache=cache)
    scorer = trainer.fit("fit", settings, data, epochs, None).scorer

    evaluator = Evaluator(dataset, DataSplit.TEST, data, data)
    ranker = evaluator.build_ranker(scorer)
    metrics = evaluate_ranker(ranker, evaluator.targets, evaluator.users, [20], exact_ranks=False)
    quality = 1 / (1 - evaluator.build_validator()(scorer)) if data.task.predicts_ratings else metrics["ndcg@20"]
    return FittedModel(name, ranker, data, evaluator.users, metrics, quality)


# `make test` fits and exports one model of each kind, and `make test-slow` the others.
FAST_MODELS = ("ease", "ials", "lightgcn", "kgcl", "dkn", "spf", "trustsvd", "hft")
FITTED_MODELS = [pytest.param(name, marks=() if name in FAST_MODELS else pytest.mark.slow) for name in MODELS]


@pytest.fixture(scope="module", params=FITTED_MODELS)
def fitted(request, tmp_path_factory):
    return fit_on_signal(request.param, False, tmp_path_factory)


def test_shuffling_the_signal_lowers_quality(fitted, tmp_path_factory):
    assert fitted.quality > 1.05 * fit_on_signal(fitted.name, True, tmp_path_factory).quality


# Exporting


@pytest.fixture(scope="module")
def export(fitted, tmp_path_factory):
    dataset = build_signal_dataset(get_signal(fitted.name), False, tmp_path_factory.getbasetemp())
    module, _ = build_recommender(fitted.ranker, [make_settings(fitted.name)], dataset, fitted.data, ExportConfig())
    version = publish_version(module, str(tmp_path_factory.mktemp("export")), dataset.read_ids("user")[0], {})
    with mock.patch("serving.saved_model.servable.build_session_config", build_session_config):  # With Grappler.
        return Export(version, dataset)


def test_reloaded_export_matches_evaluation(fitted, export):
    users = fitted.test_users
    response = export("serving_default", user_id=export.users[users])
    targets = export.dataset.read_targets(DataSplit.TEST)[users]
    is_hit = response["item_ids"][targets.tocoo().row] == export.items[targets.indices, None]
    ranks = np.where(is_hit.any(1), is_hit.argmax(1) + 1, np.inf)
    served = {key: values.mean() for key, values in compute_ranking_metrics(targets.indptr, ranks, [20]).items()}
    assert served == pytest.approx({key: fitted.metrics[key] for key in served})

    pair_scores = export("rank", user_id=export.users[users], item_ids=response["item_ids"])["scores"]
    if fitted.ranker.scorer.rating_scale:  # Top-k scores include popularity, so they are not the predicted ratings.
        top_items = np.argmax(response["item_ids"][:, :1] == export.items, 1).astype(np.int32)
        expected = score_pairs(fitted.ranker, {"user": users.astype(np.int32), "item": top_items})
        np.testing.assert_allclose(pair_scores[:, 0], expected, atol=1e-5)
    else:
        np.testing.assert_allclose(pair_scores, response["scores"], atol=1e-5)


def test_filters_preserve_order_and_return_k_items(fitted, export):
    user = export.users[fitted.test_users[0]]
    unfiltered = export.recommend(user, 100)
    assert unfiltered[:20] == export("serving_default", user_id=[user])["item_ids"][0].tolist()
    assert export.recommend(user, 7, exclude=unfiltered[1:50:2]) == unfiltered[:14:2]

    category_names, item_categories = fitted.data.read_categories()
    allowed = set(export.items[item_categories[:, :2].nonzero()[0]])
    filtered = export.recommend(user, 40, categories=category_names[:2])
    expected = [item for item in unfiltered if item in allowed]
    assert len(filtered) == 40
    assert filtered[: len(expected)] == expected[:40]
    assert set(filtered) <= allowed


def test_recent_items_affect_scores_and_are_excluded(fitted, export):
    users = fitted.test_users
    histories = [export.items[fitted.data.positives[[user]].indices][:6].tolist() for user in users[:2]]
    all_history_items = [item for history in histories for item in history]
    for user, source in (("unknown user", "request"), (export.users[users[2]], "model")):
        responses = [export.request_recommendations(user, 10, recent_items=history) for history in histories]
        assert [response["source"] for response in responses] == [source] * 2
        assert not set(responses[0]["item_ids"]) & set(histories[0])
        # With equal exclusions, only the histories can make the scores differ.
        first, second = (
            export.request_recommendations(user, 10, recent_items=history, exclude=all_history_items)
            for history in histories
        )
        assert first["scores"].tolist() != second["scores"].tolist()


def test_similar_items_exclude_the_query_item(fitted, export):
    popular_items = export.items[np.argsort(-(fitted.data.positives > 0).sum(0))[:3]]
    similar = export("similar_items", item_id=[*popular_items, "unknown item"])["item_ids"]
    assert ((similar[:3] != "") & (similar[:3] != popular_items[:, None])).all()
    assert (similar[3] == "").all()
    assert similar[0].tolist() != similar[1].tolist()


def test_explanations_cite_liked_items_and_no_users(fitted, export):
    users = fitted.test_users[:40]
    items = export("serving_default", user_id=export.users[users])["item_ids"][:, 0]
    explanations = export("explain", user_id=export.users[users], item_id=items)
    rows = fitted.data.interactions
    for user, kinds, subjects in zip(users, explanations["kinds"], explanations["subjects"], strict=True):
        liked_items = rows["item"][(rows["user"] == user) & (rows["rating"] >= 3)]
        assert set(subjects[kinds == "history"]) <= set(export.items[liked_items])
    assert (explanations["kinds"][:, 0] == "history").mean() > 0.5
    assert (explanations["weights"][explanations["kinds"] != "other"] >= 0).all()
    assert not set(explanations["subjects"].ravel()) & set(export.users)
    if "other" in explanations["kinds"]:
        scores = export("rank", user_id=export.users[users], item_ids=items[:, None])["scores"]
        np.testing.assert_allclose(explanations["weights"].sum(1), scores[:, 0], atol=1e-5)


def test_batch_rows_are_independent(fitted, export):
    known_users = export.users[fitted.test_users[:3]].tolist()
    users = ["unknown user", known_users[0], "", known_users[1]]
    items = export.items
    item_lists = [[items[0], items[1]], ["", ""], ["", "unknown item"], [items[2], ""]]
    filters = {"follows": [known_users] * 4, "exclude": item_lists[::-1], "categories": [[""], [""], [""], ["music"]]}
    requests = {
        "serving_default": {"user_id": users},
        "recommend": {"user_id": users, "k": [5] * 4, "recent_items": item_lists, **filters},
        "rank": {"user_id": users, "item_ids": item_lists},
        "similar_items": {"item_id": [items[0], "", items[1], items[0]]},
        "explain": {"user_id": users, "item_id": [items[3], items[4], items[5], ""]},
    }
    for signature, inputs in requests.items():
        batch_outputs = export(signature, **inputs)
        for row in range(4):
            row_outputs = export(signature, **{key: values[row : row + 1] for key, values in inputs.items()})
            for name, output in row_outputs.items():
                assert len(batch_outputs[name]) == 4
                if output.ndim == 2:
                    assert batch_outputs[name][row].tolist() == pytest.approx(output[0].tolist(), abs=1e-5)
                else:
                    assert batch_outputs[name][row] == output[0]


@pytest.mark.skipif(sys.platform != "linux", reason="the shared libraries have different names on other platforms")
def test_cpp_loader_serves_export_without_this_package(fitted, export):
    signature = export.servable.signatures["serving_default"]
    user = export.users[fitted.test_users[0]]
    loader = Path(__file__).parents[2] / "support" / "cpp_loader.py"
    tensor_names = signature.inputs["user_id"].name, signature.outputs["scores"].name
    command = [sys.executable, "-I", "-S", loader, Path(tf.__file__).parent, export.version, *tensor_names, user]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    expected = export("serving_default", user_id=[user])["scores"][0]
    np.testing.assert_allclose(json.loads(result.stdout), expected, atol=1e-5)
