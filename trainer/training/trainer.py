"""Fits one model of any kind, with validation, early stopping, checkpoints and logs."""

import dataclasses
import logging
import math
import posixpath
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing

import tensorflow as tf
import tf_keras as keras

from configs.errors import UserError
from configs.job import TrainConfig
from configs.models import ModelSettings
from preprocessing.dataset.training_data import TrainingData
from preprocessing.features.cache import FeatureCache
from serving.scoring.scorer import Scorer
from trainer.checkpointing.checkpoints import CheckpointStore
from trainer.checkpointing.history import FitState, History
from trainer.checkpointing.variables import add_prefix, get_named_weights
from trainer.checkpointing.weight_transfer import save_parameters
from trainer.models import get_model_class
from trainer.models.base.model import GradientModel, Model, SolverModel
from trainer.privacy.social_terms import restrict_social_terms
from trainer.runtime.gradient_cleanup import release_custom_gradients
from trainer.runtime.strategy import choose_strategy
from trainer.training.callbacks import (
    DIVERGENCE_HINT,
    DivergenceCheck,
    EarlyStopping,
    PeriodicCheckpoint,
    ProgressBar,
    ScopedCallback,
    StopOnSigterm,
    TensorBoardLogger,
    Validation,
)
from trainer.training.epoch_runner import EpochRunner
from trainer.training.memory_estimate import resolve_graph_mode
from trainer.training.model_builder import build_model
from trainer.training.multi_worker import ChiefEpochRunner, Cluster
from trainer.training.warm_start import WARM_START_LEARNING_RATE_SCALE, WARM_START_PATIENCE, WarmStart

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Validator:
    """The validation metric that early stopping and hyperparameter search maximize."""

    metric_name: str
    compute_score: Callable[[Scorer], float]

    def __call__(self, scorer: Scorer) -> float:
        return self.compute_score(scorer)


@dataclasses.dataclass(frozen=True)
class FitResult:
    """The outcome of `Trainer.fit`."""

    settings: ModelSettings
    scorer: Scorer
    """Built from the weights of `history.best_epoch`."""
    history: History
    stage: str
    seconds: float
    """The duration of the call, including model construction and validation."""


