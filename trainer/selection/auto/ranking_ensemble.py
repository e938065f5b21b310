"""The ensemble for the ranking task: a small network that re-ranks the union of the members' top items.

The network is trained on validation interactions, which no member has been trained on.
"""

import functools
from collections.abc import Sequence

import numpy as np
import tensorflow as tf
import tf_keras as keras

from preprocessing.columns import BEFORE_LOG, encode_pairs, select_rows
from preprocessing.dataset.training_data import TrainingData
from serving.scoring.catalog import Catalog
from serving.scoring.query import Query
from serving.scoring.scorer import Scorer
from serving.scoring.scorers.ensemble import FEATURES_PER_MEMBER, EnsembleNetwork, EnsembleScorer
from trainer.evaluation.evaluator import Evaluator
from trainer.evaluation.ranking import split_user_batches
from trainer.layers.ops.determinism import pin_summation_order
from trainer.selection.auto.combination import BEST_CANDIDATE_ONLY, Combination

HIDDEN_UNITS = 32
MIN_STEPS = 500
FINAL_EPOCHS = 20
"""Epochs of the final network, if they take more than `MIN_STEPS`."""
BATCH_SIZE = 64
LEARNING_RATE = 0.01
WEIGHT_DECAY = 1e-3
MAX_ITEMS_PER_USER = 256
MAX_USERS = 20_000
MIN_EXAMPLES = 8
MIN_RELATIVE_GAIN = 0.001
"""A member is kept if removing it raises the holdout loss by this fraction."""
RECENCY_WINDOWS = (0.02, 0.1, 0.3)
"""The most recent fractions of the interactions over which an item's popularity is counted."""


