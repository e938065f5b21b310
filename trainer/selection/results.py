"""The results of model selection, in a form that can be refitted on other data."""

import dataclasses
from collections.abc import Callable, Sequence, Set

from configs.models import ModelSettings
from preprocessing.dataset.training_data import TrainingData
from serving.scoring.scorer import Scorer
from trainer.checkpointing.history import History
from trainer.checkpointing.selection_record import SelectionRecord
from trainer.training.trainer import Trainer

type Combiner = Callable[[Sequence[Scorer], TrainingData], Scorer]
"""Builds an ensemble's scorer from its members' scorers and the data that they were trained on."""


@dataclasses.dataclass(frozen=True)
class Member:
    """One model with its selected hyperparameters and epoch count."""

    record: SelectionRecord
    history: History

    @property
    def settings(self) -> ModelSettings:
        return self.record.settings

    def refit(self, trainer: Trainer, stage: str, data: TrainingData) -> Scorer:
        """Train on `data` for the selected number of epochs, with checkpoints under `stage`."""
        return trainer.fit(self.record.prefix + stage, self.settings, data, self.history.best_epoch, None).scorer


@dataclasses.dataclass(frozen=True)
class CandidateResult:
    """The validation result of one candidate for an ensemble."""

    label: str
    validation_score: float | None
    fit_seconds: float
    is_timed_out: bool
    is_selected: bool


@dataclasses.dataclass(frozen=True)
class EnsembleComparison:
    """An ensemble against the best candidate, on validation users that the ensemble was not trained on."""

    user_count: int
    metric_name: str
    ensemble_score: float
    best_candidate_score: float


@dataclasses.dataclass(frozen=True)
class EnsembleSearch:
    """What an ensemble selector tried.

    Attributes:
        candidates: The trained candidates, best first.
        skipped_labels: The candidates for which no time remained.
        stopping_metric: The metric of the candidates' validation scores.
        comparison: None if no ensemble was trained.
        is_ensemble_selected: Whether the ensemble outperformed the best candidate.
    """

    candidates: Sequence[CandidateResult]
    skipped_labels: Sequence[str]
    stopping_metric: str
    comparison: EnsembleComparison | None
    is_ensemble_selected: bool


@dataclasses.dataclass(frozen=True)
class Selection:
    """The selected model or ensemble. It holds no model parameters.

    Attributes:
        members: The selected models, best first.
        combiner: None for a single model. Otherwise it was trained on the validation split.
        search: None unless several candidates were considered.
    """

    members: Sequence[Member]
    combiner: Combiner | None = None
    search: EnsembleSearch | None = None

    @property
    def is_ensemble(self) -> bool:
        return self.combiner is not None

    @property
    def member_settings(self) -> list[ModelSettings]:
        return [member.settings for member in self.members]

    def refit(self, trainer: Trainer, stage: str, data: TrainingData) -> Scorer:
        """Train every member on `data`, and combine them with the unchanged combiner."""
        scorers = [member.refit(trainer, stage, data) for member in self.members]
        return self.combiner(scorers, data) if self.combiner else scorers[0]


@dataclasses.dataclass(frozen=True)
class AblationSetup:
    """What a selector provides so that the side tables can be ablated.

    Attributes:
        candidates: Every model that was trained, selected or not.
        deadline: The `time.monotonic` time after which no ablation may start.
        retrain: Takes a stage name, modified training data and the names of the modified tables. Retrains the
            members that read those tables, and then the combiner.
    """

    candidates: Sequence[ModelSettings]
    deadline: float
    retrain: Callable[[str, TrainingData, Set[str]], Scorer]


@dataclasses.dataclass(frozen=True)
class SelectionResult:
    """A selection together with its scorer, which was trained on the training split only."""

    selection: Selection
    scorer: Scorer
    ablation_setup: AblationSetup | None = None
