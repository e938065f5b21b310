"""Hyperparameter tuning with Optuna, over the search space that a settings class declares."""

import json
import logging
import posixpath
from collections.abc import Callable
from typing import Any, TypedDict

import optuna
from optuna.distributions import BaseDistribution, FloatDistribution, IntDistribution
from optuna.trial import TrialState

from configs.errors import UserError
from configs.models import ModelSettings
from preprocessing.storage.atomic_files import read_text, write_file
from serving.scoring.scorer import Scorer
from trainer.training.trainer import FitResult, Validator

logger = logging.getLogger(__name__)

TRIALS_FILE = "trials.json"
FORMAT_VERSION = 1
SAMPLER_STARTUP_TRIALS = 5
PRUNER_STARTUP_TRIALS = 3
PRUNER_WARMUP_STEPS = 5


class TrialRecord(TypedDict):
    """One entry of `TRIALS_FILE`. `best` is None if the trial was pruned or failed."""

    values: dict[str, Any]
    scores: list[float]
    best: float | None


def tune_hyperparameters(
    settings: ModelSettings,
    trial_count: int,
    seed: int,
    checkpoint_directory: str,
    validator: Validator,
    fit_stage: Callable[[str, ModelSettings, Validator], FitResult],
) -> FitResult:
    """Run `trial_count` trials and return the best fit.

    The first trial uses `settings` unchanged. Finished trials are recorded in `checkpoint_directory` and are not
    repeated.

    Raises:
        UserError: If `settings` fixes every tunable hyperparameter, or if the first trial fails.
    """
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    distributions = _build_distributions(settings)
    if not distributions:
        raise UserError(f"Every setting that '{settings.name}' can tune is fixed in the config. Remove some of them.")

    path = posixpath.join(checkpoint_directory, TRIALS_FILE)
    records: list[TrialRecord] = json.loads(read_text(path) or "{}").get("trials", [])
    while len(records) < trial_count:
        stage = f"trial-{len(records)}"
        trial = _restore_study(records, distributions, seed).ask(distributions)
        record = TrialRecord(values=trial.params if records else {}, scores=[], best=None)
        pruning_validator = _add_pruning(validator, trial, record["scores"])
        try:
            record["best"] = fit_stage(
                stage, settings.replace(**record["values"]), pruning_validator
            ).history.best_score
        except (optuna.TrialPruned, UserError) as error:
            if not records:
                raise
            logger.info("%s %s: %s", settings.name, stage, str(error) or "pruned")
        records.append(record)
        write_file(path, json.dumps({"format_version": FORMAT_VERSION, "trials": records}))

    scores = {index: record["best"] for index, record in enumerate(records[:trial_count]) if record["best"] is not None}
    best_index = max(scores, key=scores.__getitem__)
    # This restores the trial's checkpoint and does not train again.
    return fit_stage(f"trial-{best_index}", settings.replace(**records[best_index]["values"]), validator)


def _add_pruning(validator: Validator, trial: optuna.Trial, scores: list[float]) -> Validator:
    """Wrap `validator` so that it appends each score to `scores`, and raises `TrialPruned` for a poor trial."""

    def compute_score(scorer: Scorer) -> float:
        score = validator(scorer)
        trial.report(score, step=len(scores))
        scores.append(score)
        if trial.should_prune():
            raise optuna.TrialPruned
        return score

    return Validator(validator.metric_name, compute_score)


def _build_distributions(settings: ModelSettings) -> dict[str, BaseDistribution]:
    """Return the search space, without the settings that the user changed from their defaults."""
    fields = type(settings).model_fields
    distributions: dict[str, BaseDistribution] = {}
    for key, (low, high) in settings.get_search_space().items():
        if getattr(settings, key) == fields[key].default:
            distribution_class: Any = IntDistribution if fields[key].annotation is int else FloatDistribution
            distributions[key] = distribution_class(low, high, log=low > 0 and high / low >= 10)
    return distributions


def _restore_study(records: list[TrialRecord], distributions: dict[str, BaseDistribution], seed: int) -> optuna.Study:
    """Rebuild the study for each trial, so that a resumed run samples the same values as an uninterrupted one."""
    study = optuna.create_study(
        direction="maximize",
        sampler=optuna.samplers.TPESampler(seed=seed + len(records), n_startup_trials=SAMPLER_STARTUP_TRIALS),
        pruner=optuna.pruners.MedianPruner(PRUNER_STARTUP_TRIALS, PRUNER_WARMUP_STEPS),
    )
    for record in records:
        trial = optuna.trial.create_trial(
            state=TrialState.PRUNED if record["best"] is None else TrialState.COMPLETE,
            value=record["best"],
            params=record["values"],
            distributions={key: distributions[key] for key in record["values"]},
            intermediate_values=dict(enumerate(record["scores"])),
        )
        study.add_trial(trial)
    return study
