"""Saves and restores the state of one fit.

A checkpoint is a `tf.train.Checkpoint` with these entries:

    format_version               `migration.CHECKPOINT_FORMAT_VERSION`
    history, position            `History` and `EpochState`, as JSON
    variables/<name>             model weights, optimizer variables and the best epoch's weights
    phase_start_weights/<name>   `EpochState.phase_start_weights`
"""

import dataclasses
import json
import logging
import posixpath
import re
from typing import Any

import tensorflow as tf

from configs.errors import UserError
from trainer.checkpointing.history import EpochState, FitState, History
from trainer.checkpointing.migration import CHECKPOINT_FORMAT_VERSION, migrate_checkpoint
from trainer.checkpointing.variables import NamedVariables, assign_variables, select_prefix

logger = logging.getLogger(__name__)

_FILE_PATTERN = re.compile(r"ckpt-(\d+)(\.index|\.data-\d+-of-\d+|_temp/?)(\.tempstate\d+)?")
_VALUE_SUFFIX = "/.ATTRIBUTES/VARIABLE_VALUE"


class CheckpointStore:
    """A directory that keeps the last two valid checkpoints of `variables`.

    `tf.train.CheckpointManager` keeps the most recent ones whether or not they are valid, so the first save after a
    fallback would delete the only valid predecessor. It also leaves the temporary files of an interrupted save.
    """

    def __init__(self, directory: str, variables: NamedVariables) -> None:
        self._directory = directory
        self._variables = variables
        self._last_valid_number = 0

    def restore(self) -> FitState:
        """Assign the variables from the latest valid checkpoint and return its state, or the initial state if none."""
        for number in sorted(set(self._list_files().values()), reverse=True):
            path = self._get_path(number)
            try:
                entries = _read_entries(path)
            except tf.errors.OpError, ValueError, IndexError, RuntimeError:
                logger.warning("Skipping corrupt checkpoint %s.", path)
                continue
            self._last_valid_number = number
            return self._restore_entries(path, migrate_checkpoint(path, entries, list(self._variables)))
        return FitState()

    def save(self, state: FitState) -> None:
        """Write a checkpoint, and delete all others except the previous valid one."""
        number = max(self._list_files().values(), default=0) + 1
        phase_start_weights = state.epoch_state.phase_start_weights
        with tf.device("CPU:0"):
            tf.train.Checkpoint(
                format_version=tf.Variable(CHECKPOINT_FORMAT_VERSION),
                history=tf.Variable(json.dumps(dataclasses.asdict(state.history))),
                position=tf.Variable(state.epoch_state.to_json()),
                variables=self._variables,
                phase_start_weights={name: tf.Variable(value) for name, value in phase_start_weights.items()},
            ).write(self._get_path(number))
        for path, file_number in self._list_files().items():
            if file_number not in (number, self._last_valid_number):
                remove = tf.io.gfile.rmtree if tf.io.gfile.isdir(path) else tf.io.gfile.remove
                remove(path)
        self._last_valid_number = number

    def _restore_entries(self, path: str, entries: dict[str, Any]) -> FitState:
        values = select_prefix("variables/", entries)
        if mismatch := self._describe_mismatch(values):
            raise UserError(
                f"Cannot restore checkpoint {path}: {mismatch}. Delete {self._directory} to train from scratch."
            )
        assign_variables(self._variables, values)
        return FitState(
            History(**json.loads(entries["history"])),
            EpochState.from_json(entries["position"], select_prefix("phase_start_weights/", entries)),
        )

    def _describe_mismatch(self, values: dict[str, Any]) -> str | None:
        for name, variable in self._variables.items():
            if name not in values:
                return f"variable {name!r} is missing"
            if values[name].shape != variable.shape:
                return f"variable {name!r} has shape {values[name].shape}, expected {tuple(variable.shape)}"
        if unexpected_names := values.keys() - self._variables.keys():
            return f"variable {min(unexpected_names)!r} is not in the model"
        return None

    def _get_path(self, number: int) -> str:
        return posixpath.join(self._directory, f"ckpt-{number}")

    def _list_files(self) -> dict[str, int]:
        """Return the path of each checkpoint file, including temporary ones, with the number of its checkpoint."""
        names = tf.io.gfile.listdir(self._directory) if tf.io.gfile.isdir(self._directory) else []
        matches = filter(None, map(_FILE_PATTERN.fullmatch, names))
        return {posixpath.join(self._directory, match[0]): int(match[1]) for match in matches}


def _read_entries(path: str) -> dict[str, Any]:
    """Read every value of a checkpoint, which verifies its checksums."""
    reader = tf.train.load_checkpoint(path)
    keys = [key for key in reader.get_variable_to_shape_map() if key.endswith(_VALUE_SUFFIX)]
    return {_unescape_key(key.removesuffix(_VALUE_SUFFIX)): reader.get_tensor(key) for key in keys}


def _unescape_key(key: str) -> str:
    """Invert TensorFlow's escaping of dictionary keys, which writes "." as ".." and "/" as ".S"."""
    return re.sub(r"\.([.S])", lambda match: "/" if match[1] == "S" else ".", key)
