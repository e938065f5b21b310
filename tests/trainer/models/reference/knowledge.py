"""Reference implementations of CKE, KGAT, KGIN, RippleNet and DKN."""

import itertools

import numpy as np

from tests.trainer.models.reference.common import (
    clip_to_unit_ball,
    compute_log_popularity,
    compute_ranking_loss,
    get_positives,
    normalize,
    sigmoid,
    softmax,
    softplus,
    to_array,
)


def compute_transr_loss(model, triples, regularization):
    nodes = to_array(model.nodes.embeddings)
    r = to_array(model.translation.relations)[triples["relation"]]
    m = to_array(model.translation.projections)[triples["relation"]]
    h, t, corrupted = (nodes[triples[column]] for column in ("head", "tail", "corrupted_tail"))

    def compute_distances(tails):
        return ((np.einsum("bd,bdk->bk", h, m) + r - np.einsum("bd,bdk->bk", tails, m)) ** 2).sum(1)

    penalty = sum((x**2).sum(1) for x in (h, r, t, corrupted)) / 2
    return softplus(compute_distances(t) - compute_distances(corrupted)) + regularization * penalty


def apply_convolution(features, kernel):
    """Convolve with stride 2 and the padding that halves each side."""
    side = features.shape[1]
    padded = np.pad(features, [(0, 0), (1, 2), (1, 2), (0, 0)])
    return sum(padded[:, y : y + side : 2, x : x + side : 2] @ kernel[y, x] for y, x in np.ndindex(5, 5))


def apply_transposed_convolution(features, kernel):
    side = 2 * features.shape[1]
    padded = np.zeros((len(features), side + 3, side + 3, kernel.shape[2]))
    for y, x in np.ndindex(5, 5):
        padded[:, y : y + side : 2, x : x + side : 2] += features @ kernel[y, x].T
    return padded[:, 1:-2, 1:-2]


def run_autoencoder(modality, autoencoder, inputs):
    """Return the codes and the reconstructions."""
    values = inputs - 0.5 if modality == "image" else inputs
    encoder_depth = len(autoencoder.stack) // 2
    for depth, layer in enumerate(autoencoder.stack):
        kernel = to_array(layer.unscaled_kernel) * layer.scale
        bias = to_array(layer.bias)
        if kernel.ndim == 2:
            logits = values.reshape(len(values), -1) @ kernel + bias
        elif depth < encoder_depth:
            logits = apply_convolution(values, kernel) + bias
        else:
            side = round((values[0].size / kernel.shape[3]) ** 0.5)
            logits = apply_transposed_convolution(values.reshape(len(values), side, side, -1), kernel) + bias
        values = sigmoid(logits) - 0.5
        if depth == encoder_depth - 1:
            codes = values
    return codes, sigmoid(logits + autoencoder.output_offset if modality == "text" else logits)


def compute_cke_reference(model, phase_name, batch):
    settings = model.settings
    positive_count = (get_positives(model) > 0).sum()
    users, offsets, nodes = (to_array(layer.embeddings) for layer in (model.users, model.offsets, model.nodes))
    q = offsets * batch["has_offset"][:, None]
    for item in range(len(q)):
        neighbors = np.unique(model.graph.tails[model.graph.heads == item])
        if len(neighbors):
            uses_neighbors = settings.offset_dropout and not batch["has_offset"][item]
            q[item] += nodes[neighbors].mean(0) if uses_neighbors else nodes[item]
    loss = settings.triple_weight * compute_transr_loss(model, batch["triples"], settings.triple_regularization).mean()
    loss += settings.network_regularization / 2 * (to_array(model.translation.projections) ** 2).sum() / positive_count
    for modality, autoencoder in model.autoencoders.items():
        positions = batch[f"{modality}_positions"]
        codes = to_array(batch[f"{modality}_codes"])
        inputs = to_array(autoencoder.gather_inputs(positions))
        codes[autoencoder.items[positions]], reconstructions = run_autoencoder(modality, autoencoder, inputs)
        q += codes
        squared_norm = sum(((to_array(layer.unscaled_kernel) * layer.scale) ** 2).sum() for layer in autoencoder.stack)
        batch_fraction = len(positions) / len(autoencoder.items)
        loss += getattr(settings, f"{modality}_weight") / 2 * ((reconstructions - inputs) ** 2).sum() / positive_count
        loss += settings.network_regularization / 2 * squared_norm * batch_fraction / positive_count
    return loss + compute_ranking_loss(model, batch, (users, q), (users, offsets))


