"""Runs training jobs in this process, and opens their datasets."""

import json
from pathlib import Path

from benchmarks.harness.context import Result
from configs.loading import load_config
from preprocessing.dataset.reader import Dataset
from trainer.job.runner import run_job


def train_model(config_path: Path, job_directory: Path, model_name: str, seed: int, *overrides: str) -> Result:
    """Run a job as `trainer.task` does, by default without the refit, and return its `metrics.json`."""
    defaults = [f"model.name={model_name}", f"train.seed={seed}", "train.refit=false", "export.min_retention=0"]
    run_job(load_config(str(config_path), [*defaults, *overrides]), str(job_directory))
    return read_metrics(job_directory)


def read_metrics(job_directory: Path) -> Result:
    return json.loads((job_directory / "metrics.json").read_text())


def open_dataset(job_directory: Path) -> Dataset:
    return Dataset(str(job_directory / "dataset"))
