"""An ensemble of scorers: a small network orders the union of the members' best candidates."""

import dataclasses
import functools
import operator
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import scipy.sparse
import tensorflow as tf

from serving.scoring.catalog import Catalog
from serving.scoring.fold_in import AccountGroups
from serving.scoring.ops.indexing import count_valid
from serving.scoring.ops.top_k import NO_SCORE, SCORE_FLOOR, find_top_k, scatter_scores, shift_below_zero
from serving.scoring.query import Query
from serving.scoring.scorer import FollowsRestriction, ScoreComponents, Scorer
from serving.scoring.similarity import ItemSimilarity

FEATURES_PER_MEMBER = 3


class EnsembleNetwork(NamedTuple):
    """relu(x W + b) . v + x . w, with the standardization of x folded into the weights."""

    hidden_kernel: tf.Tensor
    hidden_bias: tf.Tensor
    output_kernel: tf.Tensor
    skip_kernel: tf.Tensor

    def __call__(self, features: tf.Tensor) -> tf.Tensor:
        """Return the logits [...] of `features` [..., F]."""
        inputs = tf.reshape(features, [-1, features.shape[-1]])
        hidden = tf.nn.relu(inputs @ self.hidden_kernel + self.hidden_bias)
        return tf.reshape(hidden @ self.output_kernel + inputs @ self.skip_kernel, tf.shape(features)[:-1])


class Candidates(NamedTuple):
    """The best C items of each of K members."""

    member_scores: tf.Tensor
    """[K, B, W]"""
    top_scores: tf.Tensor
    """[K, B, C] in descending order."""
    items: tf.Tensor
    """[B, K C] including repeats, and padded with -1."""


