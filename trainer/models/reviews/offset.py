"""The constant baseline for rating prediction."""

import numpy as np
import tensorflow as tf

from configs.models.reviews import OffsetSettings
from preprocessing.columns import select_rated_rows
from serving.scoring.rating_scale import RatingScale
from serving.scoring.scorers.linear import LinearScorer
from trainer.models.base.model import Model


class Offset(Model):
    """Predicts the mean training rating for every user and item."""

    settings_class = OffsetSettings

    def build_scorer(self) -> LinearScorer:
        num_users, num_items = self.data.positives.shape
        scale = RatingScale.from_ratings(select_rated_rows(self.data.interactions), (num_users, num_items))
        scale = scale._replace(user_biases=tf.zeros(num_users + 1), item_biases=tf.zeros(num_items + 1))
        factors = np.full((num_users, 1), scale.mean), np.ones((1, num_items))
        return LinearScorer.from_products(factors, rating_scale=scale)
