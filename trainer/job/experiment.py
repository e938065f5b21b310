"""The modeling stages of a job: select on the validation split, evaluate on the test split, analyze, and refit."""

import dataclasses
import functools
import logging
import statistics
from collections.abc import Callable, Sequence
from typing import Literal

from configs.job import JobConfig
from configs.models import get_settings_class
from preprocessing.columns import DataSplit, count_rows
from preprocessing.dataset.reader import Dataset
from preprocessing.dataset.training_data import TrainingData
from serving.retrieval.ranker import Ranker
from serving.scoring.scorer import Scorer
from trainer.analysis.ablation import AblationResult, ablate_side_tables
from trainer.analysis.graph_noise import GraphNoiseResult, analyze_graph_noise
from trainer.analysis.review_gain import ReviewGainResult, analyze_review_gain
from trainer.analysis.sparsity import analyze_sparsity
from trainer.evaluation.evaluator import EvaluationResult, Evaluator
from trainer.evaluation.metrics import compute_mean_and_margin
from trainer.evaluation.tasks import CUTOFF
from trainer.job.evaluation_plan import EvaluationPlan, resolve_task
from trainer.job.timing import StageTimer
from trainer.models import get_model_class
from trainer.report.metrics import EvaluationProtocol, ExperimentMetrics, SplitMetrics
from trainer.selection.results import Selection, SelectionResult
from trainer.selection.selector import ModelSelector
from trainer.selection.single_model import select_hyperparameters
from trainer.training.trainer import Trainer

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class FinalModel:
    """The model to export.

    Attributes:
        ranker: The trained model.
        data: Its training data.
        last_seen_split: The last split that it was trained on, was early-stopped on, or excludes from its results.
        fit_without_test_rows: Takes a stage name and `data` without some test rows, and returns this model as it
            would be had it not seen them. The gate compares that model.
    """

    ranker: Ranker
    data: TrainingData
    last_seen_split: DataSplit
    fit_without_test_rows: Callable[[str, TrainingData], Ranker]


@dataclasses.dataclass(frozen=True)
class ExperimentResult:
    """The outputs of `Experiment.run_stages`. `analyses` holds the typed results for the report."""

    selection: Selection
    model: FinalModel
    metrics: ExperimentMetrics
    analyses: Sequence[object]


