"""Resolves the `data` settings to input files, and matches each field to a column."""

import dataclasses
import re
from collections.abc import Sequence

import pyarrow as pa
from apache_beam.io.filesystem import BeamIOError
from apache_beam.io.filesystems import FileSystems

from configs.data import DataConfig, Table
from configs.errors import UserError, suggest_name
from configs.loading import resolve_path
from configs.paths import is_remote_path
from preprocessing.columns import DataSplit
from preprocessing.parsing.timestamps import is_timestamp_like
from preprocessing.readers.format_detection import Layout, detect_layout, get_aliases, normalize_name

TIME_WORDS = {"time", "timestamp", "date", "datetime", "ts", "at", "created", "updated", "when"}


@dataclasses.dataclass(frozen=True)
class Source:
    """One input file of one table.

    Attributes:
        index: The index of this file among all input files.
        name: The table's name, such as `interactions`.
        table: The table's settings.
        path: The absolute path or URL of the file.
        layout: The file's detected layout.
        columns: The column name of each field that the file has.
        split: The split of the file's rows, which differs from training only in a given split.
        root: The base directory of the paths inside the file.
    """

    index: int
    name: str
    table: Table
    path: str
    layout: Layout
    columns: dict[str, str]
    split: DataSplit = DataSplit.TRAIN
    root: str = "."

    def list_ignored_columns(self) -> list[str]:
        """Return the named columns that no field reads."""
        return [column for column in self.layout.columns if column not in self.columns.values() and column.strip()]


def find_sources(data: DataConfig) -> list[Source]:
    """Return every input file, so that a missing file or column is reported before any processing."""
    sources: list[Source] = []

    def add_sources(name: str, table: Table, patterns: Sequence[str], setting: str, split: DataSplit) -> None:
        paths = [path for pattern in patterns for path in _match_files(pattern, data.root, setting)]
        for path in dict.fromkeys(paths):
            layout = detect_layout(path, table)
            columns = _match_columns(name, table, path, layout)
            sources.append(Source(len(sources), name, table, path, layout, columns, split, data.root))

    for name, table in data.get_tables().items():
        add_sources(name, table, table.path, f"data.{name}.path", DataSplit.TRAIN)
    for split, patterns in ((DataSplit.VALIDATION, data.split.validation), (DataSplit.TEST, data.split.test)):
        if patterns and data.interactions:
            add_sources("interactions", data.interactions, patterns, f"data.split.{split.label}", split)
    if data.min_rating not in ("auto", None) and "rating" not in list_fields(sources, "interactions"):
        raise UserError("data.min_rating is set, but there are no ratings. Set `data.interactions.rating: <column>`.")
    return sources


def list_fields(sources: list[Source], name: str) -> list[str]:
    """Return the fields that any file of the table `name` has."""
    return list(dict.fromkeys(field for source in sources if source.name == name for field in source.columns))


def choose_split_kind(data: DataConfig, sources: list[Source]) -> str:
    """Return `data.split.kind`, or its default for these files.

    Raises:
        UserError: If a time split has no times, or an unused column appears to hold times. Ignoring such a column
            would leak future rows into training.
    """
    has_times = "time" in list_fields(sources, "interactions")
    kind = data.split.kind
    if kind == "time" and not has_times:
        raise UserError(f"data.split.kind is 'time', but {sources[0].path} has no time. Set `data.interactions.time`.")
    if kind is None:
        if data.split.test:
            kind = "given"
        elif has_times:
            kind = "time"
        else:
            _reject_unused_time_column(sources[0], "`data.split.kind: random`")
            kind = "random"
    if kind == "time":
        for source in sources:
            if source.name != "interactions":
                _reject_unused_time_column(source, f"`data.{source.name}.time: false`")
    return kind


def _reject_unused_time_column(source: Source, alternative_setting: str) -> None:
    if "time" in source.columns or "time" not in source.table.get_requested_columns():
        return
    for column in source.list_ignored_columns():
        sample = source.layout.sample.get(column)
        if _is_time_name(column) or (sample and all(map(is_timestamp_like, sample))):
            raise UserError(
                f"{source.path}: the unused column '{column}' looks like a time, and without it the model would "
                f"train on future rows. Set `data.{source.name}.time: {column}`, or {alternative_setting}."
            )


def _match_files(pattern: str, root: str, setting: str) -> list[str]:
    path = resolve_path(pattern, root)
    try:
        # Brackets in the name of an existing file are not glob syntax.
        if not is_remote_path(path) and FileSystems.exists(path):
            return [path]
        paths = sorted(match.path for match in FileSystems.match([path])[0].metadata_list)
    except (BeamIOError, ValueError) as error:
        raise UserError(f"{setting}: cannot list {path}: {error}") from None
    if not paths:
        raise UserError(f"{setting}: no file matches {path}. Check the path and `data.root`.")
    return paths


def _match_columns(table_name: str, table: Table, path: str, layout: Layout) -> dict[str, str]:
    """Return the file's column for each field. An exact name takes precedence over an alias."""
    columns = {}
    for field, (name, is_required) in table.get_requested_columns().items():
        matches = [column for column in layout.columns if column == name]
        if not matches:
            matches = [column for column in layout.columns if normalize_name(name) in get_aliases(column)]
        if not is_required:
            matches = [column for column in matches if not _is_coincidental_match(column, layout)]
        if len(matches) > 1:
            raise UserError(f"{path} has {len(matches)} columns named '{name}'. Rename all but one.")
        if matches:
            columns[field] = matches[0]
        elif is_required:
            message = (
                f"{path} has no column '{name}'. {suggest_name(name, layout.columns)} "
                f"Name the column in `data.{table_name}.{field.partition('.')[0]}`."
            )
            if layout.format == "text":
                message += " If the file has no header, name its columns with `columns`."
            raise UserError(message)
    return columns


def _is_coincidental_match(column: str, layout: Layout) -> bool:
    """Return whether `column` holds objects or a count such as `#rating`, and so is not the field of that name."""
    column_type = layout.types.get(column, pa.string())
    has_objects = pa.types.is_struct(getattr(column_type, "value_type", column_type))
    return has_objects or (column.startswith("#") and column != layout.columns[0])


def _is_time_name(column: str) -> bool:
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", column)  # Splits snake_case and camelCase.
    return any(word.lower() in TIME_WORDS for word in words)
