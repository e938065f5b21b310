"""The progress of one fit: its completed epochs, and its position within the current one."""

import bisect
import dataclasses
import json
from typing import Any, Self

import numpy as np


@dataclasses.dataclass
class History:
    """The record of a fit's completed epochs, which count from 1. Checkpoints store these field names."""

    losses: list[dict[str, float]] = dataclasses.field(default_factory=list)
    """For each epoch, the mean loss of each phase."""
    scores: list[float] = dataclasses.field(default_factory=list)
    """The validation score after each of `scored_epochs`. Higher is better."""
    scored_epochs: list[int] = dataclasses.field(default_factory=list)
    seconds: list[float] = dataclasses.field(default_factory=list)
    """The training time of each epoch, excluding validation and checkpoints."""
    best_epoch: int = 0
    """The epoch with the highest score or, without validation, the last one."""
    is_finished: bool = False
    is_timed_out: bool = False
    """Whether the deadline ended the fit while the validation score was still improving."""

    @property
    def epochs(self) -> int:
        return len(self.seconds)

    @property
    def best_score(self) -> float:
        return max(self.scores)

    @property
    def is_last_epoch_scored(self) -> bool:
        return self.scored_epochs[-1:] == [self.epochs]

    def add_score(self, score: float) -> None:
        """Record the validation score of the last completed epoch."""
        if not self.scores or score > self.best_score:
            self.best_epoch = self.epochs
        self.scores.append(score)
        self.scored_epochs.append(self.epochs)

    def has_plateaued(self, patience: int, min_gain: float) -> bool:
        """Return whether the last `patience` epochs raised the best score by at most the fraction `min_gain`."""
        if not self.is_last_epoch_scored:
            return False
        earlier_scores = self.scores[: bisect.bisect(self.scored_epochs, self.epochs - patience)]
        if not earlier_scores:
            return False
        baseline = max(earlier_scores)
        return self.best_score <= baseline + min_gain * abs(baseline)


# Maps the stored JSON keys of `EpochState` to its fields.
_EPOCH_STATE_FIELDS = {
    "epoch": "epoch",
    "losses": "losses",
    "steps": "completed_steps",
    "total": "loss_sum",
    "seconds": "seconds",
    "rng": "phase_start_rng_state",
}


@dataclasses.dataclass
class EpochState:
    """A position within an epoch, from which training resumes exactly."""

    epoch: int
    losses: dict[str, float] = dataclasses.field(default_factory=dict)
    """The mean loss of each completed phase."""
    completed_steps: int = 0
    """The number of completed steps of the current phase."""
    loss_sum: float = 0.0
    """The sum of the losses of those steps."""
    seconds: float = 0.0
    """The training time of this epoch so far."""
    phase_start_rng_state: dict[str, Any] | None = None
    """The state of the random generator when the current phase began. None between phases."""
    phase_start_weights: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    """The model's weights at that point, by name, because a phase's samples may depend on them."""

    def complete_phase(self, name: str, step_count: int) -> None:
        """Record the mean loss of the current phase, and move to the start of the next."""
        self.losses[name] = self.loss_sum / step_count
        self.completed_steps = 0
        self.loss_sum = 0.0
        self.phase_start_rng_state = None
        self.phase_start_weights = {}

    def to_json(self) -> str:
        """Serialize every field except `phase_start_weights`."""
        return json.dumps({key: getattr(self, field) for key, field in _EPOCH_STATE_FIELDS.items()})

    @classmethod
    def from_json(cls, text: str | bytes, phase_start_weights: dict[str, np.ndarray]) -> Self:
        stored = json.loads(text)
        fields = {field: stored[key] for key, field in _EPOCH_STATE_FIELDS.items() if key in stored}
        return cls(**fields, phase_start_weights=phase_start_weights)


@dataclasses.dataclass
class FitState:
    """Everything that a checkpoint stores besides variables. The training loop and its callbacks share one instance."""

    history: History = dataclasses.field(default_factory=History)
    epoch_state: EpochState = dataclasses.field(default_factory=lambda: EpochState(epoch=1))

    def complete_epoch(self) -> None:
        """Append the current epoch to `history`, and move to the start of the next."""
        self.history.losses.append(self.epoch_state.losses)
        self.history.seconds.append(self.epoch_state.seconds)
        if not self.history.scores:
            self.history.best_epoch = self.history.epochs
        self.epoch_state = EpochState(self.epoch_state.epoch + 1)
