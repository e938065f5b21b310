"""Converts a rating model's scores to ratings on the scale of the input data."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import tensorflow as tf

BIAS_SHRINKAGE = 5
BIAS_ITERATIONS = 3
POPULARITY_WEIGHT = 0.5
"""In recommendations, an item with e times the users gains this many standard deviations of the ratings."""


class RatingScale(NamedTuple):
    """The range of the ratings, and a baseline for pairs whose user or item has no training rating.

    The baseline is the mean plus the biases. Vectors are shifted by one, so that index -1 has no bias and no ratings.
    """

    is_squashed: bool
    """Whether scores are logits of the position between `low` and `high`, rather than ratings."""
    low: tf.Tensor
    high: tf.Tensor
    mean: tf.Tensor
    spread: tf.Tensor
    """The standard deviation of the ratings."""
    user_biases: tf.Tensor
    item_biases: tf.Tensor
    is_rated_user: tf.Tensor
    is_rated_item: tf.Tensor
    """[M + 1] whether an item has a rating or an embedding from its content."""
    min_popularity: tf.Tensor
    """The popularity that recommendations assume for an item without users."""
    softness: float = 0.0
    """The softness of the ceiling, in standard deviations of the ratings. 0 disables it."""

    @classmethod
    def from_ratings(
        cls, rows: Mapping[str, np.ndarray], shape: tuple[int, int], is_squashed: bool = False
    ) -> RatingScale:
        """Fit the baseline to the columns `user`, `item` and `rating` of `rows`. `shape` is (N, M)."""
        ratings = rows["rating"]
        residuals = ratings - ratings.mean()
        users = rows["user"] + 1
        items = rows["item"] + 1
        user_counts = np.bincount(users, minlength=shape[0] + 1)
        item_counts = np.bincount(items, minlength=shape[1] + 1)
        user_biases = np.zeros(len(user_counts))
        for _ in range(BIAS_ITERATIONS):
            item_biases = _compute_biases(items, residuals - user_biases[users], item_counts)
            user_biases = _compute_biases(users, residuals - item_biases[items], user_counts)
        return cls(
            is_squashed=is_squashed,
            low=tf.constant(ratings.min(), tf.float32),
            high=tf.constant(ratings.max(), tf.float32),
            mean=tf.constant(ratings.mean(), tf.float32),
            spread=tf.constant(ratings.std() or 1, tf.float32),
            user_biases=tf.constant(user_biases, tf.float32),
            item_biases=tf.constant(item_biases, tf.float32),
            is_rated_user=tf.constant(user_counts > 0),
            is_rated_item=tf.constant(item_counts > 0),
            min_popularity=tf.constant(1e-12),
        )

    def add_content_items(self, has_content: np.ndarray) -> RatingScale:
        """Use the model's scores for the items in `has_content` [M] too, each with the popularity of half a user."""
        min_popularity = 0.5 / tf.reduce_sum(tf.cast(self.is_rated_user, tf.float32))
        is_rated_item = self.is_rated_item | np.append(False, has_content)
        return self._replace(is_rated_item=is_rated_item, min_popularity=min_popularity)

    def predict_ratings(self, scores: tf.Tensor, users: tf.Tensor, items: tf.Tensor) -> tf.Tensor:
        """Return [B, L] ratings from the `scores` of `users` [B] and `items` [B, L]."""
        users = users[:, None] + 1
        items = items + 1
        is_modeled = tf.gather(self.is_rated_user, users) & tf.gather(self.is_rated_item, items)
        baseline = self.mean + tf.gather(self.user_biases, users) + tf.gather(self.item_biases, items)
        return tf.clip_by_value(tf.where(is_modeled, self._convert_scores(scores), baseline), self.low, self.high)

    def compute_ranking_scores(self, scores: tf.Tensor, popularity: tf.Tensor) -> tf.Tensor:
        """Add a `popularity` [W] term to the ratings of `scores` [B, W], since a rating is conditional on exposure."""
        log_popularity = tf.math.log(tf.maximum(popularity, self.min_popularity))
        return self._convert_scores(scores) + POPULARITY_WEIGHT * self.spread * log_popularity

    def _convert_scores(self, scores: tf.Tensor) -> tf.Tensor:
        if self.is_squashed:
            return self.low + (self.high - self.low) * tf.sigmoid(scores)
        return apply_soft_ceiling(scores, self.high, self.softness * self.spread) if self.softness else scores


def apply_soft_ceiling(scores: tf.Tensor, ceiling: tf.Tensor | float, softness: tf.Tensor | float) -> tf.Tensor:
    """Return a smooth minimum of `scores` and `ceiling`. It models ratings that are censored at the scale's maximum."""
    return ceiling - softness * tf.math.softplus((ceiling - scores) / softness)


def _compute_biases(indices: np.ndarray, residuals: np.ndarray, counts: np.ndarray) -> np.ndarray:
    return np.bincount(indices, residuals, len(counts)) / (counts + BIAS_SHRINKAGE)
