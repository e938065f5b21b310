"""Hyperparameter tuning with Optuna."""

import json
from types import SimpleNamespace

import numpy as np
import pytest

from configs.errors import UserError
from configs.loading import load_config
from tests.support.helpers import make_settings, run_training
from trainer.selection.optuna_search import tune_hyperparameters
from trainer.training.trainer import Validator


def test_tuning_improves_prunes_and_resumes(tmp_path):
    stages = []

    def fit_stage(stage, settings, validator):
        stages.append(stage)
        if stage == "trial-7" and stages.count(stage) == 1:
            raise KeyboardInterrupt
        scores = [validator(-abs(np.log(settings.alpha / 20))) for _ in range(8)]
        return SimpleNamespace(settings=settings, history=SimpleNamespace(best_score=max(scores)))

    def run_tuning():
        settings = make_settings("ials", embedding_dim=8)
        return tune_hyperparameters(settings, 20, 0, str(tmp_path), Validator("score", float), fit_stage).settings

    with pytest.raises(KeyboardInterrupt):
        run_tuning()
    best = run_tuning()
    trials = json.loads((tmp_path / "trials.json").read_text())["trials"]
    assert (best.alpha, best.embedding_dim) == (pytest.approx(20, rel=0.25), 8)
    assert stages[:-1] == [f"trial-{index}" for index in (*range(8), *range(7, 20))]
    assert any(trial["best"] is None and len(trial["scores"]) < 8 for trial in trials)


def test_job_tunes_on_the_validation_split(tiny_config, tmp_path):
    _, metrics = run_training(tiny_config, tmp_path, "model.name=ease", "tuning.trials=4", "train.refit=false")
    trials = json.loads(next(tmp_path.glob("checkpoints/*/trials.json")).read_text())["trials"]
    assert metrics["validation"]["ndcg@20"] == pytest.approx(max(trial["best"] for trial in trials))


def test_model_without_a_search_space_cannot_be_tuned(tiny_config):
    with pytest.raises(UserError, match="nothing to tune"):
        load_config(str(tiny_config), ["model.name=popularity", "tuning.trials=4"])


def test_tuned_refit_does_not_resume_an_untuned_one(tiny_config, tmp_path, caplog):
    overrides = "model={name: ials, search: {}}", "train.epochs=1"
    run_training(tiny_config, tmp_path, *overrides)
    run_training(tiny_config, tmp_path, *overrides, "tuning.trials=2")
    assert "refit: " in caplog.text
    assert "refit: resuming" not in caplog.text
