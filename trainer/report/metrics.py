"""The measurements of one experiment, and their form in `metrics.json`."""

import dataclasses
from typing import Any, Literal

from configs.tasks import Task
from trainer.checkpointing.history import History
from trainer.evaluation.metrics import Metrics


@dataclasses.dataclass(frozen=True)
class SplitMetrics:
    """The metrics on one held-out split.

    Attributes:
        model: The model's, for users with training interactions.
        popularity: The baseline's, for the same users.
        new_users: The model's, for cold-start users.
        new_items: The model's, when only cold-start items are ranked.
    """

    model: Metrics
    popularity: Metrics
    new_users: Metrics
    new_items: Metrics


@dataclasses.dataclass(frozen=True, kw_only=True)
class EvaluationProtocol:
    """How the metrics were obtained. The field names are the keys under `protocol` in `metrics.json`."""

    task: Task
    models: list[str]
    split: dict[str, Any]
    ranking: str = "whole catalogue"
    users: str = "known in training"
    excludes_owned_items: bool
    non_clicks: Literal["logged", "sampled"] | None
    stopping_metric: str | None
    best_epoch: int
    chosen: dict[str, float]
    """The hyperparameter values that were selected on the validation split."""
    refit: bool
    seed: int


@dataclasses.dataclass(frozen=True)
class ExperimentMetrics:
    """Everything that an experiment measured.

    Attributes:
        validation: The validation metrics. An ensemble's are optimistic, because it was trained on that split.
        test: The test metrics.
        test_margin: The half-width of the 95% interval of the NDCG gain over popularity, if there is a test user.
        protocol: How the metrics were obtained.
        history: The training history of the best member.
    """

    validation: SplitMetrics
    test: SplitMetrics
    test_margin: float | None
    protocol: EvaluationProtocol
    history: History

    def to_json(self) -> dict[str, Any]:
        """Return this experiment's entries of `metrics.json`."""
        splits = {"validation": self.validation, "test": self.test}
        entries: dict[str, Any] = {
            "popularity": {name: split.popularity for name, split in splits.items()},
            "new_users": {name: split.new_users for name, split in splits.items()},
            "new_items": {name: split.new_items for name, split in splits.items()},
            "validation": self.validation.model,
            "test": self.test.model,
            "protocol": dataclasses.asdict(self.protocol),
        }
        if self.test_margin is not None:
            entries["test_margin"] = self.test_margin
        return entries | {"history": dataclasses.asdict(self.history)}
