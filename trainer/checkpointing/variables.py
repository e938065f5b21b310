"""Reads and assigns variables by name."""

from collections.abc import Mapping

import numpy as np
import tensorflow as tf
import tf_keras as keras

type NamedVariables = dict[str, tf.Variable]


def get_weight_name(weight: tf.Variable) -> str:
    return weight.name.removesuffix(":0")


def get_named_weights(model: keras.Model) -> NamedVariables:
    """Return `model.weights` by name, in their original order."""
    weights: NamedVariables = {}
    for weight in model.weights:
        name = get_weight_name(weight)
        if name in weights:
            raise ValueError(f"{type(model).__name__} has two weights named '{name}'. Weight names must be unique.")
        weights[name] = weight
    return weights


def add_prefix[T](prefix: str, values: Mapping[str, T]) -> dict[str, T]:
    return {prefix + name: value for name, value in values.items()}


def select_prefix[T](prefix: str, values: Mapping[str, T]) -> dict[str, T]:
    """Return the entries whose name starts with `prefix`, with the prefix removed."""
    return {name.removeprefix(prefix): value for name, value in values.items() if name.startswith(prefix)}


def read_variables(variables: NamedVariables) -> dict[str, np.ndarray]:
    return {name: variable.numpy() for name, variable in variables.items()}


def assign_variables(variables: NamedVariables, values: Mapping[str, np.ndarray | tf.Variable]) -> None:
    """Assign to each of `variables` the entry of `values` with the same name."""
    for name, variable in variables.items():
        variable.assign(values[name])
