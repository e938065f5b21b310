"""The three kinds of model that the trainer supports: closed-form, iterative solver and gradient descent."""

import abc
import dataclasses
from typing import Any, ClassVar, Self

import numpy as np
import tensorflow as tf
import tf_keras as keras

from configs.errors import UserError
from configs.models import ModelSettings
from preprocessing.columns import DataSplit
from preprocessing.dataset.manifest import Manifest
from preprocessing.dataset.training_data import TrainingData
from preprocessing.features.cache import FeatureCache
from preprocessing.features.knowledge_graph import KNOWLEDGE_TABLES
from serving.scoring.scorer import Scorer
from trainer.layers.id_embedding import IdEmbedding, index_by
from trainer.layers.precision import DEFAULT_POLICY, ComputePolicy
from trainer.models.base.explanations import Explanation, FriendExplanation, PathExplanation
from trainer.models.base.memory import Workload
from trainer.models.base.phase import Batch, TrainingPhase
from trainer.runtime.id_hashing import Vocabulary, get_vocabulary

DERIVED_TABLE_SETTINGS = {
    "attributes": "items.attributes",
    "titles": "items.title",
    "descriptions": "items.text",
    "images": "items.image",
    "reviews": "interactions.text",
}
"""The `data` setting of each table that is derived from a column of another table."""


