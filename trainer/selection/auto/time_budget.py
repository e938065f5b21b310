"""Trains the candidate models within `train.time_budget`."""

import dataclasses
import logging
import time

from configs.errors import UserError
from configs.models import ModelSettings
from preprocessing.dataset.training_data import TrainingData
from serving.scoring.scorer import Scorer
from trainer.checkpointing.selection_record import SelectionRecord
from trainer.evaluation.evaluator import Evaluator
from trainer.selection.results import Member
from trainer.selection.single_model import select_hyperparameters
from trainer.training.trainer import Trainer

logger = logging.getLogger(__name__)

ENSEMBLE_BUDGET_FRACTION = 0.15
"""The fraction of the time budget that is reserved for training and validating the ensemble."""


@dataclasses.dataclass(frozen=True)
class TrainedCandidates:
    """The candidates that were trained, by descending validation score.

    Attributes:
        members: The selected hyperparameters of each candidate.
        scorers: The scorer of each candidate.
        validation_scores: The validation score of each scorer, or None without validation users.
        skipped: The candidates for which no time remained.
        deadline: The `time.monotonic` time at which the refits must start.
    """

    members: list[Member]
    scorers: list[Scorer]
    validation_scores: list[float | None]
    skipped: list[ModelSettings]
    deadline: float


def compute_default_budget(data: TrainingData) -> float:
    """Return a time budget in seconds: 4 minutes plus 1 for every 50,000 positives, and at most 20."""
    return 60 * min(4 + data.positives.nnz / 50_000, 20)


def train_candidates(
    candidates: list[ModelSettings], trainer: Trainer, validation: Evaluator, refit_count: int
) -> TrainedCandidates:
    """Train `candidates` in order, reserving time for `refit_count` refits of each. The first one always runs."""
    budget = trainer.train.time_budget or compute_default_budget(validation.training_data)
    deadline = time.monotonic() + budget
    validator = validation.build_validator()
    if not validator:
        candidates = candidates[:1]
    fit_count = 1 + refit_count

    fits: list[tuple[Member, Scorer, float | None]] = []
    skipped = []
    previous_fit_seconds = 0.0
    for index, settings in enumerate(candidates):
        start_time = time.monotonic()
        remaining_seconds = deadline - ENSEMBLE_BUDGET_FRACTION * budget - start_time
        is_finished = SelectionRecord.read(trainer.checkpoint_directory, settings) is not None
        if fits and not is_finished and remaining_seconds < 0.75 * previous_fit_seconds * fit_count:
            logger.info("auto: skipping %s, because train.time_budget is used up", settings.name)
            skipped.append(settings)
            continue

        # A candidate may use twice an equal fraction of the remaining time, including its refits.
        time_fraction = min(2 / (len(candidates) - index), 1)
        timed_trainer = dataclasses.replace(
            trainer, deadline=start_time + remaining_seconds * time_fraction / fit_count
        )
        try:
            member, scorer = select_hyperparameters(
                settings, timed_trainer, validation, stage_prefix=f"{settings.name}-"
            )
        except UserError as error:  # The model exceeds the memory limit, or it diverged.
            if not fits:
                raise
            logger.info("auto: skipping %s. %s", settings.name, error)
            continue
        # A resumed history may have been scored under other privacy settings, so the scorer is validated again.
        fits.append((member, scorer, validator(scorer) if validator else None))

        previous_fit_seconds = member.record.seconds
        refit_seconds = member.record.seconds * member.history.best_epoch / member.history.epochs
        interrupted_run_seconds = member.record.search_seconds - (time.monotonic() - start_time)
        deadline -= refit_count * refit_seconds + interrupted_run_seconds

    fits.sort(key=lambda fit: -(fit[2] or 0))
    members, scorers, validation_scores = zip(*fits, strict=True)
    return TrainedCandidates(list(members), list(scorers), list(validation_scores), skipped, deadline)
