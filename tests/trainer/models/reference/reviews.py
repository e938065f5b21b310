"""NumPy references of HFT, its baselines and the review encoder. That of an L-BFGS model returns its objective."""

import numpy as np

from tests.trainer.models.reference.common import find_warm_items, normalize, sigmoid, softplus, to_array

# The stored weight names of the latent factor models.
PREFERENCES = "tastes"
MEAN_PREFERENCE = "shared_taste"
ATTRIBUTES = "traits"


def get_ratings(model):
    rows = model.data.interactions
    return rows["user"], rows["item"], to_array(rows["rating"])


def get_parameters(model):
    return {name: to_array(variable) for name, variable in model.parameters.items()}


def compute_offset_reference(model):
    return np.full(model.data.positives.shape, get_ratings(model)[2].mean())


def compute_biases_reference(model, products=0):
    settings = model.settings
    x = get_parameters(model)
    users, items, ratings = get_ratings(model)
    r = (ratings - ratings.mean()) / ratings.std()
    predictions = x["offset"] + x["user_biases"][users] + x["item_biases"][items] + products
    if softness := settings.soft_ceiling:
        predictions = r.max() - softness * softplus((r.max() - predictions) / softness)
    user_penalty = settings.user_bias_regularization * (x["user_biases"] ** 2).sum()
    item_penalty = settings.item_bias_regularization * (x["item_biases"] ** 2).sum()
    return ((predictions - r) ** 2).sum() + user_penalty + item_penalty


def compute_latent_factor_reference(model, fixed_attributes=None):
    x = get_parameters(model)
    u, i, _ = get_ratings(model)
    if getattr(model.settings, "topics", "item") == "user":
        u, i = i, u
    p = x[PREFERENCES] + x.get(MEAN_PREFERENCE, 0)
    q = x.get(ATTRIBUTES, fixed_attributes)
    penalty = sum((x[name] ** 2).sum() for name in (PREFERENCES, MEAN_PREFERENCE, ATTRIBUTES) if name in x)
    return compute_biases_reference(model, (p[u] * q[i]).sum(1)) + model.settings.regularization * penalty


def compute_lda_factors_reference(model):
    return compute_latent_factor_reference(model, to_array(model.lda.theta) - 1 / model.settings.embedding_dim)


def count_words(model):
    """Return [D, V] word counts of the reviews. An item without reviews has those of its title and description."""
    data = model.data
    kind = model.settings.topics
    reviews = data.read_reviews()
    texts = list(zip(reviews[kind], reviews["words"], strict=True))
    if kind == "item":
        for table in map(data.read_catalog, ("titles", "descriptions")):
            pairs = zip(table["item"], table["words"], strict=True)
            texts += [(item, words) for item, words in pairs if item not in reviews["item"]]
    columns = {word: column for column, word in enumerate(model.lda.word_indices)}
    counts = np.zeros((data.counts[kind], len(columns)))
    for document, packed_words in texts:
        for word in np.frombuffer(packed_words, "<i4"):
            if word in columns:
                counts[document, columns[word]] += 1
    return counts


def compute_theta(model):
    x = get_parameters(model)
    exponentials = np.exp(x["kappa"] * x[ATTRIBUTES])
    return exponentials / exponentials.sum(1, keepdims=True)


def compute_hft_reference(model):
    settings = model.settings
    counts = count_words(model)
    phi = to_array(model.phi)
    log_likelihood = (counts * np.log(compute_theta(model) @ phi)).sum() + 0.01 * np.log(phi).sum()
    penalty = settings.kappa_regularization * counts.any(1).sum() * get_parameters(model)["kappa"] ** 2
    return compute_latent_factor_reference(model) - settings.text_weight * log_likelihood + penalty


def compute_gru_states(model):
    """Return the [M, num_reviews, d] final states. As in Keras, the reset gate follows the recurrent product."""
    kernel, recurrent_kernel, (bias, recurrent_bias) = map(to_array, model.gru.cell.weights)
    state = np.zeros((*model.authors.shape, len(recurrent_kernel)))
    for tokens in np.moveaxis(model.tokens, 2, 0):
        x = np.split(to_array(model.words)[tokens + 1] @ kernel + bias, 3, -1)
        h = np.split(state @ recurrent_kernel + recurrent_bias, 3, -1)
        update_gate = sigmoid(x[0] + h[0])
        reset_gate = sigmoid(x[1] + h[1])
        next_state = update_gate * state + (1 - update_gate) * np.tanh(x[2] + reset_gate * h[2])
        state = np.where(tokens[..., None] >= 0, next_state, state)
    return state


def compute_review_encoder_reference(model, phase_name, batch):
    settings = model.settings
    predicts_ratings = model.data.task.predicts_ratings
    states = compute_gru_states(model)
    r = get_ratings(model)[2]
    p, mean_user, w, b_i, empty_state, b = map(
        to_array, (model.users, model.mean_user, model.kernel, model.item_biases, model.empty_state, model.bias)
    )
    b_u = to_array(model.user_biases) if predicts_ratings else None
    e = to_array(model.items) if settings.item_vectors else np.zeros((len(b_i), len(w)))
    warm_e = e * find_warm_items(model)[:, None]

    def encode_item(item, excluded_author):
        pooled_states = states[item][(model.authors[item] >= -1) & (model.authors[item] != excluded_author)]
        return (pooled_states.max(0) if len(pooled_states) else empty_state) @ w + b + warm_e[item]

    negatives = batch["negatives"]
    q_j = np.array([encode_item(item, None) for item in negatives])
    losses = np.zeros(len(batch["item"]))
    for group, row in zip(*np.nonzero(batch["weight"]), strict=True):
        item, user = batch["item"][group], batch["user"][group, row]
        q_i = encode_item(item, user)
        score = (p[user] + mean_user) @ q_i + b_i[item]
        if predicts_ratings:
            loss = (score + b_u[user] - (batch["rating"][group, row] - r.mean()) / r.std()) ** 2
        else:
            negative_scores = q_j @ (p[user] + mean_user) + b_i[negatives]
            loss = batch["sample_weight"][group, row] * softplus(negative_scores - score).mean()
        same_topic = q_j[(model.topics[negatives] == model.topics[item]) & (model.topics[item] >= 0)]
        loss += settings.topic_weight * ((normalize(q_i) - normalize(same_topic)) ** 2).sum() / max(len(same_topic), 1)
        losses[group] += batch["weight"][group, row] * loss
    penalty = settings.regularization * sum((x**2).sum() for x in (p, e, mean_user, w))
    if predicts_ratings:
        penalty += settings.bias_regularization * ((b_u**2).sum() + (b_i**2).sum())
    return losses + penalty / (len(r) if predicts_ratings else model.data.positives.nnz)