class Model(keras.Model, abc.ABC):
    """A recommender model. A direct subclass is a closed-form model, whose `build_scorer` does all the work.

    The class attributes and class methods declare everything that shared code needs to know about a model.

    Checkpoints and warm starts match weights by name, so names must be unique within a model. A weight that is indexed
    by IDs declares its vocabulary through `create_embedding`, `add_embedding` or `index_by`.

    Args:
        settings: An instance of `settings_class`.
        data: The training data.
        seed: Seed of the initializers.
        features: The result of `prepare_features`.
        policy: How the training step computes. Sampling and scoring always use `DEFAULT_POLICY`.
    """

    settings_class: ClassVar[type[ModelSettings]]
    required_tables: ClassVar[tuple[str, ...]] = ()
    """The data must have at least one of these tables."""
    optional_tables: ClassVar[tuple[str, ...]] = ()
    """Other tables that the model reads if the data has them."""
    embeds_new_items: ClassVar[bool] = False
    """Whether the model's data includes the catalog items that have no interactions."""
    text_free_baseline: ClassVar[str | None] = None
    """The model that the report compares this one with, to measure the gain from reviews."""
    patience: ClassVar[int] = 5
    """The default of `train.patience`."""
    validate_every: ClassVar[int] = 1
    """Epochs between validations. More than 1 where an epoch costs far less than ranking the catalog."""

    def __init__(
        self,
        settings: Any,
        data: TrainingData,
        seed: int,
        *,
        features: Any = None,
        policy: ComputePolicy = DEFAULT_POLICY,
    ) -> None:
        super().__init__()
        self.settings = settings
        self.data = data
        self.seed = seed
        self.features = features
        self.policy = policy
        self._initializer_rng = np.random.default_rng(seed)

    # Declarations

    @classmethod
    def get_tables(cls, settings: Any) -> set[str]:
        """Return the tables, other than the interactions, that the model reads under `settings`."""
        return {*cls.required_tables, *cls.optional_tables}

    @classmethod
    def check_tables(cls, name: str, manifest: Manifest) -> None:
        """Raise a `UserError` that cites the model's `name` unless one of `required_tables` has training rows."""
        if not cls.required_tables:
            return
        tables = [manifest.tables[table] for table in cls.required_tables if table in manifest.tables]
        keys = " or ".join(f"`data.{DERIVED_TABLE_SETTINGS.get(table, table)}`" for table in cls.required_tables)
        if not any(table.stored for table in tables):
            raise UserError(f"The model '{name}' needs {keys}. Add it, or choose another `model.name`.")
        if not any(DataSplit.TRAIN.label in table.stored for table in tables):
            raise UserError(
                f"The model '{name}' needs {keys}, but all its rows are dated after the training period. "
                "Check their timestamps, or choose another `model.name`."
            )

    @classmethod
    def estimate_memory(cls, settings: Any, data: TrainingData, workload: Workload) -> float:
        """Estimate the bytes that training needs on one device, excluding the process and the data on the host.

        For a model that supports subgraphs this is the peak, which selects the graph mode. For any other model it is a
        lower bound, which rejects only runs that cannot fit.
        """
        return 0.0

    @classmethod
    def get_explanations(cls, settings: Any) -> tuple[Explanation, ...]:
        """Return the explanations that an export of the model supports. By default they follow from its tables."""
        tables = cls.get_tables(settings)
        explanations: list[Explanation] = []
        if "follows" in tables:
            explanations.append(FriendExplanation())
        if tables.intersection(KNOWLEDGE_TABLES):
            explanations.append(PathExplanation())
        return tuple(explanations)

    # Construction

    @classmethod
    def prepare_features(cls, settings: Any, data: TrainingData, cache: FeatureCache, seed: int) -> Any:
        """Compute or load the constructor's `features`. This may run Beam, which a constructor never does."""
        return None

    @classmethod
    def from_data(cls, settings: Any, data: TrainingData, seed: int, cache: FeatureCache, **kwargs: Any) -> Self:
        """Prepare the features and construct the model, passing `kwargs` to the constructor."""
        return cls(settings, data, seed, features=cls.prepare_features(settings, data, cache, seed), **kwargs)

    def get_config(self) -> dict[str, Any]:
        """Return the settings, the seed and the policy as JSON values."""
        return {
            "settings": self.settings.model_dump(mode="json"),
            "seed": self.seed,
            "policy": dataclasses.asdict(self.policy),
        }

    @classmethod
    def from_config(cls, config: dict[str, Any], *, data: TrainingData, **kwargs: Any) -> Self:
        """Construct an untrained model from the result of `get_config`, `data`, and any `features` or `subgraphs`."""
        settings = cls.settings_class.model_validate(config["settings"])
        return cls(settings, data, config["seed"], policy=ComputePolicy(**config["policy"]), **kwargs)

    # Weights

    def generate_seed(self) -> int:
        """Return the seed of the next initializer."""
        return int(self._initializer_rng.integers(1 << 30))

    def create_embedding(
        self, name: str, vocabulary: str | Vocabulary, entry_shape: tuple[int, ...], stddev: float
    ) -> IdEmbedding:
        """Create an embedding layer for `vocabulary`. An ID kind, such as "user", stands for all IDs of that kind."""
        return IdEmbedding(self._resolve_vocabulary(vocabulary), entry_shape, stddev, self.generate_seed(), name)

    def add_embedding(
        self, name: str, vocabulary: str | Vocabulary, entry_shape: tuple[int, ...], stddev: float
    ) -> tf.Variable:
        """Add the table of `create_embedding` as a plain weight, for a model that computes on it as a matrix."""
        vocabulary = self._resolve_vocabulary(vocabulary)
        return index_by(vocabulary, self.add_normal_weight(name, (len(vocabulary), *entry_shape), stddev))

    def add_normal_weight(self, name: str, shape: tuple[int, ...], stddev: float) -> tf.Variable:
        """Add a weight with a zero-mean normal initializer."""
        initializer = keras.initializers.RandomNormal(0, stddev, self.generate_seed())
        return self.add_weight(name, shape, initializer=initializer)

    def add_glorot_weight(self, name: str, shape: tuple[int, ...]) -> tf.Variable:
        """Add a weight with a Glorot uniform initializer."""
        return self.add_weight(name, shape, initializer=keras.initializers.GlorotUniform(self.generate_seed()))

    def _resolve_vocabulary(self, vocabulary: str | Vocabulary) -> Vocabulary:
        return get_vocabulary(self.data, vocabulary) if isinstance(vocabulary, str) else vocabulary

    # Scoring

    @abc.abstractmethod
    def build_scorer(self) -> Scorer:
        """Build a scorer from a snapshot of the weights, which further training does not change."""

    def find_eligible_items(self, has_content: np.ndarray) -> tf.Tensor | None:
        """Return the mask [M] of the items that have interactions or content, or None if all items do."""
        is_eligible = self.data.is_warm | has_content
        return None if is_eligible.all() else tf.constant(is_eligible)


class SolverModel(Model):
    """A model with its own update rule, such as alternating least squares."""

    @abc.abstractmethod
    def run_iteration(self) -> tf.Tensor:
        """Update the weights once, through `tf.function`s, and return the objective that is minimized."""


class GradientModel(Model):
    """A model trained by gradient descent. One Adam optimizer, at `settings.learning_rate`, serves all phases."""

    @abc.abstractmethod
    def call(self, inputs: Batch) -> tf.Tensor:
        """Score the pairs `inputs["user"]` and `inputs["item"]`, both [B] indices, differentiably.

        Returns:
            [B] raw scores. For a user and an item with interactions they equal the scorer's, before any rating scale
            or sigmoid.
        """

    @abc.abstractmethod
    def get_phases(self) -> list[TrainingPhase]:
        """Return the phases of one epoch, in order."""

    def finish_epoch(self) -> None:
        """Update any weights that are solved for rather than learned by gradient descent."""

    def get_policy(self, batch: Batch | None) -> ComputePolicy:
        """Return the policy for code that runs both on a training `batch` and, given None, for scoring."""
        return DEFAULT_POLICY if batch is None else self.policy
