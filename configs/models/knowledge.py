"""Settings of the models that use a knowledge graph."""

from typing import Annotated, ClassVar, Literal

import pydantic
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from configs.data import Fraction
from configs.models.base import ModelSettings, Probability
from configs.models.collaborative import ContrastSettings, EmbeddingSettings
from configs.tasks import Task

TranslationKind = Literal["transe", "transh", "transr", "transd"]


class KgclSettings(ContrastSettings):
    """KGCL, knowledge graph contrastive learning."""

    supports_subgraphs: ClassVar = True
    paper: ClassVar = ContrastSettings.paper | {
        "embedding_dim": 64,
        "regularization": 5e-8,
        "max_triples": 10,
        "shared_first": False,
        "dropout": 0.4,
        "graph_keep": 0.8,
    }

    name: str = "kgcl"
    embedding_dim: PositiveInt = 128
    num_negatives: PositiveInt = 4096
    max_triples: PositiveInt = 10
    """Maximum number of triples that an item attends to."""
    shared_first: bool = True
    """Prefer entities that are shared with other items when selecting an item's triples."""
    dropout: Fraction = 0.0
    """Dropout rate for item and entity embeddings, attention weights and the encoder's output."""
    graph_keep: Probability = 1.0
    """Probability that an interaction is kept in the graph for one step's ranking loss."""
    triple_dropout: Fraction = 0.5
    """Probability that a triple is dropped from a view of the knowledge graph."""
    min_consistency: Probability = 0.3
    """Lower bound on an item's scaled consistency score."""
    view_keep: Probability = 0.95
    """Mean probability that an interaction is kept in a view, before the cap of 0.95."""
    drop: Literal["edges", "items"] = "edges"
    """Whether a view drops single interactions (`edges`) or all interactions of an item (`items`)."""
    translation: TranslationKind = "transe"
    """Knowledge graph embedding model."""
    translation_pass: bool = True
    """Run a training phase on the knowledge graph embedding loss in each epoch."""
    translation_batch_size: PositiveInt = 4096
    """Triples per step of that phase."""
    guided_augmentation: bool = True
    """False is the ablation "without KGA": interactions are dropped uniformly."""
    knowledge_contrast: bool = True
    """False is the ablation "without KGC": both views use the complete knowledge graph."""


class KnowledgeGraphSettings(ModelSettings):
    """Models that traverse the knowledge graph."""

    paper: ClassVar = {"min_links": 1}

    inverse_relations: bool = True
    """Add the inverse of each triple that has none."""
    min_links: PositiveInt = 2
    """Entities with fewer neighbors are removed. An entity with one neighbor connects no two items."""


class CkeSettings(EmbeddingSettings, KnowledgeGraphSettings):
    """CKE, collaborative knowledge base embedding."""

    paper: ClassVar = {
        **EmbeddingSettings.paper,
        **KnowledgeGraphSettings.paper,
        "embedding_dim": 150,
        "regularization": 0.0025,
        "offset_dropout": 0.0,
        "triple_weight": 1.0,
        "text_weight": 1e-4,
        "text_noise": 0.2,
        "image_weight": 1e-4,
    }

    name: str = "cke"
    embedding_dim: PositiveInt = 64
    structure: bool = True
    """Use the knowledge graph. Like `text` and `image`, it has no effect if the dataset lacks that input."""
    text: bool = True
    """Use item text."""
    image: bool = True
    """Use item images."""
    offset_dropout: Fraction = 0.2
    """Probability that a step drops an item's offset embedding, which simulates a cold-start item."""
    translation: TranslationKind = "transr"
    """Knowledge graph embedding model."""
    triple_weight: NonNegativeFloat = 0.1
    """Weight of the knowledge graph embedding loss."""
    triple_batch_size: PositiveInt = 2048
    """Triples per step."""
    triple_regularization: NonNegativeFloat = 0.001
    """L2 penalty on the embeddings of a triple."""
    network_regularization: NonNegativeFloat = 0.01
    """L2 penalty on the projections and the autoencoders, relative to the loss summed over all positives."""
    text_weight: NonNegativeFloat = 0.01
    """Weight of the text reconstruction error."""
    vocabulary_size: PositiveInt = 5000
    text_layers: tuple[PositiveInt, ...] = (300,)
    """Widths of the text encoder's hidden layers."""
    text_noise: Fraction = 0.4
    """Probability that a word is masked in the encoder's input."""
    text_batch_size: PositiveInt = 256
    """Texts encoded per step. The other items use the codes computed at the start of the epoch."""
    image_weight: NonNegativeFloat = 0.001
    """Weight of the image reconstruction error."""
    image_filters: Annotated[tuple[PositiveInt, ...], pydantic.Field(min_length=1, max_length=5)] = (20, 20)
    """Filter count of each 5 x 5 convolution in the image encoder."""
    image_noise: NonNegativeFloat = 3.0
    """Standard deviation of the input noise, on the pixel scale of 0 to 255."""
    image_batch_size: PositiveInt = 64
    """Images encoded per step."""


