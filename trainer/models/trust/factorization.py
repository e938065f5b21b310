"""The base class of PMF and the trust models."""

import abc
from typing import Any, ClassVar, NamedTuple

import numpy as np
import scipy.special
import tensorflow as tf

from configs.models.trust import FactorizationSettings
from preprocessing.columns import Columns, count_rows, select_rated_rows
from preprocessing.dataset.training_data import TrainingData
from serving.scoring.rating_scale import RatingScale
from serving.scoring.scorers.linear import LinearScorer
from trainer.layers.id_embedding import IdEmbedding
from trainer.layers.losses import compute_sampled_squared_loss
from trainer.layers.ops.vectors import compute_dots
from trainer.layers.precision import DEFAULT_POLICY, ComputePolicy
from trainer.layers.sampling import sample_negatives
from trainer.models.base.model import GradientModel
from trainer.models.base.phase import Batch, TrainingPhase, choose_batch_size

PRIOR_MEAN_LENGTH = 1.5
"""The main coordinate of the prior mean of users, and of items."""


class Factors(NamedTuple):
    """User and item factors whose dot product is a score."""

    users: tf.Tensor
    """[N, d]"""
    items: tf.Tensor
    """[M, d]"""


class Factorization(GradientModel):
    """Regularized matrix factorization by squared error. A subclass defines the factors and the social loss.

        L = (sum (y_ui - g(m_u . q_i))^2  +  social loss  +  lambda sum_x n_x^s |x|^2) / number of training rows

    Symbols:
        m_u, q_i: user and item factors, from `compute_factors`.
        g: the sigmoid if `uses_sigmoid`, and otherwise the identity.
        y_ui: the rating, scaled to [0, 1] if `uses_sigmoid` and otherwise to [1, 5]. In the ranking task, it is 1 for
            a positive and 0 for a sampled negative.
        x, n_x: an embedding, and the number of training rows or links of its ID.
        lambda, s: `settings.regularization` and `settings.frequency_scaling`.
    """

    settings: FactorizationSettings
    uses_sigmoid: ClassVar[bool] = True
    patience = 8

    def __init__(self, settings: FactorizationSettings, data: TrainingData, seed: int, **kwargs: Any) -> None:
        super().__init__(settings, data, seed, **kwargs)
        self._rating_scale: RatingScale | None = None
        if data.task.predicts_ratings:
            self.rows = self._prepare_rating_rows()
            mean_target: float = self.rows["target"].mean()
        else:
            self.rows = data.get_positive_rows()
            mean_target = 1 / (1 + settings.num_zeros)
        if self.uses_sigmoid:
            self.mean_score = float(scipy.special.logit(np.clip(mean_target, 0.01, 0.99)))
        else:
            self.mean_score = float(mean_target)
        self.batch_size = settings.batch_size or choose_batch_size(count_rows(self.rows))
        self.user_counts = np.bincount(self.rows["user"], minlength=data.num_users)
        self.item_counts = np.bincount(self.rows["item"], minlength=data.num_items)
        self._penalty_weights: list[np.ndarray] = []
        """lambda n^s, for each of `trainable_variables`."""

    def _prepare_rating_rows(self) -> Columns:
        """Fit the map  rating = slope * target + intercept,  and return the rated rows with their targets."""
        rows = select_rated_rows(self.data.interactions)
        ratings = rows["rating"]
        self._rating_scale = RatingScale.from_ratings(rows, self.data.positives.shape, self.uses_sigmoid)
        min_target, max_target = (0, 1) if self.uses_sigmoid else (1, 5)
        self._slope = float(np.ptp(ratings) or 1) / (max_target - min_target)
        self._intercept = float(ratings.min()) - min_target * self._slope
        return {"user": rows["user"], "item": rows["item"], "target": (ratings - self._intercept) / self._slope}

    def create_regularized_embedding(
        self, name: str, kind: str, counts: np.ndarray, dim: int | None = None
    ) -> IdEmbedding:
        """Create an embedding table and register its L2 penalty.

        Every weight of the model must come from this method, and be assigned to an attribute in the same order.

        Args:
            name: Weight name, as stored in checkpoints.
            kind: "user" or "item".
            counts: n, for each ID of `kind`.
            dim: Embedding width. The default is `settings.embedding_dim`.
        """
        self._penalty_weights.append(self.settings.regularization * self.compute_frequency_weights(counts))
        return self.create_embedding(name, kind, (dim or self.settings.embedding_dim,), self.settings.initial_scale)

    def compute_frequency_weights(self, counts: np.ndarray) -> np.ndarray:
        """Return n^s, with n at least 1."""
        return (np.maximum(counts, 1.0) ** self.settings.frequency_scaling).astype(np.float32)

    def add_prior_means(self, users: tf.Tensor, items: tf.Tensor) -> Factors:
        """Shift the factors so that regularization shrinks scores toward `mean_score`, if `settings.centred`.

        The two prior means lie mainly along different axes, so each gives the other side a coordinate for a bias.
        """
        if not self.settings.centred:
            return Factors(users, items)
        first_axis, second_axis = np.eye(2, self.settings.embedding_dim, dtype=np.float32)
        shift = self.mean_score / (2 * PRIOR_MEAN_LENGTH)
        user_mean = PRIOR_MEAN_LENGTH * first_axis + shift * second_axis
        item_mean = shift * first_axis + PRIOR_MEAN_LENGTH * second_axis
        return Factors(users + user_mean, items + item_mean)

    @abc.abstractmethod
    def compute_factors(self, policy: ComputePolicy) -> list[Factors]:
        """Return the factors of each submodel. Each is fitted to the targets, and their mean is used for scoring."""

    def compute_social_loss(self, batch: Batch) -> tf.Tensor:
        """Return a scalar estimate of the weighted loss summed over all trust links."""
        return tf.zeros([])

    def apply_activation(self, scores: tf.Tensor) -> tf.Tensor:
        """Return g(`scores`)."""
        return tf.sigmoid(scores) if self.uses_sigmoid else scores

    # Training

    def get_phases(self) -> list[TrainingPhase]:
        name = self.data.task.value
        return [
            TrainingPhase(name, self.batch_size, self.sample_examples, self.compute_batch_loss, self.sample_step_inputs)
        ]

    def sample_examples(self, rng: np.random.Generator) -> tuple[Columns, Batch]:
        examples = dict(self.rows)
        if not self.data.task.predicts_ratings:
            examples["negatives"] = sample_negatives(
                rng, examples["user"], examples["item"], self.data.num_items, self.settings.num_zeros
            )
        return examples, {}

    def sample_step_inputs(self, rng: np.random.Generator) -> Batch:
        return {}

    def compute_batch_loss(self, batch: Batch) -> tf.Tensor:
        """Return [B] losses whose mean estimates L."""
        errors = tf.add_n(
            [self._compute_squared_errors(factors, batch) for factors in self.compute_factors(self.policy)]
        )
        tables = zip(self._penalty_weights, self.trainable_variables, strict=True)
        penalty = tf.add_n([compute_dots(weights, compute_dots(table, table)) for weights, table in tables])
        return errors + (self.compute_social_loss(batch) + penalty) / count_rows(self.rows)

    def _compute_squared_errors(self, factors: Factors, batch: Batch) -> tf.Tensor:
        users = tf.gather(factors.users, batch["user"])
        if self.data.task.predicts_ratings:
            scores = compute_dots(users, tf.gather(factors.items, batch["item"]))
            return tf.square(batch["target"] - self.apply_activation(scores))
        item_indices = tf.concat([batch["item"][:, None], batch["negatives"]], 1)
        scores = compute_dots(users[:, None], tf.gather(factors.items, item_indices))
        return compute_sampled_squared_loss(self.apply_activation(scores), batch["sample_weight"])

    # Scoring

    @property
    def _rescales_scores(self) -> bool:
        """Whether scores are mapped back to ratings here. After a sigmoid, `RatingScale` does that instead."""
        return self.data.task.predicts_ratings and not self.uses_sigmoid

    def call(self, inputs: Batch) -> tf.Tensor:
        users, items = self._average_factors()
        scores = compute_dots(tf.gather(users, inputs["user"]), tf.gather(items, inputs["item"]))
        return self._slope * scores + self._intercept if self._rescales_scores else scores

    def build_scorer(self) -> LinearScorer:
        users, items = (table.numpy() for table in self._average_factors_in_graph_mode())
        if self._rescales_scores:
            users = np.c_[self._slope * users, np.full(len(users), self._intercept)]
            items = np.c_[items, np.ones(len(items))]
        return LinearScorer.from_products((users, items.T), rating_scale=self._rating_scale)

    @tf.function(autograph=False)
    def _average_factors_in_graph_mode(self) -> Factors:
        """For scoring only: an eager tape cannot differentiate a `tf.function` that contains a CSR matrix."""
        return self._average_factors()

    def _average_factors(self) -> Factors:
        users, items = zip(*self.compute_factors(DEFAULT_POLICY), strict=True)
        return Factors(tf.reduce_mean(users, 0), tf.reduce_mean(items, 0))
