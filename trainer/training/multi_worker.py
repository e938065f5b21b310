"""Synchronous training on the workers that `TF_CONFIG` lists.

The chief runs the job and makes every decision. The other workers only run the epochs of gradient models on its
instruction, so searches, time budgets and early stopping cannot desynchronize them.
"""

import json
import logging
import math
import os
import pickle
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
import tf_keras as keras

from configs.errors import RunError, UserError
from configs.job import TrainConfig
from configs.models import ModelSettings
from preprocessing.dataset.training_data import TrainingData
from preprocessing.features.cache import FeatureCache
from trainer.checkpointing.history import EpochState
from trainer.checkpointing.variables import assign_variables, read_variables
from trainer.runtime.gradient_cleanup import release_custom_gradients
from trainer.training.callbacks import StopOnSigterm
from trainer.training.epoch_runner import EpochRunner
from trainer.training.model_builder import prepare_model_inputs

logger = logging.getLogger(__name__)

CONNECTION_ERRORS = (
    tf.errors.UnavailableError,
    tf.errors.AbortedError,
    tf.errors.CancelledError,
    tf.errors.DeadlineExceededError,
)


class _FitRequest(NamedTuple):
    """Instructs the workers to build a model. `_EpochRequest`s follow, and then None."""

    settings: ModelSettings
    data: TrainingData
    train: TrainConfig
    feature_cache: FeatureCache


class _EpochRequest(NamedTuple):
    state: EpochState
    learning_rate_scale: float
    variable_values: dict[str, np.ndarray] | None
    """Sent with a fit's first epoch, because only the chief reads checkpoints."""


def read_tf_config() -> tuple[list[str], int]:
    """Return the workers' addresses, the chief's first, and this process's index among them."""
    try:
        config = json.loads(os.environ.get("TF_CONFIG") or "{}")
        roles = {role: addresses for role, addresses in config.get("cluster", {}).items() if addresses}
        if unsupported := roles.keys() - {"chief", "master", "worker"}:
            raise UserError(
                f"TF_CONFIG has a '{min(unsupported)}' role, but Hearsay uses only a chief and workers. Remove it."
            )
        tasks = [(role, index) for role in sorted(roles) for index in range(len(roles[role]))]
        worker_index = tasks.index((config["task"]["type"], int(config["task"].get("index", 0)))) if tasks else 0
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"TF_CONFIG should be JSON with a `cluster` and a `task` that is in it ({error!r}).") from None
    return [roles[role][index] for role, index in tasks], worker_index


def run_on_cluster(strategy: str, job: Callable[[Cluster | None], object]) -> None:
    """Run `job` on the chief. Every other worker trains on its instruction, and exits with its status.

    Args:
        strategy: The value of `train.strategy`.
        job: Receives the cluster, or None if training does not use several workers.
    """
    addresses, worker_index = read_tf_config()
    is_chief = worker_index == 0
    if len(addresses) < 2 or strategy not in ("auto", "multi_worker"):
        if is_chief:
            job(None)
        else:
            logger.info("train.strategy is %s, so only the chief trains.", strategy)
        return
    logger.info("Worker %d of %d: waiting for the others.", worker_index + 1, len(addresses))
    try:
        cluster = Cluster(addresses, worker_index)
        if not is_chief:
            raise SystemExit(_run_worker(cluster))
        _run_chief(cluster, job)
    except CONNECTION_ERRORS:
        raise RunError("A worker was lost. Restart all workers to resume.") from None


