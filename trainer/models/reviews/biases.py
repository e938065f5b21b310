"""The bias baseline, which is also the base class of the rating models that are fitted by L-BFGS."""

from typing import Any

import numpy as np
import scipy.optimize
import tensorflow as tf

from configs.models.reviews import BiasesSettings
from preprocessing.columns import count_rows, select_rated_rows
from preprocessing.dataset.training_data import TrainingData
from serving.scoring.rating_scale import RatingScale, apply_soft_ceiling
from serving.scoring.scorers.linear import LinearScorer
from trainer.layers.id_embedding import index_by
from trainer.layers.ops.vectors import compute_dots
from trainer.models.base.model import SolverModel
from trainer.runtime.id_hashing import get_vocabulary

type Parameters = dict[str, tf.Tensor]
"""The float64 value of each parameter, by weight name."""


class Biases(SolverModel):
    """Predicts a global offset plus a user bias and an item bias.

        L = sum (alpha + b_u + b_i - r_ui)^2 + l_u sum b_u^2 + l_i sum b_i^2

    An iteration takes `settings.gradient_steps` steps of L-BFGS. With `settings.soft_ceiling`, predictions saturate
    smoothly at the highest rating.

    Symbols:
        r_ui: the standardized rating, so that the same settings suit any rating scale.
        alpha, b_u, b_i: the parameters "offset", "user_biases" and "item_biases".
        l_u, l_i: `settings.user_bias_regularization` and `settings.item_bias_regularization`.
    """

    settings: BiasesSettings
    settings_class = BiasesSettings
    patience = 2

    def __init__(self, settings: BiasesSettings, data: TrainingData, seed: int, **kwargs: Any) -> None:
        super().__init__(settings, data, seed, **kwargs)
        self.rows = rows = select_rated_rows(data.interactions)
        self.rating_scale = RatingScale.from_ratings(rows, data.positives.shape)._replace(
            softness=settings.soft_ceiling
        )
        self._rating_mean = float(self.rating_scale.mean)
        self._rating_stddev = float(self.rating_scale.spread)
        self.rating_counts = {kind: np.bincount(rows[kind], minlength=data.counts[kind]) for kind in ("user", "item")}
        self.parameters: dict[str, tf.Variable] = {}
        self._curvatures: list[np.ndarray] = []
        self.add_parameter("offset", np.zeros(()), count_rows(rows))
        user_curvature = self.rating_counts["user"] + settings.user_bias_regularization
        self.add_parameter("user_biases", np.zeros(data.num_users), user_curvature, "user")
        item_curvature = self.rating_counts["item"] + settings.item_bias_regularization
        self.add_parameter("item_biases", np.zeros(data.num_items), item_curvature, "item")

    def add_parameter(
        self, name: str, initial_value: np.ndarray, curvature: np.ndarray | float, kind: str | None = None
    ) -> None:
        """Add a variable that L-BFGS optimizes.

        Args:
            name: Weight name, and key in `parameters`.
            initial_value: Initial value, of any shape.
            curvature: Approximate diagonal of the Hessian, used as a preconditioner. It broadcasts to `initial_value`.
            kind: "user" or "item", if those IDs index the first axis.
        """
        self.parameters[name] = tf.Variable(initial_value, name=name, dtype=tf.float64)
        if kind:
            index_by(get_vocabulary(self.data, kind), self.parameters[name])
        self._curvatures.append(np.broadcast_to(np.maximum(curvature, 1.0), initial_value.shape).ravel())

    def compute_factors(self, parameters: Parameters) -> tuple[tf.Tensor, tf.Tensor] | None:
        """Return the [N, d] user and [M, d] item factors whose dot product is added to a prediction, if any."""
        return None

    def compute_objective(self, parameters: Parameters, *constants: tf.Tensor) -> tf.Tensor:
        """Return the scalar loss. `constants` are the arguments of `minimize_objective`."""
        settings = self.settings
        users, items, ratings = self.rows["user"], self.rows["item"], self.rows["rating"]
        user_biases, item_biases = parameters["user_biases"], parameters["item_biases"]
        predictions = parameters["offset"] + tf.gather(user_biases, users) + tf.gather(item_biases, items)
        if factors := self.compute_factors(parameters):
            predictions += compute_dots(tf.gather(factors[0], users), tf.gather(factors[1], items))
        if settings.soft_ceiling:
            ceiling = (float(ratings.max()) - self._rating_mean) / self._rating_stddev
            predictions = apply_soft_ceiling(predictions, ceiling, settings.soft_ceiling)
        targets = (ratings.astype(np.float64) - self._rating_mean) / self._rating_stddev
        return (
            sum_squares(predictions - targets)
            + settings.user_bias_regularization * sum_squares(user_biases)
            + settings.item_bias_regularization * sum_squares(item_biases)
        )

    def run_iteration(self) -> tf.Tensor:
        return self.minimize_objective() / count_rows(self.rows)

    def minimize_objective(self, *constants: tf.Tensor) -> float:
        """Update `parameters` by preconditioned L-BFGS with `constants` fixed, and return the final objective."""
        scales = np.concatenate(self._curvatures) ** -0.5

        def evaluate_scaled(point: np.ndarray) -> tuple[float, np.ndarray]:
            value, gradient = self._compute_value_and_gradient(point * scales, *constants)
            return float(value), gradient.numpy() * scales

        initial_point = np.concatenate([np.ravel(variable) for variable in self.parameters.values()]) / scales
        options = {"maxiter": self.settings.gradient_steps, "maxcor": 5, "ftol": 0, "gtol": 1e-7}
        result = scipy.optimize.minimize(evaluate_scaled, initial_point, jac=True, method="L-BFGS-B", options=options)
        for name, value in self._unpack_parameters(result.x * scales).items():
            self.parameters[name].assign(value)
        return result.fun

    @tf.function(autograph=False)
    def _compute_value_and_gradient(self, flat_values: tf.Tensor, *constants: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        with tf.GradientTape() as tape:
            tape.watch(flat_values)
            value = self.compute_objective(self._unpack_parameters(flat_values), *constants)
        return value, tape.gradient(value, flat_values)

    def _unpack_parameters(self, flat_values: tf.Tensor) -> Parameters:
        chunks = tf.split(flat_values, [len(curvature) for curvature in self._curvatures])
        return {
            name: tf.reshape(chunk, variable.shape)
            for (name, variable), chunk in zip(self.parameters.items(), chunks, strict=True)
        }

    def build_scorer(self) -> LinearScorer:
        """Append the biases to the factors as two more coordinates, and undo the standardization."""
        parameters = self.parameters
        num_users, num_items = self.data.positives.shape
        users, items = self.compute_factors(parameters) or (np.zeros((num_users, 0)), np.zeros((num_items, 0)))
        user_offsets = parameters["user_biases"] + parameters["offset"] + self._rating_mean / self._rating_stddev
        users = self._rating_stddev * np.c_[users, np.ones(num_users), user_offsets]
        items = np.c_[items, parameters["item_biases"], np.ones(num_items)]
        return LinearScorer.from_products((users, items.T), rating_scale=self.rating_scale)


def sum_squares(values: tf.Tensor) -> tf.Tensor:
    """Return the sum of the squares of all elements."""
    return 2 * tf.nn.l2_loss(values)
