"""Infers the midpoint of the rating scale, below which a rating is not a positive."""

from collections import Counter

import numpy as np

from configs.errors import UserError

OUTLIER_FRACTION = 0.01
MAX_LOW_FRACTION = 0.8
"""If a larger fraction of values is below the midpoint, the column probably contains counts."""


def count_ratings(ratings: np.ndarray) -> Counter[float]:
    """Count each value except NaN. Half precision bounds the number of distinct values."""
    levels, counts = np.unique(np.clip(ratings[~np.isnan(ratings)], -6e4, 6e4).astype(np.float16), return_counts=True)
    return Counter(dict(zip(levels.tolist(), counts.tolist(), strict=True)))


def find_midpoint(rating_counts: Counter[float]) -> float | None:
    """Return the midpoint of the scale, or None without ratings.

    A scale starts at 1 or below, or at 0 if it ends at 1, even if its low ratings were filtered out. An outlier,
    such as 99 among stars, is not an end of the scale.
    """
    if not rating_counts:
        return None
    levels, counts = np.array(sorted(rating_counts.items())).T
    low, high = np.quantile(levels, [OUTLIER_FRACTION, 1 - OUTLIER_FRACTION], weights=counts, method="inverted_cdf")
    if low == high:  # A rare level is then the other end, as with a few likes among dislikes.
        low, high = levels[[0, -1]]
    return float(min(low, 1 if high > 1 else 0) + high) / 2


def infer_min_rating(rating_counts: Counter[float]) -> float | None:
    """Resolve `data.min_rating: auto`. Raises `UserError` if the values do not resemble a rating scale."""
    if (midpoint := find_midpoint(rating_counts)) is None:
        return None
    low_fraction = sum(count for level, count in rating_counts.items() if level < midpoint) / rating_counts.total()
    if low_fraction > MAX_LOW_FRACTION and len(rating_counts) > 2:
        raise UserError(
            f"{low_fraction:.0%} of the values of data.interactions.rating are below {midpoint:g}, the middle of their "
            "range, and would count as dislikes. If they are counts, set `data.interactions.weight` to that column and "
            "`data.interactions.rating: false`. Otherwise set `data.min_rating` to the lowest positive rating."
        )
    return midpoint
