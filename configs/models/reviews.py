"""Settings of the models that use review text, and of their baselines."""

from typing import Annotated, ClassVar, Literal

import pydantic
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from configs.models.base import ModelSettings
from configs.tasks import Task

BIAS_PENALTIES = (0.3, 1, 2, 3, 5, 8, 14, 25, 50)
FACTOR_PENALTIES = (0.3, 1, 3, 6, 10, 15, 25, 50, 100, 1000)


class OffsetSettings(ModelSettings):
    """The global mean rating."""

    tasks: ClassVar = (Task.RATING,)

    name: str = "offset"


class BiasesSettings(ModelSettings):
    """The global mean rating plus user and item biases."""

    tasks: ClassVar = (Task.RATING,)
    paper: ClassVar = {
        "user_bias_regularization": 0.0,
        "item_bias_regularization": 0.0,
        "soft_ceiling": 0.0,
        "gradient_steps": 50,
    }
    default_search: ClassVar = {"user_bias_regularization": BIAS_PENALTIES, "item_bias_regularization": BIAS_PENALTIES}

    name: str = "biases"
    user_bias_regularization: NonNegativeFloat = 5.0
    """L2 penalty on the user biases, relative to the sum of squared errors."""
    item_bias_regularization: NonNegativeFloat = 5.0
    """L2 penalty on the item biases."""
    soft_ceiling: NonNegativeFloat = 0.2
    """Width of the smooth saturation at the maximum rating, in standard deviations. 0 only clips predictions."""
    gradient_steps: PositiveInt = 10
    """L-BFGS steps per iteration."""


class LatentFactorSettings(BiasesSettings):
    """Matrix factorization with biases."""

    paper: ClassVar = BiasesSettings.paper | {"embedding_dim": 5, "centred": False}
    default_search: ClassVar = BiasesSettings.default_search | {"regularization": FACTOR_PENALTIES}

    name: str = "latent_factor"
    embedding_dim: PositiveInt = 10
    regularization: NonNegativeFloat = 15.0
    """L2 penalty on the embeddings."""
    centred: bool = True
    """Learn a mean user embedding, and shrink each user's embedding toward it."""


class TopicSettings(ModelSettings):
    """Models that fit a topic model to the reviews."""

    vocabulary_size: PositiveInt = 5000
    """Number of most frequent words kept from the training reviews, excluding English stop words."""
    topic_iterations: NonNegativeInt = 60
    """Iterations of the topic model alone, before any rating is fitted."""


class LdaFactorsSettings(LatentFactorSettings, TopicSettings):
    """A latent factor model that uses LDA topics."""

    name: str = "lda_factors"
    embedding_dim: PositiveInt = 32
    """Number of topics."""
    regularization: NonNegativeFloat = 3.0
    topics: Literal["item", "user"] = "item"
    """Whether a document consists of the reviews of one `item` or of one `user`."""


class HftSettings(LdaFactorsSettings):
    """HFT, hidden factors as topics."""

    paper: ClassVar = LatentFactorSettings.paper | {
        "regularization": 0.0,
        "text_weight": 0.1,
        "kappa_regularization": 0.0,
        "topic_iterations": 0,
    }
    default_search: ClassVar = LatentFactorSettings.default_search | {"text_weight": (0.01, 0.03, 0.1, 0.3, 1, 3, 10)}

    name: str = "hft"
    regularization: NonNegativeFloat = 15.0
    text_weight: PositiveFloat = 1.0
    """Weight of the log likelihood of the words."""
    kappa_regularization: NonNegativeFloat = 1.0
    """L2 penalty on kappa, per document. At 0, kappa grows without bound and cancels `regularization`."""


class ReviewEncoderSettings(TopicSettings):
    """A model that represents each item by a neural encoding of its reviews."""

    tasks: ClassVar = (Task.RATING, Task.RANKING)
    paper: ClassVar = {
        "embedding_dim": 64,
        "review_length": 100,
        "item_vectors": False,
        "learning_rate": 1e-3,
    }

    name: str = "review_encoder"
    embedding_dim: PositiveInt = 32
    """Size of the word, user and item embeddings and of the encoder's state."""
    num_reviews: PositiveInt = 10
    """Reviews encoded per item. Those with the most helpful votes are used."""
    review_length: PositiveInt = 48
    """Maximum review length, in words."""
    item_vectors: bool = True
    """Add a free embedding to each item's encoding."""
    topic_weight: NonNegativeFloat = 0.1
    """Weight of the loss that clusters items by category or, without categories, by dominant topic."""
    num_topics: Annotated[int, pydantic.Field(ge=2)] = 10
    num_negatives: PositiveInt = 32
    """Items sampled per step, for the ranking loss and the clustering loss."""
    regularization: NonNegativeFloat | None = None
    """L2 penalty on the embeddings, relative to the loss summed over rows. Unset: 15 for rating, 0.3 for ranking."""
    bias_regularization: NonNegativeFloat = 6.0
    """L2 penalty on the biases."""
    learning_rate: PositiveFloat = 0.01
    batch_size: PositiveInt = 64
    """In groups of one item's rows."""
