"""Side table ablation: the change in the test metric when a table is removed, and when it is shuffled."""

import dataclasses
import enum
import time
from collections.abc import Sequence, Set
from typing import NamedTuple

import numpy as np

from configs.models import ModelSettings
from preprocessing.columns import Columns, select_rows
from preprocessing.dataset.training_data import TrainingData
from preprocessing.features.knowledge_graph import KNOWLEDGE_TABLES
from preprocessing.schema import TABLES
from trainer.evaluation.evaluator import Evaluator
from trainer.evaluation.held_out import sample_users
from trainer.evaluation.metrics import compute_mean_and_margin
from trainer.models import get_model_class
from trainer.selection.results import AblationSetup, SelectionResult

MAX_USERS = 10_000
TABLE_GROUPS = {
    "follows": {"follows"},
    "knowledge graph": {*KNOWLEDGE_TABLES, "item_entities"},
    "tags": {"tags"},
    "item text": {"titles", "descriptions"},
    "item links": {"item_links"},
    "reviews": {"reviews"},
}
"""The tables that are ablated together, by display name."""


class AblationOutcome(enum.Enum):
    """The conclusion about one group of tables. The last four mean that nothing was measured."""

    HELPS = enum.auto()
    MAY_HELP = enum.auto()
    NO_SIGNIFICANT_EFFECT = enum.auto()
    HURTS = enum.auto()
    READER_NOT_SELECTED = enum.auto()
    NO_READER = enum.auto()
    WARM_STARTED = enum.auto()
    TIMED_OUT = enum.auto()


class MetricChange(NamedTuple):
    """The mean change in a per-user metric for which higher is better, and the half-width of its 95% interval."""

    mean: float
    margin: float

    @property
    def is_significant_loss(self) -> bool:
        return self.mean < -self.margin

    @property
    def is_significant_gain(self) -> bool:
        return self.mean > self.margin


@dataclasses.dataclass(frozen=True)
class TableAblation:
    """The result for one of `TABLE_GROUPS`."""

    name: str
    outcome: AblationOutcome
    removed: MetricChange | None = None
    shuffled: MetricChange | None = None


@dataclasses.dataclass(frozen=True)
class AblationResult:
    """The results for every group of tables in the dataset.

    Attributes:
        metric_name: The display name of the test metric.
        metric_sign: -1 if lower values of that metric are better, or else 1.
        baseline_score: The test metric with every table intact.
        tables: One result for each group.
    """

    metric_name: str
    metric_sign: int
    baseline_score: float
    tables: Sequence[TableAblation]


def ablate_side_tables(result: SelectionResult, test: Evaluator, *, is_warm_started: bool) -> AblationResult | None:
    """Measure the contribution of each side table. This never changes the selection.

    Args:
        result: The selected model.
        test: A test split evaluator whose `training_data` is the data that `result.scorer` was trained on.
        is_warm_started: Whether the initial weights were already trained on the side tables.

    Returns:
        None if the selector offers no ablation, or if there is no side table or no test user.
    """
    setup = result.ablation_setup
    data = test.training_data
    groups = {name: tables for name, tables in TABLE_GROUPS.items() if tables & data.tables}
    if not (setup and groups and len(test.scored_users)):
        return None
    users = sample_users(test.scored_users, MAX_USERS)
    baseline_metrics = test.compute_user_metrics(result.scorer, users)

    def measure_change(stage: str, modified_data: TrainingData, tables: Set[str]) -> MetricChange:
        scorer = setup.retrain(stage, modified_data, tables)
        return MetricChange(*compute_mean_and_margin(test.compute_user_metrics(scorer, users) - baseline_metrics))

    ablations = []
    for name, tables in groups.items():
        if outcome := _find_skip_outcome(tables, setup, result.selection.member_settings, is_warm_started):
            ablations.append(TableAblation(name, outcome))
            continue
        stage_prefix = name.replace(" ", "-")
        removed = measure_change(f"{stage_prefix}-removed", remove_tables(data, tables), tables)
        shuffled = measure_change(f"{stage_prefix}-shuffled", shuffle_tables(data, tables), tables)
        ablations.append(TableAblation(name, _classify_changes(removed, shuffled), removed, shuffled))
    return AblationResult(test.metric_name, test.task.sign, abs(float(baseline_metrics.mean())), ablations)


def remove_tables(data: TrainingData, tables: Set[str]) -> TrainingData:
    """Return `data` without any row of `tables`."""
    empty_tables = {name: select_rows(_read_table(data, name), slice(0)) for name in data.tables & tables}
    return data.replace_tables(**empty_tables)


def shuffle_tables(data: TrainingData, tables: Set[str]) -> TrainingData:
    """Return `data` with the rows of `tables` reassigned by a fixed permutation of the items or followers."""
    permutations = {
        kind: np.random.default_rng(0).permutation(data.counts[kind]).astype(np.int32) for kind in ("user", "item")
    }
    shuffled_tables = {}
    for name in data.tables & tables:
        rows = _read_table(data, name)
        key_columns = {"item", "source", "follower"} & rows.keys()
        shuffled_tables[name] = rows | {
            column: permutations[TABLES[name].ids[column]][rows[column]] for column in key_columns
        }
    return data.replace_tables(**shuffled_tables)


def _find_skip_outcome(
    tables: Set[str], setup: AblationSetup, members: Sequence[ModelSettings], is_warm_started: bool
) -> AblationOutcome | None:
    """Return why `tables` cannot be ablated, or None if they can."""
    if not _has_reader(setup.candidates, tables):
        return AblationOutcome.NO_READER
    if not _has_reader(members, tables):
        return AblationOutcome.READER_NOT_SELECTED
    if is_warm_started:
        return AblationOutcome.WARM_STARTED
    if time.monotonic() > setup.deadline:
        return AblationOutcome.TIMED_OUT
    return None


def _has_reader(models: Sequence[ModelSettings], tables: Set[str]) -> bool:
    return any(tables & get_model_class(settings.name).get_tables(settings) for settings in models)


def _classify_changes(removed: MetricChange, shuffled: MetricChange) -> AblationOutcome:
    if removed.is_significant_loss and shuffled.is_significant_loss:
        return AblationOutcome.HELPS
    if removed.is_significant_gain:
        return AblationOutcome.HURTS
    if shuffled.is_significant_loss:
        return AblationOutcome.MAY_HELP
    return AblationOutcome.NO_SIGNIFICANT_EFFECT


def _read_table(data: TrainingData, name: str) -> Columns:
    if TABLES[name].is_edge_set:
        return data.read_edges(name)
    return data.read_reviews() if name == "reviews" else data.read_catalog(name)