@dataclasses.dataclass(frozen=True)
class EnsembleScorer(Scorer):
    """Gives candidates the softplus of the network's logit. Other items follow below 0, in the first member's order."""

    members: tuple[Scorer, ...]
    user_activity: tf.Tensor
    """[N, 2] ln(1 + the user's number of positives), and the fraction of all positives that follow their last."""
    item_activity: tf.Tensor
    """[M, F]"""
    num_candidates: int
    """The number C of candidates from each member."""
    network: EnsembleNetwork | None = None
    """None until it has been trained on `compute_features`."""
    cold_start_users: tf.Tensor | None = None
    eligible_items: tf.Tensor | None = None

    @classmethod
    def from_members(
        cls,
        members: Sequence[Scorer],
        user_activity: tf.Tensor,
        item_activity: tf.Tensor,
        num_candidates: int,
        network: EnsembleNetwork | None = None,
    ) -> EnsembleScorer:
        """Create an ensemble with the union of the cold-start users and eligible items that its members declare."""
        return cls(
            tuple(members),
            user_activity,
            item_activity,
            num_candidates,
            network,
            cold_start_users=_merge_masks(member.cold_start_users for member in members),
            eligible_items=_merge_masks(member.eligible_items for member in members),
        )

    def score_items(self, query: Query, catalog: Catalog) -> tf.Tensor:
        candidates = self.retrieve_candidates(query, catalog)
        candidate_scores = self._score_as_candidates(query, candidates, tf.maximum(candidates.items, 0))
        other_scores = shift_below_zero(candidates.member_scores[0], candidates.top_scores[0, :, :1])
        return scatter_scores(other_scores, candidates.items, candidate_scores)

    def score_pairs(self, query: Query, items: tf.Tensor, catalog: Catalog) -> tf.Tensor:
        """Return the scores of `score_items`. An excluded item cannot be a candidate, and is scored as if it were."""
        candidates = self.retrieve_candidates(query, catalog)
        first_scores = candidates.member_scores[0]
        flags = scatter_scores(
            tf.zeros_like(first_scores), candidates.items, tf.ones_like(candidates.items, tf.float32)
        )
        is_candidate = tf.gather(flags, items, batch_dims=1) > 0
        is_candidate |= catalog.excluded.has_entries(query.clamped_user_indices, items)
        other_scores = shift_below_zero(tf.gather(first_scores, items, batch_dims=1), candidates.top_scores[0, :, :1])
        return tf.where(is_candidate, self._score_as_candidates(query, candidates, items), other_scores)

    def retrieve_candidates(self, query: Query, catalog: Catalog) -> Candidates:
        """Score all items with each member, and find each member's best items that may be recommended."""
        width = catalog.padded_width
        member_scores = tf.stack([member.score_items(query, catalog) for member in self.members])
        upper_bounds = catalog.mask_scores(tf.fill([query.batch_size, width], -NO_SCORE), query.user_indices)
        masked_scores = tf.reshape(tf.minimum(member_scores, upper_bounds), [-1, width])
        items, top_scores = find_top_k(masked_scores, self.num_candidates)
        shape = [len(self.members), -1, self.num_candidates]
        items = tf.transpose(tf.reshape(items, shape), [1, 0, 2])
        items = tf.reshape(items, [-1, len(self.members) * self.num_candidates])
        return Candidates(member_scores, tf.reshape(top_scores, shape), items)

    def compute_features(self, query: Query, candidates: Candidates, items: tf.Tensor) -> tf.Tensor:
        """Return the network's [B, L, 3 K + F + 2] inputs for `items` [B, L].

        The members' scales differ, and change in a refit, so two features are relative to the member's top scores.
        """
        top_scores = candidates.top_scores
        scores = tf.gather(candidates.member_scores, tf.tile(items[None], [len(self.members), 1, 1]), batch_dims=2)
        highest = tf.maximum(top_scores[:, :, :1], SCORE_FLOOR)
        lowest = tf.reduce_min(tf.where(top_scores > SCORE_FLOOR, top_scores, highest), 2, keepdims=True)
        normalized_scores = tf.clip_by_value((scores - lowest) / tf.maximum(highest - lowest, 1e-12), -3.0, 2.0)
        log_ranks = tf.math.log(1 + tf.cast(tf.searchsorted(-top_scores, -scores), tf.float32))
        compressed_scores = tf.asinh(tf.clip_by_value(scores, -1e3, 1e3))
        member_features = tf.transpose(tf.concat([normalized_scores, log_ranks, compressed_scores], 0), [1, 2, 0])
        user_features = tf.tile(self._compute_user_activity(query)[:, None], [1, tf.shape(items)[1], 1])
        return tf.concat([member_features, tf.gather(self.item_activity, items), user_features], 2)

    def can_personalize(self, query: Query) -> tf.Tensor:
        return functools.reduce(operator.or_, (member.can_personalize(query) for member in self.members))

    @property
    def score_matrix_count(self) -> int:
        return sum(member.score_matrix_count for member in self.members)

    @property
    def prefers_precomputation(self) -> bool:
        return True

    @property
    def feature_defaults(self) -> dict[str, tf.Tensor]:
        return {name: value for member in self.members for name, value in member.feature_defaults.items()}

    def fit_fold_in(self, positives: scipy.sparse.csr_array, groups: AccountGroups) -> EnsembleScorer:
        members = tuple(member.fit_fold_in(positives, groups) for member in self.members)
        return dataclasses.replace(self, members=members)

    @property
    def reads_history(self) -> bool:
        return any(member.reads_history for member in self.members)

    @property
    def item_similarity(self) -> ItemSimilarity | None:
        return self.members[0].item_similarity

    @property
    def components(self) -> ScoreComponents:
        social_terms = tuple(term for member in self.members for term in member.components.social_terms)
        return ScoreComponents(social_terms=social_terms)

    def apply_follows_restriction(self, restriction: FollowsRestriction) -> EnsembleScorer:
        members = tuple(member.apply_follows_restriction(restriction) for member in self.members)
        cold_start_users = _merge_masks(member.cold_start_users for member in members)
        return dataclasses.replace(self, members=members, cold_start_users=cold_start_users)

    def _score_as_candidates(self, query: Query, candidates: Candidates, items: tf.Tensor) -> tf.Tensor:
        assert self.network
        return tf.math.softplus(self.network(self.compute_features(query, candidates, items)))

    def _compute_user_activity(self, query: Query) -> tf.Tensor:
        stored_activity = tf.gather(self.user_activity, query.clamped_user_indices)
        if query.is_plain:
            return stored_activity
        assert query.positive_counts is not None
        log_item_counts = tf.math.log(1 + query.positive_counts + count_valid(query.new_items))
        idle_fractions = tf.where(query.has_new_items | query.has_follows, 0.0, stored_activity[:, 1])
        return tf.stack([log_item_counts, idle_fractions], 1)


def _merge_masks(masks: Iterable[tf.Tensor | None]) -> tf.Tensor | None:
    """Return the union of the masks that are not None, or None if all are."""
    declared = [mask for mask in masks if mask is not None]
    return tf.reduce_any(declared, 0) if declared else None
