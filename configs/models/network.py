"""Settings of the models that embed a network of items, tags and words."""

from typing import Annotated, ClassVar, Literal

import pydantic
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from configs.models.base import ModelSettings


class NegativeSamplingSettings(ModelSettings):
    """Models that distinguish linked nodes from sampled negatives with a logistic loss."""

    embedding_dim: PositiveInt = 128
    negatives_per_link: PositiveFloat = 5.0
    """Total weight of the negative links for each observed link."""
    centred: bool = True
    """Shift every link's logit by the logarithm of `negatives_per_link`, so that the embeddings need not learn it."""
    num_negatives: PositiveInt = 256
    """Sampled negatives for each node type, shared by all links in a step."""
    negative_power: NonNegativeFloat = 0.75
    """Negatives are sampled in proportion to their degree to this power."""
    initial_scale: PositiveFloat = 0.05
    """Standard deviation of the initial embeddings."""
    learning_rate: PositiveFloat = 0.01
    batch_size: PositiveInt | None = None
    """Unset: scales with the dataset. `train.batch_size` overrides it."""


class NermSettings(NegativeSamplingSettings):
    """NERM, which embeds the graph of users, items and tags."""

    paper: ClassVar = {
        "negatives_per_link": 5.0,
        "centred": False,
        "negative_power": 0.75,
        "both_directions": True,
        "item_tag_weight": 1.0,
        "user_tag_weight": 1.0,
        "tagged_item_weight": 1.0,
        "regularization": 1e-5,
        "learning_rate": 1e-3,
        "batch_size": 4096,
        "initial_scale": 0.002,
    }

    name: str = "nerm"
    negatives_per_link: PositiveFloat = 15.0
    negative_power: NonNegativeFloat = 0.0
    learning_rate: PositiveFloat = 0.005
    both_directions: bool = False
    """Also corrupt the source node of each link. This moves popular items away from all users."""
    tags: bool = True
    """False uses the bipartite user-item graph, as does a dataset without tags."""
    item_tag_weight: NonNegativeFloat = 0.15
    """Weight of the item-tag links, relative to the interactions."""
    user_tag_weight: NonNegativeFloat = 0.05
    """Weight of the user-tag links."""
    tagged_item_weight: NonNegativeFloat = 0.0
    """Weight of the links between users and the items that they tagged."""
    regularization: NonNegativeFloat = 0.06
    """L2 penalty on the embeddings of a link's two nodes."""


class CdneSettings(NegativeSamplingSettings):
    """CDNE, which couples an embedding of the item network with matrix factorization."""

    sampler: ClassVar = "preprocessing.features.random_walks:sample_random_walks"
    paper: ClassVar = {
        "embedding_dim": 100,
        "centred": False,
        "alpha": 99.0,
        "regularization": 10.0,
        "offset_regularization": 1000.0,
        "coupling": 10.0,
        "item_tag_weight": 0.0,
    }

    name: str = "cdne"
    links: Literal["given", "attributes", "readers", "none"] | None = None
    """Source of item links: `given`, shared `attributes`, shared `readers` or `none`. Unset: the first available."""
    min_shared: PositiveInt | None = None
    """Minimum overlap for two items to be linked. Unset: 1 attribute value, or 4 users."""
    num_walks: PositiveInt = 20
    """Random walks that start at each item."""
    walk_length: PositiveInt = 5
    text: bool = True
    tags: bool = True
    vocabulary_size: PositiveInt = 20000
    content_share: Annotated[float, pydantic.Field(ge=0, le=1)] = 0.8
    """Fraction of the loss weight on text and tags. The remainder is on the random walks."""
    item_tag_weight: NonNegativeFloat = 1.0
    """Weight of the direct item-tag links. At 0, tags affect an item only through its words."""
    links_per_item: PositiveInt = 8
    """Links of each type sampled per item in a step."""
    alpha: PositiveFloat = 20.0
    """Confidence weight: a positive counts 1 + alpha times as much as an unobserved pair."""
    regularization: PositiveFloat = 100.0
    """L2 penalty on the user embeddings."""
    offset_regularization: PositiveFloat = 100.0
    """L2 penalty on the difference between an item's factors and its network embedding."""
    coupling: NonNegativeFloat = 0.1
    """Weight that moves the network embedding toward the item's factors. 0 trains the two separately."""
    pretraining_epochs: NonNegativeInt = 2
    """Epochs before the coupling starts."""
    solver_steps: PositiveInt = 3
    """Conjugate-gradient steps per half iteration."""
