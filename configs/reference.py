"""Generates the settings reference from the settings classes: `python -m configs.reference > docs/settings.md`."""

import json
import typing
from collections.abc import Container

from configs.data import DataConfig, Table
from configs.job import JobConfig
from configs.models import MODEL_SETTINGS, ModelSettings
from configs.settings import Settings

INTRODUCTION = """\
# Settings

Generated from the settings classes by `python -m configs.reference > docs/settings.md`. Any key can be overridden on
the command line, as in `model.name=kgcl`. Unknown keys are rejected. The value of a table's field, such as `user`, is
the name of its column.
"""
TABLE_HEADER = "| Key | Default | Meaning |\n| --- | --- | --- |\n"


def render_reference() -> str:
    """Return the Markdown page that documents every setting."""
    sections = [
        INTRODUCTION,
        _render_section("Top level", JobConfig, excluded_keys=("data", "model")),
        _render_section("`data`", DataConfig),
        _render_section("Every table", Table),
    ]
    for name, settings_class in _find_nested_sections(DataConfig).items():
        sections.append(_render_section(f"`data.{name}`", settings_class, excluded_keys=Table.model_fields))
    for name, settings_class in _find_nested_sections(JobConfig).items():
        if name not in ("data", "model"):
            sections.append(_render_section(f"`{name}`", settings_class))
    sections.append(_render_section("`model`", ModelSettings))
    for name, model_class in MODEL_SETTINGS.items():
        sections.append(_render_section(f"`model.name: {name}`", model_class, excluded_keys=ModelSettings.model_fields))
    return "\n".join(filter(None, sections))


def _find_nested_sections(settings_class: type[Settings]) -> dict[str, type[Settings]]:
    """Return the class of each field that holds settings, including optional ones."""
    return {
        name: field_type
        for name, field in settings_class.model_fields.items()
        for field_type in typing.get_args(field.annotation) or [field.annotation]
        if isinstance(field_type, type) and issubclass(field_type, Settings)
    }


def _render_section(title: str, settings_class: type[Settings], excluded_keys: Container[str] = ()) -> str:
    """Return a heading and a table of keys, or an empty string if there are no keys."""
    rows = [
        f"| `{key}` | {_describe_default(settings_class, key)} | {_find_description(settings_class, key)} |\n"
        for key, field in settings_class.model_fields.items()
        if key not in excluded_keys and not isinstance(field.default, Settings)
    ]
    return f"## {title}\n\n{TABLE_HEADER}{''.join(rows)}" if rows else ""


def _describe_default(settings_class: type[Settings], key: str) -> str:
    field = settings_class.model_fields[key]
    text = "required" if field.is_required() else f"`{json.dumps(field.default)}`"
    if not issubclass(settings_class, ModelSettings):
        return text
    if key in settings_class.default_search:
        text += ", then searched"
    if bounds := settings_class.get_search_space().get(key):
        text += f", tuned from {bounds[0]:g} to {bounds[1]:g}"
    paper_value = settings_class.paper.get(key, field.default)
    if paper_value != field.default:
        text += f" (paper: `{json.dumps(paper_value)}`)"
    return text


def _find_description(settings_class: type[Settings], key: str) -> str:
    """Return a key's docstring. A subclass that only changes the default inherits it."""
    for base_class in settings_class.__mro__:
        field = base_class.model_fields.get(key) if issubclass(base_class, Settings) else None
        if field and field.description:
            return field.description.replace("|", "&#124;")
    return ""


if __name__ == "__main__":
    print(render_reference(), end="")