@dataclasses.dataclass(frozen=True)
class Trainer:
    """Runs the fits of one job. Each fit has a subdirectory, named after its stage, in both directories."""

    train: TrainConfig
    checkpoint_directory: str
    tensorboard_directory: str
    _: dataclasses.KW_ONLY
    feature_cache: FeatureCache | None = None
    """Stores Beam-built features and subgraphs. The default is a subdirectory of `checkpoint_directory`."""
    deadline: float = math.inf
    """A value of `time.monotonic`. A fit with a validator stops at its first validation after that time."""
    cluster: Cluster | None = None
    warm_start: WarmStart | None = None
    min_accounts: int | None = None
    """`ExportConfig.min_accounts`, so that validation and test measure the scores that are served."""
    callbacks: Sequence[keras.callbacks.Callback] = ()
    """Additional callbacks, which run on the chief after validation and may set `model.stop_training`."""

    @release_custom_gradients()
    def fit(
        self, stage: str, settings: ModelSettings, data: TrainingData, epochs: int, validator: Validator | None
    ) -> FitResult:
        """Train a model, or resume its training if `stage` has a checkpoint.

        Args:
            stage: The name of this fit, unique within the job.
            settings: The model's settings.
            data: The data to train on.
            epochs: The maximum number of epochs. A closed-form model ignores it.
            validator: Enables early stopping and restores the best epoch. If None, all `epochs` run.

        Raises:
            UserError: If the model does not fit in memory, diverges, or does not match the checkpoint.
        """
        start_time = time.perf_counter()
        if issubclass(get_model_class(settings.name), GradientModel | SolverModel):
            scorer, history = self._fit_iteratively(stage, settings, data, epochs, validator)
        else:
            scorer, history = self._fit_closed_form(settings, data, validator)
        result = FitResult(settings, scorer, history, stage, time.perf_counter() - start_time)
        logger.info(self._format_summary(result, validator))
        return result

    def _fit_closed_form(
        self, settings: ModelSettings, data: TrainingData, validator: Validator | None
    ) -> tuple[Scorer, History]:
        start_time = time.perf_counter()
        scorer = self._build_scorer(build_model(settings, data, self.train, self._get_feature_cache()), epoch=1)
        history = History(losses=[{}], seconds=[time.perf_counter() - start_time], best_epoch=1, is_finished=True)
        if validator:
            history.add_score(validator(scorer))
        return scorer, history

    def _fit_iteratively(
        self, stage: str, settings: ModelSettings, data: TrainingData, epochs: int, validator: Validator | None
    ) -> tuple[Scorer, History]:
        with closing(self._create_runner(settings, data)) as runner:
            state, callbacks = self._prepare_fit(stage, runner, validator)
            _run_training_loop(runner, state, epochs, callbacks)
        save_parameters(runner.model, posixpath.join(self.checkpoint_directory, stage))
        return self._build_scorer(runner.model, state.history.best_epoch), state.history

    def _create_runner(self, settings: ModelSettings, data: TrainingData) -> EpochRunner:
        train = resolve_graph_mode(settings, data, self.train)
        if not issubclass(get_model_class(settings.name), GradientModel):
            return EpochRunner(settings, data, train, choose_strategy("one_device"), self._get_feature_cache())
        if self.cluster:
            return ChiefEpochRunner(settings, data, train, self.cluster, self._get_feature_cache())
        return EpochRunner(settings, data, train, choose_strategy(train.strategy), self._get_feature_cache())

    def _get_feature_cache(self) -> FeatureCache:
        return self.feature_cache or FeatureCache(posixpath.join(self.checkpoint_directory, "features"))

    def _prepare_fit(
        self, stage: str, runner: EpochRunner, validator: Validator | None
    ) -> tuple[FitState, list[keras.callbacks.Callback]]:
        """Load the warm start and then the stage's checkpoint. Return the state and the callbacks, in calling order."""
        model = runner.model
        label = _format_label(model.settings, stage)
        patience = model.patience
        if self.warm_start and self.warm_start.load_weights(model):
            patience = WARM_START_PATIENCE
            runner.learning_rate_scale = WARM_START_LEARNING_RATE_SCALE

        validated_weights = get_named_weights(model) if validator else {}
        best_weights = {name: tf.Variable(weight, trainable=False) for name, weight in validated_weights.items()}
        store = CheckpointStore(
            posixpath.join(self.checkpoint_directory, stage), runner.variables | add_prefix("best/", best_weights)
        )
        state = store.restore()
        _log_resumption(label, state)

        callbacks: list[keras.callbacks.Callback] = [DivergenceCheck(state.history)]
        if validator:

            def compute_score(epoch: int) -> float:
                return validator(self._build_scorer(model, epoch))

            callbacks.append(Validation(state.history, validator.metric_name, compute_score, best_weights))
        checkpoint = PeriodicCheckpoint(store, state, self.train.checkpoint_seconds)
        callbacks += [
            TensorBoardLogger(posixpath.join(self.tensorboard_directory, stage)),
            ProgressBar(label, state.history, validator.metric_name if validator else None),
            *self.callbacks,
            EarlyStopping(state.history, self.train.patience or patience, self.train.min_gain, self.deadline),
            checkpoint,
            StopOnSigterm(runner.reduce_any, checkpoint.save_progress),
        ]
        return state, callbacks

    def _build_scorer(self, model: Model, epoch: int) -> Scorer:
        scorer = model.build_scorer()
        if not scorer.is_finite():
            raise UserError(f"The parameters of {model.settings.name} diverged in epoch {epoch}. {DIVERGENCE_HINT}")
        return restrict_social_terms(scorer, model.data, self.min_accounts)

    def _format_summary(self, result: FitResult, validator: Validator | None) -> str:
        history = result.history
        outcome = f"epochs: {history.epochs}"
        if validator and history.scores:
            score = f"validation {validator.metric_name} {history.best_score:.4f}"
            outcome = f"{score} at epoch {history.best_epoch} of {history.epochs}"
        summary = f"{_format_label(result.settings, result.stage)}: {outcome}, {result.seconds:.1f} s"
        if self.cluster and not issubclass(get_model_class(result.settings.name), GradientModel):
            summary += ", on the chief only"
        if history.is_timed_out:
            summary += ", stopped by train.time_budget"
        return summary


def _run_training_loop(
    runner: EpochRunner, state: FitState, max_epochs: int, callbacks: list[keras.callbacks.Callback]
) -> None:
    """Run epochs until a callback sets `stop_training`. `keras.Model.fit` has one loss and cannot resume at a step."""
    model = runner.model
    model.stop_training = False
    callback_list = keras.callbacks.CallbackList(callbacks, model=model, epochs=max_epochs)
    with ExitStack() as stack:
        for callback in callbacks:
            if isinstance(callback, ScopedCallback):
                stack.enter_context(callback.open_scope())
        callback_list.on_train_begin()
        while not model.stop_training:
            epoch_index = state.history.epochs
            callback_list.on_epoch_begin(epoch_index)
            runner.run_epoch(state.epoch_state, callback_list)
            state.complete_epoch()
            callback_list.on_epoch_end(epoch_index, _build_epoch_logs(state.history.losses[-1]))
    callback_list.on_train_end()


def _build_epoch_logs(phase_losses: dict[str, float]) -> dict[str, float]:
    *_, last_loss = phase_losses.values()
    return {"loss": last_loss} | add_prefix("loss/", phase_losses)


def _format_label(settings: ModelSettings, stage: str) -> str:
    return f"{settings.name} {stage.removeprefix(f'{settings.name}-')}"


def _log_resumption(label: str, state: FitState) -> None:
    epoch_count = state.history.epochs
    step_count = state.epoch_state.completed_steps
    if step_count:
        logger.info("%s: resuming after epoch %d and %d steps", label, epoch_count, step_count)
    elif epoch_count:
        logger.info("%s: resuming after epoch %d", label, epoch_count)
