"""Ranking and contrastive losses. Each returns one value for each example of a batch."""

import dataclasses
import math
from collections.abc import Callable

import tensorflow as tf
import tensorflow_recommenders as tfrs
import tf_keras as keras

from trainer.layers.ops.vectors import compute_dots
from trainer.layers.precision import DEFAULT_POLICY, ComputePolicy

NO_REDUCTION = keras.losses.Reduction.NONE


def compute_l2_penalty(*vectors: tf.Tensor) -> tf.Tensor:
    """Compute half the summed squared norms of `vectors`, each [B, d]."""
    return tf.add_n([compute_dots(vector, vector) for vector in vectors]) / 2


def compute_pairwise_loss(margins: tf.Tensor) -> tf.Tensor:
    """Compute the BPR loss softplus(-margin), where `margins` [B] are positive scores minus negative scores."""
    task = tfrs.tasks.Ranking(keras.losses.BinaryCrossentropy(from_logits=True, reduction=NO_REDUCTION))
    return task(tf.ones_like(margins)[:, None], margins[:, None], compute_metrics=False)


def compute_sampled_squared_loss(predictions: tf.Tensor, sample_weights: tf.Tensor) -> tf.Tensor:
    """Compute the squared error of one positive, with target 1, and K negatives, with target 0.

    Args:
        predictions: [B, 1 + K] for the positive and then the negatives.
        sample_weights: [B] the weight of each positive.
    """
    return sample_weights * tf.square(1 - predictions[:, 0]) + compute_dots(predictions[:, 1:], predictions[:, 1:])


@dataclasses.dataclass(frozen=True)
class NegativeSampling:
    """The skip-gram loss softplus(c - a . x) + n mean softplus(a . x' - c), for an anchor a and negatives x'."""

    count: float
    """n, the number of negatives for each positive."""
    is_centered: bool
    """If true, c = ln n, so that zero vectors predict the base rate. Otherwise c = 0."""

    @property
    def _offset(self) -> float:
        return math.log(self.count) if self.is_centered else 0.0

    def compute_positive_loss(self, dots: tf.Tensor) -> tf.Tensor:
        """Compute the first term from the dot products a . x."""
        return tf.math.softplus(self._offset - dots)

    def compute_negative_loss(
        self,
        anchors: tf.Tensor,
        negatives: tf.Tensor,
        weights: tf.Tensor | float = 1.0,
        policy: ComputePolicy = DEFAULT_POLICY,
    ) -> tf.Tensor:
        """Compute the second term for `anchors` [B, d], over shared `negatives` [K, d] with `weights` [K]."""
        dots = policy.matmul(anchors, negatives, transpose_b=True)
        return self.count * tf.reduce_mean(weights * tf.math.softplus(dots - self._offset), -1)


@tf.function  # The retrieval task needs AutoGraph, which the training step disables.
def compute_in_batch_softmax_loss(queries: tf.Tensor, keys: tf.Tensor, temperature: float) -> tf.Tensor:
    """Compute the cross-entropy of matching row b of `queries` [B, d] with row b of `keys` [K, d], where K >= B."""
    loss = keras.losses.CategoricalCrossentropy(from_logits=True, reduction=NO_REDUCTION)
    return tfrs.tasks.Retrieval(loss, temperature=temperature)(queries, keys, compute_metrics=False)


def sum_exponentials(
    queries: tf.Tensor, keys: tf.Tensor, weights: tf.Tensor, policy: ComputePolicy = DEFAULT_POLICY
) -> tf.Tensor:
    """Compute the softmax denominator sum_k weights_k exp(q . key_k) for each query q.

    `tfrs.tasks.Retrieval` needs a B x B label matrix, which is too large for big batches with shared negatives. Here
    one B x K tensor is written once and serves both gradients.

    Args:
        queries: [B, d].
        keys: [K, d]. The dot products must be bounded, because no maximum is subtracted.
        weights: [K], which get no gradient.
        policy: The precision of the products.
    """
    weights = weights[:, None]

    @tf.custom_gradient
    def compute_sums(queries: tf.Tensor, keys: tf.Tensor) -> tuple[tf.Tensor, Callable]:
        exponentials = tf.exp(tf.matmul(policy.downcast(queries), policy.downcast(keys), transpose_b=True))
        # One product gives the sums (last column) and their gradients with respect to the queries.
        moments = policy.matmul(exponentials, tf.concat([weights * keys, weights], 1))

        def compute_gradients(upstream: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            upstream = tf.convert_to_tensor(upstream)[:, None]
            query_gradients = upstream * moments[:, :-1]
            key_gradients = weights * policy.matmul(exponentials, upstream * queries, transpose_a=True)
            return query_gradients, key_gradients

        return moments[:, -1], compute_gradients

    return compute_sums(queries, keys)
