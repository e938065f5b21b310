"""NumPy references of GoRec and the Poisson models."""

import numpy as np
from scipy.special import digamma, expit, gammaln

from tests.trainer.models.reference.common import (
    clip_to_unit_ball,
    compute_ranking_loss,
    get_positives,
    softplus,
    to_array,
)
from tests.trainer.models.reference.trust import get_follows, normalize_rows

ACTIVATIONS = {"linear": lambda x: x, "tanh": np.tanh, "relu": lambda x: np.maximum(x, 0)}
NEGLIGIBLE_SHAPE = 1e-300
"""The Gamma shape of a variable that the model lacks. Its mean and geometric mean are effectively 0."""


def compute_elicitation_loss(model, batch):
    settings = model.settings
    layer = model.elicitation
    d = settings.embedding_dim
    leaders, items = to_array(layer.leaders), to_array(layer.items)
    opinions = clip_to_unit_ball(to_array(layer.translation.relations))

    def project_entity(entity, opinion):
        matrix = np.eye(d)
        if settings.translation == "transd":
            matrix += np.outer(to_array(layer.translation.projections)[opinion], entity[d:])
        return matrix @ clip_to_unit_ball(entity[:d])

    def score_triple(k, o, i):
        return -((project_entity(leaders[k], o) + opinions[o] - project_entity(items[i], o)) ** 2).sum()

    triples = zip(*(batch["triples"][column] for column in ("leader", "opinion", "item", "negative")), strict=True)
    hinges = [max(0, settings.margin + score_triple(k, o, j) - score_triple(k, o, i)) for k, o, i, j in triples]
    preferences = clip_to_unit_ball(leaders[:, :d]) @ clip_to_unit_ball(items[:, :d]).T
    k, i, j = (batch["pairs"][column] for column in ("leader", "item", "negative"))
    return np.mean(hinges) + settings.preference_weight * softplus(preferences[k, j] - preferences[k, i]).mean()


def compute_leader_inputs(model, e_u):
    """Return n_u and o_i."""
    d = model.settings.embedding_dim
    followed = get_follows(model)[:, model.leaders]
    leaders = clip_to_unit_ball(to_array(model.elicitation.leaders)[:, :d])
    o_i = np.zeros(model.decoder.shape)
    o_i[model.elicitation.item_indices] = clip_to_unit_ball(to_array(model.elicitation.items)[:, :d])
    if not model.settings.attention:
        return normalize_rows(followed) @ leaders, o_i
    w, b, z = map(to_array, (model.attention.kernel, model.attention.bias, model.attention.query))
    pairs = np.concatenate(np.broadcast_arrays(e_u[:, None], leaders[None]), 2)
    exponentials = followed * np.exp(np.maximum(pairs @ w + b, 0) @ z)
    return exponentials / np.maximum(exponentials.sum(1, keepdims=True), 1e-30) @ leaders, o_i


def encode_gorec_users(model):
    """Return x_u after the last layer."""
    settings = model.settings
    f = ACTIVATIONS[settings.activation]
    r = (get_positives(model) > 0).astype(float)
    x_u = to_array(model.users) * r.any(1, keepdims=True)
    x_i = to_array(model.items if settings.num_layers else model.decoder)
    if settings.use_leaders:
        n_u, o_i = compute_leader_inputs(model, x_u)
        x_u, x_i = np.hstack([n_u, x_u]), np.hstack([o_i, x_i])
    r /= np.sqrt(np.maximum(np.outer(r.sum(1), r.sum(0)), 1))
    for depth, layer in enumerate(model.user_layers):
        if depth:
            x_u, x_i = settings.self_weight * x_u + r @ x_i, settings.self_weight * x_i + r.T @ x_u
        x_u = f(x_u @ to_array(layer.kernel))
        if depth < settings.num_layers:
            x_i = f(x_i @ to_array(model.item_layers[depth].kernel))
    return x_u


