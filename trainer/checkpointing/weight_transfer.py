"""Stores a trained model's weights by name, so that a later job can warm-start from them.

The file has `values/<name>` for each weight, and `ids/<name>`, its vocabulary, for each that is indexed by IDs.
"""

import posixpath

import numpy as np
import tensorflow as tf

from preprocessing.storage.array_files import read_arrays, to_npz
from preprocessing.storage.atomic_files import write_file
from trainer.checkpointing.migration import migrate_parameters
from trainer.checkpointing.variables import NamedVariables, get_named_weights
from trainer.layers.id_embedding import IdAxis, get_id_axis, is_transferable
from trainer.models.base.model import Model
from trainer.runtime.id_hashing import Vocabulary, find_indices

PARAMETERS_FILE = "parameters.npz"


def save_parameters(model: Model, directory: str) -> None:
    """Write the transferable weights of `model` to `PARAMETERS_FILE` in `directory`."""
    arrays: dict[str, np.ndarray] = {}
    for name, weight in _get_transferable_weights(model).items():
        arrays[f"values/{name}"] = weight.numpy()
        if id_axis := get_id_axis(weight):
            arrays[f"ids/{name}"] = id_axis.vocabulary
    write_file(posixpath.join(directory, PARAMETERS_FILE), to_npz(arrays))


def load_parameters(model: Model, directory: str) -> float:
    """Copy stored parameters into `model`, matching weights by name and their entries by ID.

    Returns:
        The fraction of the model's transferable parameters that were loaded. The others keep their initial values.
    """
    arrays = migrate_parameters(read_arrays(posixpath.join(directory, PARAMETERS_FILE)), model)
    weights = _get_transferable_weights(model)
    loaded_count = sum(
        _transfer_weight(weight, arrays[f"values/{name}"], arrays.get(f"ids/{name}"))
        for name, weight in weights.items()
        if f"values/{name}" in arrays
    )
    total_count = sum(weight.shape.num_elements() for weight in weights.values())
    return loaded_count / max(total_count, 1)


def _get_transferable_weights(model: Model) -> NamedVariables:
    return {name: weight for name, weight in get_named_weights(model).items() if is_transferable(weight)}


def _transfer_weight(weight: tf.Variable, stored: np.ndarray, stored_vocabulary: Vocabulary | None) -> int:
    """Copy entries by ID or, if `weight` has no ID axis, all of them. Return the number of parameters copied."""
    id_axis = get_id_axis(weight)
    if id_axis is not None and stored_vocabulary is not None:
        return _copy_entries_by_id(weight, id_axis, stored, stored_vocabulary)
    if id_axis is None and stored_vocabulary is None and stored.shape == weight.shape:
        weight.assign(stored)
        return stored.size
    return 0


def _copy_entries_by_id(weight: tf.Variable, id_axis: IdAxis, stored: np.ndarray, stored_vocabulary: Vocabulary) -> int:
    values = weight.numpy()
    target = np.moveaxis(values, id_axis.axis, 0)  # A view, so writing to it updates `values`.
    source = np.moveaxis(stored, id_axis.axis, 0)
    if target.shape[1:] != source.shape[1:]:
        return 0
    indices = find_indices(id_axis.vocabulary, stored_vocabulary)
    is_found = indices >= 0
    matched = source[indices[is_found]]
    target[is_found] = matched
    weight.assign(values)
    return matched.size
