"""The interface between the job and a model selection strategy."""

import pkgutil
from typing import Protocol

from configs.job import JobConfig
from configs.models import ModelSettings
from configs.tasks import Task
from preprocessing.dataset.manifest import Manifest
from trainer.evaluation.evaluator import Evaluator
from trainer.selection.results import SelectionResult
from trainer.selection.single_model import SingleModelSelector
from trainer.training.trainer import Trainer


class ModelSelector(Protocol):
    """Chooses models, hyperparameters and epoch counts without access to the test split.

    An implementation is constructed from the `JobConfig`, and is named by `ModelSettings.selector`.
    """

    def check_tables(self, manifest: Manifest) -> None:
        """Raise `UserError` if the dataset lacks a required table."""

    def list_candidates(self, manifest: Manifest, task: Task) -> list[ModelSettings]:
        """Return the settings of the models that `select_model` should consider."""

    def select_model(
        self, candidates: list[ModelSettings], trainer: Trainer, validation: Evaluator, refit_count: int
    ) -> SelectionResult:
        """Train on `validation.training_data` and select by the validation metric.

        Args:
            candidates: The result of `list_candidates`.
            trainer: Trains each model, resuming from checkpoints where they exist.
            validation: The evaluator of the validation split.
            refit_count: How often the job will call `Selection.refit`, so that time can be reserved for it.
        """


def create_selector(config: JobConfig) -> ModelSelector:
    """Create the selector that `config.model` declares, or else a `SingleModelSelector`."""
    if config.model.selector:
        return pkgutil.resolve_name(config.model.selector)(config)
    return SingleModelSelector(config)
