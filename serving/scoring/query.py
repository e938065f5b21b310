"""The input of a scorer: a batch of users, with the history, follows and features that their requests supply."""

from collections.abc import Mapping
from typing import NamedTuple

import tensorflow as tf

from serving.scoring.ops.csr_matrix import CsrMatrix
from serving.scoring.ops.indexing import count_valid, gather_flags, mask_duplicates


class Query(NamedTuple):
    """A batch of B queries. Index -1 is an unknown ID or an empty slot, and may appear at any position.

    A plain query has only `user_indices` and `features`. Its other fields are None, which is static under tracing, so
    a graph for plain queries has no ops for request inputs. A request query has every field.
    """

    user_indices: tf.Tensor
    """[B]"""
    features: dict[str, tf.Tensor]
    """[B, ...] named features. Evaluation and the signatures other than `recommend` supply none."""
    history: tf.Tensor | None = None
    """[B, L] the request's `recent_items` in request order, oldest first, including repeats."""
    new_items: tf.Tensor | None = None
    """[B, L] `history` without the user's training positives, and with only the last occurrence of each item."""
    followed_groups: tf.Tensor | None = None
    """[B, F] the account group of each distinct followed account. All -1 for a known user."""
    is_known: tf.Tensor | None = None
    """[B] whether the model can score the user without the request's inputs."""
    positive_counts: tf.Tensor | None = None
    """[B] the float32 number of the user's training positives."""

    @classmethod
    def from_users(cls, user_indices: tf.Tensor, features: Mapping[str, tf.Tensor] | None = None) -> Query:
        """Create a plain query."""
        return cls(user_indices, dict(features or {}))

    @classmethod
    def from_items(cls, items: tf.Tensor) -> Query:
        """Create a request query of unknown users, each with one of `items` [B] as their history."""
        unknown = tf.fill(tf.shape(items), -1)
        return cls(
            user_indices=unknown,
            features={},
            history=items[:, None],
            new_items=items[:, None],
            followed_groups=unknown[:, None],
            is_known=unknown >= 0,
            positive_counts=tf.zeros_like(items, tf.float32),
        )

    @classmethod
    def from_request(
        cls,
        user_indices: tf.Tensor,
        history: tf.Tensor,
        follows: tf.Tensor,
        features: Mapping[str, tf.Tensor],
        *,
        positives: CsrMatrix,
        is_known: tf.Tensor,
        group_indices: tf.Tensor,
        min_follows: int,
    ) -> Query:
        """Create a request query. Followed accounts are replaced by their groups, so no scorer can reveal one.

        Args:
            user_indices: [B] users.
            history: [B, L] items, oldest first.
            follows: [B, F] the user indices of followed accounts.
            features: [B, ...] named features.
            positives: [N, M] training positives.
            is_known: [N] whether the model can score each user without a request's inputs.
            group_indices: [N] the group that represents each account, or -1.
            min_follows: The number of distinct accounts with a group below which `follows` is ignored.
        """
        clamped_indices = tf.maximum(user_indices, 0)
        is_known = gather_flags(is_known, user_indices)
        is_positive = positives.has_entries(clamped_indices, history) & (user_indices >= 0)[:, None]
        positive_counts = tf.cast(positives.count_entries(clamped_indices), tf.float32)
        accounts = mask_duplicates(tf.where(is_known[:, None], -1, follows))
        groups = tf.where(accounts >= 0, tf.gather(group_indices, tf.maximum(accounts, 0)), -1)
        return cls(
            user_indices=user_indices,
            features=dict(features),
            history=history,
            new_items=mask_duplicates(tf.where(is_positive, -1, history)),
            followed_groups=tf.where(count_valid(groups)[:, None] >= min_follows, groups, -1),
            is_known=is_known,
            positive_counts=tf.where(user_indices >= 0, positive_counts, 0.0),
        )

    @property
    def is_plain(self) -> bool:
        return self.history is None

    @property
    def batch_size(self) -> tf.Tensor:
        return tf.size(self.user_indices)

    @property
    def clamped_user_indices(self) -> tf.Tensor:
        """[B] `user_indices` with 0 instead of -1, for gathering."""
        return tf.maximum(self.user_indices, 0)

    @property
    def known_user_indices(self) -> tf.Tensor:
        """[B] `user_indices` of a request query, with -1 for a user who is not known."""
        return tf.where(self.is_known, self.user_indices, -1)

    @property
    def has_new_items(self) -> tf.Tensor:
        return count_valid(self.new_items) > 0

    @property
    def has_follows(self) -> tf.Tensor:
        return count_valid(self.followed_groups) > 0
