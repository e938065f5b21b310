"""Recovery from SIGTERM, a lost worker, a full disk and corrupt checkpoints."""

import errno
import json
import os
import signal
import subprocess

import numpy as np
import pytest
import tensorflow as tf
import tf_keras as keras

from benchmarks.harness.cluster_launcher import start_workers
from configs.errors import UserError
from preprocessing.storage.locking import acquire_lock
from tests.support.fake_validator import make_fake_validator
from tests.support.helpers import run_training
from tests.support.short_fits import fit_model
from trainer import task
from trainer.checkpointing import checkpoints
from trainer.checkpointing.checkpoints import CheckpointStore
from trainer.checkpointing.history import EpochState, FitState, History
from trainer.job.run_directory import LOCK_FILE
from trainer.training.multi_worker import read_tf_config


class SendSigterm(keras.callbacks.Callback):
    """Counts steps across fits, and sends SIGTERM during one of them."""

    def __init__(self, signal_step):
        super().__init__()
        self.signal_step = signal_step
        self.step_count = 0

    def on_train_batch_begin(self, batch, logs=None):
        self.step_count += 1
        if self.step_count == self.signal_step:
            os.kill(os.getpid(), signal.SIGTERM)


@pytest.mark.parametrize(("signal_step", "completed_steps"), [(6, 1), (8, 2), (10, 4)])
def test_a_fit_resumed_after_sigterm_equals_an_uninterrupted_one(tiny, tmp_path, caplog, signal_step, completed_steps):
    """An epoch of `kgcl` has phases of 1 and 4 steps, and its graph views are sampled from the weights."""

    def fit_kgcl(directory_name, *validation_scores, callbacks=()):
        settings = {"embedding_dim": 8, "learning_rate": 0.1}
        validator = make_fake_validator(*validation_scores)
        return fit_model(tiny, tmp_path / directory_name, "kgcl", 3, validator, settings, callbacks)

    expected_history, expected_scores = fit_kgcl("uninterrupted", 0.1, 0.3, 0.2)
    sender = SendSigterm(signal_step)
    with pytest.raises(SystemExit, match="143"):
        fit_kgcl("resumed", 0.1, callbacks=[sender])
    history, scores = fit_kgcl("resumed", 0.3, 0.2, callbacks=[sender])
    assert f"resuming after epoch 1 and {completed_steps} steps" in caplog.text
    assert sender.step_count == 15  # No step ran twice.
    assert history.losses == [pytest.approx(losses, rel=1e-5) for losses in expected_history.losses]
    np.testing.assert_allclose(scores, expected_scores, atol=2e-3)


