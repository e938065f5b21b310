"""The reduction in rating error that review text gives, by the number of training reviews of an item or user."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from configs.models import ModelSettings
from serving.scoring.scorer import Scorer
from trainer.evaluation.evaluator import Evaluator
from trainer.evaluation.ranking import score_pairs

REVIEW_COUNT_BIN_EDGES = (0, 1, 2, 3, 4, 5, 7, 11, 21)


@dataclasses.dataclass(frozen=True)
class ReviewCountGroup:
    """The test errors for items or users with `min_reviews` to `max_reviews` training reviews."""

    min_reviews: int
    max_reviews: int
    rating_count: int
    model_mse: float
    baseline_mse: float
    gain: float
    gain_standard_error: float


@dataclasses.dataclass(frozen=True)
class ReviewGainResult:
    """A model against a baseline that reads no text. `grouped_by` is "item" or "user"."""

    model_name: str
    baseline_name: str
    grouped_by: str
    groups: Sequence[ReviewCountGroup]


def analyze_review_gain(
    test: Evaluator, settings: ModelSettings, scorer: Scorer, baseline_name: str, baseline_scorer: Scorer
) -> ReviewGainResult:
    """Compare the squared errors of `scorer` and `baseline_scorer` on the test ratings of known users."""
    data = test.training_data
    rows = test.known_user_ratings
    model_errors, baseline_errors = (
        (score_pairs(test.build_ranker(compared), rows) - rows["rating"]) ** 2 for compared in (scorer, baseline_scorer)
    )
    grouped_by = getattr(settings, "topics", "item")  # A topic model may pool reviews by user.
    review_counts = np.bincount(data.read_reviews()[grouped_by], minlength=data.counts[grouped_by])[rows[grouped_by]]
    bin_indices = np.digitize(review_counts, REVIEW_COUNT_BIN_EDGES)

    groups = []
    for bin_index in np.unique(bin_indices):
        in_bin = bin_indices == bin_index
        gains = baseline_errors[in_bin] - model_errors[in_bin]
        groups.append(
            ReviewCountGroup(
                min_reviews=int(review_counts[in_bin].min()),
                max_reviews=int(review_counts[in_bin].max()),
                rating_count=len(gains),
                model_mse=float(model_errors[in_bin].mean()),
                baseline_mse=float(baseline_errors[in_bin].mean()),
                gain=float(gains.mean()),
                gain_standard_error=float(gains.std() / len(gains) ** 0.5),
            )
        )
    return ReviewGainResult(settings.name, baseline_name, grouped_by, groups)
