"""Explanations of one user's score for one item. Each source fills a fixed number of slots."""

from typing import NamedTuple, Protocol

import tensorflow as tf

from serving.scoring.ops.csr_matrix import CsrMatrix
from serving.scoring.ops.indexing import select_where
from serving.scoring.similarity import ItemSimilarity
from serving.scoring.terms import Factors

HISTORY_SLOT_COUNT = 3
ACCOUNT_SLOT_COUNT = 3


class Slots(NamedTuple):
    """The outputs of the `explain` signature for one pair. An empty slot has the kind ""."""

    kinds: tf.Tensor
    subjects: tf.Tensor
    weights: tf.Tensor

    @classmethod
    def from_mask(
        cls, kinds: tf.Tensor | str, subjects: tf.Tensor | str, weights: tf.Tensor, is_filled: tf.Tensor
    ) -> Slots:
        """Create slots that are empty where `is_filled` is false."""
        return cls(tf.where(is_filled, kinds, ""), tf.where(is_filled, subjects, ""), tf.where(is_filled, weights, 0.0))


class PairContext(NamedTuple):
    """The pair to explain."""

    user: tf.Tensor
    item: tf.Tensor
    history: tf.Tensor
    """[H] the user's positives, without `item` and without those that have a low rating."""
    sample_weights: tf.Tensor
    """[H]"""
    item_ids: tf.Tensor
    """[M + 1] shifted by one, so that index -1 maps to ""."""


class ExplanationSource(Protocol):
    """A nest of tensors that gives one kind of explanation."""

    def fill_slots(self, pair: PairContext) -> Slots: ...


class HistorySource(NamedTuple):
    """The items of the user's history that support the item most."""

    similarity: ItemSimilarity
    is_rescaled: bool
    """Whether the weights are scaled to add up to the score of `factors`, or to 0 without them."""
    factors: Factors | None

    def fill_slots(self, pair: PairContext) -> Slots:
        weights = self.similarity.compute_attributions(pair.item, pair.history, pair.sample_weights)
        top_weights, items = _select_top_k(weights, pair.history, HISTORY_SLOT_COUNT)
        is_supporting = top_weights > 0
        if self.is_rescaled:
            total = tf.reduce_sum(self.factors.compute_dimension_scores(pair.user, pair.item)) if self.factors else 0.0
            top_weights = total * tf.nn.relu(top_weights) / tf.maximum(tf.reduce_sum(tf.nn.relu(weights)), 1e-12)
        return Slots.from_mask("history", tf.gather(pair.item_ids, items + 1), top_weights, is_supporting)


class AccountSource(NamedTuple):
    """The contributions of followed accounts. Without `account_ids`, only their total is reported."""

    kind: str
    influence: CsrMatrix
    """Users by accounts."""
    account_items: CsrMatrix
    """Accounts by items."""
    min_accounts: int
    """The total is reported only if this many accounts contribute to it."""
    account_ids: tf.Tensor | None
    opinions: CsrMatrix | None = None
    """Accounts by items, with indices into `opinion_labels` as values."""
    opinion_labels: tf.Tensor | None = None

    def fill_slots(self, pair: PairContext) -> Slots:
        accounts, influence = self.influence.get_row(pair.user)
        weights = influence * self.account_items.gather_column(accounts, pair.item)
        if self.account_ids is None:
            total = tf.reduce_sum(weights)[None]
            account_count = tf.reduce_sum(tf.cast(weights > 0, tf.int32))[None]
            return Slots.from_mask(f"{self.kind}s", "", total, account_count >= self.min_accounts)
        top_weights, accounts = _select_top_k(weights, accounts, ACCOUNT_SLOT_COUNT)
        accounts = tf.maximum(accounts, 0)
        subjects = tf.gather(self.account_ids, accounts)
        if self.opinions:
            opinions = tf.cast(self.opinions.gather_column(accounts, pair.item), tf.int32)
            subjects = tf.strings.join([subjects, tf.gather(self.opinion_labels, opinions)], ": ")
        return Slots.from_mask(self.kind, subjects, top_weights, top_weights > 0)


