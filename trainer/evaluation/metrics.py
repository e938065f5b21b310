"""Ranking, rating and click metrics, as NumPy functions."""

from collections.abc import Iterable

import numpy as np

Metrics = dict[str, float]

Z_95 = 1.96
"""The 97.5th percentile of the standard normal distribution."""


def compute_ranking_metrics(offsets: np.ndarray, ranks: np.ndarray, cutoffs: Iterable[int]) -> dict[str, np.ndarray]:
    """Compute the top-k metrics of each user.

    Args:
        offsets: [U + 1] CSR offsets. User `u` has the ranks `ranks[offsets[u]:offsets[u + 1]]`, at least one.
        ranks: 1-based rank of each target item. A rank beyond every cutoff may be infinity.
        cutoffs: The values of k.

    Returns:
        [U] values for each metric and cutoff, under keys such as `ndcg@20`.
    """
    target_counts = np.diff(offsets)
    users = np.repeat(np.arange(len(target_counts)), target_counts)
    ranks = ranks[np.lexsort([ranks, users])]
    ideal_ranks = np.arange(len(ranks)) - offsets[users] + 1

    def sum_per_user(values: np.ndarray) -> np.ndarray:
        return np.bincount(users, values, len(target_counts))

    metrics: dict[str, np.ndarray] = {}
    for k in cutoffs:
        is_hit = ranks <= k
        hits = sum_per_user(is_hit)
        dcg = sum_per_user(is_hit / np.log2(ranks + 1))
        ideal_dcg = sum_per_user((ideal_ranks <= k) / np.log2(ideal_ranks + 1))
        metrics |= {
            f"recall@{k}": hits / target_counts,
            f"precision@{k}": hits / k,
            f"f1@{k}": 2 * hits / (target_counts + k),
            f"ndcg@{k}": dcg / ideal_dcg,
            f"map@{k}": sum_per_user(is_hit * ideal_ranks / ranks) / np.minimum(target_counts, k),
            f"hit_rate@{k}": (hits > 0).astype(np.float64),
            f"mrr@{k}": (is_hit / ranks)[offsets[:-1]],
        }
    return metrics


def compute_full_ranking_metrics(offsets: np.ndarray, ranks: np.ndarray) -> dict[str, np.ndarray]:
    """Compute the MRR and the normalized cumulative reciprocal rank (NCRR) of each user.

    The arguments are those of `compute_ranking_metrics`, but every rank must be exact.
    """
    target_counts = np.diff(offsets)
    harmonic_numbers = np.cumsum(1 / np.arange(1, target_counts.max() + 1))
    return {
        "mrr": np.maximum.reduceat(1 / ranks, offsets[:-1]),
        "ncrr": np.add.reduceat(1 / ranks, offsets[:-1]) / harmonic_numbers[target_counts - 1],
    }


def compute_coverage(top_k_items: np.ndarray, num_items: int) -> float:
    """Return the fraction of the catalog that occurs in `top_k_items`, where -1 is padding."""
    return len(np.unique(top_k_items[top_k_items >= 0])) / num_items


def compute_rating_metrics(predictions: np.ndarray | float, ratings: np.ndarray) -> Metrics:
    """Compute the MSE, RMSE, MAE and R² of `predictions`, and count the ratings."""
    if not len(ratings):
        return {"ratings": 0}
    errors = predictions - ratings.astype(np.float64)
    mse = float(np.mean(errors**2))
    variance = float(ratings.var()) or 1.0
    return {
        "mse": mse,
        "rmse": mse**0.5,
        "mae": float(np.abs(errors).mean()),
        "r2": 1 - mse / variance,
        "ratings": len(ratings),
    }


def compute_click_metrics(scores: np.ndarray, is_click: np.ndarray, are_probabilities: bool) -> Metrics:
    """Compute the AUC over all impressions, counting a tie as half correct.

    Args:
        scores: [R] score of each impression.
        is_click: [R] boolean labels.
        are_probabilities: Whether to add accuracy and F1 at a threshold of 0.5.

    Returns:
        The metrics, or an empty dict if all labels are equal.
    """
    if is_click.all() or not is_click.any():
        return {}
    dense_ranks = np.unique(scores, return_inverse=True)[1]
    clicks = np.bincount(dense_ranks, is_click)
    non_clicks = np.bincount(dense_ranks, ~is_click)
    auc = clicks @ (non_clicks.cumsum() - non_clicks / 2) / (clicks.sum() * non_clicks.sum())
    metrics = {"auc": float(auc), "impressions": len(scores)}
    if are_probabilities:
        predictions = scores >= 0.5
        metrics["accuracy"] = float((predictions == is_click).mean())
        metrics["f1"] = float(2 * (predictions & is_click).sum() / (predictions.sum() + is_click.sum()))
    return metrics


def compute_mean_and_margin(values: np.ndarray) -> tuple[float, float]:
    """Return the mean of `values` and the half-width of its 95% confidence interval."""
    return float(values.mean()), float(Z_95 * values.std() / max(len(values) - 1, 1) ** 0.5)
