"""TrustMF: Yang, Lei, Liu and Liu, IJCAI 2013."""

from typing import Any

import tensorflow as tf

from configs.models.trust import TrustMfSettings
from preprocessing.dataset.training_data import TrainingData
from trainer.layers.precision import ComputePolicy
from trainer.models.base.phase import Batch
from trainer.models.trust.factorization import Factors
from trainer.models.trust.links import LinkFactorization


class TrustMf(LinkFactorization):
    """Averages the factors of a truster model and a trustee model, which have no parameter in common.

        truster model  ratings by p_u . q_i,    links by sigmoid(p_u . w_v)
        trustee model  ratings by w'_u . q'_i,  links by sigmoid(p'_u . w'_v)
        score = (p_u + w'_u) . (q_i + q'_i) / 4

    Symbols:
        p, w, q: `trusters_p`, `trusters_w` and `trusters_q`.
        p', w', q': `trustees_p`, `trustees_w` and `trustees_q`.
    """

    settings_class = TrustMfSettings

    def __init__(self, settings: TrustMfSettings, data: TrainingData, seed: int, **kwargs: Any) -> None:
        super().__init__(settings, data, seed, **kwargs)
        self.trusters_p = self.create_regularized_embedding("trusters_p", "user", self.user_counts)
        self.trusters_w = self.create_regularized_embedding("trusters_w", "user", self.in_degrees)
        self.trusters_q = self.create_regularized_embedding("trusters_q", "item", self.item_counts)
        self.trustees_p = self.create_regularized_embedding("trustees_p", "user", self.out_degrees)
        self.trustees_w = self.create_regularized_embedding("trustees_w", "user", self.user_counts)
        self.trustees_q = self.create_regularized_embedding("trustees_q", "item", self.item_counts)
        # The score multiplies one model's users by the other's items. Equal initial values align their latent axes.
        self.trustees_w.embeddings.assign(self.trusters_p.embeddings)
        self.trustees_q.embeddings.assign(self.trusters_q.embeddings)

    def compute_factors(self, policy: ComputePolicy) -> list[Factors]:
        return [
            self.add_prior_means(self.trusters_p.embeddings, self.trusters_q.embeddings),
            self.add_prior_means(self.trustees_w.embeddings, self.trustees_q.embeddings),
        ]

    def compute_social_loss(self, batch: Batch) -> tf.Tensor:
        truster_loss = self.compute_link_loss(self.trusters_p, self.trusters_w, batch)
        trustee_loss = self.compute_link_loss(self.trustees_p, self.trustees_w, batch)
        return truster_loss + trustee_loss
