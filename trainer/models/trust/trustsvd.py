"""TrustSVD: Guo, Zhang and Yorke-Smith, AAAI 2015."""

from typing import Any

import tensorflow as tf

from configs.models.trust import TrustSvdSettings
from preprocessing.dataset.training_data import TrainingData
from preprocessing.sparse import count_pairs
from trainer.layers.graph.propagation import FixedProduct, normalize_rows
from trainer.layers.ops.vectors import compute_dots
from trainer.layers.precision import ComputePolicy
from trainer.models.base.phase import Batch
from trainer.models.trust.factorization import Factors
from trainer.models.trust.links import LinkFactorization


class TrustSvd(LinkFactorization):
    """SVD++ in which a user's trustees, like their items, are implicit feedback.

        score = mu + b_u + b_i + m_u . q_i
        m_u = p_u + |I_u|^(-1/2) sum_{j in I_u} y_j + |T_u|^(-1/2) sum_{v in T_u} w_v
        social loss = sum_uv (1 - p_u . w_v)^2 + sum_u |T_u|^s |p_u|^2

    Symbols:
        I_u, T_u: the items and the trustees of user u.
        mu, b_u, b_i: `mean_score`, `user_biases` and `item_biases`.
        p, q, y, w: `users`, `items`, `implicit_items` and `trustees`.
        s: `settings.frequency_scaling`.
    """

    settings_class = TrustSvdSettings
    uses_sigmoid = False

    def __init__(self, settings: TrustSvdSettings, data: TrainingData, seed: int, **kwargs: Any) -> None:
        super().__init__(settings, data, seed, **kwargs)
        self.users = self.create_regularized_embedding("users", "user", self.user_counts)
        self.items = self.create_regularized_embedding("items", "item", self.item_counts)
        self.user_biases = self.create_regularized_embedding("user_biases", "user", self.user_counts, dim=1)
        self.item_biases = self.create_regularized_embedding("item_biases", "item", self.item_counts, dim=1)
        self.implicit_items = self.create_regularized_embedding("had", "item", self.item_counts)
        self.trustees = self.create_regularized_embedding("trusted", "user", self.in_degrees)
        history = count_pairs(self.rows["user"], self.rows["item"], data.positives.shape)
        self._pool_items = FixedProduct(normalize_rows(history, 0.5))
        self._pool_trustees = FixedProduct(normalize_rows(data.follows, 0.5))

    def compute_factors(self, policy: ComputePolicy) -> list[Factors]:
        users = self.users.embeddings + self._pool_items(self.implicit_items.embeddings, policy)
        users += self._pool_trustees(self.trustees.embeddings, policy)
        # The mean and the biases become two more coordinates.
        user_biases, item_biases = self.user_biases.embeddings, self.item_biases.embeddings
        users = tf.concat([users, user_biases + self.mean_score, tf.ones_like(user_biases)], 1)
        items = tf.concat([self.items.embeddings, tf.ones_like(item_biases), item_biases], 1)
        return [Factors(users, items)]

    def compute_social_loss(self, batch: Batch) -> tf.Tensor:
        users = self.users.embeddings
        penalty = compute_dots(self.compute_frequency_weights(self.out_degrees), compute_dots(users, users))
        return self.compute_link_loss(self.users, self.trustees, batch) + self.settings.social_weight * penalty
