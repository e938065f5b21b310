"""Dense NumPy building blocks of the reference implementations."""

import numpy as np


def to_array(tensor):
    return np.asarray(tensor, np.float64)


def normalize(vectors):
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)


def clip_to_unit_ball(vectors):
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1)


def softplus(values):
    return np.logaddexp(0, values)


def sigmoid(values):
    return 1 / (1 + np.exp(-values))


def softmax(logits):
    exponentials = np.exp(logits - logits.max(initial=0))
    return exponentials / max(exponentials.sum(), 1e-300)


def get_positives(model):
    """Return the sample weights [N, M]."""
    return to_array(model.data.positives.toarray())


def find_warm_items(model):
    """Return the mask [M] of the items that have interactions."""
    return np.isin(np.arange(model.data.num_items), model.data.interactions["item"])


def compute_log_popularity(model):
    log_counts = np.log1p((get_positives(model) > 0).sum(0))
    if not model.embeds_new_items:
        return log_counts
    is_warm = find_warm_items(model)
    return np.where(is_warm, log_counts, log_counts[is_warm].mean())


def compute_ranking_loss(model, batch, embeddings, base_embeddings):
    """Compute the BPR or softmax loss [B]. Both embedding arguments are pairs (users, items)."""
    settings = model.settings
    p, q = embeddings
    base_p, base_q = base_embeddings
    u, i = batch["user"], batch["item"]
    squared_norms = (base_p[u] ** 2).sum(1) + (base_q[i] ** 2).sum(1)
    if settings.loss == "bpr":
        loss = softplus((p[u] * q[batch["negative"]]).sum(1) - (p[u] * q[i]).sum(1))
        squared_norms += (base_q[batch["negative"]] ** 2).sum(1)
    else:
        log_prior = settings.popularity_power * compute_log_popularity(model)
        odds = np.exp(normalize(p) @ normalize(q).T / model.temperature + log_prior)
        loss = -np.log(odds[u, i] / (odds[u, i] + odds[u][:, batch["negatives"]].sum(1)))
    return get_positives(model)[u, i] * loss + settings.regularization * squared_norms / 2
