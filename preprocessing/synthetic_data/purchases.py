"""Samples the shop's purchases: their users, times, items and ratings."""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from preprocessing.synthetic_data.entities import GroundTruth

PERIOD_SECONDS = 365 * 24 * 3600
COLD_START_FRACTION = 0.03
GOOD_RATING = 4


class Cause(IntEnum):
    """The effect that selected the item of a purchase."""

    POPULARITY = 0
    TOPIC = 1
    BRAND = 2
    STYLE = 3
    FRIEND = 4
    LEADER = 5


@dataclass(frozen=True)
class Purchases:
    """Arrays of shape [num_purchases], in time order. `seconds` counts from the start of the period."""

    users: np.ndarray
    items: np.ndarray
    ratings: np.ndarray
    seconds: np.ndarray
    causes: np.ndarray


def sample_purchases(
    rng: np.random.Generator,
    truth: GroundTruth,
    follows: tuple[np.ndarray, np.ndarray],
    purchases_per_user: int,
    cause_weights: np.ndarray,
    topic_rating_bonus: float,
) -> Purchases:
    """Sample independent purchases first, and then those that copy a followee.

    Args:
        rng: The random generator.
        truth: The users and items.
        follows: The follower and followee indices, sorted by follower.
        purchases_per_user: The mean number of purchases.
        cause_weights: The unnormalized probability of each `Cause`.
        topic_rating_bonus: Added to the rating of an item in the user's preferred topic.
    """
    users, seconds = _sample_events(rng, truth.user_is_leader, purchases_per_user)
    causes = rng.choice(len(Cause), len(users), p=cause_weights / cause_weights.sum())
    causes[truth.user_is_leader[users] & (causes >= Cause.FRIEND)] = Cause.POPULARITY  # Leaders never copy.
    items = _sample_independent_items(rng, truth, users, causes)
    num_items = len(truth.item_ids)
    base_ratings = rng.normal(3.2, 0.6, len(users)) + rng.normal(0, 0.3, len(truth.user_ids))[users]
    item_biases = rng.normal(0, 0.5, num_items)

    def compute_ratings() -> np.ndarray:
        matches_topic = truth.user_topic[users] == truth.item_topic[items]
        scores = base_ratings + item_biases[items] + topic_rating_bonus * matches_topic
        return np.clip(np.rint(scores), 1, 5).astype(np.int64)

    def resample_repeats(mask: np.ndarray) -> None:
        """Resample the repeats in `mask` by popularity. Small groups cause many, and one pass leaves a few."""
        is_repeat = mask.copy()
        is_repeat[np.unique(users * num_items + items, return_index=True)[1]] = False
        causes[is_repeat] = Cause.POPULARITY
        items[is_repeat] = rng.choice(num_items, is_repeat.sum(), p=truth.item_popularity)

    is_independent = causes < Cause.FRIEND
    resample_repeats(is_independent)
    followers, followees = follows
    is_leader_edge = truth.user_is_leader[followees]
    for cause, edge_mask, is_copyable in (
        (Cause.FRIEND, ~is_leader_edge, is_independent),
        (Cause.LEADER, is_leader_edge, is_independent & (compute_ratings() >= GOOD_RATING)),
    ):
        rows = np.flatnonzero(causes == cause)
        sources = _sample_followee_purchases(rng, users, rows, is_copyable, followers[edge_mask], followees[edge_mask])
        has_source = sources >= 0
        items[rows[has_source]] = items[sources[has_source]]
        causes[rows[~has_source]] = Cause.POPULARITY
    resample_repeats(~is_independent)
    return Purchases(users, items, compute_ratings(), seconds, causes)


def _sample_events(
    rng: np.random.Generator, is_leader: np.ndarray, purchases_per_user: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the user index and the second of each purchase, in time order."""
    num_users = len(is_leader)
    activity = np.where(is_leader, 5.0, rng.lognormal(0, 0.7, num_users))
    min_count = min(3, purchases_per_user)
    counts = min_count + rng.multinomial(num_users * (purchases_per_user - min_count), activity / activity.sum())
    users = np.repeat(np.arange(num_users), counts)
    # These users first buy after any typical time split, so the test split has cold-start users.
    is_cold_start = ~is_leader & (rng.random(num_users) < COLD_START_FRACTION)
    seconds = rng.integers(np.where(is_cold_start[users], int(0.92 * PERIOD_SECONDS), 0), PERIOD_SECONDS)
    order = np.argsort(seconds, kind="stable")
    return users[order], seconds[order]


def _sample_independent_items(
    rng: np.random.Generator, truth: GroundTruth, users: np.ndarray, causes: np.ndarray
) -> np.ndarray:
    """Sample an item for each purchase by popularity, within the user's preferred group if that is the cause."""
    popularity = truth.item_popularity
    items = rng.choice(len(popularity), len(users), p=popularity)
    for cause, user_groups, item_groups, weights in (
        (Cause.TOPIC, truth.user_topic, truth.item_topic, popularity),
        # Flatter weights reach items that have too few interactions to be embedded without the knowledge graph.
        (Cause.BRAND, truth.user_brand, truth.item_brand, popularity**0.3),
        (Cause.STYLE, truth.user_style, truth.item_style, popularity**0.3),
    ):
        # Inverse transform sampling, over items sorted by group. The margins guard against rounding.
        groups = user_groups[users[causes == cause]]
        order = np.argsort(item_groups, kind="stable")
        group_weights = np.bincount(item_groups, weights)
        points = group_weights.cumsum()[groups] - group_weights[groups] * rng.uniform(1e-6, 1 - 1e-6, len(groups))
        items[causes == cause] = order[np.searchsorted(weights[order].cumsum(), points)]
    return items


def _sample_followee_purchases(
    rng: np.random.Generator,
    users: np.ndarray,
    rows: np.ndarray,
    is_copyable: np.ndarray,
    followers: np.ndarray,
    followees: np.ndarray,
) -> np.ndarray:
    """For each of `rows`, sample a followee of its user, and return an earlier copyable row of theirs, or -1."""

    def sample_from_ranges(values: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        indices = rng.integers(starts, np.maximum(stops, starts + 1))
        return np.append(values, -1)[np.where(stops > starts, indices, -1)]

    buyers = users[rows]
    accounts = sample_from_ranges(
        followees, np.searchsorted(followers, buyers), np.searchsorted(followers, buyers, "right")
    )
    # Rows are in time order, so these keys sort by user and then by time.
    num_rows = len(users)
    keys = np.sort(users[is_copyable] * num_rows + np.flatnonzero(is_copyable))
    first_keys = accounts * num_rows
    return sample_from_ranges(
        keys % num_rows, np.searchsorted(keys, first_keys), np.searchsorted(keys, first_keys + rows)
    )
