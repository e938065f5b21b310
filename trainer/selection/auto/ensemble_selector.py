"""Selects an ensemble of the candidate models, if it outperforms the best candidate on held-out users."""

import dataclasses
import functools
import math
from collections.abc import Sequence, Set

import numpy as np

from configs.job import JobConfig
from configs.models import ModelSettings
from configs.models.auto import AutoSettings
from configs.tasks import Task
from preprocessing.columns import DataSplit
from preprocessing.dataset.manifest import Manifest
from preprocessing.dataset.training_data import TrainingData
from serving.scoring.scorer import Scorer
from trainer.evaluation.evaluator import Evaluator
from trainer.models import get_model_class
from trainer.selection.auto.candidates import get_label, is_useful_with_tables, list_candidates
from trainer.selection.auto.combination import BEST_CANDIDATE_ONLY, Combination
from trainer.selection.auto.ranking_ensemble import train_ranking_ensemble
from trainer.selection.auto.rating_ensemble import train_rating_ensemble
from trainer.selection.auto.time_budget import TrainedCandidates, train_candidates
from trainer.selection.results import (
    AblationSetup,
    CandidateResult,
    EnsembleComparison,
    EnsembleSearch,
    Member,
    Selection,
    SelectionResult,
)
from trainer.training.trainer import Trainer

FOLD_COUNT = 4
MAX_COMPARISON_USERS = 4000


class EnsembleSelector:
    """The `ModelSelector` for `model.name: auto`."""

    def __init__(self, config: JobConfig) -> None:
        assert isinstance(config.model, AutoSettings)
        self._settings = config.model
        self._seed = config.train.seed

    def check_tables(self, manifest: Manifest) -> None:
        """Accept any dataset, since the candidates depend on its tables."""

    def list_candidates(self, manifest: Manifest, task: Task) -> list[ModelSettings]:
        tables = {name for name, table in manifest.tables.items() if DataSplit.TRAIN.label in table.stored}
        return list_candidates(tables, task)

    def select_model(
        self, candidates: list[ModelSettings], trainer: Trainer, validation: Evaluator, refit_count: int
    ) -> SelectionResult:
        trained = train_candidates(candidates, trainer, validation, refit_count)
        ensemble_trainer = _EnsembleTrainer(validation, self._seed, self._settings.num_candidates)
        combination = ensemble_trainer.train_ensemble(trained.scorers, prune=True)
        scorer = combination.build_scorer(trained.scorers, validation.training_data)

        comparison = None
        if scorer is not trained.scorers[0]:
            ensemble_score = ensemble_trainer.evaluate_ensemble(scorer, combination.select_members(trained.scorers))
            best_score = ensemble_trainer.evaluate_candidate(trained.scorers[0])
            comparison = EnsembleComparison(
                user_count=len(ensemble_trainer.comparison_users),
                metric_name=validation.metric_name,
                ensemble_score=validation.task.sign * ensemble_score,
                best_candidate_score=validation.task.sign * best_score,
            )
            if not ensemble_score > best_score:
                combination = BEST_CANDIDATE_ONLY
                scorer = trained.scorers[0]

        members = combination.select_members(trained.members)
        search = _summarize_search(trained, combination, validation.task.stopping_metric, comparison)
        selection = Selection(members, combination.combiner, search)
        if not self._settings.audit:
            return SelectionResult(selection, scorer)
        retrain = functools.partial(
            ensemble_trainer.retrain_ensemble,
            dataclasses.replace(trainer, deadline=trained.deadline),
            members,
            combination.select_members(trained.scorers),
        )
        ablation_setup = AblationSetup([member.settings for member in trained.members], trained.deadline, retrain)
        return SelectionResult(selection, scorer, ablation_setup)