def compute_gorec_reference(model, phase_name, batch):
    settings = model.settings
    x_u = encode_gorec_users(model)
    e_u, v = to_array(model.users), to_array(model.decoder)
    if settings.loss == "squared":
        y = expit(x_u @ v.T + to_array(model.biases).T)
        u, i = batch["user"], batch["item"]
        loss = get_positives(model)[u, i] * (1 - y[u, i]) ** 2 + (y[u[:, None], batch["negatives"]] ** 2).sum(1)
        loss += settings.regularization * ((e_u[u] ** 2).sum(1) + (v[i] ** 2).sum(1)) / 2
    else:
        loss = compute_ranking_loss(model, batch, (x_u, v), (e_u, v))
    if settings.use_leaders:
        loss += settings.elicitation_weight * compute_elicitation_loss(model, batch)
    return loss


def get_posteriors(model):
    """Return the shapes and rates of theta, beta and tau, with tau as a dense [N, N] matrix."""
    n, m = model.data.positives.shape
    theta, beta, tau = ([np.full(shape, NEGLIGIBLE_SHAPE), np.ones(shape[1])] for shape in ((n, 1), (m, 1), (n, n)))
    if model.has_factors:
        theta, beta = (
            [to_array(layer.shapes), to_array(layer.rates)] for layer in (model.preferences, model.attributes)
        )
    if model.has_influence:
        is_linked = model.links.toarray() > 0
        tau[1] = np.ones((n, n))
        tau[0][is_linked], tau[1][is_linked] = model.influence.shapes, model.influence.rates
    return theta, beta, tau


def compute_allocation_terms(model, theta, beta, tau):
    """Return the terms of Z, [N, M, K] for the factors and [N, M, N] for the followees, and Z [N, M] itself."""
    g_theta, g_beta, g_tau = (np.exp(digamma(shapes)) / rates for shapes, rates in (theta, beta, tau))
    factor_terms = g_theta[:, None] * g_beta[None]
    social_terms = g_tau[:, None] * get_positives(model).T[None]
    return factor_terms, social_terms, factor_terms.sum(2) + social_terms.sum(2) + (0 if model.has_factors else 1e-10)


def compute_spf_reference(model):
    """Return `model.weights` after one iteration of batch inference."""
    settings = model.settings
    theta, beta, tau = get_posteriors(model)
    r = get_positives(model)
    is_linked = model.links.toarray() > 0
    for _ in range(settings.local_steps):
        *terms, z = compute_allocation_terms(model, theta, beta, tau)
        factor_counts, social_counts = (term * (r / z)[..., None] for term in terms)
        if model.has_factors:
            theta = [settings.factor_shape + factor_counts.sum(1), settings.factor_rate + (beta[0] / beta[1]).sum(0)]
        if model.has_influence:
            shapes = np.where(is_linked, settings.influence_shape + social_counts.sum(1), NEGLIGIBLE_SHAPE)
            tau = [shapes, np.tile(settings.influence_rate + r.sum(1), (len(r), 1))]
    weights = []
    if model.has_factors:
        beta = [settings.factor_shape + factor_counts.sum(0), settings.factor_rate + (theta[0] / theta[1]).sum(0)]
        weights += [*theta, *beta]
    if model.has_influence:
        weights += [matrix[is_linked] for matrix in tau]
    return weights


compute_sf_reference = compute_pf_reference = compute_spf_reference


def compute_elbo(model):
    settings = model.settings
    theta, beta, tau = get_posteriors(model)
    r = get_positives(model)

    def compute_divergence(a, b, a0, b0):
        return ((a - a0) * digamma(a) - gammaln(a) + gammaln(a0) + a0 * np.log(b / b0) + a * (b0 - b) / b).sum()

    z = compute_allocation_terms(model, theta, beta, tau)[2]
    poisson_rates = (theta[0] / theta[1]) @ (beta[0] / beta[1]).T + (tau[0] / tau[1]) @ r
    elbo = (r * np.log(z) - gammaln(r + 1) - poisson_rates).sum()
    for shapes, rates in (theta, beta):
        elbo -= compute_divergence(shapes, rates, settings.factor_shape, settings.factor_rate)
    shapes, rates = (matrix[model.links.toarray() > 0] for matrix in tau)
    return elbo - compute_divergence(shapes, rates, settings.influence_shape, settings.influence_rate)
