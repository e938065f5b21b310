"""The base class of model settings, and the registry of its subclasses."""

from typing import Annotated, Any, ClassVar, Literal, Self

import pydantic

from configs.errors import suggest_name
from configs.settings import Settings
from configs.tasks import Task

DEFAULT_MODEL = "auto"
MODEL_SETTINGS: dict[str, type[ModelSettings]] = {}

Probability = Annotated[float, pydantic.Field(gt=0, le=1)]
# Below 0.02, exp(cosine / temperature) nears the limit of float32.
Temperature = Annotated[float, pydantic.Field(ge=0.02)]


class ModelSettings(Settings):
    """The settings that every model accepts.

    A subclass that declares a default for `name` registers itself in `MODEL_SETTINGS`, wherever it is defined.

    Attributes:
        tasks: The tasks that the model supports, in order of preference.
        supports_subgraphs: Whether the model can train on sampled subgraphs (`train.graph: sampled`).
        selector: The import path (`module:name`) of a selector class that trains other models in place of this one.
        sampler: The import path (`module:name`) of the Beam sampler whose output the model trains on.
        extra_train_keys: The keys of `train` that affect this model's checkpoints, besides those that affect all.
        paper: The values that `preset: paper` selects.
        default_search: The values that are searched on validation data, for each key that the user leaves unset.
        tunable: The bounds of the Optuna search for each key. Keys that the model lacks are ignored.
    """

    tasks: ClassVar[tuple[Task, ...]] = (Task.RANKING,)
    supports_subgraphs: ClassVar[bool] = False
    selector: ClassVar[str | None] = None
    sampler: ClassVar[str | None] = None
    extra_train_keys: ClassVar[frozenset[str]] = frozenset()
    paper: ClassVar[dict[str, Any]] = {}
    default_search: ClassVar[dict[str, tuple[float, ...]]] = {}
    tunable: ClassVar[dict[str, tuple[float, float]]] = {
        "embedding_dim": (16, 256),
        "learning_rate": (0.002, 0.05),
        "popularity_power": (0, 1),
    }

    name: str
    """The model to train."""
    preset: Literal["tuned", "paper"] = "tuned"
    """`paper` selects the published settings. Keys that you set override them."""
    search: dict[str, Annotated[tuple[int | float, ...], pydantic.Field(min_length=1)]] = pydantic.Field({})
    """Settings to select on validation data, each with its ordered values. A key that you set is not searched."""

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        name_field = cls.model_fields["name"]
        if name_field.is_required():
            return
        # A subclass that inherits `name` must not replace its base class in the registry.
        registered_class = MODEL_SETTINGS.get(name_field.default)
        if registered_class is None or not issubclass(cls, registered_class):
            MODEL_SETTINGS[name_field.default] = cls

    @pydantic.model_validator(mode="before")
    @classmethod
    def _apply_preset(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        if values.get("preset") == "paper":
            return cls.paper | values
        search = {key: candidates for key, candidates in cls.default_search.items() if key not in values}
        return {"search": search} | values

    @pydantic.model_validator(mode="after")
    def _validate_search(self) -> Self:
        for key, values in self.search.items():
            for value in values:
                try:
                    self.replace(**{key: value})
                except pydantic.ValidationError as error:
                    message = error.errors()[0]["msg"].removeprefix("Value error, ")
                    raise ValueError(f"`search` contains the invalid value {key}={value}: {message}") from None
        return self

    @classmethod
    def get_search_space(cls) -> dict[str, tuple[float, float]]:
        """Return the lower and upper bound of each setting that tuning may change."""
        search_bounds = {key: (min(values), max(values)) for key, values in cls.default_search.items()}
        return {key: bounds for key, bounds in cls.tunable.items() if key in cls.model_fields} | search_bounds

    def replace(self, **changes: Any) -> Self:
        """Return a validated copy with `changes` applied and an empty `search`."""
        return self.model_validate(self.model_dump() | changes | {"search": {}})


def get_settings_class(name: object) -> type[ModelSettings]:
    """Return the settings class registered as `name`, or raise a `ValueError` that suggests another name."""
    if str(name) not in MODEL_SETTINGS:
        raise ValueError(f"unknown model '{name}'. {suggest_name(str(name), MODEL_SETTINGS)}")
    return MODEL_SETTINGS[str(name)]
