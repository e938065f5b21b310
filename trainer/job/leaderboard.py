"""Runs one job for each of several models, and evaluates their exports on the same test split."""

import logging
import os
import posixpath
import statistics
import subprocess
import sys
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy.stats

from configs.errors import UserError
from configs.job import DataConfig, JobConfig, TuningConfig
from configs.models import ModelSettings, get_settings_class
from configs.tasks import Task
from preprocessing.dataset.reader import Dataset
from preprocessing.pipeline.build import ensure_dataset
from preprocessing.storage.atomic_files import write_file
from preprocessing.storage.locking import acquire_lock
from trainer.evaluation.evaluator import Evaluator
from trainer.evaluation.export_evaluator import ExportEvaluator
from trainer.evaluation.metrics import compute_coverage, compute_mean_and_margin
from trainer.evaluation.tasks import CUTOFF
from trainer.job.evaluation_plan import EvaluationPlan, resolve_task
from trainer.job.run_directory import LOCK_FILE, check_overwritable, read_metrics, write_config
from trainer.report.html import PAGE_PREFIX
from trainer.report.leaderboard import JSON_PREFIX, Leaderboard, LeaderboardEntry, SecondaryMetrics

logger = logging.getLogger(__name__)

HTML_FILE = "leaderboard.html"
JSON_FILE = "leaderboard.json"
COLD_USER_FRACTION = 0.25
HEAD_ITEM_FRACTION = 0.2
TIMED_REQUEST_COUNT = 200


class _ModelResult(NamedTuple):
    scores: np.ndarray
    """The signed metric of each test user or rating. Higher is better."""
    secondary: SecondaryMetrics


def compare_models(
    config: JobConfig, model_names: Sequence[str], job_dir: str, beam_options: Sequence[str] = ()
) -> Leaderboard:
    """Train each model on one dataset, and write `HTML_FILE` and `JSON_FILE` to `job_dir`.

    The model that `config` names keeps its settings, and the others use their defaults. A model that fails is listed
    in `Leaderboard.errors`.
    """
    html_path = posixpath.join(job_dir, HTML_FILE)
    json_path = posixpath.join(job_dir, JSON_FILE)
    with acquire_lock(posixpath.join(job_dir, LOCK_FILE), wait=False):
        check_overwritable(html_path, PAGE_PREFIX)
        check_overwritable(json_path, JSON_PREFIX)
        dataset = ensure_dataset(config.data, job_dir, beam_options)
        models = [
            config.model if name == config.model.name else get_settings_class(name)(name=name) for name in model_names
        ]
        leaderboard = _build_leaderboard(config, models, dataset, job_dir)
        write_file(html_path, leaderboard.render_html())
        write_file(json_path, leaderboard.to_json_text())
    return leaderboard


def _build_leaderboard(config: JobConfig, models: list[ModelSettings], dataset: Dataset, job_dir: str) -> Leaderboard:
    task = _resolve_common_task(config, models, dataset)
    test = EvaluationPlan.from_dataset(dataset, task, includes_new_items=True).test
    if not len(test.scored_users):
        raise UserError("No known user has a test row, so there is nothing to compare on. Check `data.split`.")
    results = {}
    errors = {}
    for settings in models:
        logger.info("%s ...", settings.name)
        model_config = _derive_config(config, settings, task, dataset)
        try:
            metrics = _run_job_process(model_config, posixpath.join(job_dir, "models", settings.name))
            results[settings.name] = _evaluate_export(metrics, test)
        except UserError as error:
            errors[settings.name] = str(error)
    return Leaderboard(test.metric_name, _rank_results(results, test.task.sign), errors)


def _resolve_common_task(config: JobConfig, models: list[ModelSettings], dataset: Dataset) -> Task:
    if config.task:
        return config.task
    if all(settings.tasks[0].predicts_ratings for settings in models):
        return resolve_task(config.model_copy(update={"model": models[0]}), dataset)
    return Task.RANKING


