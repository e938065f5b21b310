"""Reference implementations of the collaborative models and KGCL."""

import numpy as np

from tests.trainer.models.reference.common import compute_ranking_loss, get_positives, normalize, softplus, to_array


def compute_popularity_reference(model):
    is_positive = get_positives(model) > 0
    return np.tile(is_positive.sum(0) / is_positive.any(1).sum(), (len(is_positive), 1))


def compute_item_filter_reference(model):
    r = get_positives(model)
    a = model.settings.user_exponent
    x = r * np.maximum(r.sum(1, keepdims=True), 1e-9) ** -a * np.maximum(r.sum(0), 1e-9) ** (a - 1)
    return r @ (x.T @ x) ** model.settings.power


def compute_ease_reference(model):
    r = get_positives(model)
    p = np.linalg.inv(r.T @ r + model.settings.regularization * np.eye(r.shape[1]))
    return r @ (np.eye(len(p)) - p / np.diag(p))


def compute_ials_reference(model):
    settings = model.settings

    def solve_factors(r, fixed):
        factors = []
        for row in r:
            confidence = 1 + settings.alpha * row
            ridge = settings.regularization * confidence.sum() ** settings.frequency_scaling * np.eye(fixed.shape[1])
            factors.append(np.linalg.solve(fixed.T * confidence @ fixed + ridge, fixed.T @ (confidence * (row > 0))))
        return np.array(factors)

    users = solve_factors(get_positives(model), to_array(model.items))
    return [users, solve_factors(get_positives(model).T, users)]


def propagate_embeddings(model, users, items, edge_weights=None):
    r = (get_positives(model) > 0) * 1.0
    if edge_weights is not None:  # Only the mask comes from the model. The weights are recomputed.
        r[r > 0] = to_array(edge_weights)[: np.count_nonzero(r)] > 0
    r /= np.sqrt(np.maximum(np.outer(r.sum(1), r.sum(0)), 1))
    layers = [(users, items)]
    for _ in range(model.settings.num_layers):
        users, items = r @ items, r.T @ users
        layers.append((users, items))
    return [np.mean(embeddings, 0) for embeddings in zip(*layers, strict=True)]


def compute_contrastive_loss(model, batch, first_view, second_view):
    loss = 0
    for kind, first, second in zip(("user", "item"), first_view, second_view, strict=True):
        indices = batch[kind]
        odds = np.exp(normalize(first) @ normalize(second).T / model.settings.contrast_temperature)
        if model.settings.contrast_negatives == "batch":
            denominators = odds[indices][:, indices].sum(1)
        else:
            negatives = batch.get(f"{kind}_contrast_negatives", slice(None))
            denominators = odds[indices][:, negatives].mean(1) * len(second)
        loss -= np.log(odds[indices, indices] / denominators)
    return model.settings.contrast_weight * loss


def split_nodes(model):
    return np.split(to_array(model.nodes.embeddings), [model.data.num_users])


def compute_bpr_reference(model, phase_name, batch):
    return compute_ranking_loss(model, batch, split_nodes(model), split_nodes(model))


def compute_lightgcn_reference(model, phase_name, batch):
    return compute_ranking_loss(model, batch, propagate_embeddings(model, *split_nodes(model)), split_nodes(model))


def compute_sgl_reference(model, phase_name, batch):
    views = [propagate_embeddings(model, *split_nodes(model), weights) for weights in batch["edge_weights"]]
    return compute_lightgcn_reference(model, phase_name, batch) + compute_contrastive_loss(model, batch, *views)


def encode_kgcl_items(model, triple_mask=True):
    x_i = to_array(model.items.embeddings)
    x_e = to_array(model.entities.embeddings)
    x_r = to_array(model.translation.relations)
    w = to_array(model.attention.kernel)
    b = to_array(model.attention.bias)
    triples = model.attended_triples
    h = x_i.copy()
    for item in range(len(x_i)):
        is_attended = (triples.items == item) & triple_mask
        entities = triples.entities[is_attended]
        pairs = zip(triples.relations[is_attended], entities, strict=True)
        logits = np.array([x_r[r] @ (w @ np.r_[x_i[item], x_e[e]] + b) for r, e in pairs])
        odds = np.exp(np.where(logits > 0, logits, 0.2 * logits))
        h[item] += odds / odds.sum() @ x_e[entities]
    return h


def compute_kgcl_reference(model, phase_name, batch):
    x_u, x_i, x_e = (to_array(layer.embeddings) for layer in (model.users, model.items, model.entities))
    if phase_name == "translation":
        h = x_i[batch["head"]]
        r = to_array(model.translation.relations)[batch["relation"]]
        t = x_e[batch["tail"]]
        corrupted = x_e[batch["corrupted_tail"]]
        penalty = sum((vector**2).sum(1) for vector in (h, r, t, corrupted)) / 2
        return softplus(((h + r - t) ** 2).sum(1) - ((h + r - corrupted) ** 2).sum(1)) + 1e-3 * penalty
    views = [
        propagate_embeddings(model, x_u, encode_kgcl_items(model, triple_mask), edge_weights)
        for triple_mask, edge_weights in zip(batch["triple_masks"], batch["edge_weights"], strict=True)
    ]
    embeddings = views[0] if model.settings.reuse_view else propagate_embeddings(model, x_u, encode_kgcl_items(model))
    return compute_ranking_loss(model, batch, embeddings, (x_u, x_i)) + compute_contrastive_loss(model, batch, *views)
