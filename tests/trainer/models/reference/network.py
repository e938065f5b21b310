"""NumPy references of NERM and CDNE."""

import numpy as np

from tests.trainer.models.reference.common import find_warm_items, get_positives, softplus, to_array


def compute_sampling_losses(settings, anchors, contexts, negatives, weights=1):
    """Return the negative sampling losses of the observed `contexts` and of the sampled `negatives`."""
    shift = np.log(settings.negatives_per_link) if settings.centred else 0
    positive_loss = softplus(shift - np.einsum("bd,b...d->b...", anchors, contexts))
    negative_loss = settings.negatives_per_link * (weights * softplus(anchors @ negatives.T - shift)).mean(1)
    return positive_loss, negative_loss


def compute_nerm_reference(model, phase_name, batch):
    settings = model.settings
    x = {kind: to_array(layer.embeddings) for kind, layer in model.embeddings.items()}
    is_positive = get_positives(model) > 0
    degrees = {"user": is_positive.sum(1), "item": is_positive.sum(0), "tag": np.bincount(model.tag_assignments["tag"])}

    def compute_importance_weights(kind, indices):
        nonzero_degrees = degrees[kind][degrees[kind] > 0]
        target = degrees[kind][indices] ** settings.negative_power / (nonzero_degrees**settings.negative_power).sum()
        proposal = degrees[kind][indices] / nonzero_degrees.sum()
        return target / proposal

    def compute_link_loss(kinds, links):
        directions = [kinds, kinds[::-1]] if settings.both_directions else [kinds]
        loss = 0
        for source, target in directions:
            negatives = batch["negatives"][target]
            weights = compute_importance_weights(target, negatives)
            terms = compute_sampling_losses(
                settings, x[source][links[source]], x[target][links[target]], x[target][negatives], weights
            )
            loss += sum(terms) / len(directions)
        return loss + settings.regularization / 2 * sum((x[kind][links[kind]] ** 2).sum(1) for kind in kinds)

    link_sets = zip(
        (("item", "tag"), ("user", "tag"), ("user", "item")),
        (settings.item_tag_weight, settings.user_tag_weight, settings.tagged_item_weight),
        batch["tag_links"],
        strict=False,
    )
    tag_loss = sum(weight * compute_link_loss(kinds, links).mean() for kinds, weight, links in link_sets)
    sample_weights = get_positives(model)[batch["user"], batch["item"]]
    return sample_weights * compute_link_loss(("user", "item"), batch) + tag_loss


def compute_cdne_reference(model, phase_name, batch):
    settings = model.settings
    v = to_array(model.node_embeddings.embeddings)[batch["item"]]
    tables = {kind: to_array(layer.embeddings) for kind, layer in model.context_embeddings.items()}

    def compute_context_loss(anchors, kind):
        positive_loss, negative_loss = compute_sampling_losses(
            settings, anchors, tables[kind][batch[kind]], tables[kind][batch["negatives"][kind]]
        )
        return (positive_loss.mean(1) + negative_loss) * (batch[kind][:, 0] >= 0)

    walk_loss = compute_context_loss(v, "walk")
    tag_word_loss = compute_context_loss(tables["tag"][batch["tag"][:, 0]], "word") * (batch["tag"][:, 0] >= 0)
    item_tag_loss = settings.item_tag_weight * compute_context_loss(v, "tag")
    content_loss = compute_context_loss(v, "word") + tag_word_loss + item_tag_loss
    distances = ((to_array(model.items)[batch["item"]] - v) ** 2).sum(1) * find_warm_items(model)[batch["item"]]
    coupling = settings.coupling if to_array(model.epoch_count) >= settings.pretraining_epochs else 0
    return (1 - settings.content_share) * walk_loss + settings.content_share * content_loss + coupling / 2 * distances


def solve_cdne_factors(model):
    """Return p and q after the first iteration of alternating least squares."""
    settings = model.settings
    r = get_positives(model)
    v = to_array(model.node_embeddings.embeddings)
    is_warm = find_warm_items(model)

    def solve_row(row, fixed, penalty, prior):
        weighted = fixed.T * (1 + settings.alpha * row)
        return np.linalg.solve(weighted @ fixed + penalty * np.eye(len(prior)), weighted @ (row > 0) + penalty * prior)

    p = np.array([solve_row(row[is_warm], v[is_warm], settings.regularization, np.zeros_like(v[0])) for row in r])
    q = np.array([solve_row(row, p, settings.offset_regularization, prior) for row, prior in zip(r.T, v, strict=True)])
    return p, np.where(is_warm[:, None], q, v)
