"""Settings of the models that use the follow graph, and of their non-social baselines."""

from typing import Annotated, ClassVar, Literal

import pydantic
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from configs.data import Fraction
from configs.models.base import ModelSettings
from configs.models.collaborative import EmbeddingSettings
from configs.models.knowledge import TranslationKind


class GoRecSettings(EmbeddingSettings):
    """GoRec, which diffuses the opinions of opinion leaders over the interaction graph."""

    supports_subgraphs: ClassVar = True
    paper: ClassVar = {
        "loss": "squared",
        "embedding_dim": 64,
        "attention_dim": 64,
        "num_leaders": 500,
        "activation": "relu",
        "initial_weights": "glorot",
        "initial_scale": 0.1,
        "edge_dropout": 0.2,
        "self_weight": 1.0,
        "learning_rate": 1e-3,
        "regularization": 1e-5,
    }

    name: str = "gorec"
    loss: Literal["softmax", "bpr", "squared"] = "softmax"  # type: ignore[assignment]
    """`squared` is the squared error of a sigmoid output on the positives and on sampled negatives."""
    num_negatives: PositiveInt = 4096
    learning_rate: PositiveFloat = 0.01
    num_zeros: PositiveInt = 5
    """Negatives sampled per positive, in the squared loss."""
    num_leaders: PositiveInt | None = None
    """Unset: the lesser of a tenth of the accounts and five times their square root. `data.leaders` overrides it."""
    min_uses: PositiveInt = 5
    """Minimum number of triples in which a tag or a word must occur to count as an opinion."""
    translation: TranslationKind = "transd"
    """Knowledge graph embedding model for the opinion triples."""
    margin: PositiveFloat = 1.0
    elicitation_weight: NonNegativeFloat = 0.1
    """Weight of the sum of the translation and preference losses. 0 is the ablation without elicitation."""
    preference_weight: NonNegativeFloat = 0.1
    """Weight of the preference loss, relative to the translation loss."""
    opinion_batch_size: PositiveInt = 4096
    """Opinion triples per step."""
    use_leaders: bool = True
    """False is the ablation without input from leaders, which also ignores the follow graph."""
    attention: bool = True
    """False uses the unweighted mean of the followed leaders."""
    attention_dim: PositiveInt = 16
    num_layers: NonNegativeInt = 2
    self_weight: NonNegativeFloat = 0.3
    """Weight of a node's own embedding in diffusion. At the paper's 0, half of the model receives no gradient."""
    activation: Literal["linear", "tanh", "relu"] = "linear"
    """Activation function of the fusion and diffusion layers."""
    initial_weights: Literal["identity", "glorot"] = "identity"
    """Initializer of the fusion and diffusion layers."""
    edge_dropout: Fraction = 0.4
    """Fraction of the interactions dropped from one step's diffusion."""


class PoissonSettings(ModelSettings):
    """Poisson factorization models, fitted by variational inference."""

    paper: ClassVar = {"local_steps": 11, "delay": 1024.0, "forgetting": 0.75}

    inference: Literal["auto", "batch", "stochastic"] = "auto"
    """`auto` selects stochastic inference at 10 million positives or more."""
    local_steps: PositiveInt = 1
    """Updates of the user parameters for each update of the item parameters."""
    batch_users: PositiveInt = 1000
    """Users per stochastic step."""
    delay: Annotated[float, pydantic.Field(ge=1)] = 1.0
    """The step size of stochastic step t is (t + delay) ^ -forgetting."""
    forgetting: Annotated[float, pydantic.Field(ge=0, le=1)] = 0.51
    """Decay exponent of the step size."""


class PfSettings(PoissonSettings):
    """Poisson factorization."""

    paper: ClassVar = PoissonSettings.paper | {"start": "random"}

    default_search: ClassVar = {"embedding_dim": (2, 5, 10, 25, 50, 100)}

    name: str = "pf"
    embedding_dim: PositiveInt = 100
    factor_shape: Annotated[float, pydantic.Field(ge=0.03)] = 0.3
    """Shape of the Gamma prior on user preferences and item attributes."""
    factor_rate: PositiveFloat = 0.3
    """Rate of that prior."""
    start: Literal["communities", "random"] = "communities"
    """Initialize the factors from `communities` detected in the interactions, or from the prior with `random` noise."""


class SfSettings(PoissonSettings):
    """Social factorization, which has influence weights and no latent factors."""

    paper: ClassVar = PoissonSettings.paper | {"influence_shape": 2.0, "influence_rate": 5.0, "shared_item_links": True}

    default_search: ClassVar = {"influence_rate": (3, 10, 30, 100, 300, 1000)}

    name: str = "sf"
    influence_shape: Annotated[float, pydantic.Field(ge=0.03)] = 1.0
    """Shape of the Gamma prior on the influence of each link."""
    influence_rate: PositiveFloat = 100.0
    """Rate of that prior."""
    shared_item_links: bool = False
    """Keep only the links between users who have a training item in common."""


class SpfSettings(SfSettings, PfSettings):
    """Social Poisson factorization."""

    paper: ClassVar = PfSettings.paper | SfSettings.paper
    default_search: ClassVar = PfSettings.default_search | SfSettings.default_search

    name: str = "spf"