def _derive_config(config: JobConfig, settings: ModelSettings, task: Task, dataset: Dataset) -> JobConfig:
    """Return the config of a job that exports the tested model into its own directory, with no publication checks."""
    overrides = {
        "task": task,
        "model": settings,
        "data": DataConfig(dataset=dataset.directory),
        "train": config.train.model_copy(update={"refit": False, "warm_start": None}),
        "tuning": config.tuning if settings.get_search_space() else TuningConfig(),
        "export": config.export.model_copy(update={"top_k": CUTOFF, "dir": None, "gate": False, "min_retention": 0}),
    }
    return config.model_copy(update=overrides)


def _run_job_process(config: JobConfig, job_dir: str) -> dict[str, Any]:
    """Run a job in a subprocess, so that running out of memory fails only this model. Return its metrics."""
    config_path = write_config(config, job_dir)
    command = [sys.executable, "-m", "trainer.task", "--config", config_path, "--job-dir", job_dir]
    result = subprocess.run(command, capture_output=True, errors="backslashreplace", env=os.environ | {"TF_CONFIG": ""})
    if result.returncode:
        last_line = result.stderr.strip().rpartition("\n")[2]
        message = last_line.removeprefix("error: ").removeprefix(f"{config_path}: ")
        raise UserError(message or f"The job exited with status {result.returncode}. It may have run out of memory.")
    return read_metrics(job_dir)


def _evaluate_export(metrics: dict[str, Any], test: Evaluator) -> _ModelResult:
    export = ExportEvaluator(metrics["export"], test.dataset)
    ranking = export.rank_targets(test.targets, test.users)
    scores, score_users = test.task.evaluate_export(export, test, ranking)

    positives = test.training_data.positives
    user_activity = np.diff(positives.indptr)[score_users]
    is_cold_user = user_activity <= np.quantile(user_activity, COLD_USER_FRACTION)
    item_counts = np.bincount(positives.indices, minlength=test.dataset.num_items)
    is_tail_target = item_counts[ranking.targets.indices] <= np.quantile(item_counts, 1 - HEAD_ITEM_FRACTION)
    recommended_items = ranking.top_k_items[ranking.top_k_items >= 0]
    user_fractions = np.maximum(item_counts[recommended_items], 1) / positives.shape[0]
    secondary = SecondaryMetrics(
        recall=float(ranking.compute_per_user("recall", CUTOFF).mean()),
        cold_user_score=abs(float(scores[is_cold_user].mean())),
        tail_recall=float(np.isfinite(ranking.ranks[is_tail_target]).mean()) if is_tail_target.any() else None,
        coverage=compute_coverage(ranking.top_k_items, test.dataset.num_items),
        novelty=float(-np.log2(user_fractions).mean()),
        training_seconds=metrics["timing"]["training_seconds"],
        latency_ms=1e3 * _measure_median_latency(export, test.users),
    )
    return _ModelResult(scores, secondary)


def _measure_median_latency(export: ExportEvaluator, users: np.ndarray) -> float:
    """Return the median duration in seconds of a single-user request."""
    durations = []
    for user_ids in np.resize(export.user_ids[users], (TIMED_REQUEST_COUNT, 1)):
        start_time = time.perf_counter()
        export.servable.predict("serving_default", {"user_id": user_ids})
        durations.append(time.perf_counter() - start_time)
    return statistics.median(durations)


def _rank_results(results: dict[str, _ModelResult], metric_sign: int) -> list[LeaderboardEntry]:
    names = sorted(results, key=lambda name: -results[name].scores.mean())
    entries = []
    for name in names:
        scores, secondary = results[name]
        mean, margin = compute_mean_and_margin(scores)
        p_value = None if name == names[0] else _compute_p_value(results[names[0]].scores, scores)
        entries.append(LeaderboardEntry(name, metric_sign * mean, margin, p_value, secondary))
    return entries


def _compute_p_value(first_scores: np.ndarray, second_scores: np.ndarray) -> float:
    """Return the two-sided p-value of a paired t-test."""
    differences = first_scores - second_scores
    if np.ptp(differences) == 0:  # The t statistic is undefined for zero variance.
        return 0.0 if differences.any() else 1.0
    return float(scipy.stats.ttest_rel(first_scores, second_scores).pvalue)
