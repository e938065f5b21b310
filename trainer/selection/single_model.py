"""Selects the hyperparameters and epoch count of one model."""

import logging
import time

from configs.job import JobConfig
from configs.models import ModelSettings
from configs.tasks import Task
from preprocessing.dataset.manifest import Manifest
from serving.scoring.scorer import Scorer
from trainer.checkpointing.selection_record import SelectionRecord
from trainer.evaluation.evaluator import Evaluator
from trainer.models import get_model_class
from trainer.selection.coordinate_search import search_coordinates
from trainer.selection.results import Member, Selection, SelectionResult
from trainer.training.trainer import FitResult, Trainer, Validator

logger = logging.getLogger(__name__)


class SingleModelSelector:
    """The `ModelSelector` for a config that names one model."""

    def __init__(self, config: JobConfig) -> None:
        self._config = config

    def check_tables(self, manifest: Manifest) -> None:
        name = self._config.model.name
        get_model_class(name).check_tables(name, manifest)

    def list_candidates(self, manifest: Manifest, task: Task) -> list[ModelSettings]:
        return [self._config.model]

    def select_model(
        self, candidates: list[ModelSettings], trainer: Trainer, validation: Evaluator, refit_count: int
    ) -> SelectionResult:
        (settings,) = candidates
        member, scorer = select_hyperparameters(settings, trainer, validation, trial_count=self._config.tuning.trials)
        return SelectionResult(Selection([member]), scorer)


def select_hyperparameters(
    settings: ModelSettings, trainer: Trainer, validation: Evaluator, *, stage_prefix: str = "", trial_count: int = 0
) -> tuple[Member, Scorer]:
    """Select a model's hyperparameters and epoch count, or restore the selection of an earlier run.

    Args:
        settings: The initial hyperparameters, and the values to search.
        trainer: Trains each configuration.
        validation: Provides the training data and the validation metric.
        stage_prefix: Separates this model's checkpoints from those of other models in the same job.
        trial_count: The number of Optuna trials, or 0 for a coordinate search over `settings.search`.

    Returns:
        The selection, and its scorer trained on `validation.training_data`.
    """
    start_time = time.monotonic()
    directory = trainer.checkpoint_directory
    validator = validation.build_validator()

    def fit_stage(stage: str, stage_settings: ModelSettings, validator: Validator | None = validator) -> FitResult:
        data = validation.training_data
        return trainer.fit(stage_prefix + stage, stage_settings, data, trainer.train.epochs, validator)

    record = SelectionRecord.read(directory, settings)
    if record and not trial_count and "trial-" not in record.stage:  # Optuna resumes from its own trial log.
        logger.info("%s: reusing the hyperparameters selected by the earlier run", settings.name)
        best = fit_stage(record.stage.removeprefix(stage_prefix), record.settings)
        return Member(record, best.history), best.scorer

    is_timed_out = False
    warm_start_settings = trainer.warm_start.find_settings(settings) if trainer.warm_start else None
    if warm_start_settings:
        best = fit_stage("fit", warm_start_settings)
    elif validator and trial_count:
        from trainer.selection.optuna_search import tune_hyperparameters  # Optuna is slow to import.

        best = tune_hyperparameters(settings, trial_count, trainer.train.seed, directory, validator, fit_stage)
    else:
        searched_settings = settings if validator else settings.replace()  # `replace` clears `search`.
        best, is_timed_out = search_coordinates(searched_settings, fit_stage, trainer.deadline)

    record = SelectionRecord(
        given=settings,
        settings=best.settings,
        stage=best.stage,
        # Another trial count may select other hyperparameters, whose refit must not resume from this one.
        prefix=f"{best.stage}-" if stage_prefix or trial_count else "",
        seconds=best.seconds,
        search_seconds=time.monotonic() - start_time,
        is_timed_out=is_timed_out or best.history.is_timed_out,
    )
    record.write(directory)
    return Member(record, best.history), best.scorer
