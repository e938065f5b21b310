"""The Keras callbacks of the training loop.

As in Keras, a hook's `epoch` counts from 0, whereas `History` counts from 1. The `logs` of an epoch have `loss`, the
mean loss of its last phase, `loss/<phase>` for each phase and, if it was validated, `validation/<metric>`. The `logs`
of a step have its `loss` and `progress`, the completed fraction of its phase.
"""

import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any

import tensorflow as tf
import tf_keras as keras

from configs.errors import UserError
from trainer.checkpointing.checkpoints import CheckpointStore
from trainer.checkpointing.history import FitState, History
from trainer.checkpointing.variables import NamedVariables, assign_variables, get_named_weights
from trainer.runtime.console import show_progress_bar
from trainer.runtime.sigterm import exit_on_sigterm, handle_sigterm

DIVERGENCE_HINT = "Nothing was exported. Lower `model.learning_rate` or raise `model.regularization`."
MAX_CHECKPOINT_TIME_FRACTION = 0.1


class ScopedCallback(keras.callbacks.Callback):
    """A callback that holds a resource. Keras skips `on_train_end` after an exception, so a context releases it."""

    @contextmanager
    def open_scope(self) -> Iterator[None]:
        yield


class DivergenceCheck(keras.callbacks.Callback):
    """Raises `UserError` after an epoch in which a loss is not finite."""

    def __init__(self, history: History) -> None:
        super().__init__()
        self._history = history

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        for phase_name, loss in self._history.losses[-1].items():
            if not math.isfinite(loss):
                raise UserError(
                    f"The {phase_name} loss of {self.model.settings.name} diverged to {loss} in epoch {epoch + 1}. "
                    f"{DIVERGENCE_HINT}"
                )


class Validation(keras.callbacks.Callback):
    """Validates every `model.validate_every` epochs and after the last, and finally restores the best weights.

    Args:
        history: Receives the scores.
        metric_name: The name under which they are added to `logs`.
        compute_score: Returns the model's current score. Its argument is the epoch, counted from 1.
        best_weights: A variable for each of the model's weights. Checkpoints include them.
    """

    def __init__(
        self, history: History, metric_name: str, compute_score: Callable[[int], float], best_weights: NamedVariables
    ) -> None:
        super().__init__()
        self._history = history
        self._metric_name = metric_name
        self._compute_score = compute_score
        self._best_weights = best_weights

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        epoch_count = self._history.epochs
        is_due = epoch_count % self.model.validate_every == 0 or epoch_count == self.params["epochs"]
        if not is_due:
            return
        score = self._compute_score(epoch_count)
        self._history.add_score(score)
        logs[f"validation/{self._metric_name}"] = score
        if self._history.best_epoch == epoch_count:
            assign_variables(self._best_weights, get_named_weights(self.model))

    def on_train_end(self, logs: Any = None) -> None:
        if self._history.scores:  # A custom callback may stop training before the first validation.
            assign_variables(get_named_weights(self.model), self._best_weights)


class EarlyStopping(keras.callbacks.Callback):
    """Stops at the epoch limit, when the validation score plateaus, or at the first validation after `deadline`.

    Args:
        history: The fit's history, in which the outcome is recorded.
        patience: See `History.has_plateaued`.
        min_gain: See `History.has_plateaued`.
        deadline: A value of `time.monotonic`.
    """

    def __init__(self, history: History, patience: int, min_gain: float, deadline: float) -> None:
        super().__init__()
        self._history = history
        self._patience = patience
        self._min_gain = min_gain
        self._deadline = deadline

    def on_train_begin(self, logs: Any = None) -> None:
        self._update_stop_flag()  # A restored fit may have finished already.

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._update_stop_flag()
        self._history.is_finished = self.model.stop_training

    def _update_stop_flag(self) -> None:
        history = self._history
        is_at_limit = history.epochs >= self.params["epochs"]
        if history.is_finished or is_at_limit or history.has_plateaued(self._patience, self._min_gain):
            self.model.stop_training = True
        elif history.is_last_epoch_scored and time.monotonic() > self._deadline:
            history.is_timed_out = True
            self.model.stop_training = True


class PeriodicCheckpoint(keras.callbacks.Callback):
    """Saves after a step or an epoch once `interval_seconds` have passed, and when the fit finishes.

    A nonzero interval is extended so that saving takes at most `MAX_CHECKPOINT_TIME_FRACTION` of the time.
    """

    def __init__(self, store: CheckpointStore, state: FitState, interval_seconds: float) -> None:
        super().__init__()
        self._store = store
        self._state = state
        self._interval_seconds = interval_seconds
        self._next_save_time = time.monotonic() + interval_seconds
        self._has_unsaved_progress = False

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._record_progress()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._record_progress()

    def save_progress(self) -> None:
        """Save now, unless the latest checkpoint is current."""
        if not self._has_unsaved_progress:
            return
        start_time = time.monotonic()
        self._store.save(self._state)
        self._has_unsaved_progress = False
        if self._interval_seconds:
            end_time = time.monotonic()
            min_interval = (end_time - start_time) / MAX_CHECKPOINT_TIME_FRACTION
            self._next_save_time = end_time + max(self._interval_seconds, min_interval)

    def _record_progress(self) -> None:
        self._has_unsaved_progress = True
        if self._state.history.is_finished or time.monotonic() >= self._next_save_time:
            self.save_progress()


class StopOnSigterm(ScopedCallback):
    """Defers SIGTERM to the end of the current step or epoch, then saves and exits.

    Args:
        reduce_any: Returns whether its argument is true on any worker, so that all workers stop after the same step.
        save_progress: Called before the exit.
    """

    def __init__(self, reduce_any: Callable[[bool], bool], save_progress: Callable[[], None] = lambda: None) -> None:
        super().__init__()
        self._reduce_any = reduce_any
        self._save_progress = save_progress
        self._signal_received = threading.Event()

    @contextmanager
    def open_scope(self) -> Iterator[None]:
        with handle_sigterm(self._signal_received.set):
            yield
        if self._signal_received.is_set():
            self._save_and_exit()

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if self._reduce_any(self._signal_received.is_set()):
            self._save_and_exit()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if self._signal_received.is_set():
            self._save_and_exit()

    def _save_and_exit(self) -> None:
        self._save_progress()
        exit_on_sigterm()


class TensorBoardLogger(ScopedCallback):
    """Writes each epoch's `loss/<phase>` and `validation/<metric>` as scalar summaries."""

    def __init__(self, log_directory: str) -> None:
        super().__init__()
        self._log_directory = log_directory

    @contextmanager
    def open_scope(self) -> Iterator[None]:
        with closing(tf.summary.create_file_writer(self._log_directory)) as writer, writer.as_default():
            yield

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        for name, value in logs.items():
            if name.startswith(("loss/", "validation/")):
                tf.summary.scalar(name, value, epoch + 1)


class ProgressBar(ScopedCallback):
    """Shows the completed epochs, the last loss and the best validation score."""

    def __init__(self, title: str, history: History, metric_name: str | None) -> None:
        super().__init__()
        self._title = title
        self._history = history
        self._metric_name = metric_name
        self._status = ""

    @contextmanager
    def open_scope(self) -> Iterator[None]:
        with show_progress_bar(self._title, self.params["epochs"]) as update_bar:
            self._update_bar = update_bar
            yield

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._update_bar(self._history.epochs + logs["progress"], self._status)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._status = f"loss {logs['loss']:.4f}"
        if self._history.scores:
            self._status += f", best {self._metric_name} {self._history.best_score:.4f}"
        self._update_bar(self._history.epochs, self._status)
