"""Settings of PMF and the trust models. Their `paper` values are those of LibRec's examples."""

from typing import Annotated, ClassVar

import pydantic
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from configs.models.base import ModelSettings
from configs.tasks import Task


class FactorizationSettings(ModelSettings):
    """Models that fit ratings, or positives and sampled negatives, by squared error."""

    tasks: ClassVar = (Task.RATING, Task.RANKING)
    paper: ClassVar = {
        "embedding_dim": 5,
        "regularization": 0.001,
        "frequency_scaling": 1.0,
        "centred": False,
        "num_zeros": 1,
    }
    default_search: ClassVar = {"regularization": (0.01, 0.03, 0.1, 0.25, 0.5, 1, 2, 4, 8, 12, 20, 40)}

    embedding_dim: Annotated[int, pydantic.Field(ge=2)] = 32
    regularization: NonNegativeFloat = 0.5
    """L2 penalty on the embeddings, relative to the sum of squared errors."""
    frequency_scaling: float = 0.0
    """The penalty on each embedding is multiplied by its number of interactions or links to this power."""
    centred: bool = True
    """Shrink predictions toward the mean rating instead of toward 0. TrustSVD uses biases instead."""
    num_zeros: PositiveInt = 8
    """Negatives sampled per positive, in the ranking task."""
    initial_scale: PositiveFloat = 0.02
    """Standard deviation of the initial embeddings."""
    learning_rate: PositiveFloat = 0.01
    batch_size: PositiveInt | None = None
    """Unset: scales with the dataset. `train.batch_size` overrides it."""


class PmfSettings(FactorizationSettings):
    """Probabilistic matrix factorization."""

    paper: ClassVar = FactorizationSettings.paper | {"embedding_dim": 6, "regularization": 0.08}

    name: str = "pmf"
    regularization: NonNegativeFloat = 8.0


class RsteSettings(FactorizationSettings):
    """RSTE, recommendation with a social trust ensemble."""

    paper: ClassVar = FactorizationSettings.paper | {"own_share": 0.4}
    default_search: ClassVar = FactorizationSettings.default_search | {"own_share": (0.2, 0.4, 0.6, 0.8, 0.95)}

    name: str = "rste"
    own_share: Annotated[float, pydantic.Field(ge=0, le=1)] = 0.8
    """Weight of a user's own embedding. The remainder is on the mean embedding of the users whom they trust."""


class SocialLossSettings(FactorizationSettings):
    """Models with an additional loss on the trust links."""

    paper: ClassVar = FactorizationSettings.paper | {"social_weight": 1.0}
    default_search: ClassVar = FactorizationSettings.default_search | {"social_weight": (0.01, 0.1, 0.5, 2, 10)}

    social_weight: NonNegativeFloat = 0.1
    """Weight of the loss on the trust links."""


class SoRecSettings(SocialLossSettings):
    """SoRec."""

    paper: ClassVar = SocialLossSettings.paper | {"social_weight": 0.01}

    name: str = "sorec"


class SocialMfSettings(SocialLossSettings):
    """SocialMF."""

    name: str = "socialmf"


class TrustMfSettings(SocialLossSettings):
    """TrustMF."""

    paper: ClassVar = SocialLossSettings.paper | {"embedding_dim": 10}

    name: str = "trustmf"


class TrustSvdSettings(SocialLossSettings):
    """TrustSVD."""

    paper: ClassVar = SocialLossSettings.paper | {
        "embedding_dim": 10,
        "regularization": 1.2,
        "social_weight": 0.9,
        "frequency_scaling": -0.5,
    }

    name: str = "trustsvd"
    regularization: NonNegativeFloat = 12.0
