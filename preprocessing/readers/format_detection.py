"""Detects the layout of a file: its format, separator, header row and column names."""

import csv
import dataclasses
import itertools
import json
import posixpath
import re
import statistics
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import pyarrow as pa

from configs.data import Interactions, Items, Table
from configs.errors import UserError
from preprocessing.parsing.value_parsers import match_pattern
from preprocessing.readers.files import ENCODING_HINT, Lines, open_parquet, read_lines
from preprocessing.readers.quoting import QuoteCounters, is_single_byte, split_cells

SEPARATORS = ("\t", ",", ";", "|", "::", " ")
SAMPLE_CHARACTERS = 1 << 18
SAMPLE_ROWS = 1000
MAX_SAMPLE_VALUES = 20
MAX_SAMPLE_VALUE_LENGTH = 100
KEY_SEARCH_CHARACTERS = 1 << 22
HEADER_SEARCH_ROWS = 50
MAX_HEADER_CHARACTERS = 1 << 16
# The lines that may precede the rows of a file that has no header.
COMMENT_PATTERN = re.compile(r'[#%]+( .*)?|"?sep=."?|\s*')
# RecBole's atomic files name each column `name:type`.
RECBOLE_COLUMN_PATTERN = re.compile(r"(.+):(?:token|float)(_seq)?")
FORMATS_BY_SUFFIX = {"parquet": "parquet", "pq": "parquet", "json": "jsonl", "jsonl": "jsonl", "ndjson": "jsonl"}
UNSUPPORTED_SUFFIXES = ("xlsx", "xls", "ods", "zip", "bz2", "xz", "zst", "7z")
MIND_FIELDS = {
    Interactions: ("user", "item", "label", "time"),
    Items: ("item", "category", "subcategory", "title", "text", "entities"),
}


@dataclasses.dataclass(frozen=True)
class Layout:
    """The detected structure of one file.

    Attributes:
        format: `text`, `jsonl`, `parquet` or `mind`.
        columns: The column names, in file order.
        sample: The first few values of each column, truncated because the layout is sent to every worker.
        separator: The cell separator of a text file.
        preamble_rows: The number of lines above the header, such as titles and comments.
        header_rows: The number of lines of the header.
        types: The column types of a JSON Lines or Parquet file.
    """

    format: str
    columns: tuple[str, ...]
    sample: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    separator: str = ""
    preamble_rows: int = 0
    header_rows: int = 0
    types: dict[str, pa.DataType] = dataclasses.field(default_factory=dict)

    @property
    def skipped_rows(self) -> int:
        """The number of lines before the first data row."""
        return self.preamble_rows + self.header_rows


class _LayoutScore(NamedTuple):
    """How well a candidate layout matches a text file. Scores compare lexicographically."""

    matches_most_rows: bool
    requested_column_count: int
    matching_row_count: int


def normalize_name(name: str) -> str:
    """Normalize a column name, so that letter case and surrounding whitespace do not affect matching."""
    return name.strip().casefold()


def get_aliases(column: str) -> set[str]:
    """Return the normalized names that match `column`.

    RecBole's `user_id:token` also matches `user_id` and `user`, and `# user` matches `user`.
    """
    name = normalize_name(column)
    if match := RECBOLE_COLUMN_PATTERN.fullmatch(name):
        return {name, match[1], match[1].removesuffix("_id").removesuffix("stamp")}
    return {name, name.removeprefix("#").strip()}


def detect_layout(path: str, table: Table) -> Layout:
    """Detect the layout of the file at `path`. Options that are set in `table` take precedence."""
    file_format = table.format or _infer_format(path)
    if file_format == "mind":
        if type(table) not in MIND_FIELDS:
            raise UserError(f"{path}: only `interactions` and `items` can have `format: mind`. Remove it.")
        return Layout(file_format, MIND_FIELDS[type(table)], separator="\t")
    if file_format == "parquet":
        return _detect_parquet_layout(path)
    lines = next(read_lines(path, table.encoding, SAMPLE_CHARACTERS), None)
    if lines is None or not match_pattern(lines.text, r"\S").any():
        raise UserError(f"{path} is empty. Add rows, or remove the table from the config.")
    if match_pattern(lines.text[:1], r"\x00[^\x00]\x00").any():  # UTF-16 without a byte-order mark is valid UTF-8.
        raise UserError(f"{path} is not text in the table's encoding (it contains NUL bytes). {ENCODING_HINT}")
    first_lines = lines.select_lines(lines.line_numbers <= SAMPLE_ROWS)
    if file_format == "jsonl":
        return _detect_json_layout(path, first_lines, table)
    return _detect_text_layout(path, first_lines, table)


