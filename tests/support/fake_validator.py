"""A validator with predetermined scores, for tests of early stopping and resumption."""

from serving.scoring.scorer import Scorer
from trainer.training.trainer import Validator


def make_fake_validator(*scores: float) -> Validator:
    """Return a validator that returns `scores` in order, and then interrupts the fit with `KeyboardInterrupt`."""
    remaining_scores = list(scores)

    def pop_score(scorer: Scorer) -> float:
        if not remaining_scores:
            raise KeyboardInterrupt
        return remaining_scores.pop(0)

    return Validator("ndcg@20", pop_score)
