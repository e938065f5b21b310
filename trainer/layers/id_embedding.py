"""Weights that declare the IDs that index them, so that a warm start can match their entries across datasets."""

from typing import Any, NamedTuple

import tensorflow as tf
import tf_keras as keras

from trainer.layers.base import DataLayer
from trainer.runtime.id_hashing import Vocabulary


class IdEmbedding(DataLayer):
    """An embedding table with one normally distributed entry for each ID of a vocabulary.

    Args:
        vocabulary: [V] the hash of the ID at each index.
        entry_shape: Shape of one entry, such as `(embedding_dim,)`.
        stddev: Standard deviation of the initial values.
        seed: Seed of the initializer.
        name: Name of both the layer and its weight, `embeddings` [V, *entry_shape].
    """

    def __init__(
        self, vocabulary: Vocabulary, entry_shape: tuple[int, ...], stddev: float, seed: int, name: str, **kwargs: Any
    ) -> None:
        super().__init__(name=name, **kwargs)
        self.entry_shape = tuple(entry_shape)
        self.stddev = stddev
        self.seed = seed
        initializer = keras.initializers.RandomNormal(0, stddev, seed)
        self.embeddings = self.add_weight(name, (len(vocabulary), *entry_shape), initializer=initializer)
        index_by(vocabulary, self.embeddings)

    def call(self, indices: tf.Tensor) -> tf.Tensor:
        """Look up `indices` [...] and return [..., *entry_shape]."""
        return tf.gather(self.embeddings, indices)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"entry_shape": self.entry_shape, "stddev": self.stddev, "seed": self.seed}


class IdAxis(NamedTuple):
    """The axis of a weight that is indexed by IDs, and those IDs."""

    axis: int
    vocabulary: Vocabulary


def index_by(vocabulary: Vocabulary, weight: tf.Variable, axis: int = 0) -> tf.Variable:
    """Declare that index i of `weight` along `axis` belongs to the ID `vocabulary[i]`, and return `weight`."""
    if weight.shape[axis] != len(vocabulary):
        raise ValueError(
            f"`vocabulary` has {len(vocabulary)} IDs, but axis {axis} of '{weight.name}' has size {weight.shape[axis]}."
        )
    weight.id_axis = IdAxis(axis, vocabulary)
    return weight


def exclude_from_transfer(weight: tf.Variable) -> tf.Variable:
    """Declare that a warm start must keep the initial value of `weight`, and return `weight`."""
    weight.is_transferable = False
    return weight


def get_id_axis(weight: tf.Variable) -> IdAxis | None:
    """Return what `index_by` declared for `weight`, or None if it is not indexed by IDs."""
    return getattr(weight, "id_axis", None)


def is_transferable(weight: tf.Variable) -> bool:
    """Return whether a warm start may overwrite `weight`."""
    return getattr(weight, "is_transferable", True)