def train_ranking_ensemble(
    scorers: Sequence[Scorer], validation: Evaluator, users: np.ndarray, *, seed: int, prune: bool, candidate_count: int
) -> Combination:
    """Train the re-ranking network.

    Args:
        scorers: The candidates, best first. The first is always kept.
        validation: Provides the target items.
        users: The indices of the validation users to train on.
        seed: Seeds the initial weights and the batches.
        prune: Whether to drop the scorers that do not lower the holdout loss.
        candidate_count: The number of items that each member retrieves for a user.
    """
    untrained = build_ensemble_scorer(scorers, validation.training_data, candidate_count)
    examples = _RankingExamples(untrained, validation, users[:MAX_USERS])
    if examples.count < MIN_EXAMPLES:
        return BEST_CANDIDATE_ONLY
    members = list(range(len(scorers)))
    if prune:
        members = _prune_members(examples, members, seed)
    step_count = max(MIN_STEPS, FINAL_EPOCHS * examples.count // BATCH_SIZE)
    network = examples.train_network(members, np.arange(examples.count), seed, step_count)
    combiner = functools.partial(build_ensemble_scorer, candidate_count=candidate_count, network=network)
    return Combination(members, combiner)


def build_ensemble_scorer(
    members: Sequence[Scorer], data: TrainingData, candidate_count: int, network: EnsembleNetwork | None = None
) -> EnsembleScorer:
    """Combine `members` with the user and item activity features of `data`."""
    user_activity, item_activity = _compute_activity_features(data)
    return EnsembleScorer.from_members(members, user_activity, item_activity, candidate_count, network)


def _prune_members(examples: _RankingExamples, members: list[int], seed: int) -> list[int]:
    """Run backward elimination, weakest member first, with a quarter of the examples held out."""
    training_indices, holdout_indices = np.split(np.arange(examples.count), [3 * examples.count // 4])

    def compute_holdout_loss(subset: list[int]) -> float:
        network = examples.train_network(subset, training_indices, seed, MIN_STEPS)
        return examples.compute_loss(network, subset, holdout_indices)

    best_loss = compute_holdout_loss(members)
    for member in reversed(members[1:]):
        remaining = [other for other in members if other != member]
        loss = compute_holdout_loss(remaining)
        if loss < best_loss * (1 + MIN_RELATIVE_GAIN):
            members = remaining
            best_loss = min(best_loss, loss)
    return members


def _compute_activity_features(data: TrainingData) -> tuple[tf.Tensor, tf.Tensor]:
    """Return user features [num_users, 2] and item features [num_items, 6].

    The age of an interaction is the fraction of interactions that are later, which keeps its meaning after a refit.
    """
    rows = select_rows(data.interactions, data.is_positive)
    times = rows.get("time", np.full(len(rows["user"]), BEFORE_LOG))
    ages = 1 - np.searchsorted(np.sort(times), times, "right") / len(times)

    latest_ages = np.ones(data.num_users)
    np.minimum.at(latest_ages, rows["user"], ages)
    user_features = np.stack([np.log1p(np.diff(data.positives.indptr)), latest_ages], axis=1)

    earliest_ages = np.zeros(data.num_items)
    np.maximum.at(earliest_ages, rows["item"], ages)
    counts = [np.bincount(rows["item"][ages <= window], minlength=data.num_items) for window in (1, *RECENCY_WINDOWS)]
    item_features = np.stack([*np.log1p(counts), earliest_ages, data.is_warm], axis=1)
    return tf.constant(user_features, tf.float32), tf.constant(item_features, tf.float32)


class _RankingExamples:
    """One example for each user whose retrieved items include a target: standardized item features, and labels."""

    def __init__(self, ensemble: EnsembleScorer, validation: Evaluator, users: np.ndarray) -> None:
        ranker = validation.build_ranker(ensemble)
        batches = [
            _retrieve_features(ensemble, ranker.catalog, tf.constant(batch))
            for batch in split_user_batches(users, ranker)
        ]
        items, features = (np.concatenate(tensors)[: len(users)] for tensors in zip(*batches, strict=True))
        del batches  # They are as large as `features`.
        is_valid = items >= 0
        target_pairs = encode_pairs(*validation.targets[users].nonzero())
        retrieved_pairs = encode_pairs(np.arange(len(users))[:, None], np.maximum(items, 0))
        labels = np.isin(retrieved_pairs, target_pairs) & is_valid

        has_target = labels.any(axis=1)
        self.count = int(has_target.sum())
        self._member_count = len(ensemble.members)
        self._labels = labels[has_target]
        self._is_valid = is_valid[has_target]
        self._features = features[has_target]
        del features
        if self.count:
            self._standardize_features()

    def train_network(self, members: list[int], indices: np.ndarray, seed: int, step_count: int) -> EnsembleNetwork:
        """Train on the examples at `indices`, using only the features of `members` and the activity features."""
        columns = self._get_feature_columns(members)
        hidden = keras.layers.Dense(HIDDEN_UNITS, "relu", kernel_initializer=keras.initializers.GlorotUniform(seed))
        output = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
        skip = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
        inputs = keras.Input((None, len(columns)))
        model = keras.Model(inputs, (output(hidden(inputs)) + skip(inputs))[..., 0])
        optimizer = keras.optimizers.legacy.Adam(keras.optimizers.schedules.CosineDecay(LEARNING_RATE, step_count))

        @tf.function(autograph=False)
        def run_step(features: tf.Tensor, labels: tf.Tensor, is_valid: tf.Tensor) -> None:
            with tf.GradientTape() as tape:
                loss = _compute_listwise_loss(model(features), labels, is_valid)
                loss += WEIGHT_DECAY * (tf.nn.l2_loss(hidden.kernel) + tf.nn.l2_loss(output.kernel))
            optimizer.minimize(loss, model.trainable_variables, tape=tape)

        with pin_summation_order():
            for batch in np.random.default_rng(seed).choice(indices, (step_count, BATCH_SIZE)):
                run_step(self._features[batch].take(columns, axis=2), self._labels[batch], self._is_valid[batch])

        # Fold the standardization into the weights, so that the exported network takes raw features.
        scale = self._scale[columns, None]
        hidden_kernel = scale * hidden.kernel.numpy()
        hidden_bias = hidden.bias.numpy() - self._mean[columns] @ hidden_kernel
        weights = hidden_kernel, hidden_bias, output.kernel.numpy(), scale * skip.kernel.numpy()
        return EnsembleNetwork(*(tf.constant(weight, tf.float32) for weight in weights))

    def compute_loss(self, network: EnsembleNetwork, members: list[int], indices: np.ndarray) -> float:
        """Return the loss of `network` on the examples at `indices`."""
        columns = self._get_feature_columns(members)
        raw_features = self._features[indices].take(columns, axis=2) / np.maximum(self._scale[columns], 1e-9)
        raw_features += self._mean[columns]
        logits = network(tf.constant(raw_features, tf.float32))
        return float(_compute_listwise_loss(logits, self._labels[indices], self._is_valid[indices]))

    def _standardize_features(self) -> None:
        """Scale each feature in place to mean 0 and variance 1. A constant feature becomes 0."""
        valid_features = self._features[self._is_valid]
        self._mean = valid_features.mean(axis=0, dtype=np.float64)
        stddev = valid_features.std(axis=0, dtype=np.float64)
        self._scale = np.where(stddev > 1e-4, 1 / np.maximum(stddev, 1e-4), 0).astype(np.float32)
        self._features -= self._mean.astype(np.float32)
        self._features *= self._scale

    def _get_feature_columns(self, members: list[int]) -> np.ndarray:
        member_columns = np.arange(FEATURES_PER_MEMBER)[:, None] * self._member_count + members
        activity_columns = np.arange(FEATURES_PER_MEMBER * self._member_count, self._features.shape[2])
        return np.append(member_columns.ravel(), activity_columns)


@tf.function(autograph=False)
def _retrieve_features(ensemble: EnsembleScorer, catalog: Catalog, users: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Return each user's distinct retrieved items [B, L], padded with -1, and their features [B, L, F]."""
    query = Query.from_users(users)
    candidates = ensemble.retrieve_candidates(query, catalog)
    items = tf.sort(candidates.items, direction="DESCENDING")
    next_items = tf.pad(items[:, 1:], [(0, 0), (0, 1)], constant_values=-1)
    items = tf.where(items != next_items, items, -1)
    items = tf.math.top_k(items, min(MAX_ITEMS_PER_USER, items.shape[1])).values
    return items, ensemble.compute_features(query, candidates, tf.maximum(items, 0))


def _compute_listwise_loss(logits: tf.Tensor, labels: tf.Tensor, is_valid: tf.Tensor) -> tf.Tensor:
    """Return the softmax cross-entropy over each user's items, for inputs of shape [B, L].

    A user with n targets has a total weight of sqrt(n).
    """
    weights = tf.cast(labels, tf.float32)
    weights *= tf.math.rsqrt(tf.reduce_sum(weights, axis=1, keepdims=True))
    log_probabilities = tf.nn.log_softmax(tf.where(is_valid, logits, -1e9))
    return -tf.reduce_sum(weights * log_probabilities) / tf.reduce_sum(weights)
