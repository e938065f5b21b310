"""The fraction of a social Poisson model's scores that comes from followed accounts, and from which ones."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import scipy.sparse

from configs.models import ModelSettings
from preprocessing.dataset.training_data import TrainingData
from serving.scoring.scorer import Scorer

TOP_ACCOUNT_COUNT = 10


@dataclasses.dataclass(frozen=True)
class FolloweeCountGroup:
    """The users who follow `min_followees` to `max_followees` accounts."""

    min_followees: int
    max_followees: int
    user_count: int
    mean_social_fraction: float


@dataclasses.dataclass(frozen=True)
class InfluentialAccount:
    """An account, and the expected number of its followers' interactions that the model attributes to it."""

    user_id: str
    follower_count: int
    attributed_interactions: float


@dataclasses.dataclass(frozen=True)
class FriendInfluenceResult:
    """The social term's contribution. `influences` has the columns follower, followee and influence."""

    social_fraction: float
    groups: Sequence[FolloweeCountGroup]
    top_accounts: Sequence[InfluentialAccount]
    influences: pa.Table


def analyze_friend_influence(settings: ModelSettings, data: TrainingData, scorer: Scorer) -> FriendInfluenceResult:
    """Decompose each user's expected interaction count, which is the sum of their scores over the catalog."""
    terms: dict[str, Any] = scorer.components.named_terms
    weights = terms["friends"].left
    interaction_counts = data.positives.sum(1)
    influence = scipy.sparse.csr_array((weights.values, weights.columns, weights.offsets), data.follows.shape)
    # The influence on a cold-start user is a constant and not a trained parameter.
    influence = influence.multiply(interaction_counts[:, None] > 0).tocsr()
    influence.eliminate_zeros()

    social_scores = influence @ interaction_counts
    total_scores = social_scores
    if "factors" in terms:
        factors = terms["factors"]
        total_scores = social_scores + factors.user_embeddings.numpy() @ factors.item_embeddings.numpy().sum(0)

    user_ids = pa.array(data.read_ids("user"))
    edges = influence.tocoo()
    return FriendInfluenceResult(
        social_fraction=float(social_scores.sum() / (total_scores[interaction_counts > 0].sum() or 1)),
        groups=_group_by_followee_count(data, social_scores, total_scores, interaction_counts),
        top_accounts=_find_top_accounts(data, user_ids, influence.sum(0) * interaction_counts),
        influences=pa.table(
            {"follower": user_ids.take(edges.row), "followee": user_ids.take(edges.col), "influence": edges.data}
        ),
    )


def _group_by_followee_count(
    data: TrainingData, social_scores: np.ndarray, total_scores: np.ndarray, interaction_counts: np.ndarray
) -> list[FolloweeCountGroup]:
    """Group users by powers of 3."""
    followee_counts = np.diff(data.follows.indptr)
    is_included = (total_scores > 0) & (interaction_counts > 0) & (followee_counts > 0)
    # The base is just below 3, so that rounding cannot move an exact power into the previous group.
    exponents = (np.log(np.maximum(followee_counts, 1)) // np.log(3 - 1e-9)).astype(int)
    groups = []
    for exponent in np.unique(exponents[is_included]).tolist():
        in_group = is_included & (exponents == exponent)
        social_fraction = float(np.mean(social_scores[in_group] / total_scores[in_group]))
        groups.append(FolloweeCountGroup(3**exponent, 3 ** (exponent + 1) - 1, int(in_group.sum()), social_fraction))
    return groups


def _find_top_accounts(data: TrainingData, user_ids: pa.Array, attributions: np.ndarray) -> list[InfluentialAccount]:
    account_count = min(TOP_ACCOUNT_COUNT, np.count_nonzero(attributions))
    follower_counts = data.follows.sum(0)
    return [
        InfluentialAccount(user_ids[user].as_py(), int(follower_counts[user]), float(attributions[user]))
        for user in np.argsort(-attributions, kind="stable")[:account_count]
    ]