def compute_kgat_attention(model):
    graph = model.graph
    e = to_array(model.nodes.embeddings)
    w = to_array(model.translation.projections)
    r = to_array(model.translation.relations)
    triples = zip(graph.heads, graph.relations, graph.tails, strict=True)
    odds = np.exp([(e[t] @ w[k]) @ np.tanh(e[h] @ w[k] + r[k]) for h, k, t in triples])
    return odds / np.bincount(graph.heads, odds)[graph.heads]


def compute_kgat_reference(model, phase_name, batch):
    if phase_name == "translation":
        return compute_transr_loss(model, batch, 1e-5)
    num_users, num_items = get_positives(model).shape
    e = to_array(model.nodes.embeddings)
    pi = np.zeros((len(e), len(e)))
    np.add.at(pi, (model.graph.heads, model.graph.tails), to_array(batch["attention"]))
    layers = [e]
    for w1, w2 in zip(model.aggregator.sum_kernels, model.aggregator.product_kernels, strict=True):
        e = sum(np.maximum(x, 0.2 * x) for x in ((e + pi @ e) @ to_array(w1), (e * (pi @ e)) @ to_array(w2)))
        layers.append(normalize(e))
    embeddings, base_embeddings = ((x[-num_users:], x[:num_items]) for x in (np.hstack(layers), layers[0]))
    return compute_ranking_loss(model, batch, embeddings, base_embeddings)


def compute_distance_correlation(first, second):
    def compute_centered_distances(x):
        distances = np.sqrt((x[:, None] - x) ** 2 + 1e-8)
        return distances - distances.mean(0) - distances.mean(1)[:, None] + distances.mean()

    a, b = map(compute_centered_distances, (first, second))
    ab, aa, bb = (np.sqrt(max((x * y).mean(), 0) + 1e-8) for x, y in ((a, b), (a, a), (b, b)))
    return ab / np.sqrt(aa * bb + 1e-8)


def compute_kgin_reference(model, phase_name, batch):
    adjacency = (get_positives(model) > 0) * 1.0
    num_items = adjacency.shape[1]
    users, nodes, r = (to_array(layer.embeddings) for layer in (model.users, model.nodes, model.relations))
    w = to_array(model.intents.relation_logits)
    intents = np.array([softmax(row) for row in w]) @ r
    base_embeddings = users, nodes[:num_items]
    p, q = base_embeddings
    for _ in range(model.settings.num_layers):
        beta = np.array([softmax(row) for row in users @ to_array(model.intents.keys).T])
        item_means = adjacency @ nodes[:num_items] / np.maximum(adjacency.sum(1), 1)[:, None]
        users = normalize(item_means * (1 + beta @ intents))
        sums = np.zeros_like(nodes)
        np.add.at(sums, model.graph.heads, r[model.graph.relations] * nodes[model.graph.tails])
        nodes = normalize(sums)
        p = p + users
        q = q + nodes[:num_items]
    dependence = sum(compute_distance_correlation(*pair) for pair in itertools.combinations(w, 2))
    return compute_ranking_loss(model, batch, (p, q), base_embeddings) + model.settings.independence_weight * dependence


def compute_click_loss(model, batch, compute_logit_and_penalty):
    log_popularity = compute_log_popularity(model)
    midpoint = (log_popularity[model.clicks["item"]].mean() + log_popularity.mean()) / 2
    prior = model.settings.popularity_power * (log_popularity - midpoint)
    losses = np.zeros(len(batch["user"]))
    for group, row in zip(*np.nonzero(batch["weight"]), strict=True):
        logit, penalty = compute_logit_and_penalty(group, row)
        logit += prior[batch["item"][group, row]] - np.log(model.settings.num_zeros)
        cross_entropy = softplus(-logit if batch["label"][group, row] else logit)
        losses[group] += batch["weight"][group, row] * (cross_entropy + penalty)
    return losses


