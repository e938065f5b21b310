"""LDA followed by rating regression: the two-stage baseline for the joint training of HFT."""

import dataclasses
from typing import Any

import numpy as np
import tensorflow as tf

from configs.models.reviews import LdaFactorsSettings
from preprocessing.dataset.training_data import TrainingData
from serving.scoring.scorer import Topics
from serving.scoring.scorers.linear import LinearScorer
from trainer.layers.topics import build_topic_labels
from trainer.models.reviews.biases import Parameters
from trainer.models.reviews.documents import fit_topic_model
from trainer.models.reviews.latent_factor import LatentFactor


class LdaFactors(LatentFactor):
    """A latent factor model whose attributes are fixed at q_i = theta_i - 1 / K.

    Symbols:
        theta_i: the topic proportions of item i's reviews, or of a user's if `settings.topics` is "user".
        K: the number of topics, `settings.embedding_dim`.
    """

    settings: LdaFactorsSettings
    settings_class = LdaFactorsSettings
    required_tables = ("reviews",)
    embeds_new_items = True
    text_free_baseline = "latent_factor"

    def __init__(self, settings: LdaFactorsSettings, data: TrainingData, seed: int, **kwargs: Any) -> None:
        # Set first, because the base constructor calls `add_attributes`.
        self.lda = fit_topic_model(data, settings, settings.topics, settings.embedding_dim, seed)
        super().__init__(settings, data, seed, **kwargs)

    @property
    def attribute_kind(self) -> str:
        return self.settings.topics

    def add_attributes(self) -> None:
        """Add nothing, because q is fixed."""

    def get_attributes(self, parameters: Parameters) -> tf.Tensor:
        return tf.cast(self.lda.theta, tf.float64) - 1 / self.settings.embedding_dim

    def get_topic_distributions(self) -> tuple[tf.Tensor, tf.Tensor]:
        """Return the current theta [D, K] and phi [K, V]."""
        return self.lda.theta, self.lda.phi

    def build_scorer(self) -> LinearScorer:
        # With user topics, an item's text says nothing about its factors.
        has_content = (self.lda.item_corpus.lengths > 0) & (self.attribute_kind == "item")
        return dataclasses.replace(
            super().build_scorer(),
            rating_scale=self.rating_scale.add_content_items(has_content),
            eligible_items=self.find_eligible_items(has_content),
            topics=self._build_topics(),
        )

    def _build_topics(self) -> Topics:
        theta, phi = (tf.cast(values, tf.float32) for values in self.get_topic_distributions())
        words = np.array(self.data.read_ids("word"), object)[self.lda.word_indices]
        return Topics(
            item_topics=theta if self.attribute_kind == "item" else self.lda.item_corpus.infer_proportions(phi),
            topic_words=phi,
            word_indices=tf.constant(self.lda.word_indices),
            labels=tf.constant(build_topic_labels(phi.numpy(), words)),
        )
