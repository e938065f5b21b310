"""Small settings without dropout or noise, under which each model is compared with its reference implementation."""

SMALL = {"embedding_dim": 6, "regularization": 0.05, "initial_scale": 0.5, "num_negatives": 20}
KGCL = SMALL | {"dropout": 0, "graph_keep": 1, "max_triples": 2}
GOREC = SMALL | {
    "edge_dropout": 0,
    "attention_dim": 4,
    "opinion_batch_size": 50,
    "min_uses": 2,
    "elicitation_weight": 0.5,
}
TRUST = {"embedding_dim": 4, "regularization": 0.5, "initial_scale": 0.5, "task": "rating"}
SMALL_AUTOENCODERS = {
    "text_noise": 0,
    "image_noise": 0,
    "text_layers": [5],
    "image_filters": [2, 3],
    "triple_batch_size": 40,
}
CKE = (
    SMALL
    | SMALL_AUTOENCODERS
    | {
        "text_batch_size": 9,
        "image_batch_size": 2,
        "text_weight": 5,
        "image_weight": 0.3,
        "network_regularization": 0.1,
    }
)
KGAT = SMALL | {"dropout": 0, "layers": [5, 3]}
KGIN = SMALL | {"dropout": 0, "edge_dropout": 0, "independence_weight": 0.3}
RIPPLENET = {"embedding_dim": 5, "ripple_size": 6, "initial_scale": 0.5, "regularization": 0.002, "num_zeros": 2}
DKN = {
    "initial_scale": 0.5,
    "embedding_dim": 4,
    "num_filters": 3,
    "hidden_dim": 5,
    "history_length": 4,
    "title_length": 4,
    "regularization": 1e-3,
}
NETWORK = {"embedding_dim": 5, "num_negatives": 10, "initial_scale": 0.5}
FACTORS = {"task": "rating", "embedding_dim": 3, "regularization": 0.5}
ENCODER = {"embedding_dim": 4, "num_reviews": 3, "review_length": 5, "regularization": 0.5}

# A model without an entry is tested with its default settings.
CASES = {
    "ials": [{"embedding_dim": 6, "solver_steps": 12, "regularization": 0.1, "frequency_scaling": 0.5}],
    "bpr": [SMALL, SMALL | {"loss": "softmax"}],
    "lightgcn": [SMALL, SMALL | {"preset": "paper"}],
    "sgl": [SMALL | {"contrast_negatives": negatives} for negatives in ("all", "batch", 25)],
    "kgcl": [KGCL, KGCL | {"preset": "paper"}, KGCL | {"reuse_view": True}],
    "gorec": [
        GOREC,
        GOREC | {"preset": "paper", "num_leaders": 8},
        GOREC | {"num_layers": 3, "self_weight": 0, "activation": "tanh", "translation": "transe"},
        GOREC | {"num_layers": 0, "attention": False, "preference_weight": 0},
        GOREC | {"num_layers": 1, "use_leaders": False, "loss": "bpr"},
    ],
    "spf": [{"embedding_dim": 5}, {"embedding_dim": 5, "preset": "paper", "local_steps": 3}],
    "sf": [{}],
    "pf": [{"embedding_dim": 5}],
    **{
        name: [TRUST, TRUST | {"task": "ranking"}, TRUST | {"preset": "paper"}]
        for name in ("pmf", "sorec", "rste", "socialmf", "trustmf", "trustsvd")
    },
}
# These cases use the `rich` dataset, which has every kind of item content.
RICH_CASES = {
    "cke": [CKE, CKE | {"preset": "paper"}],
    "kgat": [KGAT, KGAT | {"preset": "paper"}],
    "kgin": [KGIN, KGIN | {"preset": "paper"}],
    "ripplenet": [RIPPLENET, RIPPLENET | {"preset": "paper", "num_hops": 3}],
    "dkn": [DKN, DKN | {"preset": "paper", "translation": "transe"}, DKN | {"attention": False}],
    "nerm": [NETWORK, NETWORK | {"preset": "paper"}, NETWORK | {"tags": False}],
    "cdne": [NETWORK | {"pretraining_epochs": 1}, NETWORK | {"preset": "paper"}],
    "offset": [{"task": "rating"}],
    "biases": [{"task": "rating"}],
    "latent_factor": [FACTORS, FACTORS | {"centred": False}],
    "lda_factors": [FACTORS, FACTORS | {"topics": "user"}],
    "hft": [FACTORS, FACTORS | {"topics": "user"}, FACTORS | {"preset": "paper"}],
    "review_encoder": [ENCODER | {"task": "rating"}, ENCODER | {"item_vectors": False}],
}
CASES |= RICH_CASES
