"""NumPy references of PMF and the trust models."""

from typing import NamedTuple

import numpy as np
from scipy.special import expit, logit

from tests.trainer.models.reference.common import get_positives, to_array


class Counts(NamedTuple):
    user_rows: np.ndarray
    item_rows: np.ndarray
    out_degrees: np.ndarray
    in_degrees: np.ndarray


def get_follows(model):
    return to_array(model.data.follows.toarray())


def get_tables(model):
    return [to_array(weight) for weight in model.weights]


def normalize_rows(matrix, power=1.0):
    return matrix / np.maximum(matrix.sum(1, keepdims=True), 1) ** power


def build_rating_matrix(model):
    """Return [N, M] ratings, with NaN where there is no training row. In the ranking task every positive is 1."""
    if not model.data.task.predicts_ratings:
        return np.where(get_positives(model) > 0, 1, np.nan)
    rows = model.data.interactions
    matrix = np.full(model.data.positives.shape, np.nan)
    matrix[rows["user"], rows["item"]] = rows["rating"]
    return matrix


def compute_counts(model):
    is_observed = ~np.isnan(build_rating_matrix(model))
    follows = get_follows(model)
    return Counts(is_observed.sum(1), is_observed.sum(0), follows.sum(1), follows.sum(0))


def compute_targets(model, uses_sigmoid):
    r = build_rating_matrix(model)
    scaled = (r - np.nanmin(r)) / ((np.nanmax(r) - np.nanmin(r)) or 1)
    return scaled if uses_sigmoid else 1 + 4 * scaled


def compute_mean_score(model, uses_sigmoid):
    if model.data.task.predicts_ratings:
        mean = np.nanmean(compute_targets(model, uses_sigmoid))
    else:
        mean = 1 / (1 + model.settings.num_zeros)
    return logit(mean) if uses_sigmoid else mean


def compute_score_errors(model, batch, scores, uses_sigmoid):
    """Return the [B] squared errors of the dense `scores` [N, M]."""
    y = expit(scores) if uses_sigmoid else scores
    u, i = batch["user"], batch["item"]
    if model.data.task.predicts_ratings:
        return (compute_targets(model, uses_sigmoid) - y)[u, i] ** 2
    return get_positives(model)[u, i] * (1 - y[u, i]) ** 2 + (y[u[:, None], batch["negatives"]] ** 2).sum(1)


def compute_factor_errors(model, batch, p, q, uses_sigmoid=True):
    """Return the [B] squared errors of the factors `p` and `q`, after adding their prior means."""
    if model.settings.centred:
        shift = compute_mean_score(model, uses_sigmoid) / 3
        prior_means = np.zeros((2, p.shape[1]))
        prior_means[:, :2] = [[1.5, shift], [shift, 1.5]]
        p, q = p + prior_means[0], q + prior_means[1]
    return compute_score_errors(model, batch, p @ q.T, uses_sigmoid)


def compute_weighted_norm(model, table, counts):
    return np.maximum(counts, 1.0) ** model.settings.frequency_scaling @ (table**2).sum(1)


def compute_regularizers(model, social_loss, table_counts):
    """Return the social loss plus the L2 penalty, per training row. `table_counts` has n for each of the weights."""
    pairs = zip(get_tables(model), table_counts, strict=True)
    penalty = model.settings.regularization * sum(
        compute_weighted_norm(model, table, counts) for table, counts in pairs
    )
    social_weight = getattr(model.settings, "social_weight", 0)
    return (social_weight * social_loss + penalty) / compute_counts(model).user_rows.sum()


def compute_link_loss(model, batch, targets, predictions):
    """Return the squared error of the sampled links, scaled up to all links."""
    follows = get_follows(model)
    u, v = batch["truster"], batch["trustee"]
    assert follows[u, v].all()
    return ((targets - predictions)[u, v] ** 2).mean() * follows.sum()


def compute_pmf_reference(model, phase_name, batch):
    p, q = get_tables(model)
    n = compute_counts(model)
    errors = compute_factor_errors(model, batch, p, q, uses_sigmoid=False)
    return errors + compute_regularizers(model, 0, (n.user_rows, n.item_rows))


def compute_sorec_reference(model, phase_name, batch):
    p, q, z = get_tables(model)
    n = compute_counts(model)
    targets = np.sqrt(n.in_degrees / np.maximum(n.out_degrees[:, None] + n.in_degrees, 1))
    social_loss = compute_link_loss(model, batch, targets, expit(p @ z.T))
    errors = compute_factor_errors(model, batch, p, q)
    return errors + compute_regularizers(model, social_loss, (n.user_rows, n.item_rows, n.in_degrees))


def compute_rste_reference(model, phase_name, batch):
    p, q = get_tables(model)
    n = compute_counts(model)
    alpha = model.settings.own_share
    m = alpha * p + (1 - alpha) * normalize_rows(get_follows(model)) @ p
    return compute_factor_errors(model, batch, m, q) + compute_regularizers(model, 0, (n.user_rows, n.item_rows))


def compute_socialmf_reference(model, phase_name, batch):
    p, q = get_tables(model)
    n = compute_counts(model)
    follows = get_follows(model)
    social_loss = ((p - normalize_rows(follows) @ p)[follows.any(1)] ** 2).sum()
    errors = compute_factor_errors(model, batch, p, q)
    return errors + compute_regularizers(model, social_loss, (n.user_rows, n.item_rows))


def compute_trustmf_reference(model, phase_name, batch):
    p, w, q, p2, w2, q2 = get_tables(model)
    n = compute_counts(model)
    follows = get_follows(model)
    social_loss = sum(compute_link_loss(model, batch, follows, expit(scores)) for scores in (p @ w.T, p2 @ w2.T))
    errors = compute_factor_errors(model, batch, p, q) + compute_factor_errors(model, batch, w2, q2)
    table_counts = n.user_rows, n.in_degrees, n.item_rows, n.out_degrees, n.user_rows, n.item_rows
    return errors + compute_regularizers(model, social_loss, table_counts)


def compute_trustsvd_reference(model, phase_name, batch):
    p, q, b_u, b_i, y, w = get_tables(model)
    n = compute_counts(model)
    follows = get_follows(model)
    m = p + normalize_rows(~np.isnan(build_rating_matrix(model)), 0.5) @ y + normalize_rows(follows, 0.5) @ w
    scores = compute_mean_score(model, uses_sigmoid=False) + b_u + b_i.T + m @ q.T
    social_loss = compute_link_loss(model, batch, follows, p @ w.T) + compute_weighted_norm(model, p, n.out_degrees)
    errors = compute_score_errors(model, batch, scores, uses_sigmoid=False)
    table_counts = n.user_rows, n.item_rows, n.user_rows, n.item_rows, n.item_rows, n.in_degrees
    return errors + compute_regularizers(model, social_loss, table_counts)
