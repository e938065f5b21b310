"""The publication gate: a paired comparison of a new model with the live version, on rows that neither has seen.

The live version was refitted to all rows of its dataset, so comparing it with a model fitted to the training split
alone would be biased. The new model is therefore fitted again, to every row except those of the comparison.
"""

import dataclasses
import posixpath
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from preprocessing.columns import Columns, DataSplit, count_rows, encode_pairs, select_rows
from preprocessing.dataset.reader import Dataset
from preprocessing.dataset.training_data import TrainingData
from preprocessing.storage.array_files import read_arrays
from serving.retrieval.ranker import Ranker
from trainer.evaluation.export_evaluator import ExportEvaluator
from trainer.evaluation.held_out import sample_users
from trainer.evaluation.metrics import compute_mean_and_margin
from trainer.evaluation.tasks import get_task
from trainer.runtime.id_hashing import find_indices, hash_pairs

SEEN_PAIRS_FILE = "assets.extra/pairs.npz"
MIN_USERS = 30
MAX_USERS = 10_000
OVERRIDE_HINT = "To publish without the comparison, run once with export.gate=false."


@dataclasses.dataclass(frozen=True)
class GateComparison:
    """The mean metric of both models, and the half-width of the 95% confidence interval of their difference."""

    metric_name: str
    row_count: int
    new_value: float
    live_value: float
    margin: float


@dataclasses.dataclass(frozen=True)
class GateResult:
    """The decision of the gate."""

    passed: bool
    message: str
    """The evidence for the decision, as sentences."""
    comparison: GateComparison | None = None
    """None if the models could not be compared."""

    def to_json(self) -> dict[str, Any]:
        """Return the `gate` entry of `metrics.json`."""
        decision = {"passed": self.passed, "verdict": self.message}
        if self.comparison is None:
            return decision
        return decision | {
            "metric": self.comparison.metric_name,
            "rows": self.comparison.row_count,
            "new": self.comparison.new_value,
            "live": self.comparison.live_value,
            "margin": self.comparison.margin,
        }


def evaluate_gate(
    live_version: str, dataset: Dataset, data: TrainingData, fit_ranker: Callable[[str, TrainingData], Ranker]
) -> GateResult:
    """Test whether the new model is significantly worse than the live version.

    Args:
        live_version: Directory of the live version.
        dataset: The dataset of the new model.
        data: The training data of the new model.
        fit_ranker: Takes a stage name and `data` without the comparison rows, and fits the new model to that data.

    Returns:
        The decision. A model that cannot be compared does not pass.
    """
    seen_pairs = read_seen_pairs(live_version)
    if seen_pairs is None:
        return GateResult(False, f"{live_version} does not record which rows it has seen. {OVERRIDE_HINT}")

    def select_unseen_rows(rows: Columns) -> Columns:
        return select_rows(rows, find_indices(hash_pairs(data, rows), seen_pairs) < 0)

    rows = _select_comparison_rows(select_unseen_rows(dataset.read_interactions(DataSplit.TEST)), data)
    user_count = len(np.unique(rows["user"]))
    if user_count < MIN_USERS:
        return GateResult(
            False,
            f"Only {user_count} users have a test row that {live_version} has not seen, and {MIN_USERS} are required. "
            f"{OVERRIDE_HINT}",
        )

    training_data = _remove_pairs(data, rows)
    export = ExportEvaluator(live_version, dataset)
    # The stage name depends on the rows, so that a checkpoint of another comparison is never resumed.
    ranker = fit_ranker(f"gate-{np.bitwise_xor.reduce(hash_pairs(data, rows)):016x}", training_data)
    # The new model excludes the interactions logged since the live version was trained, so the live one must too.
    excluded = None if dataset.manifest.repeats else data.build_matrix(select_unseen_rows(training_data.interactions))
    metrics = get_task(data.task).compare_with_export(ranker, export, rows, excluded)
    gain, margin = compute_mean_and_margin(metrics.ranker_values - metrics.export_values)
    comparison = GateComparison(
        metric_name=metrics.metric_name,
        row_count=count_rows(rows),
        new_value=abs(float(metrics.ranker_values.mean())),
        live_value=abs(float(metrics.export_values.mean())),
        margin=margin,
    )
    message = (
        f"On {comparison.row_count:,} rows that neither has seen, the new model's {comparison.metric_name} is "
        f"{comparison.new_value:.4f} and that of {live_version} is {comparison.live_value:.4f}. "
        f"A difference of up to {margin:.4f} is not statistically significant."
    )
    return GateResult(gain >= -margin, message, comparison)


def read_seen_pairs(version_directory: str) -> np.ndarray | None:
    """Return the hashes of the (user, item) pairs that an export has seen, or None if it does not record them."""
    path = posixpath.join(version_directory, SEEN_PAIRS_FILE)
    return np.concatenate(list(read_arrays(path).values())) if tf.io.gfile.exists(path) else None


def _select_comparison_rows(rows: Columns, data: TrainingData) -> Columns:
    # A time split keeps the earlier half for training, so that the new model is evaluated after seeing some new rows.
    if data.manifest.split.kind == "time" and count_rows(rows):
        rows = select_rows(rows, rows["time"] >= np.quantile(rows["time"], 0.5, method="lower"))
    rows = get_task(data.task).select_target_rows(rows, data.manifest.min_rating)
    return select_rows(rows, np.isin(rows["user"], sample_users(np.unique(rows["user"]), MAX_USERS)))


def _remove_pairs(data: TrainingData, rows: Columns) -> TrainingData:
    """Remove the interactions, tags and reviews of the (user, item) pairs in `rows`."""
    tables = {"interactions": data.interactions}
    if "tags" in data.tables:
        tables["tags"] = data.read_edges("tags")
    if "reviews" in data.tables:
        tables["reviews"] = data.read_reviews("text", "votes")
    removed_pairs = encode_pairs(rows["user"], rows["item"])
    remaining_tables = {
        name: select_rows(table, ~np.isin(encode_pairs(table["user"], table["item"]), removed_pairs))
        for name, table in tables.items()
    }
    return data.replace_tables(**remaining_tables)
