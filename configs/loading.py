"""Loads a `JobConfig` from a YAML file or a preset, with `key=value` overrides."""

import os
import posixpath
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from typing import Any

import pydantic
import yaml

from configs.errors import UserError, suggest_name
from configs.job import JobConfig
from configs.paths import is_remote_path

PRESETS = resources.files("configs") / "presets"
DIRECTORY_SETTINGS = (("data", "root"), ("data", "dataset"), ("train", "warm_start"), ("export", "dir"))


def list_presets() -> list[str]:
    """Return the names of the presets in the package, sorted."""
    return sorted(file.name.removesuffix(".yaml") for file in PRESETS.iterdir() if file.name.endswith(".yaml"))


def resolve_path(path: str, base_directory: str = ".") -> str:
    """Return `path` as an absolute path or URL. Either argument may be a URL such as `gs://bucket/directory`."""
    if is_remote_path(path):
        return path
    joined = posixpath.join(base_directory, os.path.expanduser(path))
    return joined.removesuffix("/.") if is_remote_path(joined) else os.path.abspath(joined)


def load_config(source: str, overrides: Sequence[str] = ()) -> JobConfig:
    """Load and validate a config, and make its directories absolute.

    Args:
        source: The path or URL of a YAML file, or the name of a preset.
        overrides: Strings such as `train.epochs=10`, applied in order. Their values are YAML.

    Raises:
        UserError: If `source` cannot be read, or a setting is invalid.
    """
    content, source_directory = _read_source(source)
    tree = _parse_yaml(content, source) or {}
    if not isinstance(tree, dict):
        raise UserError(f"{source} must contain sections such as `data:` and `model:`.")
    if isinstance(tree.get("data"), dict):
        tree["data"].setdefault("root", ".")
    # Directories in the file are relative to the file, and those in overrides to the working directory.
    _resolve_directories(tree, source_directory)
    for override in overrides:
        _apply_override(tree, override)
    _resolve_directories(tree, ".")
    try:
        return JobConfig.model_validate(tree)
    except pydantic.ValidationError as error:
        raise UserError(f"{source}: {_format_validation_error(error)}") from None


def dump_config(config: JobConfig) -> str:
    """Return YAML from which `load_config` restores the same settings."""
    return yaml.safe_dump(config.model_dump(mode="json"), sort_keys=False, allow_unicode=True)


def _read_source(source: str) -> tuple[bytes, str]:
    """Return the content of a config, and the base directory of its relative paths."""
    if source in list_presets() and not os.path.isfile(source):
        return (PRESETS / f"{source}.yaml").read_bytes(), "."
    try:
        if not is_remote_path(source):
            return Path(source).read_bytes(), os.path.dirname(source)
        from apache_beam.io.filesystems import FileSystems  # Slow to import, and not needed for local files.

        with FileSystems.open(source) as file:
            return file.read(), posixpath.dirname(source)
    except (OSError, ValueError, RuntimeError) as error:  # Beam raises `RuntimeError` without the `gcp` extra.
        hint = suggest_name(source, list_presets())
        raise UserError(f"--config {source} is neither a readable file ({error}) nor a preset. {hint}") from None


def _parse_yaml(content: str | bytes, origin: str) -> Any:
    try:
        return yaml.safe_load(content)
    except yaml.YAMLError as error:
        raise UserError(f"{origin} is not valid YAML: {error}") from None


def _resolve_directories(tree: dict[str, Any], base_directory: str) -> None:
    for section, key in DIRECTORY_SETTINGS:
        if isinstance(tree.get(section), dict) and tree[section].get(key) is not None:
            tree[section][key] = resolve_path(str(tree[section][key]), base_directory)


def _apply_override(tree: dict[str, Any], override: str) -> None:
    if "=" not in override:
        raise UserError(f"'{override}' is not an override. Write key=value, as in model.name=kgcl.")
    dotted_key, text = override.split("=", 1)
    *sections, key = dotted_key.split(".")
    for section in sections:
        value = tree.get(section)
        if not isinstance(value, dict):
            # A scalar is shorthand for a model's name or a table's path.
            shorthand_key = "name" if section == "model" else "path"
            tree[section] = {shorthand_key: value} if value else {}
        tree = tree[section]
    is_literal = text in (",", "|") or text.startswith("*")  # Separators and globs would be YAML syntax.
    tree[key] = text if is_literal else _parse_yaml(text, f"The override '{override}'")


def _format_validation_error(error: pydantic.ValidationError) -> str:
    lines = []
    for details in error.errors():
        location = ".".join(map(str, details["loc"]))
        message = details["msg"].removeprefix("Value error, ")
        if details["type"] not in ("value_error", "missing"):
            message += f", but got {details['input']!r}."
        lines.append(f"{location}: {message}" if location else message)
    return "\n  ".join(lines)
