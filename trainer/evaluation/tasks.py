"""What each task measures: its metrics, its per-user metric and its early-stopping criterion."""

import abc
import dataclasses
from collections.abc import Callable
from typing import ClassVar, override

import numpy as np
import scipy.sparse

from configs.tasks import Task
from preprocessing.columns import Columns, count_rows, is_positive, select_rated_rows, select_rows
from serving.retrieval.ranker import Ranker
from trainer.evaluation.export_evaluator import ExportEvaluator
from trainer.evaluation.held_out import HeldOutData, sample_users
from trainer.evaluation.metrics import Metrics, compute_click_metrics, compute_rating_metrics
from trainer.evaluation.ranking import Ranking, evaluate_ranker, rank_targets, score_pairs

CUTOFF = 20
"""The k of the metrics that select, stop and compare models."""
VALIDATION_SCORES = 1 << 30
"""Early stopping ranks as many users as need this many scores, within the two limits below."""
MIN_VALIDATION_USERS = 2_000
MAX_VALIDATION_USERS = 20_000

StoppingCriterion = Callable[[Ranker], float]


@dataclasses.dataclass(frozen=True)
class PairedMetrics:
    """The signed metric of a ranker and of an export on the same users or ratings."""

    metric_name: str
    ranker_values: np.ndarray
    export_values: np.ndarray


class EvaluationTask(abc.ABC):
    """The evaluation protocol of one `Task`. A signed metric is multiplied by `sign`, so that higher is better."""

    metric_name: ClassVar[str]
    """Display name of the per-user metric."""
    sign: ClassVar[int]
    """1 if a higher `metric_name` is better, -1 if a lower one is."""
    stopping_metric: ClassVar[str]
    """Key of the validation metric that early stopping maximizes."""

    @abc.abstractmethod
    def select_target_rows(self, rows: Columns, min_rating: float | None) -> Columns:
        """Return the interactions that this task evaluates on."""

    @abc.abstractmethod
    def get_scored_users(self, data: HeldOutData) -> np.ndarray:
        """Return the sorted indices of the users for whom the per-user metric is defined."""

    @abc.abstractmethod
    def compute_user_metrics(self, ranker: Ranker, data: HeldOutData, users: np.ndarray) -> np.ndarray:
        """Return the signed metric of each of `users`, a sorted subset of the scored users."""

    @abc.abstractmethod
    def build_stopping_criterion(self, data: HeldOutData) -> StoppingCriterion:
        """Return a function that computes `stopping_metric`. `data` must have a scored user."""

    @abc.abstractmethod
    def compute_task_metrics(self, ranker: Ranker, data: HeldOutData) -> dict[str, Metrics]:
        """Return what this task adds to the ranking metrics, keyed as `EvaluationResult.metrics` is."""

    @abc.abstractmethod
    def evaluate_export(
        self, export: ExportEvaluator, data: HeldOutData, ranking: Ranking
    ) -> tuple[np.ndarray, np.ndarray]:
        """Compute the signed metric of an export for each user or rating.

        Args:
            export: The exported version.
            data: The held-out split.
            ranking: The result of `export.rank_targets(data.targets, data.users)`.

        Returns:
            The values, and the user index of each.
        """

    @abc.abstractmethod
    def compare_with_export(
        self, ranker: Ranker, export: ExportEvaluator, rows: Columns, excluded: scipy.sparse.csr_array | None
    ) -> PairedMetrics:
        """Evaluate `ranker` and `export` on the same target `rows`.

        Args:
            ranker: A model that was not fitted to `rows`.
            export: The exported version.
            rows: A result of `select_target_rows`.
            excluded: [N, M] items that `ranker` excludes, and that `export` must be asked to exclude.
        """


