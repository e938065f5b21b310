"""The base class of every settings class."""

from typing import Any

import pydantic

from configs.errors import suggest_name


class Settings(pydantic.BaseModel):
    """Typed, immutable settings that reject unknown keys."""

    model_config = pydantic.ConfigDict(
        frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True, use_attribute_docstrings=True, defer_build=True
    )

    @pydantic.model_validator(mode="before")
    @classmethod
    def _reject_unknown_keys(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        for key in values:
            if key not in cls.model_fields:
                raise ValueError(f"unknown key '{key}'. {suggest_name(str(key), cls.model_fields)}")
        return values