class PathSource(NamedTuple):
    """The rarest knowledge graph entity that links the item to an item of the user's history."""

    entities: tf.Tensor
    """[M, E] each item's entities, padded with -1."""
    relations: tf.Tensor
    """[M, E]"""
    rarities: tf.Tensor
    """[M, E]"""
    entity_ids: tf.Tensor
    relation_ids: tf.Tensor

    def fill_slots(self, pair: PairContext) -> Slots:
        width = self.entities.shape[1]
        item_entities = tf.gather(self.entities, pair.item)
        is_match = tf.reshape(tf.gather(self.entities, pair.history), [-1, 1]) == item_entities
        weights = tf.reshape(tf.where(is_match, tf.gather(self.rarities, pair.item), 0.0), [-1])
        weight, flat_index = _select_top_k(weights, tf.range(tf.size(weights)), 1)
        # `flat_index` addresses [H, E, E]: a history item, its entity column, and the item's entity column.
        flat_index = tf.maximum(flat_index, 0)
        source_item = tf.gather(tf.pad(pair.history, [(0, 1)]), flat_index // width**2)
        source_column = flat_index // width % width
        item_column = flat_index % width
        segments = [
            tf.gather(pair.item_ids, source_item + 1),
            " -[",
            self._gather_relation_ids(source_item[0], source_column),
            "]-> ",
            tf.gather(self.entity_ids, tf.maximum(tf.gather(item_entities, item_column), 0)),
            " <-[",
            self._gather_relation_ids(pair.item, item_column),
            "]- ",
            tf.gather(pair.item_ids, pair.item[None] + 1),
        ]
        return Slots.from_mask("path", tf.strings.join(segments), weight, weight > 0)

    def _gather_relation_ids(self, item: tf.Tensor, columns: tf.Tensor) -> tf.Tensor:
        return tf.gather(self.relation_ids, tf.gather(tf.gather(self.relations, item), columns))


class TopicSource(NamedTuple):
    """The item's topic that contributes most to the score. The first K dimensions of `factors` are the topics."""

    factors: Factors
    item_topics: tf.Tensor
    """[M, K]"""
    labels: tf.Tensor
    """[K]"""

    def fill_slots(self, pair: PairContext) -> Slots:
        topic_count = self.labels.shape[0]
        contributions = self.factors.compute_dimension_scores(pair.user, pair.item)[:topic_count]
        is_above_uniform = tf.gather(self.item_topics, pair.item) > 1.001 / topic_count
        weight, topic = tf.math.top_k(tf.where(is_above_uniform, contributions, 0.0), 1)
        return Slots.from_mask("topic", tf.gather(self.labels, topic), weight, weight > 0)


class Explainer(NamedTuple):
    """Combines the slots of several sources."""

    liked_items: CsrMatrix
    """[N, M] the positives that do not have a low rating."""
    sources: tuple[ExplanationSource, ...]
    is_additive: bool
    """Whether the weights are summands of the score. A last slot of the kind `other` then has the remainder."""

    def explain_pair(
        self, user: tf.Tensor, item: tf.Tensor, score: tf.Tensor, is_personalized: tf.Tensor, item_ids: tf.Tensor
    ) -> Slots:
        """Explain one pair, with the filled slots first.

        Args:
            user: A scalar user index, or -1.
            item: A scalar item index, or -1, which has no explanation.
            score: The pair's score.
            is_personalized: Whether the model scored the user. If not, the only explanation is `popular`.
            item_ids: [M + 1] item IDs, shifted by one.
        """
        clamped_user = tf.maximum(user, 0)
        clamped_item = tf.maximum(item, 0)
        history, sample_weights = self.liked_items.get_row(clamped_user)
        history, sample_weights = select_where(history != clamped_item, history, sample_weights)
        pair = PairContext(clamped_user, clamped_item, history, sample_weights, item_ids)
        kinds, subjects, weights = _concatenate_slots([source.fill_slots(pair) for source in self.sources])
        source_slots = Slots.from_mask(kinds, subjects, weights, (kinds != "") & (item >= 0) & is_personalized)

        remainder = (score - tf.reduce_sum(source_slots.weights))[None]
        has_remainder = (item >= 0) & (~is_personalized | self.is_additive)
        last_slot = Slots.from_mask(tf.where(is_personalized, "other", "popular"), "", remainder, has_remainder[None])
        slots = _concatenate_slots([source_slots, last_slot])
        order = tf.math.top_k(tf.cast(slots.kinds != "", tf.int32), slots.kinds.shape[0]).indices
        return Slots._make(tf.gather(field, order) for field in slots)


def _select_top_k(weights: tf.Tensor, indices: tf.Tensor, k: int) -> tuple[tf.Tensor, tf.Tensor]:
    """Return the `k` greatest `weights` and their `indices`, padded with 0 and -1."""
    top_weights, positions = tf.math.top_k(tf.pad(weights, [(0, k)], constant_values=weights.dtype.min), k)
    top_indices = tf.gather(tf.pad(indices, [(0, k)], constant_values=-1), positions)
    return tf.where(top_indices >= 0, top_weights, 0.0), top_indices


def _concatenate_slots(slots: list[Slots]) -> Slots:
    return Slots._make(tf.concat(field, 0) for field in zip(*slots, strict=True))
