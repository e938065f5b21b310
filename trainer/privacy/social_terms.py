"""Restricts a scorer, so that a user's scores reveal no single account that the user follows."""

import functools

import numpy as np
import tensorflow as tf

from preprocessing.dataset.training_data import TrainingData
from serving.scoring.fold_in import AccountGroups
from serving.scoring.scorer import Scorer
from serving.scoring.terms import Factors, Term, is_social_term
from trainer.privacy.account_groups import get_account_groups


def restrict_social_terms(scorer: Scorer, data: TrainingData, min_accounts: int | None) -> Scorer:
    """Return the scorer that is evaluated and exported. `min_accounts` is None where activity is public.

    An item gets a social term only if `min_accounts` followed accounts have it. A user without a history is
    personalized only from that many followed accounts, and factors represent those by their groups.
    """
    if min_accounts is None:
        return scorer
    return scorer.apply_follows_restriction(functools.partial(_apply_account_threshold, data, min_accounts))


def _apply_account_threshold(
    data: TrainingData, min_accounts: int, terms: tuple[Term, ...], cold_start_users: tf.Tensor
) -> tuple[tuple[Term, ...], tf.Tensor]:
    is_cold_start = cold_start_users.numpy()
    has_positives = np.diff(data.positives.indptr) > 0
    if any(map(is_social_term, terms)):
        is_usable_account = has_positives
        terms = tuple(term.require_accounts(min_accounts) if is_social_term(term) else term for term in terms)
    else:
        groups = get_account_groups(data, min_accounts)
        is_usable_account = groups.group_indices >= 0
        users = np.flatnonzero(is_cold_start & ~has_positives)
        terms = tuple(_embed_from_groups(term, users, data, groups) for term in terms)
    has_enough_follows = data.follows @ is_usable_account >= min_accounts
    return terms, tf.constant(is_cold_start & has_enough_follows)


def _embed_from_groups(term: Term, users: np.ndarray, data: TrainingData, groups: AccountGroups) -> Factors:
    """Give each of `users` the mean centroid of the groups of their followed accounts."""
    assert isinstance(term, Factors)
    embeddings = term.user_embeddings.numpy()
    accounts = np.flatnonzero(groups.group_indices >= 0)
    follows = data.follows[users][:, accounts]
    centroids = (groups.averaging @ embeddings)[groups.group_indices[accounts]]
    embeddings[users] = follows @ centroids / np.maximum(follows.sum(1), 1)[:, None]
    return term._replace(user_embeddings=tf.constant(embeddings))
