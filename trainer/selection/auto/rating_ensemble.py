"""The ensemble for the rating task: a weighted mean of the members' scores, fitted to validation ratings."""

import functools
from collections.abc import Sequence

import numpy as np
import scipy.optimize
import tensorflow as tf

from preprocessing.columns import select_rows
from preprocessing.dataset.training_data import TrainingData
from serving.scoring.scorer import Scorer
from serving.scoring.scorers.linear import LinearScorer
from serving.scoring.terms import Factors
from trainer.evaluation.evaluator import Evaluator
from trainer.evaluation.ranking import score_pairs
from trainer.selection.auto.combination import BEST_CANDIDATE_ONLY, Combination

MIN_WEIGHT = 0.05
SUM_CONSTRAINT_WEIGHT = 1e3
"""The weight of the least-squares row that makes the member weights sum to 1."""


def train_rating_ensemble(scorers: Sequence[Scorer], validation: Evaluator, users: np.ndarray) -> Combination:
    """Fit non-negative weights that minimize the squared error on the validation ratings of `users`.

    The ensemble is a single matrix factorization, so only scorers that are one can be members.
    """
    indices = np.flatnonzero([_get_factors(scorer) is not None for scorer in scorers])
    if len(indices) < 2:
        return BEST_CANDIDATE_ONLY
    ratings = validation.known_user_ratings
    rows = select_rows(ratings, np.isin(ratings["user"], users))
    predictions = [score_pairs(validation.build_ranker(scorers[index]), rows) for index in indices.tolist()]
    errors = np.stack([prediction - rows["rating"] for prediction in predictions], axis=1)
    errors = errors / (np.linalg.norm(errors) or 1)

    coefficients = np.vstack([errors, np.full(len(indices), SUM_CONSTRAINT_WEIGHT)])
    targets = np.append(np.zeros(len(errors)), SUM_CONSTRAINT_WEIGHT)
    weights, _ = scipy.optimize.nnls(coefficients, targets)
    is_kept = weights >= MIN_WEIGHT
    kept_indices = indices[is_kept].tolist()
    if len(kept_indices) == 1:
        return Combination(kept_indices)
    return Combination(kept_indices, functools.partial(_average_scorers, weights[is_kept] / weights[is_kept].sum()))


def _average_scorers(weights: np.ndarray, members: Sequence[Scorer], data: TrainingData) -> Scorer:
    user_embeddings = []
    item_embeddings = []
    for weight, member in zip(weights, members, strict=True):
        factors = _get_factors(member)
        assert factors is not None
        user_embeddings.append(float(weight) * factors.user_embeddings)
        item_embeddings.append(factors.item_embeddings)
    term = Factors(tf.concat(user_embeddings, axis=1), tf.concat(item_embeddings, axis=1))
    return LinearScorer((term,), rating_scale=members[0].rating_scale)


def _get_factors(scorer: Scorer) -> Factors | None:
    """Return the embeddings of a scorer that is a single matrix factorization, or else None."""
    match scorer:
        case LinearScorer(terms=(Factors() as factors,)):
            return factors
    return None
