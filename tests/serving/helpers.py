"""Trains and loads exports."""

from preprocessing.dataset.reader import Dataset
from tests.support.helpers import Export, run_training

IALS_OVERRIDES = ("model.name=ials", "export.max_k=30", "data.split.kind=random")


def export_model(config, job_dir, *overrides):
    """Run a job without a hyperparameter search or a refit, and load its export."""
    version, _ = run_training(config, job_dir, "model.search={}", "train.refit=false", *overrides)
    return Export(version, Dataset(str(job_dir / "dataset")))