class Cluster:
    """Collective communication among the workers. TensorFlow requires its creation before any op runs."""

    def __init__(self, addresses: list[str], worker_index: int) -> None:
        resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(
            tf.train.ClusterSpec({"worker": addresses}),
            task_type="worker",
            task_id=worker_index,
            num_accelerators={"GPU": len(tf.config.get_visible_devices("GPU"))},
            rpc_layer="grpc",
        )
        self.strategy = tf.distribute.MultiWorkerMirroredStrategy(resolver)
        self._can_broadcast = True

    def broadcast(self, message: Any = None) -> Any:
        """Return the chief's `message` on every worker. All workers must call this at the same point."""
        if not self._can_broadcast:
            return None
        payload = pickle.dumps(message)
        # A mirrored variable is initialized with the chief's value.
        with self.suspend_broadcasts(), self.strategy.scope():
            byte_count = tf.Variable(len(payload), dtype=tf.int64).numpy()
            words = np.frombuffer(payload + bytes(-len(payload) % 8), np.int64)
            received = tf.Variable(np.resize(words, math.ceil(byte_count / 8)))
            return pickle.loads(received.numpy().tobytes())

    def reduce_any(self, value: bool) -> bool:
        """Return whether `value` is true on any worker. All workers must call this at the same point."""
        return bool(self._reduce_sum(tf.constant(float(value))))

    @contextmanager
    def suspend_broadcasts(self) -> Iterator[None]:
        """Disable broadcasts during a collective operation.

        After an exception they stay disabled, because the other workers are blocked in the collective. They detect the
        failure when this process exits.
        """
        self._can_broadcast = False
        yield
        self._can_broadcast = True

    @tf.function(autograph=False)
    def _reduce_sum(self, value: tf.Tensor) -> tf.Tensor:
        return self.strategy.reduce("SUM", self.strategy.run(tf.identity, (value,)), axis=None)


class ChiefEpochRunner(EpochRunner):
    """An `EpochRunner` that has the other workers build the same model and run each epoch with it."""

    def __init__(
        self,
        settings: ModelSettings,
        data: TrainingData,
        train: TrainConfig,
        cluster: Cluster,
        feature_cache: FeatureCache,
    ) -> None:
        # Fills the cache first, so that only the chief runs Beam.
        prepare_model_inputs(settings, data, train, feature_cache)
        cluster.broadcast(_FitRequest(settings, data, train, feature_cache))
        with cluster.suspend_broadcasts():
            super().__init__(settings, data, train, cluster.strategy, feature_cache)
        self._cluster = cluster
        self._are_variables_sent = False

    def run_epoch(self, state: EpochState, callbacks: keras.callbacks.CallbackList | None = None) -> None:
        self._request_epoch(state)
        with self._cluster.suspend_broadcasts():
            super().run_epoch(state, callbacks)

    def reduce_any(self, value: bool) -> bool:
        return self._cluster.reduce_any(value)

    def close(self) -> None:
        """Also end the fit on the other workers."""
        super().close()
        self._cluster.broadcast(None)

    def _request_epoch(self, state: EpochState) -> None:
        variable_values = None if self._are_variables_sent else read_variables(self.variables)
        self._cluster.broadcast(_EpochRequest(state, self.learning_rate_scale, variable_values))
        self._are_variables_sent = True


def _run_chief(cluster: Cluster, job: Callable[[Cluster], object]) -> None:
    exit_status = 1
    try:
        job(cluster)
        exit_status = 0
    except (UserError, RunError, SystemExit) as error:
        exit_status = int(error.code or 1)
        raise
    finally:
        with suppress(*CONNECTION_ERRORS):
            cluster.broadcast(exit_status)


def _run_worker(cluster: Cluster) -> int:
    """Run the fits that the chief requests, and return its exit status."""
    while isinstance(message := cluster.broadcast(), _FitRequest):
        _run_worker_fit(cluster, message)
    return message


@release_custom_gradients()
def _run_worker_fit(cluster: Cluster, fit: _FitRequest) -> None:
    runner = EpochRunner(fit.settings, fit.data, fit.train, cluster.strategy, fit.feature_cache)
    stop_on_sigterm = StopOnSigterm(cluster.reduce_any)
    callbacks = keras.callbacks.CallbackList([stop_on_sigterm])
    with closing(runner), stop_on_sigterm.open_scope():
        while request := cluster.broadcast():
            if request.variable_values is not None:
                assign_variables(runner.variables, request.variable_values)
            runner.learning_rate_scale = request.learning_rate_scale
            runner.run_epoch(request.state, callbacks)
