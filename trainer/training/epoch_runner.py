"""Runs a model's epochs, starting from any step."""

import math
import time
from contextlib import closing

import numpy as np
import tensorflow as tf
import tf_keras as keras

from configs.job import TrainConfig
from configs.models import ModelSettings
from preprocessing.dataset.training_data import TrainingData
from preprocessing.features.cache import FeatureCache
from trainer.checkpointing.history import EpochState
from trainer.checkpointing.variables import add_prefix, assign_variables, get_named_weights, read_variables
from trainer.layers.ops.determinism import pin_summation_order
from trainer.models.base.model import GradientModel, SolverModel
from trainer.models.base.phase import PhaseBatches, TrainingPhase
from trainer.training.input_pipeline import InputPipeline
from trainer.training.model_builder import build_model
from trainer.training.train_step import TrainSteps


class EpochRunner:
    """Builds a gradient or solver model in the scope of `strategy`, and trains it one epoch at a time.

    Attributes:
        model: The model.
        variables: Its weights and then the optimizer's variables, by name.
        learning_rate_scale: The factor applied to the learning rate of the model's settings.
    """

    def __init__(
        self,
        settings: ModelSettings,
        data: TrainingData,
        train: TrainConfig,
        strategy: tf.distribute.Strategy,
        feature_cache: FeatureCache,
    ) -> None:
        with strategy.scope(), pin_summation_order():  # Some constructors pretrain.
            self.model = build_model(settings, data, train, feature_cache)
        self._train = train
        self._replica_count = strategy.num_replicas_in_sync
        self._weights = get_named_weights(self.model)
        self._pipelines: list[InputPipeline] = []
        self.variables = add_prefix("model/", self._weights)
        self.learning_rate_scale = 1.0
        if isinstance(self.model, GradientModel):
            self._steps = TrainSteps(self.model, strategy)
            self._pipelines = [InputPipeline() for _ in self._steps.phases]
            self.variables |= add_prefix("optimizer/", self._steps.optimizer_variables)

    def run_epoch(self, state: EpochState, callbacks: keras.callbacks.CallbackList | None = None) -> None:
        """Run the rest of an epoch, or stop early after a loss that is not finite.

        Args:
            state: The position from which to start. It is updated after each step, and finally holds the epoch's
                losses and duration.
            callbacks: Their batch hooks are called around each step of a gradient model.
        """
        self._start_clock(state)
        with pin_summation_order():
            if isinstance(self.model, SolverModel):
                state.losses["solver"] = float(self.model.run_iteration())
            else:
                self._run_phases(state, callbacks or keras.callbacks.CallbackList())
        self._stop_clock(state)

    def reduce_any(self, value: bool) -> bool:
        """Return whether `value` is true on any worker. All workers must call this after the same step."""
        return value

    def close(self) -> None:
        """Stop the input pipelines."""
        for pipeline in self._pipelines:
            pipeline.close()

    def _run_phases(self, state: EpochState, callbacks: keras.callbacks.CallbackList) -> None:
        assert isinstance(self.model, GradientModel)
        self._steps.scale_learning_rate(self.learning_rate_scale)
        rng = np.random.default_rng([self._train.seed, state.epoch])
        for phase_index in range(len(state.losses), len(self._steps.phases)):
            self._run_phase(phase_index, rng, state, callbacks)
            if not all(map(math.isfinite, state.losses.values())):
                return
        self.model.finish_epoch()

    def _run_phase(
        self, phase_index: int, rng: np.random.Generator, state: EpochState, callbacks: keras.callbacks.CallbackList
    ) -> None:
        phase = self._steps.phases[phase_index]
        run_step = self._steps.functions[phase_index]
        step_count, constants, batches = self._sample_batches(phase, rng, state)
        # The completed steps are sampled and discarded, which advances `rng` exactly as in the interrupted run.
        for _ in range(state.completed_steps):
            next(batches)
        prefetched = self._pipelines[phase_index].prefetch_batches(batches, step_count - state.completed_steps)
        with closing(prefetched):
            for step_index, (examples, step_inputs) in enumerate(prefetched, state.completed_steps):
                callbacks.on_train_batch_begin(step_index)
                loss = float(run_step(examples, constants | step_inputs))
                state.loss_sum += loss
                state.completed_steps += 1
                if not math.isfinite(state.loss_sum):
                    break
                self._stop_clock(state)  # An epoch's time excludes saving checkpoints.
                callbacks.on_train_batch_end(step_index, {"loss": loss, "progress": state.completed_steps / step_count})
                self._start_clock(state)
        state.complete_phase(phase.name, step_count)

    def _sample_batches(self, phase: TrainingPhase, rng: np.random.Generator, state: EpochState) -> PhaseBatches:
        """Sample a phase's batches. If `state` is within the phase, reproduce those of the interrupted run."""
        batch_size = phase.batch_size
        if phase is self._steps.phases[-1] and self._train.batch_size:
            batch_size = self._train.batch_size
        current_weights = read_variables(self._weights)
        if state.phase_start_rng_state is None:
            state.phase_start_rng_state = dict(rng.bit_generator.state)
            state.phase_start_weights = current_weights
            return phase.sample_batches(rng, batch_size, self._replica_count)
        rng.bit_generator.state = state.phase_start_rng_state
        assign_variables(self._weights, state.phase_start_weights)
        batches = phase.sample_batches(rng, batch_size, self._replica_count)
        assign_variables(self._weights, current_weights)
        return batches

    def _start_clock(self, state: EpochState) -> None:
        self._epoch_start_time = time.perf_counter() - state.seconds

    def _stop_clock(self, state: EpochState) -> None:
        state.seconds = time.perf_counter() - self._epoch_start_time