class _EnsembleTrainer:
    """Trains ensembles on validation users, and evaluates them on validation users that they were not trained on.

    With many users, `comparison_users` are held out. With few, a single holdout set would be too noisy, so every user
    is a training user and the evaluation is cross-validated.
    """

    def __init__(self, validation: Evaluator, seed: int, candidate_count: int) -> None:
        self._validation = validation
        self._seed = seed
        self._candidate_count = candidate_count
        self._users = np.random.default_rng(seed).permutation(validation.scored_users)
        self.comparison_users = self._users[::-1][:MAX_COMPARISON_USERS]
        self._has_holdout = len(self._users) >= FOLD_COUNT * len(self.comparison_users)
        holdout_size = len(self.comparison_users) if self._has_holdout else 0
        self._training_users = self._users[: len(self._users) - holdout_size]

    def train_ensemble(
        self, scorers: Sequence[Scorer], users: np.ndarray | None = None, *, prune: bool = False
    ) -> Combination:
        """Train on `users`, by default all training users. `prune` drops the scorers that do not lower the loss."""
        if len(scorers) == 1 or len(self._users) < 2 * FOLD_COUNT:
            return BEST_CANDIDATE_ONLY
        users = self._training_users if users is None else users
        if self._validation.training_data.task.predicts_ratings:
            return train_rating_ensemble(scorers, self._validation, users)
        return train_ranking_ensemble(
            scorers, self._validation, users, seed=self._seed, prune=prune, candidate_count=self._candidate_count
        )

    def evaluate_candidate(self, scorer: Scorer) -> float:
        """Return the mean per-user metric of `comparison_users`. Higher is better."""
        return float(self._validation.compute_user_metrics(scorer, np.sort(self.comparison_users)).mean())

    def evaluate_ensemble(self, ensemble: Scorer, members: Sequence[Scorer]) -> float:
        """Return the same mean as `evaluate_candidate`, scoring no user with an ensemble trained on that user."""
        if self._has_holdout:
            return self.evaluate_candidate(ensemble)
        fold_count = math.ceil(FOLD_COUNT * len(self.comparison_users) / len(self._users))
        folds = np.array_split(self.comparison_users, fold_count)
        return float(np.concatenate([self._evaluate_fold(members, fold) for fold in folds]).mean())

    def retrain_ensemble(
        self,
        trainer: Trainer,
        members: Sequence[Member],
        scorers: Sequence[Scorer],
        stage: str,
        modified_data: TrainingData,
        modified_tables: Set[str],
    ) -> Scorer:
        """Refit the `members` that read `modified_tables`, reuse the other `scorers`, and train a new ensemble."""
        new_scorers = []
        for member, scorer in zip(members, scorers, strict=True):
            if modified_tables.isdisjoint(get_model_class(member.settings.name).get_tables(member.settings)):
                new_scorers.append(scorer)
            elif is_useful_with_tables(member.settings, modified_data.tables):
                new_scorers.append(member.refit(trainer, stage, modified_data))
        if not new_scorers:  # Every member depends on the removed tables.
            new_scorers.append(members[0].refit(trainer, stage, modified_data))
        return self.train_ensemble(new_scorers).build_scorer(new_scorers, self._validation.training_data)

    def _evaluate_fold(self, members: Sequence[Scorer], fold_users: np.ndarray) -> np.ndarray:
        combination = self.train_ensemble(members, self._users[~np.isin(self._users, fold_users)])
        ensemble = combination.build_scorer(members, self._validation.training_data)
        return self._validation.compute_user_metrics(ensemble, np.sort(fold_users))


def _summarize_search(
    trained: TrainedCandidates, combination: Combination, stopping_metric: str, comparison: EnsembleComparison | None
) -> EnsembleSearch:
    results = [
        CandidateResult(
            label=get_label(member.settings),
            validation_score=trained.validation_scores[index],
            fit_seconds=member.record.seconds,
            is_timed_out=member.record.is_timed_out,
            is_selected=index in combination.indices,
        )
        for index, member in enumerate(trained.members)
    ]
    skipped_labels = [get_label(settings) for settings in trained.skipped]
    return EnsembleSearch(results, skipped_labels, stopping_metric, comparison, combination.combiner is not None)
