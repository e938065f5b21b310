"""Evaluation of a scorer on one held-out split."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import scipy.sparse

from serving.retrieval.ranker import Ranker
from serving.scoring.scorer import Scorer
from trainer.evaluation.held_out import HeldOutData
from trainer.evaluation.metrics import Metrics, compute_click_metrics
from trainer.evaluation.ranking import (
    Ranking,
    evaluate_ranker,
    find_target_users,
    rank_by_popularity,
    rank_targets,
    score_pairs,
)
from trainer.evaluation.tasks import EvaluationTask, get_task
from trainer.training.trainer import Validator


@dataclasses.dataclass(frozen=True)
class EvaluationResult:
    """The metrics of a scorer, and its ranking beside that of the popularity baseline."""

    metrics: dict[str, Metrics]
    """Keyed by `model`, `popularity`, `new_users` and `new_items`."""
    ranking: Ranking
    popularity_ranking: Ranking


class Evaluator(HeldOutData):
    """Evaluates scorers on a held-out split, by the task of the training data."""

    @property
    def task(self) -> EvaluationTask:
        return get_task(self.training_data.task)

    @property
    def metric_name(self) -> str:
        """Display name of the metric of `compute_user_metrics`."""
        return self.task.metric_name

    @property
    def scored_users(self) -> np.ndarray:
        """Sorted indices of the users for whom `compute_user_metrics` is defined."""
        return self.task.get_scored_users(self)

    def evaluate_scorer(self, scorer: Scorer, cutoffs: Sequence[int]) -> EvaluationResult:
        """Compute every metric of `scorer` and of the popularity baseline, with ranking metrics at `cutoffs`."""
        ranker = self.build_ranker(scorer)
        popularity = ranker.catalog.popularity.numpy()
        k = max(cutoffs)
        ranking = rank_targets(ranker, self.targets, self.users, k, exact_ranks=True)
        popularity_ranking = rank_by_popularity(popularity, self.seen_data.excluded, self.targets, self.users, k)
        metrics = {
            "model": ranking.compute_metrics(cutoffs, exact_ranks=True),
            "popularity": popularity_ranking.compute_metrics(cutoffs, exact_ranks=True),
            "new_users": evaluate_ranker(ranker, self.targets, self.cold_start_users, cutoffs),
            "new_items": self._evaluate_new_items(ranker, cutoffs),
        }
        for key, task_metrics in self.task.compute_task_metrics(ranker, self).items():
            metrics[key] |= task_metrics
        # Click metrics do not depend on the task: a ranking model has an AUC on logged impressions too.
        are_probabilities = scorer.predicts_probabilities
        if are_probabilities or self.has_non_clicks:
            rows = self.impressions
            metrics["model"] |= compute_click_metrics(score_pairs(ranker, rows), rows["label"], are_probabilities)
            metrics["popularity"] |= compute_click_metrics(
                popularity[rows["item"]], rows["label"], are_probabilities=False
            )
        return EvaluationResult(metrics, ranking, popularity_ranking)

    def compute_user_metrics(self, scorer: Scorer, users: np.ndarray) -> np.ndarray:
        """Return the NDCG or the negated MSE of each of `users`, a sorted subset of `scored_users`."""
        return self.task.compute_user_metrics(self.build_ranker(scorer), self, users)

    def build_validator(self) -> Validator | None:
        """Return the early-stopping criterion, or None if this split has no scored user."""
        if not len(self.scored_users):
            return None
        criterion = self.task.build_stopping_criterion(self)
        return Validator(self.task.stopping_metric, lambda scorer: criterion(self.build_ranker(scorer)))

    def _evaluate_new_items(self, ranker: Ranker, cutoffs: Sequence[int]) -> Metrics:
        """Rank only the items that have no training interaction."""
        is_new = ~self.training_data.is_warm
        targets = scipy.sparse.csr_array(self.targets[:, : len(is_new)] * is_new)
        targets.eliminate_zeros()
        known_users, _ = find_target_users(self.training_data.positives, targets)
        users = self.limit_users(known_users)
        metrics = evaluate_ranker(ranker.restrict_items(is_new), targets, users, cutoffs, exact_ranks=False)
        if len(users):
            candidate_counts = is_new.sum() - self.seen_data.excluded[users] @ is_new
            metrics |= {f"random_recall@{k}": float(np.mean(k / np.maximum(candidate_counts, k))) for k in cutoffs}
        return metrics | {"items": int(is_new.sum())}