def compute_ripplenet_reference(model, phase_name, batch):
    settings = model.settings
    graph = model.features.graph
    e = to_array(model.nodes.embeddings)
    matrices = to_array(model.matrices.embeddings)
    transform = None if model.transform is None else to_array(model.transform)

    def compute_logit_and_penalty(group, row):
        user = batch["user"][group]
        item = e[batch["item"][group, row]]
        v = item
        response_sum = 0
        penalty = 0
        for hop in range(settings.num_hops):
            triples = model.features.triples[user, hop]
            origins = model.features.origins[user, hop]
            h = e[graph.heads[triples]]
            r = matrices[graph.relations[triples]]
            t = e[graph.tails[triples]]
            mask = (origins >= 0) & (origins != batch["masked_item"][group, row])
            o = softmax(np.einsum("d,mdk,mk->m", v, r, h)[mask]) @ t[mask]
            v = o if transform is None else (v + o) @ transform
            response_sum += o
            scores = np.einsum("md,mdk,mk->m", h, r, t)
            if transform is None:
                corrupted_scores = np.einsum("md,mdk,mk->m", h, r, e[batch["corrupted_tails"][hop]])
                squared_error = np.mean((1 - scores) ** 2 + corrupted_scores**2)
                penalty += settings.triple_weight / 2 * squared_error / settings.num_hops
            else:
                penalty += settings.regularization * sum((x**2).sum() for x in (h, r, t))
                penalty -= settings.triple_weight * sigmoid(scores).mean()
        if transform is None:
            return item @ response_sum, penalty + settings.regularization / 2 * ((e**2).sum() + (matrices**2).sum())
        return v @ response_sum, penalty

    return compute_click_loss(model, batch, compute_logit_and_penalty)


def encode_titles(model):
    encoder = model.encoder
    graph = encoder.titles.graph
    e = clip_to_unit_ball(to_array(encoder.nodes))
    word_vectors = to_array(encoder.word_vectors)
    kernel = to_array(encoder.entity_kernel)
    bias = to_array(encoder.entity_bias)
    filters = list(
        zip(model.settings.filter_widths, map(to_array, encoder.filters), to_array(encoder.filter_bias), strict=True)
    )
    encodings = []
    for words, nodes in zip(encoder.titles.words, encoder.titles.nodes, strict=True):
        x = np.zeros((len(words) + 4, 3, model.settings.embedding_dim))
        for t, (word, node) in enumerate(zip(words, nodes, strict=True)):
            neighbors = np.unique(graph.tails[graph.heads == node])
            x[t, 0] = word_vectors[word] if word >= 0 else 0
            x[t, 1] = np.tanh(e[node] @ kernel + bias) if node >= 0 else 0
            x[t, 2] = np.tanh(e[neighbors].mean(0) @ kernel + bias) if len(neighbors) else 0
        positions = np.flatnonzero((words >= 0) | (nodes >= 0))
        pooled = [
            np.max([np.zeros_like(b), *(x[t : t + width].ravel() @ h + b for t in positions)], 0)
            for width, h, b in filters
        ]
        encodings.append(np.concatenate(pooled))
    return np.array(encodings)


def build_pair_network(layer):
    if layer is None:
        return None
    w1, w2, c, z = map(to_array, layer.weights)
    return lambda first, second: np.maximum(np.r_[first, second] @ np.vstack([w1, w2]) + c, 0) @ z[:, 0]


def compute_dkn_reference(model, phase_name, batch):
    if phase_name == "translation":
        e = clip_to_unit_ball(to_array(model.encoder.nodes))
        r = clip_to_unit_ball(to_array(model.encoder.translation.relations))[batch["relation"]]
        distances, corrupted_distances = (
            ((e[batch["head"]] + r - e[batch[column]]) ** 2).sum(1) for column in ("tail", "corrupted_tail")
        )
        return np.maximum(0, 1 + distances - corrupted_distances)
    encodings = encode_titles(model)
    bias = to_array(model.bias)
    attention = build_pair_network(model.attention_network)
    output = build_pair_network(model.output_network)
    squared_norm = sum((to_array(weight) ** 2).sum() for weight in model.trainable_variables)

    def compute_logit_and_penalty(group, row):
        history = batch["history"][group]
        candidate = encodings[batch["item"][group, row]]
        is_earlier = batch["history_time_step"][group] < batch["time_step"][group, row]
        clicks = encodings[history[(history >= 0) & (history != batch["masked_item"][group, row]) & is_earlier]]
        user = softmax(np.array([attention(click, candidate) if attention else 0 for click in clicks])) @ clicks
        logit = output(user, candidate) if output else user @ candidate
        return logit + bias, model.settings.regularization / 2 * squared_norm

    return compute_click_loss(model, batch, compute_logit_and_penalty)
