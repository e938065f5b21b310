"""Ranking metrics of top-20 recommendations given by ID, from Hearsay or from a peer."""

from collections.abc import Mapping, Sequence

import numpy as np

from trainer.evaluation.metrics import Metrics, compute_ranking_metrics

CUTOFF = 20


def evaluate_recommendations(
    recommendations: Mapping[str, Sequence[str]], targets: Mapping[str, Sequence[str]]
) -> Metrics:
    """Return the mean metrics over the users of `targets`. Both arguments map a user ID to item IDs."""
    ranks = [
        recommendations[user].index(item) + 1 if item in recommendations[user] else np.inf
        for user, items in targets.items()
        for item in items
    ]
    offsets = np.cumsum([0, *map(len, targets.values())])
    per_user = compute_ranking_metrics(offsets, np.array(ranks, float), [CUTOFF])
    return {name: float(values.mean()) for name, values in per_user.items()}