def _infer_format(path: str) -> str:
    suffixes = posixpath.basename(path).lower().split(".")[1:]
    if suffixes and suffixes[-1] in UNSUPPORTED_SUFFIXES:
        raise UserError(
            f"{path}: .{suffixes[-1]} files are not supported. Save it as CSV, or extract it. Gzip is supported."
        )
    return next((FORMATS_BY_SUFFIX[suffix] for suffix in reversed(suffixes) if suffix in FORMATS_BY_SUFFIX), "text")


def _detect_parquet_layout(path: str) -> Layout:
    with open_parquet(path) as file:
        batch = next(file.iter_batches(SAMPLE_ROWS), file.schema_arrow.empty_table())
    sample = {}
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        if pa.types.is_timestamp(column.type):
            column = column.cast(pa.timestamp("s"), safe=False).cast(pa.string())
        with suppress(ValueError, OverflowError):  # Python cannot represent some values, such as nanoseconds.
            sample[name] = column.to_pylist()
    types = {field.name: field.type for field in batch.schema}
    return Layout("parquet", tuple(batch.schema.names), _truncate_sample(sample), types=types)


def _detect_json_layout(path: str, lines: Lines, table: Table) -> Layout:
    """Detect the keys and their types.

    The first rows may lack a key. An optional key is searched for in one block, and a required key in the entire file.
    """
    sample = _parse_json_columns(path, lines)
    requested = table.get_requested_columns().values()
    required_names = {normalize_name(column.name) for column in requested if column.is_required}
    for block in read_lines(path, table.encoding, KEY_SEARCH_CHARACTERS):
        for column in requested:
            if normalize_name(column.name) not in _collect_aliases(sample):
                sample = sample_json_columns(path, block, [column.name]) | sample
        if required_names <= _collect_aliases(sample):
            break
    types = {name: _infer_json_type(values) for name, values in sample.items()}
    return Layout("jsonl", tuple(sample), _truncate_sample(sample), types=types)


def _infer_json_type(values: list[Any]) -> pa.DataType:
    """Return a struct, list or string type. Numbers are read as strings, except inside lists."""
    if any(isinstance(value, dict) for value in values):
        return pa.struct({})
    lists = [value for value in values if isinstance(value, list)]
    elements = list(itertools.chain.from_iterable(lists))
    if elements and isinstance(elements[0], int | float):
        return pa.list_(pa.float64())
    return pa.list_(_infer_json_type(elements)) if lists else pa.string()


def sample_json_columns(path: str, lines: Lines, keys: Iterable[str]) -> dict[str, list[Any]]:
    """Return the columns of the first 10 lines that contain one of `keys` at any depth."""
    matching = lines.select_lines(match_pattern(lines.text, rf"(?i)(?:{build_json_key_pattern(keys)})\s*:"))
    return _parse_json_columns(path, Lines(matching.text[:10], matching.line_numbers[:10]))


def build_json_key_pattern(keys: Iterable[str]) -> str:
    """Return a regular expression that matches any of `keys` in JSON, with or without Unicode escapes."""
    return "|".join(re.escape(json.dumps(key, ensure_ascii=escaped)) for key in keys for escaped in (True, False))


def _parse_json_columns(path: str, lines: Lines) -> dict[str, list[Any]]:
    columns: dict[str, list[Any]] = {}
    for line_number, line in zip(lines.line_numbers, lines.text.to_pylist(), strict=True):
        try:
            for key, value in json.loads(line.strip() or "{}").items():
                columns.setdefault(key, []).append(value)
        except ValueError, AttributeError, RecursionError:
            message = f"{path}, row {line_number}: not a JSON object. Each line must contain one."
            if line.lstrip().startswith("["):
                message += " Convert an array with `jq -c '.[]'`."
            raise UserError(message) from None
    return columns


def _detect_text_layout(path: str, lines: Lines, table: Table) -> Layout:
    """Select the separator and header row that yield the requested columns and match the rows below.

    If `table.columns` is set there is no header, and the separator is the one that most often yields that many cells.
    """
    scored = [_score_layout(layout, lines, table) for layout in _list_candidate_layouts(lines, table)]
    best_score = max(score for score, _ in scored)
    best, *tied = [layout for score, layout in scored if score == best_score]
    if not table.columns:
        return best
    if not best.sample:
        raise UserError(
            f"{path}: no separator splits its rows into the {len(table.columns)} `columns` given "
            f"({', '.join(table.columns)}). Its first row is {lines.text[0].as_py()[:80]!r}. "
            "Name every column, or set the table's `separator`."
        )
    if best.separator == "," and any(layout.separator == ";" and layout.sample != best.sample for layout in tied):
        raise UserError(f"{path}: commas and semicolons both match its `columns`. Set the table's `separator`.")
    return best