class RankingTask(EvaluationTask):
    """Top-k recommendation over the full catalog, measured by NDCG."""

    metric_name = f"NDCG@{CUTOFF}"
    sign = 1
    stopping_metric = f"ndcg@{CUTOFF}"

    @override
    def select_target_rows(self, rows: Columns, min_rating: float | None) -> Columns:
        return select_rows(rows, is_positive(rows, min_rating))

    @override
    def get_scored_users(self, data: HeldOutData) -> np.ndarray:
        return data.users

    @override
    def compute_user_metrics(self, ranker: Ranker, data: HeldOutData, users: np.ndarray) -> np.ndarray:
        return rank_targets(ranker, data.targets, users, CUTOFF, exact_ranks=False).compute_per_user("ndcg", CUTOFF)

    @override
    def build_stopping_criterion(self, data: HeldOutData) -> StoppingCriterion:
        user_budget = VALIDATION_SCORES // data.training_data.num_items
        users = sample_users(data.users, np.clip(user_budget, MIN_VALIDATION_USERS, MAX_VALIDATION_USERS))

        def compute_ndcg(ranker: Ranker) -> float:
            # All targets of an item split are new items, so a model would otherwise gain by demoting every old item.
            if data.dataset.manifest.split.kind == "items":
                ranker = ranker.restrict_items(~data.training_data.is_warm)
            return evaluate_ranker(ranker, data.targets, users, [CUTOFF], exact_ranks=False)[self.stopping_metric]

        return compute_ndcg

    @override
    def compute_task_metrics(self, ranker: Ranker, data: HeldOutData) -> dict[str, Metrics]:
        return {}

    @override
    def evaluate_export(
        self, export: ExportEvaluator, data: HeldOutData, ranking: Ranking
    ) -> tuple[np.ndarray, np.ndarray]:
        return ranking.compute_per_user("ndcg", CUTOFF), ranking.users

    @override
    def compare_with_export(
        self, ranker: Ranker, export: ExportEvaluator, rows: Columns, excluded: scipy.sparse.csr_array | None
    ) -> PairedMetrics:
        users = np.unique(rows["user"])
        shape = (len(export.user_ids), len(export.item_ids))
        targets = scipy.sparse.csr_array((np.ones(count_rows(rows)), (rows["user"], rows["item"])), shape)
        export_ranking = export.rank_targets(targets, users, excluded)
        k = min(CUTOFF, export_ranking.top_k_items.shape[1])
        ranking = rank_targets(ranker, targets, users, k, exact_ranks=False)
        return PairedMetrics(
            f"NDCG@{k}", ranking.compute_per_user("ndcg", k), export_ranking.compute_per_user("ndcg", k)
        )


class ClickTask(RankingTask):
    """Click prediction. Training stops on AUC, and models are compared by their top-k recommendations."""

    stopping_metric = "auc"

    @override
    def build_stopping_criterion(self, data: HeldOutData) -> StoppingCriterion:
        def compute_auc(ranker: Ranker) -> float:
            rows = data.impressions
            metrics = compute_click_metrics(score_pairs(ranker, rows), rows["label"], are_probabilities=False)
            return metrics.get(self.stopping_metric, 0.5)  # AUC is undefined if all labels are equal.

        return compute_auc


class RatingTask(EvaluationTask):
    """Rating prediction, measured by squared error."""

    metric_name = "MSE"
    sign = -1
    stopping_metric = "r2"

    @override
    def select_target_rows(self, rows: Columns, min_rating: float | None) -> Columns:
        return select_rated_rows(rows)

    @override
    def get_scored_users(self, data: HeldOutData) -> np.ndarray:
        return np.unique(data.known_user_ratings["user"])

    @override
    def compute_user_metrics(self, ranker: Ranker, data: HeldOutData, users: np.ndarray) -> np.ndarray:
        rows = select_rows(data.known_user_ratings, np.isin(data.known_user_ratings["user"], users))
        segment_indices = np.searchsorted(users, rows["user"])
        squared_errors = _compute_squared_errors(ranker, rows)
        return self.sign * np.bincount(segment_indices, squared_errors) / np.bincount(segment_indices)

    @override
    def build_stopping_criterion(self, data: HeldOutData) -> StoppingCriterion:
        return lambda ranker: _evaluate_ratings(ranker, data.known_user_ratings)[self.stopping_metric]

    @override
    def compute_task_metrics(self, ranker: Ranker, data: HeldOutData) -> dict[str, Metrics]:
        mean_rating = select_rated_rows(data.training_data.interactions)["rating"].mean()
        return {
            "model": _evaluate_ratings(ranker, data.known_user_ratings),
            "new_users": _evaluate_ratings(ranker, data.cold_start_ratings),
            "popularity": compute_rating_metrics(mean_rating, data.known_user_ratings["rating"]),
        }

    @override
    def evaluate_export(
        self, export: ExportEvaluator, data: HeldOutData, ranking: Ranking
    ) -> tuple[np.ndarray, np.ndarray]:
        rows = data.known_user_ratings
        return self.sign * export.compute_squared_errors(rows), rows["user"]

    @override
    def compare_with_export(
        self, ranker: Ranker, export: ExportEvaluator, rows: Columns, excluded: scipy.sparse.csr_array | None
    ) -> PairedMetrics:
        return PairedMetrics(
            self.metric_name,
            self.sign * _compute_squared_errors(ranker, rows),
            self.sign * export.compute_squared_errors(rows),
        )


_TASKS: dict[Task, EvaluationTask] = {Task.RANKING: RankingTask(), Task.RATING: RatingTask(), Task.CLICK: ClickTask()}


def get_task(task: Task) -> EvaluationTask:
    """Return the evaluation protocol of `task`."""
    return _TASKS[task]


def _compute_squared_errors(ranker: Ranker, rows: Columns) -> np.ndarray:
    return (score_pairs(ranker, rows) - rows["rating"]) ** 2


def _evaluate_ratings(ranker: Ranker, rows: Columns) -> Metrics:
    return compute_rating_metrics(score_pairs(ranker, rows), rows["rating"])