class Experiment:
    """Trains and evaluates the model of `config`, with one method for each stage."""

    def __init__(
        self, config: JobConfig, dataset: Dataset, selector: ModelSelector, trainer: Trainer, timer: StageTimer
    ) -> None:
        self._config = config
        self._manifest = dataset.manifest
        self._selector = selector
        self._trainer = trainer
        self._timer = timer
        self._task = resolve_task(config, dataset)
        self._candidates = selector.list_candidates(dataset.manifest, self._task)
        includes_new_items = any(get_model_class(settings.name).embeds_new_items for settings in self._candidates)
        self._plan = EvaluationPlan.from_dataset(dataset, self._task, includes_new_items=includes_new_items)

    def run_stages(self) -> ExperimentResult:
        """Run every stage. Each model is released before the next is trained, to limit peak memory."""
        selection_result = self._select_model()
        ablation = self._ablate_side_tables(selection_result)
        selection, scorer = selection_result.selection, selection_result.scorer
        del selection_result

        validation_metrics = SplitMetrics(**self._evaluate_scorer(scorer, self._plan.validation).metrics)
        if self._plan.retrains_with_validation:
            del scorer
            scorer = self._retrain_with_validation(selection)
        test_result = self._evaluate_scorer(scorer, self._plan.test)
        metrics = self._collect_metrics(selection, validation_metrics, test_result)
        analyses = [selection.search, ablation, *self._run_analyses(selection, scorer, test_result)]

        if self._config.train.refit:
            del scorer
            model = self._refit_on_all_splits(selection)
        else:
            model = self._keep_tested_model(scorer)
        return ExperimentResult(selection, model, metrics, [result for result in analyses if result is not None])

    def _select_model(self) -> SelectionResult:
        if not self._plan.has_validation_users:
            logger.info("No known user has a validation row, so nothing is searched and every epoch is run.")
        refit_count = sum([self._plan.retrains_with_validation, self._config.train.refit, self._config.export.gate])
        with self._timer.measure_stage("training"):
            result = self._selector.select_model(self._candidates, self._trainer, self._plan.validation, refit_count)
        self._timer.seconds["epoch_seconds"] = statistics.median(result.selection.members[0].history.seconds)
        return result

    def _ablate_side_tables(self, result: SelectionResult) -> AblationResult | None:
        if not result.ablation_setup:
            return None
        with self._timer.measure_stage("training"):
            is_warm_started = self._trainer.warm_start is not None
            return ablate_side_tables(result, self._plan.build_selection_test(), is_warm_started=is_warm_started)

    def _retrain_with_validation(self, selection: Selection) -> Scorer:
        with self._timer.measure_stage("training"):
            return selection.refit(self._trainer, "with-validation", self._plan.test.training_data)

    def _evaluate_scorer(self, scorer: Scorer, evaluator: Evaluator) -> EvaluationResult:
        with self._timer.measure_stage("evaluation"):
            return evaluator.evaluate_scorer(scorer, sorted({CUTOFF, *self._config.evaluation.cutoffs}))

    def _collect_metrics(
        self, selection: Selection, validation_metrics: SplitMetrics, test_result: EvaluationResult
    ) -> ExperimentMetrics:
        test_metrics = SplitMetrics(**test_result.metrics)
        test_margin = None
        if len(self._plan.test.users):
            model_ndcg = test_result.ranking.compute_per_user("ndcg", CUTOFF)
            popularity_ndcg = test_result.popularity_ranking.compute_per_user("ndcg", CUTOFF)
            _, test_margin = compute_mean_and_margin(model_ndcg - popularity_ndcg)
        protocol = self._describe_protocol(selection, has_click_metrics="auc" in test_metrics.model)
        return ExperimentMetrics(validation_metrics, test_metrics, test_margin, protocol, selection.members[0].history)

    def _describe_protocol(self, selection: Selection, *, has_click_metrics: bool) -> EvaluationProtocol:
        config = self._config
        best = selection.members[0]
        searched_keys = best.settings.get_search_space() if config.tuning.trials else config.model.search
        searched_values = {key: getattr(best.settings, key) for key in searched_keys}
        non_clicks: Literal["logged", "sampled"] = "logged" if self._plan.test.has_non_clicks else "sampled"
        return EvaluationProtocol(
            task=self._task,
            models=[settings.name for settings in selection.member_settings],
            split=self._manifest.split.model_dump(mode="json"),
            excludes_owned_items=not self._manifest.repeats,
            non_clicks=non_clicks if has_click_metrics else None,
            stopping_metric=self._plan.validation.task.stopping_metric if self._plan.has_validation_users else None,
            best_epoch=best.history.best_epoch,
            chosen={key: value for key, value in searched_values.items() if value is not None},
            refit=config.train.refit,
            seed=config.train.seed,
        )

    def _run_analyses(self, selection: Selection, scorer: Scorer, test_result: EvaluationResult) -> list[object | None]:
        with self._timer.measure_stage("studies"):
            return [
                analyze_sparsity(self._config.model.name, test_result, self._plan.test.training_data),
                self._analyze_graph_noise(selection, test_result),
                self._analyze_review_gain(selection, scorer),
            ]

    def _analyze_graph_noise(self, selection: Selection, test_result: EvaluationResult) -> GraphNoiseResult | None:
        if not self._config.evaluation.graph_noise:
            return None
        retrain = functools.partial(self._retrain_as_tested, selection)
        seed = self._config.train.seed
        return analyze_graph_noise(selection.member_settings, self._plan.test, test_result, retrain, seed)

    def _retrain_as_tested(self, selection: Selection, stage: str, data: TrainingData) -> Scorer:
        """Train on `data` as the tested model was trained: with early stopping, unless it saw the validation split."""
        if selection.is_ensemble or self._plan.retrains_with_validation:
            return selection.refit(self._trainer, stage, data)
        (member,) = selection.members
        validator = self._plan.validation.build_validator()
        epochs = self._config.train.epochs
        return self._trainer.fit(member.record.prefix + stage, member.settings, data, epochs, validator).scorer

    def _analyze_review_gain(self, selection: Selection, scorer: Scorer) -> ReviewGainResult | None:
        """Train the text-free baseline of the configured model, if it declares one, and compare the two."""
        settings = selection.members[0].settings
        test = self._plan.test
        is_configured_model = settings.name == self._config.model.name
        baseline_name = get_model_class(settings.name).text_free_baseline
        if not (is_configured_model and baseline_name and self._task.predicts_ratings):
            return None
        if not count_rows(test.known_user_ratings):
            return None
        baseline_settings = get_settings_class(baseline_name)(name=baseline_name)
        baseline, baseline_scorer = select_hyperparameters(
            baseline_settings, self._trainer, self._plan.validation, stage_prefix=f"{baseline_name}-"
        )
        if self._plan.retrains_with_validation:
            baseline_scorer = baseline.refit(self._trainer, "with-validation", test.training_data)
        return analyze_review_gain(test, settings, scorer, baseline_name, baseline_scorer)

    def _keep_tested_model(self, scorer: Scorer) -> FinalModel:
        ranker = self._plan.test.build_ranker(scorer)
        return FinalModel(ranker, self._plan.test.training_data, DataSplit.VALIDATION, lambda stage, data: ranker)

    def _refit_on_all_splits(self, selection: Selection) -> FinalModel:
        # A bound method would keep this experiment's evaluators and their data in memory during the export.
        fit_ranker = functools.partial(_fit_ranker, selection, self._trainer)
        data = self._plan.load_all_splits()
        with self._timer.measure_stage("refit"):
            return FinalModel(fit_ranker("refit", data), data, DataSplit.UNMEASURED, fit_ranker)


def _fit_ranker(selection: Selection, trainer: Trainer, stage: str, data: TrainingData) -> Ranker:
    return Ranker.from_scorer(selection.refit(trainer, stage, data), data.positives, data.excluded)
