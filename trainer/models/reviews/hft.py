"""HFT: McAuley and Leskovec, "Hidden Factors and Hidden Topics", RecSys 2013.

The authors sample a topic for each token. This implementation uses expected counts, and solves for phi in closed form.
"""

import numpy as np
import tensorflow as tf

from configs.models.reviews import HftSettings
from preprocessing.columns import count_rows
from trainer.layers.id_embedding import index_by
from trainer.layers.topics import WORD_SMOOTHING, normalize_counts
from trainer.models.reviews.biases import Parameters
from trainer.models.reviews.latent_factor import ATTRIBUTES
from trainer.models.reviews.lda_factors import LdaFactors
from trainer.runtime.id_hashing import get_vocabulary, pad_if_empty


class Hft(LdaFactors):
    """Ties an item's factors to its topic proportions, theta_i = softmax(kappa q_i), and fits both jointly.

    An iteration has three steps:

    1. Given theta and phi, compute the expected token counts n_ik of document i, and m_kw of word w, in topic k.
    2. Set phi_kw in proportion to m_kw + `WORD_SMOOTHING`.
    3. Run L-BFGS on  the latent factor objective - mu sum n_ik ln theta_ik + c D kappa^2.

    Symbols:
        phi: [K, V] word distribution of each topic.
        kappa: the learned inverse temperature of the softmax.
        D: the number of nonempty documents.
        mu, c: `settings.text_weight` and `settings.kappa_regularization`.
    """

    settings: HftSettings
    settings_class = HftSettings

    def add_attributes(self) -> None:
        """Initialize q, kappa and phi so that they reproduce the LDA solution."""
        settings = self.settings
        document_lengths = self.lda.corpus.lengths
        logits = np.log(self.lda.theta.numpy().astype(np.float64))
        logits -= logits.mean(1, keepdims=True)
        self._kappa_penalty = settings.kappa_regularization * np.count_nonzero(document_lengths)
        # With kappa q fixed at the logits, the penalties on q and on kappa are equal where kappa^4 is this ratio.
        penalty_ratio = settings.regularization * np.sum(logits**2) / (self._kappa_penalty or np.inf)
        kappa = max(penalty_ratio**0.25, 1)
        attributes = logits / kappa
        logit_curvature = settings.text_weight * document_lengths[:, None] / (2 * settings.embedding_dim)
        curvature = self.estimate_curvature(self.attribute_kind) + kappa**2 * logit_curvature
        self.add_parameter(ATTRIBUTES, attributes, curvature, self.attribute_kind)
        self.add_parameter("kappa", np.array(kappa), self._kappa_penalty + np.sum(logit_curvature * attributes**2))
        words = pad_if_empty(get_vocabulary(self.data, "word")[self.lda.word_indices])
        self.phi = index_by(words, tf.Variable(self.lda.phi, name="phi"), axis=1)

    def get_attributes(self, parameters: Parameters) -> tf.Tensor:
        return parameters[ATTRIBUTES]

    def get_topic_distributions(self) -> tuple[tf.Tensor, tf.Tensor]:
        return tf.nn.softmax(self.parameters["kappa"] * self.parameters[ATTRIBUTES]), tf.identity(self.phi)

    def compute_objective(self, parameters: Parameters, *constants: tf.Tensor) -> tf.Tensor:
        """Return the objective of step 3. The one constant is n [D, K]."""
        (topic_counts,) = constants
        kappa = parameters["kappa"]
        log_likelihood = tf.reduce_sum(topic_counts * tf.nn.log_softmax(kappa * parameters[ATTRIBUTES]))
        text_loss = self._kappa_penalty * kappa**2 - self.settings.text_weight * log_likelihood
        return super().compute_objective(parameters) + text_loss

    def run_iteration(self) -> tf.Tensor:
        """Run the three steps, and return the objective per rating from before them.

        The returned objective has the log likelihood of the words instead of that of their topic assignments.
        """
        counts = self.lda.corpus.compute_expected_counts(*self.get_topic_distributions())
        topic_counts = tf.cast(counts.document_topics, tf.float64)
        log_prior = WORD_SMOOTHING * tf.cast(tf.reduce_sum(tf.math.log(self.phi)), tf.float64)
        objective = self.compute_objective(self.parameters, tf.zeros_like(topic_counts))
        objective -= self.settings.text_weight * (counts.log_likelihood + log_prior)
        self.phi.assign(normalize_counts(counts.topic_words, WORD_SMOOTHING))
        self.minimize_objective(topic_counts)
        return objective / count_rows(self.rows)
