"""Gamma posteriors for mean-field variational inference."""

import math
from typing import Any

import numpy as np
import tensorflow as tf

from trainer.layers.base import DataLayer
from trainer.layers.id_embedding import index_by
from trainer.runtime.id_hashing import Vocabulary


class GammaPosterior(DataLayer):
    """A table of independent Gamma(shape, rate) posteriors with a common prior.

    Args:
        name: Layer name, and the prefix of its weight names.
        vocabulary: The V IDs that index the table.
        prior: Shape and rate of the prior.
        shapes: [V] or [V, K] initial shape parameters.
        rates: Initial rate parameters, one for each shape parameter, or [K] if all rows have the same rates.
    """

    def __init__(
        self,
        name: str,
        vocabulary: Vocabulary,
        prior: tuple[float, float],
        shapes: np.ndarray,
        rates: np.ndarray,
        **kwargs: Any,
    ) -> None:
        super().__init__(name=name, **kwargs)
        self.prior_shape, self.prior_rate = prior
        self.shapes = index_by(vocabulary, tf.Variable(shapes, name=f"{name}_shapes", dtype=tf.float32))
        self.rates = tf.Variable(rates, name=f"{name}_rates", dtype=tf.float32)
        self._has_common_rates = rates.shape != shapes.shape
        if not self._has_common_rates:
            index_by(vocabulary, self.rates)

    def call(self, indices: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Look up the shapes and rates of the rows `indices` [B]. Common rates stay [K], and broadcast."""
        rates = tf.convert_to_tensor(self.rates) if self._has_common_rates else tf.gather(self.rates, indices)
        return tf.gather(self.shapes, indices), rates

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"prior": (self.prior_shape, self.prior_rate)}

    def compute_mean(self) -> tf.Tensor:
        """Return E[x] for the full table."""
        return self.shapes / self.rates

    def compute_statistics(self, shapes: tf.Tensor, rates: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Compute what coordinate ascent needs from the posteriors Gamma(`shapes`, `rates`).

        Returns:
            The geometric means exp(E[ln x]), and the sum of the KL divergences from the prior as a float64 scalar.
        """
        digammas = tf.math.digamma(shapes)
        divergences = (shapes - self.prior_shape) * digammas - tf.math.lgamma(shapes) + math.lgamma(self.prior_shape)
        divergences += self.prior_shape * tf.math.log(rates / self.prior_rate) + shapes * (self.prior_rate / rates - 1)
        return tf.exp(digammas) / rates, sum_as_float64(divergences)


def sum_as_float64(values: tf.Tensor) -> tf.Tensor:
    """Sum `values` in float64, because near convergence the ELBO changes by less than float32 can resolve."""
    return tf.reduce_sum(tf.cast(values, tf.float64))
