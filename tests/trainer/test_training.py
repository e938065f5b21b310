"""The training loop: early stopping, resumption, callbacks and the input pipeline."""

import gc
import itertools
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import tensorflow as tf
import tf_keras as keras
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from configs.errors import UserError
from tests.support.fake_validator import make_fake_validator
from tests.support.helpers import make_settings
from tests.support.short_fits import fit_model
from trainer.runtime import gradient_cleanup
from trainer.selection.coordinate_search import search_coordinates
from trainer.training.input_pipeline import InputPipeline


def test_early_stopping_returns_the_best_epoch_and_logs_every_epoch(tiny, tmp_path):
    validator = make_fake_validator(0.1, 0.3, 0.2, 0.3, 0.9)
    history, scores = fit_model(tiny, tmp_path / "stopped", "bpr", 50, validator, patience=2)
    assert (history.best_epoch, history.epochs) == (2, 4)
    _, expected_scores = fit_model(tiny, tmp_path / "two-epochs", "bpr", 2)
    np.testing.assert_allclose(scores, expected_scores, atol=1e-6)
    events = EventAccumulator(str(tmp_path / "stopped/tensorboard/fit")).Reload()
    assert [len(events.Tensors(tag)) for tag in ("loss/ranking", "validation/ndcg@20")] == [4, 4]


def test_gains_below_min_gain_stop_training(tiny, tmp_path):
    history, _ = fit_model(tiny, tmp_path, "ials", 50, make_fake_validator(0.3, 0.3001, 0.3002, 0.9), patience=2)
    assert (history.best_epoch, history.epochs) == (3, 3)


def test_a_stock_keras_callback_reads_the_logs_and_stops_training(tiny, tmp_path):
    stopping = keras.callbacks.EarlyStopping("validation/ndcg@20", mode="max", patience=1)
    recorder = keras.callbacks.History()
    validator = make_fake_validator(0.1, 0.3, 0.2, 0.9)
    history, _ = fit_model(tiny, tmp_path, "bpr", 50, validator, callbacks=[stopping, recorder])
    assert (history.best_epoch, history.epochs, history.is_finished) == (2, 3, True)
    assert recorder.epoch == [0, 1, 2]
    assert recorder.history["validation/ndcg@20"] == [0.1, 0.3, 0.2]
    assert recorder.history["loss"] == [losses["ranking"] for losses in history.losses]


@pytest.mark.parametrize("name", ["kgcl", "ials"])
def test_a_resumed_fit_equals_an_uninterrupted_one(tiny, tmp_path, name):
    validator = make_fake_validator(0.1, 0.2, 0.1, 0.3, 0.2)
    expected_history, expected_scores = fit_model(tiny, tmp_path / "uninterrupted", name, 5, validator)
    with pytest.raises(KeyboardInterrupt):
        fit_model(tiny, tmp_path / "resumed", name, 5, make_fake_validator(0.1, 0.2, 0.1), checkpoint_seconds=0)
    history, scores = fit_model(tiny, tmp_path / "resumed", name, 5, make_fake_validator(0.3, 0.2))
    assert (history.scores, history.best_epoch) == (expected_history.scores, 4)
    np.testing.assert_allclose(scores, expected_scores, atol=2e-3)  # On a GPU, the summation order varies.


def test_stochastic_inference_resumes_between_validations(tiny, tmp_path):
    def fit_spf(directory_name, *validation_scores, **train):
        settings = {"inference": "stochastic", "batch_users": 30, "embedding_dim": 4}
        validator = make_fake_validator(*validation_scores)
        return fit_model(tiny, tmp_path / directory_name, "spf", 12, validator, settings, **train)

    expected_history, expected_scores = fit_spf("uninterrupted", 0.1, 0.3, 0.2)
    with pytest.raises(KeyboardInterrupt):
        fit_spf("resumed", 0.1, checkpoint_seconds=0)
    history, scores = fit_spf("resumed", 0.3, 0.2)
    assert history.scored_epochs == expected_history.scored_epochs == [5, 10, 12]
    assert history.best_epoch == 10
    np.testing.assert_allclose(scores, expected_scores, atol=1e-5)


