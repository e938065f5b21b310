"""The three analyses of opinion leaders in Wang et al. (2020): coverage, influence by rating, and activity."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import scipy.sparse

from configs.models.social import GoRecSettings
from preprocessing.columns import encode_pairs, select_rated_rows, select_rows
from preprocessing.dataset.training_data import TrainingData
from preprocessing.features.opinions import (
    OPINION_KINDS,
    build_opinion_triples,
    compute_rating_levels,
    is_active,
    select_leaders,
    sort_accounts_by_followers,
)
from serving.scoring.scorer import Scorer
from trainer.layers.graph.propagation import normalize_rows

COVERAGE_POINT_COUNT = 12


@dataclasses.dataclass(frozen=True)
class RatingInfluence:
    """The mean cosine similarity between a user's items and the items that a leader gave one rating."""

    rating: str
    followed_similarity: float
    unfollowed_similarity: float | None
    follow_count: int


@dataclasses.dataclass(frozen=True)
class ActivityComparison:
    """The number of rows of one kind for each account."""

    kind: str
    leader_mean: float
    leader_median: float
    other_mean: float
    other_median: float


@dataclasses.dataclass(frozen=True)
class OpinionLeadersResult:
    """Opinion leaders compared with the other active users.

    Attributes:
        leader_count: The number of leaders.
        other_user_count: The number of active users who are not leaders.
        covered_fraction: The fraction of those who follow a leader.
        opinion_counts: The number of the leaders' opinions, by kind.
        coverage: For several n, the fraction of other users who follow one of the n most-followed accounts.
        influences: One entry for each rating level, or a single entry without ratings.
        activities: One entry for each kind of feedback in the data.
    """

    leader_count: int
    other_user_count: int
    covered_fraction: float
    opinion_counts: dict[str, int]
    coverage: dict[int, float]
    influences: Sequence[RatingInfluence]
    activities: Sequence[ActivityComparison]


def analyze_opinion_leaders(settings: GoRecSettings, data: TrainingData, scorer: Scorer) -> OpinionLeadersResult | None:
    """Analyze the leaders that `settings` selects. Return None if every active user is a leader."""
    leaders = select_leaders(data, settings.num_leaders)
    is_other_user = is_active(data)
    is_other_user[leaders] = False
    other_users = np.flatnonzero(is_other_user)
    if not len(other_users):
        return None
    opinion_kinds = build_opinion_triples(data, leaders, settings.min_uses)["kind"]
    opinion_counts = np.bincount(opinion_kinds, minlength=len(OPINION_KINDS)).tolist()
    return OpinionLeadersResult(
        leader_count=len(leaders),
        other_user_count=len(other_users),
        covered_fraction=float(np.mean(data.follows[other_users][:, leaders].sum(1) > 0)),
        opinion_counts=dict(zip(OPINION_KINDS, opinion_counts, strict=True)),
        coverage=_compute_coverage(data, other_users),
        influences=_compute_influences(data, leaders, other_users),
        activities=_compare_activity(data, leaders, other_users),
    )


def _compute_coverage(data: TrainingData, other_users: np.ndarray) -> dict[int, float]:
    accounts = sort_accounts_by_followers(data)
    follows = data.follows[other_users][:, accounts].sorted_indices()
    top_followee_ranks = follows.indices[follows.indptr[:-1][np.diff(follows.indptr) > 0]]
    fractions = np.cumsum(np.bincount(top_followee_ranks, minlength=len(accounts))) / len(other_users)
    account_counts = np.unique(np.rint(np.geomspace(1, len(accounts), COVERAGE_POINT_COUNT)).astype(int))
    return {int(count): float(fractions[count - 1]) for count in account_counts}


def _compute_influences(data: TrainingData, leaders: np.ndarray, other_users: np.ndarray) -> list[RatingInfluence]:
    """Average over the (user, leader) pairs in which both have items."""
    histories = data.positives.sign()
    users = other_users[np.diff(histories.indptr)[other_users] > 0]
    user_vectors = normalize_rows(histories[users], 0.5)
    followers = data.follows[users][:, leaders].T.tocsr()
    follower_vector_sums = followers @ user_vectors

    influences = []
    for rating, leader_items in (_group_items_by_rating(data, leaders) or {"any": histories[leaders]}).items():
        has_items = np.diff(leader_items.indptr) > 0
        followed_count = int(followers[has_items].sum())
        if not followed_count:
            continue
        leader_vectors = normalize_rows(leader_items, 0.5)
        followed_sum = follower_vector_sums.multiply(leader_vectors).sum()
        unfollowed_sum = user_vectors.sum(0) @ leader_vectors.sum(0) - followed_sum
        unfollowed_count = len(users) * has_items.sum() - followed_count
        unfollowed_mean = float(unfollowed_sum / unfollowed_count) if unfollowed_count else None
        influences.append(
            RatingInfluence(rating, float(followed_sum / followed_count), unfollowed_mean, followed_count)
        )
    return influences


def _group_items_by_rating(data: TrainingData, leaders: np.ndarray) -> dict[str, scipy.sparse.csr_array]:
    """Return a [len(leaders), num_items] indicator matrix for each rating level."""
    ratings = select_rated_rows(data.interactions)
    levels = compute_rating_levels(ratings["rating"])
    matrices = {}
    for level in np.unique(levels):
        rows = select_rows(ratings, levels == level)
        entries = np.ones(len(rows["user"])), (rows["user"], rows["item"])
        matrices[f"{level:g}"] = scipy.sparse.csr_array(entries, data.positives.shape)[leaders]
    return matrices


def _compare_activity(data: TrainingData, leaders: np.ndarray, other_users: np.ndarray) -> list[ActivityComparison]:
    reviews = data.read_reviews()
    tag_authors = data.read_edges("tags")["user"]
    authors_by_kind = {
        "interactions": data.interactions["user"],
        "ratings": select_rated_rows(data.interactions)["user"],
        "reviews": np.unique(encode_pairs(reviews["user"], reviews["item"])) >> 32,  # The user of each distinct pair.
        "tags": tag_authors[tag_authors >= 0],
    }
    comparisons = []
    for kind, authors in authors_by_kind.items():
        if len(authors):
            counts = np.bincount(authors, minlength=data.num_users)
            comparisons.append(
                ActivityComparison(
                    kind,
                    leader_mean=float(counts[leaders].mean()),
                    leader_median=float(np.median(counts[leaders])),
                    other_mean=float(counts[other_users].mean()),
                    other_median=float(np.median(counts[other_users])),
                )
            )
    return comparisons