class KgatSettings(EmbeddingSettings, KnowledgeGraphSettings):
    """KGAT, the knowledge graph attention network."""

    paper: ClassVar = {
        **EmbeddingSettings.paper,
        **KnowledgeGraphSettings.paper,
        "learning_rate": 1e-4,
        "regularization": 1e-5,
        "batch_size": 1024,
        "layers": (64, 32, 16),
        "dropout": 0.1,
        "triples_per_epoch": None,
    }

    name: str = "kgat"
    layers: Annotated[tuple[PositiveInt, ...], pydantic.Field(min_length=1)] = (32, 16)
    """Output width of each propagation layer."""
    dropout: Fraction = 0.1
    """Dropout rate for each layer's output."""
    triples_per_epoch: PositiveInt | None = 16384
    """Triples per epoch in the knowledge graph embedding phase. Unset: all triples."""
    triple_batch_size: PositiveInt = 4096
    """Triples per step of that phase."""


class KginSettings(EmbeddingSettings, KnowledgeGraphSettings):
    """KGIN, the knowledge graph-based intent network."""

    paper: ClassVar = {
        **EmbeddingSettings.paper,
        **KnowledgeGraphSettings.paper,
        "learning_rate": 1e-4,
        "regularization": 1e-5,
        "batch_size": 1024,
        "num_layers": 3,
        "edge_dropout": 0.5,
        "dropout": 0.1,
    }

    name: str = "kgin"
    num_layers: PositiveInt = 2
    num_intents: PositiveInt = 4
    independence_weight: NonNegativeFloat = 1e-4
    """Weight of the distance correlation between intents."""
    edge_dropout: Fraction = 0.3
    """Probability that a step drops a triple or an interaction."""
    dropout: Fraction = 0.0
    """Dropout rate for each layer's output."""


class ClickSettings(KnowledgeGraphSettings):
    """Re-rankers, which predict the click probability of one candidate at a time."""

    tasks: ClassVar = (Task.CLICK, Task.RANKING)
    paper: ClassVar = KnowledgeGraphSettings.paper | {"num_zeros": 1, "popularity_power": 0.0}

    num_candidates: PositiveInt = 100
    """Candidates that the retriever passes to the re-ranker for each query."""
    popularity_power: NonNegativeFloat = 0.8
    """The odds of a click are multiplied by one plus the item's user count, to this power."""
    num_zeros: PositiveInt = 8
    """Negatives sampled per click, unless the task is `click` and the data has logged non-clicks."""
    batch_size: PositiveInt | None = None
    """In rows. Unset: scales with the dataset. `train.batch_size` overrides it, in groups of one user's rows."""
    initial_scale: PositiveFloat = 0.1
    """Standard deviation of the initial embeddings."""


class RippleNetSettings(ClickSettings):
    """RippleNet."""

    sampler: ClassVar = "preprocessing.features.ripple_sets:sample_ripple_sets"
    paper: ClassVar = ClickSettings.paper | {
        "form": "reference",
        "triple_weight": 0.01,
        "embedding_dim": 16,
        "ripple_size": 32,
        "initial_scale": 0.1,
        "inverse_relations": False,
        "self_links": False,
        "regularization": 1e-4,
        "learning_rate": 0.02,
        "batch_size": 1024,
    }

    name: str = "ripplenet"
    form: Literal["reference", "paper"] = "paper"
    """`reference` follows the authors' code, which updates the item between hops. `paper` follows their equations."""
    embedding_dim: PositiveInt = 32
    num_hops: PositiveInt = 2
    ripple_size: PositiveInt = 64
    """Triples sampled per hop."""
    initial_scale: PositiveFloat = 0.02
    self_links: bool = True
    """The first hop consists of the user's items, each with a self-loop."""
    triple_weight: NonNegativeFloat = 0.03
    """Weight of the loss on the triples of the ripple sets."""
    regularization: NonNegativeFloat = 1e-5
    learning_rate: PositiveFloat = 0.01


class DknSettings(ClickSettings):
    """DKN, the deep knowledge-aware network."""

    paper: ClassVar = ClickSettings.paper | {
        "embedding_dim": 100,
        "filter_widths": (1, 2, 3, 4),
        "num_filters": 100,
        "hidden_dim": 100,
        "output": "network",
        "translation": "transd",
        "learning_rate": 1e-3,
        "batch_size": 128,
        "dropout": 0.0,
    }

    default_search: ClassVar = {"popularity_power": (0, 0.8)}

    name: str = "dkn"
    embedding_dim: PositiveInt = 32
    """Size of the word and entity embeddings."""
    title_length: PositiveInt = 10
    """Maximum title length, in words."""
    vocabulary_size: PositiveInt = 30000
    entities: bool = True
    """Use the entity channel."""
    context: bool = True
    """Use the context channel, which holds the neighbors of each entity."""
    filter_widths: Annotated[tuple[PositiveInt, ...], pydantic.Field(min_length=1)] = (1, 2)
    num_filters: PositiveInt = 32
    """Convolution filters for each width."""
    history_length: PositiveInt = 30
    """Maximum number of items in a user's history."""
    attention: bool = True
    """False uses the unweighted mean of the history."""
    output: Literal["network", "dot"] = "dot"
    """How a user and a candidate are scored: by a `network`, as in the paper, or a `dot` product, as in its code."""
    hidden_dim: PositiveInt = 16
    dropout: Fraction = 0.0
    """Dropout rate for the word, entity and context channels."""
    translation: TranslationKind = "transe"
    """Knowledge graph embedding model."""
    triple_batch_size: PositiveInt = 4096
    regularization: NonNegativeFloat = 1e-5
    """Weight of half the squared norm of all parameters."""
    learning_rate: PositiveFloat = 0.01
