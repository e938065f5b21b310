"""Opinion leaders, and their opinions as (leader, opinion, item) triples.

Both are computed from `TrainingData`, so follows, tags and reviews of later splits do not affect them.
"""

import math

import numpy as np

from preprocessing.columns import (
    Columns,
    concatenate_rows,
    count_rows,
    is_positive,
    mark_run_starts,
    select_rated_rows,
    select_rows,
)
from preprocessing.dataset.documents import Documents, is_stop_word
from preprocessing.dataset.training_data import TrainingData

OPINION_KINDS = ("interaction", "rating", "tag", "word")
MAX_RATING_LEVELS = 10


def sort_accounts_by_followers(data: TrainingData) -> np.ndarray:
    """Return the indices of the users who have followers, in descending order of follower count."""
    follower_counts = data.follows.sum(0)
    return np.argsort(-follower_counts, kind="stable")[: np.count_nonzero(follower_counts)]


def is_active(data: TrainingData) -> np.ndarray:
    """Return a [num_users] mask of the users who have an interaction, a follower or a followee."""
    interaction_counts = np.bincount(data.interactions["user"], minlength=data.num_users)
    return interaction_counts + data.follows.sum(0) + data.follows.sum(1) > 0


def select_leaders(data: TrainingData, count: int | None) -> np.ndarray:
    """Return the sorted user indices of the `leaders` table or, without one, of the `count` most followed users.

    For n active users, `count` defaults to min(n / 10, 5 sqrt(n)).
    """
    if "leaders" in data.tables:
        return data.read_leaders()
    num_active = is_active(data).sum()
    count = count or math.ceil(min(num_active / 10, 5 * math.sqrt(num_active)))
    return np.sort(sort_accounts_by_followers(data)[:count])


def compute_rating_levels(ratings: np.ndarray) -> np.ndarray:
    """Quantize ratings that have more than `MAX_RATING_LEVELS` distinct values to the minimum of their quantile bin."""
    if len(np.unique(ratings)) <= MAX_RATING_LEVELS:
        return ratings
    lower_bounds = np.quantile(ratings, np.arange(MAX_RATING_LEVELS) / MAX_RATING_LEVELS, method="lower")
    return lower_bounds[np.searchsorted(lower_bounds, ratings, "right") - 1]


def build_opinion_triples(data: TrainingData, leaders: np.ndarray, min_uses: int) -> Columns:
    """Build the leaders' distinct opinions from their unrated interactions, ratings, tags and review words.

    Args:
        data: The source of the interactions, tags and reviews.
        leaders: Sorted user indices.
        min_uses: The minimum number of triples for a tag or a word.

    Returns:
        Columns sorted by `leader` (an index into `leaders`), `opinion` (a zero-based index that is unique across kinds)
        and `item`. `kind` indexes `OPINION_KINDS`, and `value` is the rating level, tag index or word index.
    """
    is_unrated = np.isnan(data.interactions.get("rating", np.nan))
    unrated = select_rows(data.interactions, is_unrated & is_positive(data.interactions, None))
    rated = select_rated_rows(data.interactions)
    tags = data.read_edges("tags")
    words = _read_review_words(data, leaders)
    sources = (  # In the order of OPINION_KINDS.
        (unrated, np.zeros(count_rows(unrated)), 1),
        (rated, compute_rating_levels(rated["rating"]), 1),
        (tags, tags["tag"], min_uses),
        (words, words["word"], min_uses),
    )
    triples_by_kind = []
    num_opinions = 0
    for kind, (rows, values, min_count) in enumerate(sources):
        triples = {"leader": rows["user"], "opinion": values, "item": rows["item"]}
        triples = _sort_triples(select_rows(triples, np.isin(rows["user"], leaders)))
        triples = select_rows(triples, mark_run_starts(*triples.values()))
        _, value_indices, counts = np.unique(triples["opinion"], return_inverse=True, return_counts=True)
        is_frequent = counts >= min_count
        triples["value"] = triples["opinion"]
        triples["opinion"] = num_opinions + np.cumsum(is_frequent)[value_indices] - 1
        triples["kind"] = np.full(count_rows(triples), kind)
        triples_by_kind.append(select_rows(triples, is_frequent[value_indices]))
        num_opinions += int(is_frequent.sum())
    triples = _sort_triples(concatenate_rows(triples_by_kind))
    triples["leader"] = np.searchsorted(leaders, triples["leader"])
    return {name: column if name == "value" else column.astype(np.int32) for name, column in triples.items()}


def _read_review_words(data: TrainingData, leaders: np.ndarray) -> Columns:
    """Read one (user, item, word) row per word of the leaders' reviews, except stop words."""
    reviews = data.read_reviews()
    reviews = select_rows(reviews, np.isin(reviews["user"], leaders))
    documents = Documents.unpack(reviews.pop("words"))
    rows = {field: column.repeat(documents.lengths) for field, column in reviews.items()} | {"word": documents.words}
    return select_rows(rows, ~is_stop_word(data.read_ids("word"))[documents.words])


def _sort_triples(triples: Columns) -> Columns:
    return select_rows(triples, np.lexsort([triples["item"], triples["opinion"], triples["leader"]]))
