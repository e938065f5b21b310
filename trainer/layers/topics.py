"""Expectation maximization for topic models, in time linear in the nonzero word counts."""

from typing import NamedTuple

import numpy as np
import scipy.sparse
import tensorflow as tf

from trainer.layers.graph.propagation import compute_edge_dots

WORD_SMOOTHING = 0.01
"""Pseudocount of each word in each topic."""
TOPIC_SMOOTHING = 0.5
"""Pseudocount of each topic in each document."""
WORDS_PER_LABEL = 10


class ExpectedCounts(NamedTuple):
    """The result of an expectation step."""

    document_topics: tf.Tensor
    """[D, K] expected number of tokens of each document in each topic."""
    topic_words: tf.Tensor
    """[K, V] expected number of tokens of each word in each topic."""
    log_likelihood: tf.Tensor
    """Log likelihood of the corpus, as a float64 scalar."""


class Corpus:
    """D bag-of-words documents over V words, modeled with K topics.

    Symbols:
        C: [D, V] word counts.
        theta: [D, K] topic proportions of each document.
        phi: [K, V] word distribution of each topic.
    """

    def __init__(self, word_counts: scipy.sparse.csr_array) -> None:
        self.num_documents, self.num_words = word_counts.shape
        self.lengths = word_counts.sum(1)
        """[D] number of tokens in each document."""
        self._indices = tf.constant(np.stack(word_counts.tocoo(copy=False).coords, 1), tf.int32)
        self._counts = tf.constant(word_counts.data, tf.float32)

    def compute_expected_counts(self, theta: tf.Tensor, phi: tf.Tensor) -> ExpectedCounts:
        """Run one expectation step.

        With A = C / (theta phi) on the nonzero entries of C, the counts are theta * (A phi^T) and phi * (theta^T A).
        """
        theta, phi = tf.cast(theta, tf.float32), tf.cast(phi, tf.float32)
        return _compute_expected_counts(self._indices, self._counts, theta, phi)

    def fit_lda(self, num_topics: int, num_iterations: int, seed: int) -> tuple[tf.Tensor, tf.Tensor]:
        """Return the posterior modes of theta and phi under latent Dirichlet allocation."""
        theta = tf.fill([self.num_documents, num_topics], 1 / num_topics)
        phi = normalize_counts(np.random.default_rng(seed).gamma(10, size=(num_topics, self.num_words)), 0)
        for _ in range(num_iterations + 1):
            counts = self.compute_expected_counts(theta, phi)
            theta = normalize_counts(counts.document_topics, TOPIC_SMOOTHING)
            phi = normalize_counts(counts.topic_words, WORD_SMOOTHING)
        return theta, phi

    def infer_proportions(self, phi: tf.Tensor, num_iterations: int = 10) -> tf.Tensor:
        """Return theta for a fixed phi."""
        num_topics = phi.shape[0]
        theta = tf.fill([self.num_documents, num_topics], 1 / num_topics)
        for _ in range(num_iterations):
            theta = normalize_counts(self.compute_expected_counts(theta, phi).document_topics, TOPIC_SMOOTHING)
        return theta


@tf.function(autograph=False)
def _compute_expected_counts(indices: tf.Tensor, counts: tf.Tensor, theta: tf.Tensor, phi: tf.Tensor) -> ExpectedCounts:
    phi_transposed = tf.transpose(phi)
    probabilities = tf.maximum(compute_edge_dots(theta, phi_transposed, indices), 1e-30)
    ratios = {"a_indices": indices, "a_values": counts / probabilities, "a_shape": [theta.shape[0], phi.shape[1]]}
    document_sums = tf.raw_ops.SparseTensorDenseMatMul(**ratios, b=phi_transposed)
    word_sums = tf.raw_ops.SparseTensorDenseMatMul(**ratios, b=theta, adjoint_a=True)
    log_likelihood = tf.reduce_sum(tf.cast(counts * tf.math.log(probabilities), tf.float64))
    return ExpectedCounts(theta * document_sums, phi * tf.transpose(word_sums), log_likelihood)


def normalize_counts(counts: tf.Tensor, smoothing: float) -> tf.Tensor:
    """Convert `counts` to distributions over the last axis, after adding the pseudocount `smoothing`."""
    return (counts + smoothing) / tf.reduce_sum(counts + smoothing, -1, keepdims=True)


def build_topic_labels(phi: np.ndarray, words: np.ndarray) -> list[str]:
    """Label each topic with the words that contribute most to its KL divergence from the mean topic.

    Args:
        phi: [K, V] word distribution of each topic.
        words: [V] strings.
    """
    relevance = phi * np.log(phi / phi.mean(0))
    top_indices = np.argsort(-relevance, 1, kind="stable")[:, : min(WORDS_PER_LABEL, len(words))]
    return [", ".join(words[indices]) for indices in top_indices]
