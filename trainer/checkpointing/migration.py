"""Converts checkpoints and parameter files of earlier releases at load. No other module knows their formats."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from configs.errors import UserError
from trainer.checkpointing.history import EpochState, History
from trainer.checkpointing.variables import get_named_weights, select_prefix
from trainer.layers.id_embedding import get_id_axis
from trainer.models.base.model import Model
from trainer.runtime.id_hashing import Vocabulary, find_indices, get_vocabulary

CHECKPOINT_FORMAT_VERSION = 3


def migrate_checkpoint(path: str, entries: dict[str, Any], variable_names: Sequence[str]) -> dict[str, Any]:
    """Return the entries of a checkpoint in the current format.

    Args:
        path: The checkpoint's path, for error messages.
        entries: Its values by key.
        variable_names: The fit's variables in the order of formats 1 and 2: the model's weights, Adam's iteration
            count, first moments and second moments, and the best epoch's weights.
    """
    version = int(entries["format_version"])
    if version > CHECKPOINT_FORMAT_VERSION:
        raise UserError(
            f"{path} has checkpoint format {version}, but this release reads formats up to "
            f"{CHECKPOINT_FORMAT_VERSION}. Upgrade Hearsay to open it."
        )
    if version < 2:
        entries = _add_epoch_state(entries)
    if version < 3:
        entries = _convert_indices_to_names(entries, variable_names)
    return entries


def _add_epoch_state(entries: dict[str, Any]) -> dict[str, Any]:
    """Convert format 1, which was written only between epochs, to format 2."""
    history = History(**json.loads(entries["history"]))
    return entries | {"position": EpochState(history.epochs + 1).to_json()}


def _convert_indices_to_names(entries: dict[str, Any], variable_names: Sequence[str]) -> dict[str, Any]:
    """Convert the lists `state` and `pass_weights` of format 2 to the dictionaries of format 3."""
    names_by_index = {str(index): name for index, name in enumerate(variable_names)}
    migrated = {key: entries[key] for key in ("history", "position")}
    for index, value in select_prefix("state/", entries).items():
        # A surplus variable keeps its index as its name, and fails validation.
        migrated[f"variables/{names_by_index.get(index, index)}"] = value
    for index, value in select_prefix("pass_weights/", entries).items():
        name = names_by_index.get(index, index).removeprefix("model/")
        migrated[f"phase_start_weights/{name}"] = value
    return migrated


def migrate_parameters(arrays: dict[str, np.ndarray], model: Model) -> dict[str, np.ndarray]:
    """Return the arrays of a parameter file in the current format.

    Release 0.3.0 stored `values_<i>` and `rows_<i>`, where i is an index into `model.weights`, and inferred the ID
    hashes `rows_<i>` from the length of axis 0. Hashes of the wrong kind match no ID and are harmless, but that release
    could also label a table that starts with items as users followed by items. Those hashes are dropped.
    """
    if "values_0" not in arrays:
        return arrays
    if len(arrays) != 2 * len(model.weights):
        return {}
    users_and_items = get_vocabulary(model.data, "user", "item")

    def starts_with_users(vocabulary: Vocabulary) -> bool:
        indices = find_indices(vocabulary, users_and_items)
        return bool((indices[indices >= 0][:1] < model.data.num_users).any())

    migrated = {}
    for index, (name, weight) in enumerate(get_named_weights(model).items()):
        migrated[f"values/{name}"] = arrays[f"values_{index}"]
        id_axis = get_id_axis(weight)
        id_hashes = arrays[f"rows_{index}"]
        if id_axis and id_axis.axis == 0 and starts_with_users(id_hashes) == starts_with_users(id_axis.vocabulary):
            migrated[f"ids/{name}"] = id_hashes
    return migrated