@pytest.mark.parametrize(
    ("optimum", "expected_trials"), [(70, [40, 70, 120]), (10, [40, 70, 20, 10, 3]), (40, [40, 70, 20])]
)
def test_coordinate_search_finds_the_optimum(optimum, expected_trials):
    trials = []

    def run_trial(stage, settings):
        trials.append(settings.regularization)
        history = SimpleNamespace(best_score=-abs(settings.regularization - optimum), is_timed_out=False)
        return SimpleNamespace(settings=settings, history=history)

    settings = make_settings("ials", regularization=40, search={"regularization": [3, 10, 20, 40, 70, 120]})
    best, is_timed_out = search_coordinates(settings, run_trial)
    assert (best.settings.regularization, is_timed_out) == (optimum, False)
    assert trials == expected_trials
    best, is_timed_out = search_coordinates(settings, run_trial, deadline=0)
    assert (best.settings.regularization, is_timed_out) == (40, True)


def test_a_finished_fit_releases_its_graphs(tiny, tmp_path):
    def count_graphs():
        gc.collect()
        return sum(isinstance(instance, tf.Graph) for instance in gc.get_objects())

    fit_model(tiny, tmp_path / "first", "lightgcn", 1)
    initial_count = count_graphs()
    fit_model(tiny, tmp_path / "second", "lightgcn", 1)
    assert count_graphs() <= initial_count


def test_the_private_gradient_registry_retains_traced_custom_gradients():
    """If this fails after a TensorFlow upgrade, update or delete `release_custom_gradients`."""

    @tf.custom_gradient
    def copy_tensor(value):
        return tf.identity(value), lambda gradient: gradient

    initial_names = set(gradient_cleanup.gradient_registry.list())
    with gradient_cleanup.release_custom_gradients():
        tf.function(copy_tensor, autograph=False).get_concrete_function(tf.ones(2))
        gc.collect()
        assert set(gradient_cleanup.gradient_registry.list()) > initial_names
    assert set(gradient_cleanup.gradient_registry.list()) == initial_names


def generate_batches():
    for index in itertools.count():
        yield {"index": np.int32(index), "views": [np.zeros(2), np.ones(3, bool)]}


def read_indices(batches):
    return [int(batch["index"]) for batch in batches]


def test_the_input_pipeline_keeps_order_and_structure_and_reads_no_surplus_batch():
    pipeline = InputPipeline()
    source = generate_batches()
    batches = list(pipeline.prefetch_batches(source, 5))
    assert read_indices(batches) == [0, 1, 2, 3, 4]
    assert [(view.dtype, view.shape) for view in batches[0]["views"]] == [(tf.float64, [2]), (tf.bool, [3])]
    assert read_indices(pipeline.prefetch_batches(source, 2)) == [5, 6]
    pipeline.close()
    assert next(source)["index"] == 7


def test_the_input_pipeline_prefetches_and_discards_unread_batches():
    is_prefetched = threading.Event()

    def generate_and_signal():
        for batch in generate_batches():
            if batch["index"] == 1:
                is_prefetched.set()
            yield batch

    pipeline = InputPipeline()
    batches = pipeline.prefetch_batches(generate_and_signal(), 100)
    next(batches)
    assert is_prefetched.wait(timeout=30)
    batches.close()
    assert read_indices(pipeline.prefetch_batches(generate_batches(), 2)) == [0, 1]


def test_the_input_pipeline_propagates_an_exception_with_its_type():
    def generate_and_fail():
        yield next(generate_batches())
        raise UserError("The subgraph is corrupt.")

    with pytest.raises(UserError, match="subgraph is corrupt"):
        list(InputPipeline().prefetch_batches(generate_and_fail(), 2))
