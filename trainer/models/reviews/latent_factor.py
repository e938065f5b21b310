"""The latent factor model of Koren and Bell (2011), which is HFT without the review text."""

from typing import Any

import numpy as np
import tensorflow as tf

from configs.models.reviews import LatentFactorSettings
from preprocessing.columns import count_rows
from preprocessing.dataset.training_data import TrainingData
from trainer.models.reviews.biases import Biases, Parameters, sum_squares

INITIAL_STDDEV = 0.1
"""Factors are initialized randomly, because 0 is a saddle point."""
TYPICAL_SQUARED_FACTOR = 0.1
"""Assumed mean square of a factor, for the curvature estimates."""

# Weight names, as stored in checkpoints.
PREFERENCES = "tastes"
MEAN_PREFERENCE = "shared_taste"
ATTRIBUTES = "traits"


class LatentFactor(Biases):
    """Adds a product of latent factors to the biases.

        rating = alpha + b_u + b_i + (p_u + p) . q_i
        penalty = l (sum |p_u|^2 + sum |q_i|^2 + |p|^2)

    Symbols:
        p_u, q_i: preferences and attributes. If `attribute_kind` is "user", users and items exchange these roles.
        p: the mean preference, which exists only if `settings.centred`.
        l: `settings.regularization`.
    """

    settings: LatentFactorSettings
    settings_class = LatentFactorSettings

    def __init__(self, settings: LatentFactorSettings, data: TrainingData, seed: int, **kwargs: Any) -> None:
        super().__init__(settings, data, seed, **kwargs)
        self._add_random_factors(PREFERENCES, "user" if self.attribute_kind == "item" else "item")
        if settings.centred:
            curvature = TYPICAL_SQUARED_FACTOR * count_rows(self.rows)
            self.add_parameter(MEAN_PREFERENCE, np.zeros(settings.embedding_dim), curvature)
        self.add_attributes()

    @property
    def attribute_kind(self) -> str:
        """Whether "item" or "user" IDs index q."""
        return "item"

    def estimate_curvature(self, kind: str) -> np.ndarray:
        """Return the [V, 1] approximate curvature of the objective along the factors of each ID of `kind`."""
        return TYPICAL_SQUARED_FACTOR * self.rating_counts[kind][:, None] + self.settings.regularization

    def _add_random_factors(self, name: str, kind: str) -> None:
        curvature = self.estimate_curvature(kind)
        rng = np.random.default_rng(self.generate_seed())
        initial_value = rng.normal(0, INITIAL_STDDEV, (len(curvature), self.settings.embedding_dim))
        self.add_parameter(name, initial_value, curvature, kind)

    def add_attributes(self) -> None:
        """Add the parameters that determine q."""
        self._add_random_factors(ATTRIBUTES, self.attribute_kind)

    def get_attributes(self, parameters: Parameters) -> tf.Tensor:
        """Return q."""
        return parameters[ATTRIBUTES]

    def compute_factors(self, parameters: Parameters) -> tuple[tf.Tensor, tf.Tensor]:
        preferences = parameters[PREFERENCES] + parameters.get(MEAN_PREFERENCE, 0.0)
        attributes = self.get_attributes(parameters)
        return (preferences, attributes) if self.attribute_kind == "item" else (attributes, preferences)

    def compute_objective(self, parameters: Parameters, *constants: tf.Tensor) -> tf.Tensor:
        names = [name for name in (PREFERENCES, MEAN_PREFERENCE, ATTRIBUTES) if name in parameters]
        penalty = tf.add_n([sum_squares(parameters[name]) for name in names])
        return super().compute_objective(parameters) + self.settings.regularization * penalty
