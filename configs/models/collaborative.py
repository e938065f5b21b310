"""Settings of the collaborative filtering models, which use only interactions."""

from typing import Annotated, ClassVar, Literal

import pydantic
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from configs.data import Fraction
from configs.models.base import ModelSettings, Temperature


class PopularitySettings(ModelSettings):
    """The most-popular baseline."""

    name: str = "popularity"


class ItemFilterSettings(ModelSettings):
    """A closed-form item-to-item graph filter."""

    paper: ClassVar = {"user_exponent": 0.7, "power": 0.6}
    tunable: ClassVar = {"user_exponent": (0.3, 1), "power": (0.3, 1.2)}

    name: str = "item_filter"
    user_exponent: Annotated[float, pydantic.Field(ge=0, le=1)] = 0.7
    """Interactions are divided by user degree to this power, and by item degree to one minus this power."""
    power: PositiveFloat = 0.6
    """Exponent applied to each item-to-item weight."""
    max_neighbours: PositiveInt | None = None
    """Weights kept per item. Unset: as many as fit in `memory_gb`."""
    memory_gb: PositiveFloat = 1.0
    """Memory budget for the item weights. If it is exceeded, each item keeps only its largest weights."""


class EaseSettings(ModelSettings):
    """EASE, a linear autoencoder with a closed-form solution."""

    paper: ClassVar = {"regularization": 500.0}
    default_search: ClassVar = {"regularization": (1, 3, 10, 20, 50, 100, 200, 400, 800, 1600, 4000, 10000, 30000)}

    name: str = "ease"
    regularization: PositiveFloat = 200.0
    """L2 penalty on the item-to-item weights."""
    memory_gb: PositiveFloat = 2.0
    """Memory budget for the solver and its result. If exceeded, each item is regressed only on its neighbors."""


class IalsSettings(ModelSettings):
    """Implicit alternating least squares."""

    default_search: ClassVar = {
        "regularization": (0.3, 1, 3, 10, 20, 30, 45, 70, 120, 200, 400, 800),
        "alpha": (2, 4, 7, 10, 14, 20, 30, 50),
    }
    paper: ClassVar = {"alpha": 10.0, "regularization": 0.003, "frequency_scaling": 1.0}

    name: str = "ials"
    embedding_dim: PositiveInt = 128
    alpha: PositiveFloat = 7.0
    """Confidence weight: a positive counts 1 + alpha times as much as an unobserved pair."""
    regularization: PositiveFloat = 45.0
    """L2 penalty on the embeddings."""
    frequency_scaling: NonNegativeFloat = 0.0
    """The penalty on each embedding is multiplied by its frequency to this power."""
    solver_steps: PositiveInt = 2
    """Conjugate-gradient steps per half iteration."""


class EmbeddingSettings(ModelSettings):
    """Models that learn user and item embeddings by gradient descent."""

    paper: ClassVar = {
        "loss": "bpr",
        "learning_rate": 1e-3,
        "regularization": 1e-4,
        "batch_size": 2048,
        "initial_scale": 0.1,
    }
    tunable: ClassVar = ModelSettings.tunable | {
        "temperature": (0.05, 0.5),
        "num_layers": (1, 4),
        "contrast_weight": (0.01, 0.5),
        "edge_dropout": (0, 0.6),
    }

    embedding_dim: PositiveInt = 64
    loss: Literal["softmax", "bpr"] = "softmax"
    """`softmax`: cosine similarities against shared uniform negatives. `bpr`: dot products with one negative."""
    temperature: Temperature | None = None
    """Temperature of the softmax loss. Unset: decreases with the catalog size."""
    popularity_power: NonNegativeFloat = 0.5
    """The softmax weights each item by one plus its user count, to this power."""
    num_negatives: PositiveInt = 1024
    """Sampled negatives in the softmax loss."""
    initial_scale: PositiveFloat = 0.02
    """Standard deviation of the initial embeddings."""
    learning_rate: PositiveFloat = 0.02
    regularization: NonNegativeFloat = 0.0
    """L2 penalty on the embeddings in the batch."""
    batch_size: PositiveInt | None = None
    """Unset: scales with the dataset. `train.batch_size` overrides it."""


class BprSettings(EmbeddingSettings):
    """Matrix factorization with Bayesian personalized ranking."""

    default_search: ClassVar = {"regularization": (0.0003, 0.001, 0.003, 0.01, 0.03, 0.1)}

    name: str = "bpr"
    loss: Literal["softmax", "bpr"] = "bpr"
    learning_rate: PositiveFloat = 0.01
    regularization: NonNegativeFloat = 0.01


class GraphSettings(EmbeddingSettings):
    """Models that propagate embeddings over the interaction graph."""

    paper: ClassVar = EmbeddingSettings.paper | {"num_layers": 3}

    num_layers: NonNegativeInt = 2
    """Propagation layers."""


class LightGcnSettings(GraphSettings):
    """LightGCN."""

    supports_subgraphs: ClassVar = True

    name: str = "lightgcn"
    num_layers: NonNegativeInt = 3


class ContrastSettings(GraphSettings):
    """Graph models with a contrastive loss between two views of each node."""

    paper: ClassVar = GraphSettings.paper | {"contrast_temperature": 0.2, "contrast_negatives": "all"}

    contrast_weight: NonNegativeFloat = 0.1
    """Weight of the contrastive loss."""
    contrast_temperature: Temperature = 0.4
    """Temperature of the contrastive loss."""
    contrast_negatives: Literal["all", "batch"] | PositiveInt = 2048
    """Contrastive negatives: `all` nodes of the same type, those in the `batch`, or this many sampled at random."""
    reuse_view: bool = False
    """Compute the ranking loss on the first view, which saves one of three encoder passes."""


class SglSettings(ContrastSettings):
    """SGL, self-supervised graph learning."""

    name: str = "sgl"
    edge_dropout: Fraction = 0.1
    """Fraction of the interactions dropped from each view."""