@pytest.mark.parametrize("corruption", ["truncated data", "changed byte", "missing data", "truncated index"])
def test_a_corrupt_checkpoint_falls_back_to_the_previous_one(tmp_path, corruption):
    variable = tf.Variable(tf.zeros(1000))
    store = CheckpointStore(str(tmp_path), {"weight": variable})
    (tmp_path / "ckpt-1.notes").write_text("An unrelated file.")
    for epoch in (1, 2, 3):
        variable.assign(tf.fill([1000], float(epoch)))
        store.save(FitState(History(seconds=[1.0] * epoch), EpochState(epoch + 1)))
    (path,) = tmp_path.glob("ckpt-3.index" if corruption == "truncated index" else "ckpt-3.data*")
    content = path.read_bytes()
    if corruption == "missing data":
        path.unlink()
    elif corruption == "changed byte":
        path.write_bytes(content[:2000] + b"?" + content[2001:])
    else:
        path.write_bytes(content[: len(content) // 2])

    reopened_store = CheckpointStore(str(tmp_path), {"weight": variable})
    state = reopened_store.restore()
    assert (state.history.epochs, state.epoch_state.epoch, variable.numpy().tolist()) == (2, 3, [2.0] * 1000)
    reopened_store.save(state)
    assert sorted(path.name for path in tmp_path.glob("*.[in]*")) == ["ckpt-1.notes", "ckpt-2.index", "ckpt-4.index"]


def test_a_checkpoint_restores_variables_by_name(tmp_path):
    values = {"model/a.S": 1.0, "model/b/kernel": 2.0}
    CheckpointStore(str(tmp_path), {name: tf.Variable(value) for name, value in values.items()}).save(FitState())
    reordered = {name: tf.Variable(0.0) for name in reversed(values)}
    CheckpointStore(str(tmp_path), reordered).restore()
    assert {name: float(variable) for name, variable in reordered.items()} == values


@pytest.mark.parametrize(
    ("sizes", "expected_message"),
    [
        ({"users": 2, "items": 4}, r"'items' has shape \(3,\), expected \(4,\)"),
        ({"users": 2, "biases": 3}, "'biases' is missing"),
        ({"users": 2}, "'items' is not in the model"),
    ],
)
def test_a_checkpoint_of_another_model_is_rejected(tmp_path, sizes, expected_message):
    def create_store(sizes):
        return CheckpointStore(str(tmp_path), {name: tf.Variable(tf.zeros(size)) for name, size in sizes.items()})

    create_store({"users": 2, "items": 3}).save(FitState())
    with pytest.raises(UserError, match=expected_message):
        create_store(sizes).restore()


def test_a_checkpoint_of_a_later_format_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints, "CHECKPOINT_FORMAT_VERSION", 99)
    store = CheckpointStore(str(tmp_path), {"weight": tf.Variable(0.0)})
    store.save(FitState())
    with pytest.raises(UserError, match=r"checkpoint format 99.*Upgrade Hearsay"):
        store.restore()


def test_two_runs_cannot_use_one_job_directory(tiny_config, tmp_path):
    with acquire_lock(str(tmp_path / LOCK_FILE), wait=False), pytest.raises(UserError, match="Another run is using"):
        run_training(tiny_config, tmp_path)
    assert os.listdir(tmp_path) == []


def test_a_full_disk_is_reported_and_the_rerun_publishes(tiny_config, tmp_path, monkeypatch, capsys):
    def raise_disk_full(path):
        raise tf.errors.ResourceExhaustedError(None, None, f"{path}; {os.strerror(errno.ENOSPC)}")

    monkeypatch.setenv("AIP_MODEL_DIR", str(tmp_path))
    arguments = ["--config", str(tiny_config), "model.name=popularity"]
    with monkeypatch.context() as patch:
        patch.setattr("serving.saved_model.publisher.write_checksums", raise_disk_full)
        with pytest.raises(SystemExit, match="1"):
            task.main(arguments)
    assert "The disk is full" in capsys.readouterr().err
    assert os.listdir(tmp_path / "export") == []
    task.main(arguments)
    assert os.listdir(tmp_path / "export") == ["1"]


@pytest.mark.parametrize(
    ("tf_config", "expected"),
    [
        ({}, ([], 0)),
        (
            {"cluster": {"worker": ["a", "b"], "chief": ["c"]}, "task": {"type": "worker", "index": 0}},
            (["c", "a", "b"], 1),
        ),
        ({"cluster": {"master": ["m"], "ps": []}, "task": {"type": "master"}}, (["m"], 0)),
        ({"cluster": {"worker": ["a"], "ps": ["p"]}, "task": {"type": "worker"}}, "has a 'ps'"),
        ({"cluster": {"worker": ["a"]}, "task": {"type": "worker", "index": 3}}, "should be JSON"),
    ],
)
def test_tf_config_is_parsed_or_rejected(monkeypatch, tf_config, expected):
    monkeypatch.setenv("TF_CONFIG", json.dumps(tf_config))
    if isinstance(expected, tuple):
        assert read_tf_config() == expected
    else:
        with pytest.raises(UserError, match=expected):
            read_tf_config()


@pytest.mark.slow
def test_two_workers_resume_after_a_lost_worker_and_match_one_device(tiny_config, tmp_path):
    overrides = (
        "model.name=gorec",
        "model.embedding_dim=8",
        "train.epochs=6",
        "train.checkpoint_seconds=0",
        "train.refit=false",
    )
    arguments = "--config", tiny_config, "--job-dir", tmp_path / "two", *overrides
    with start_workers(2, *arguments) as (chief, worker):
        while not list(tmp_path.glob("two/checkpoints/*/fit*/ckpt-*.index")):
            with pytest.raises(subprocess.TimeoutExpired):
                chief.wait(0.02)
        worker.kill()
        assert chief.wait(120) == 1
        assert "A worker was lost" in chief.stdout.read()
    assert not (tmp_path / "two/export").exists()
    with start_workers(2, *arguments) as (chief, worker):
        assert [chief.wait(200), worker.wait(60)] == [0, 0]
        assert "resuming" in chief.stdout.read()
        assert "interactions:" not in worker.stdout.read()
    assert os.listdir(tmp_path / "two/export") == ["1"]
    metrics = json.loads((tmp_path / "two/metrics.json").read_text())
    _, expected_metrics = run_training(tiny_config, tmp_path / "one", *overrides)
    expected_losses = [pytest.approx(losses, rel=0.01) for losses in expected_metrics["history"]["losses"]]
    assert metrics["history"]["losses"] == expected_losses