def _list_candidate_layouts(lines: Lines, table: Table) -> list[Layout]:
    """Return the combinations of separator and header row that have the most required columns."""
    text = lines.text.to_pylist()
    separators = [table.separator] if table.separator else SEPARATORS
    if table.columns:
        comment_count = len(list(itertools.takewhile(COMMENT_PATTERN.fullmatch, text)))
        return [
            Layout("text", table.columns, separator=separator, preamble_rows=comment_count) for separator in separators
        ]
    header_indices = range(min(HEADER_SEARCH_ROWS, len(text)))
    layouts = [_parse_header(text, index, separator, table) for separator in separators for index in header_indices]
    is_required = {normalize_name(name): required for name, required in table.get_requested_columns().values()}
    counts = [sum(is_required.get(name, 0) for name in _collect_aliases(layout.columns)) for layout in layouts]
    max_count = max(counts)
    return [layout for layout, count in zip(layouts, counts, strict=True) if count == max_count]


def _parse_header(lines: list[str], index: int, separator: str, table: Table) -> Layout:
    """Return the layout in which the header starts at `lines[index]`."""
    is_quoted = table.quoted is not False and '"' in lines[index]
    header_lines = lines[index:] if is_quoted else [lines[index]]  # A quoted name may contain line breaks.
    rows = _parse_rows([line[:MAX_HEADER_CHARACTERS] for line in header_lines], separator, is_quoted)
    names, line_count = next(rows, ([], 1))
    return Layout("text", tuple(names), separator=separator, preamble_rows=index, header_rows=line_count)


def _score_layout(candidate: Layout, lines: Lines, table: Table) -> tuple[_LayoutScore, Layout]:
    """Parse the sampled rows with `candidate`, and return its score and the layout completed with a sample."""
    lines = lines.skip_lines(candidate.skipped_rows)
    is_quoted = table.quoted
    if is_quoted is None:
        counters = QuoteCounters(candidate.separator, len(candidate.columns))
        counters.add_lines(lines)
        is_quoted = counters.is_quoted
    parsed_rows = _parse_rows(lines.text.to_pylist(), candidate.separator, is_quoted)
    rows = [cells for cells, _ in parsed_rows if "".join(cells).strip()]
    columns = _align_trailing_separators(candidate.columns, rows)
    matching_rows = [row for row in rows if len(row) == len(columns)]
    sample = _truncate_sample(dict(zip(columns, zip(*matching_rows, strict=True), strict=False)))
    requested_names = {normalize_name(column.name) for column in table.get_requested_columns().values()}
    score = _LayoutScore(
        matches_most_rows=2 * len(matching_rows) >= len(rows),
        requested_column_count=len(requested_names & _collect_aliases(candidate.columns)),
        matching_row_count=len(matching_rows) if len(columns) > 1 else 0,
    )
    return score, dataclasses.replace(candidate, columns=columns, sample=sample)


def _align_trailing_separators(columns: tuple[str, ...], rows: list[list[str]]) -> tuple[str, ...]:
    """Pad or trim `columns` to the most common row width, if the header or the rows only have extra empty cells."""
    width = statistics.mode([len(row) for row in rows] or [len(columns)])
    extra_cells = [*columns[width:], *(cell for row in rows for cell in row[len(columns) :])]
    if "".join(extra_cells).strip():
        return columns
    return (*columns, *[""] * width)[:width]


def _parse_rows(lines: list[str], separator: str, is_quoted: bool) -> Iterator[tuple[list[str], int]]:
    """Yield each row's cells, and the number of lines consumed so far."""
    if not (is_quoted and is_single_byte(separator)):
        rows = split_cells(pa.array(lines, pa.string()), separator)
        yield from ((row.as_py(), line_count) for line_count, row in enumerate(rows, 1))
        return
    reader = csv.reader(lines, delimiter=separator)
    with suppress(csv.Error):  # A cell that exceeds the `csv` module's size limit only ends the sample.
        yield from ((row, reader.line_num) for row in reader)


def _truncate_sample(columns: Mapping[str, Iterable[Any]]) -> dict[str, list[str]]:
    """Return the first non-empty values of each column, as truncated text."""
    sample = {}
    for name, values in columns.items():
        texts = (str(value).strip()[:MAX_SAMPLE_VALUE_LENGTH] for value in values if value is not None)
        sample[name] = list(itertools.islice(filter(None, texts), MAX_SAMPLE_VALUES))
    return sample


def _collect_aliases(columns: Iterable[str]) -> set[str]:
    return set().union(*map(get_aliases, columns))
