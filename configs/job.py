"""The settings of a job: its top level, and the `train`, `tuning`, `evaluation` and `export` sections."""

from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from configs.data import DataConfig
from configs.models import DEFAULT_MODEL, MODEL_SETTINGS, ModelSettings, get_settings_class
from configs.settings import Settings
from configs.tasks import Task


class TrainConfig(Settings):
    """Settings under `train`."""

    seed: NonNegativeInt = 0
    epochs: PositiveInt = 100
    """Maximum number of epochs. Training stops earlier when the validation score stops improving."""
    patience: PositiveInt | None = None
    """Stop after this many epochs in which the validation score rose by less than `min_gain`. Unset: model default."""
    min_gain: NonNegativeFloat = 0.005
    """Minimum improvement, as a fraction of the best score before those epochs."""
    batch_size: PositiveInt | None = None
    """Global batch size, summed over all replicas. Unset: model default."""
    refit: bool = True
    """After evaluation, retrain on all rows and export that model."""
    time_budget: PositiveFloat | None = None
    """Total training time for `auto`, in seconds. Unset: 4 minutes plus one per 50,000 rows, at most 20."""
    strategy: Literal["auto", "one_device", "mirrored", "multi_worker"] = "auto"
    """`auto` distributes over the workers in `TF_CONFIG` if it is set, and otherwise over all GPUs."""
    warm_start: str | None = None
    """Directory of an earlier job, or of this one, whose weights and selected settings initialize this run."""
    jit: bool | None = None
    """Compile the training steps of gradient models with XLA. Unset: only on a GPU."""
    mixed_precision: bool = False
    """Compute in 16-bit floats where that is numerically safe. Variables stay in float32."""
    graph: Literal["auto", "full", "sampled"] = "auto"
    """`sampled` trains `lightgcn`, `kgcl` or `gorec` on subgraphs. `auto` does so if the full graph exceeds memory."""
    subgraph_size: Annotated[int, pydantic.Field(gt=0, le=1 << 26)] | None = None
    """Interactions per sampled subgraph. Unset: twice the number of users and items."""
    memory_gb: PositiveFloat | None = None
    """Memory limit for training, per device. Unset: the device's capacity."""
    checkpoint_seconds: NonNegativeFloat = 20.0
    """Minimum interval between checkpoints, which are written after a training step or a solver iteration."""


class TuningConfig(Settings):
    """Settings under `tuning`."""

    trials: NonNegativeInt = 0
    """Number of Optuna trials over the model's search space. With 0, only `model.search` is searched."""


class EvaluationConfig(Settings):
    """Settings under `evaluation`."""

    cutoffs: tuple[PositiveInt, ...] = (10, 20)
    """Values of k at which the top-k metrics are reported. 20 is always included."""
    graph_noise: bool = False
    """Also train and report two variants: one with 10% random triples added, and one without the knowledge graph."""


class ExportConfig(Settings):
    """Settings under `export`."""

    top_k: PositiveInt = 20
    """Number of items that `serving_default` and `similar_items` return."""
    max_k: PositiveInt = 100
    """Maximum `k` that `recommend` accepts. It is never less than `top_k`."""
    name_people: bool = False
    """Treat activity as public: `explain` names friends and leaders, and one followed account may determine a score."""
    min_follows: PositiveInt = 3
    """Minimum number of followed accounts behind an item's social term, or to personalize a cold-start user."""
    approximate_from: PositiveInt = 200_000
    """Minimum catalog size at which approximate search is tried."""
    min_recall: Annotated[float, pydantic.Field(gt=0, le=1)] = 0.95
    """Approximate search is used only if it finds this fraction of the exact top 20."""
    dir: str | None = None
    """Directory to which versions are published. Unset: inside the job directory."""
    min_retention: Annotated[float, pydantic.Field(ge=0, le=1)] = 0.5
    """Minimum fraction of the live version's users, items and interactions that the input must still contain."""
    gate: bool = False
    """Reject a model that is worse than the live version on rows that neither was trained on."""
    keep_versions: PositiveInt | None = None
    """Number of Hearsay's versions to keep after publishing. The others are deleted. Unset: keep all."""

    @property
    def min_accounts(self) -> int | None:
        """The minimum number of accounts behind any social signal in a response, or None if activity is public."""
        return None if self.name_people else self.min_follows


class JobConfig(Settings):
    """The complete settings of a job."""

    task: Task | None = None
    """Unset: `rating` or `click` if the model predicts them and the data has ratings or labels, else `ranking`."""
    data: DataConfig
    model: pydantic.SerializeAsAny[ModelSettings] = pydantic.Field(default={}, validate_default=True)
    train: TrainConfig = TrainConfig()
    tuning: TuningConfig = TuningConfig()
    evaluation: EvaluationConfig = EvaluationConfig()
    export: ExportConfig = ExportConfig()

    @pydantic.field_validator("model", mode="wrap")
    @classmethod
    def _parse_model_settings(cls, values: Any, handler: pydantic.ValidatorFunctionWrapHandler) -> Any:
        """Validate the `model` section with the settings class that its `name` selects."""
        if isinstance(values, str):
            values = {"name": values}
        if not isinstance(values, dict):
            return handler(values)
        settings_class = get_settings_class(values.get("name", DEFAULT_MODEL))
        unknown_keys = values.keys() - settings_class.model_fields.keys()
        if unknown_keys and "name" not in values:
            raise ValueError(
                f"'{min(unknown_keys, key=str)}' is not a setting of '{DEFAULT_MODEL}', the default model. "
                "Set the model that it applies to, as in model.name=ials."
            )
        return settings_class.model_validate(values)

    @pydantic.model_validator(mode="after")
    def _validate_task(self) -> Self:
        if self.task is None or self.task in self.model.tasks:
            return self
        alternatives = ", ".join(name for name, settings in MODEL_SETTINGS.items() if self.task in settings.tasks)
        ranks_only = self.model.tasks == (Task.RANKING,)
        limitation = "only ranks" if ranks_only else f"supports only {' and '.join(self.model.tasks)}"
        raise ValueError(
            f"`task` is '{self.task}', but '{self.model.name}' {limitation}. Choose one of {alternatives}."
        )

    @pydantic.model_validator(mode="after")
    def _validate_graph_mode(self) -> Self:
        # A selector passes the setting on to the models that it trains.
        if self.train.graph != "sampled" or self.model.supports_subgraphs or self.model.selector:
            return self
        alternatives = ", ".join(name for name, settings in MODEL_SETTINGS.items() if settings.supports_subgraphs)
        raise ValueError(f"`train.graph` is 'sampled', which '{self.model.name}' lacks. Choose one of {alternatives}.")

    @pydantic.model_validator(mode="after")
    def _validate_tuning(self) -> Self:
        if self.tuning.trials and not self.model.get_search_space():
            raise ValueError(
                f"`tuning.trials` is set, but '{self.model.name}' has nothing to tune. Choose another model."
            )
        return self

    @pydantic.model_validator(mode="after")
    def _validate_warm_start(self) -> Self:
        if self.train.warm_start and self.evaluation.graph_noise:
            raise ValueError(
                "`evaluation.graph_noise` compares models trained from scratch. Remove it, or `train.warm_start`."
            )
        return self
