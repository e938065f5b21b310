"""Streams the requested columns of a file as Arrow batches."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from configs.errors import UserError
from preprocessing.parsing.value_parsers import InvalidValueError, parse_json
from preprocessing.readers import mind
from preprocessing.readers.files import MAX_LINE_BYTES, QUOTE_HINT, Lines, open_bytes, open_parquet, read_lines
from preprocessing.readers.format_detection import build_json_key_pattern, normalize_name, sample_json_columns
from preprocessing.readers.quoting import QuoteCounters, is_single_byte, split_cells
from preprocessing.readers.sources import Source

BLOCK_BYTES = MAX_LINE_BYTES
MAX_PARQUET_BATCH_ROWS = 1 << 19
MAX_PARQUET_BATCH_BYTES = 1 << 26


@dataclasses.dataclass(frozen=True)
class RawBatch:
    """Unparsed rows of one file.

    Attributes:
        columns: The values, keyed by the file's column names.
        row_numbers: The 1-based number of each row in the file, as a spreadsheet shows it.
        dropped: The number of rows that were skipped, by cause.
    """

    columns: dict[str, pa.Array]
    row_numbers: np.ndarray
    dropped: Counter[str] = dataclasses.field(default_factory=Counter)

    def __len__(self) -> int:
        return len(self.row_numbers)

    def select_rows(self, mask: np.ndarray) -> RawBatch:
        """Return the rows for which `mask` is true, without the `dropped` counts."""
        return RawBatch({name: column.filter(mask) for name, column in self.columns.items()}, self.row_numbers[mask])


def read_batches(source: Source) -> Iterator[RawBatch]:
    """Yield the columns of `source.columns` in file order. A batch may have only `dropped` counts and no rows."""
    column_names = list(dict.fromkeys(source.columns.values()))
    match source.layout.format:
        case "mind":
            yield from _read_mind(source)
        case "parquet":
            yield from _read_parquet(source, column_names)
        case "jsonl":
            yield from _read_json_lines(source, column_names)
        case _:
            yield from _read_text(source, column_names)
    if source.layout.preamble_rows:
        yield _create_empty_batch(column_names, {"above the table": source.layout.preamble_rows})


def _create_empty_batch(column_names: list[str], dropped: dict[str, int]) -> RawBatch:
    return RawBatch({name: pa.array([], pa.string()) for name in column_names}, np.arange(0), Counter(dropped))


def _read_mind(source: Source) -> Iterator[RawBatch]:
    file_format = mind.FILE_FORMATS[source.name]
    text_source = dataclasses.replace(source, layout=dataclasses.replace(source.layout, columns=file_format.columns))
    for batch in _read_csv(text_source, list(file_format.columns), bool(source.table.quoted)):
        try:
            fields, line_indices = file_format.parse(batch.columns)
        except InvalidValueError as error:
            raise UserError(f"{source.path}, row {batch.row_numbers[error.index]}: {error}") from None
        empty_count = len(batch) - int(np.count_nonzero(np.bincount(line_indices)))
        yield RawBatch(fields, batch.row_numbers[line_indices], batch.dropped + Counter({"empty row": empty_count}))


def _read_parquet(source: Source, column_names: list[str]) -> Iterator[RawBatch]:
    next_row = 1
    with open_parquet(source.path) as file:
        byte_count = sum(file.metadata.row_group(index).total_byte_size for index in range(file.num_row_groups))
        rows_within_limit = 1 + MAX_PARQUET_BATCH_BYTES * file.metadata.num_rows // max(byte_count, 1)
        for batch in file.iter_batches(min(MAX_PARQUET_BATCH_ROWS, rows_within_limit), columns=column_names):
            yield RawBatch({name: batch[name] for name in column_names}, np.arange(next_row, next_row + len(batch)))
            next_row += len(batch)


def _read_text(source: Source, column_names: list[str]) -> Iterator[RawBatch]:
    """Use Arrow's CSV reader, except for multi-byte separators and runs of spaces, which it does not support."""
    separator = source.layout.separator
    if is_single_byte(separator):
        is_quoted = _detect_quoting(source)
        if is_quoted or separator != " ":
            return _read_csv(source, column_names, is_quoted)
    return _read_unquoted_lines(source, column_names)


def _detect_quoting(source: Source) -> bool:
    """Return whether quotes delimit cells. The first evidence can be anywhere, so this may scan the entire file."""
    if source.table.quoted is not None:
        return source.table.quoted
    counters = QuoteCounters(source.layout.separator, len(source.layout.columns))
    for lines in read_lines(source.path, source.table.encoding, BLOCK_BYTES // 4, required_text='"'):
        counters.add_lines(lines.skip_lines(source.layout.skipped_rows))
        if counters.is_conclusive:
            break
    if counters.is_ambiguous:
        raise UserError(
            f"{source.path}, row {counters.first_stray_row}: a quote opens a cell and does not end it. {QUOTE_HINT} "
            "If they delimit cells, set `quoted: true`."
        )
    return counters.is_quoted


def _read_csv(source: Source, column_names: list[str], is_quoted: bool) -> Iterator[RawBatch]:
    layout = source.layout
    # Arrow's columns are named by index, because the file's names may be empty or repeated.
    arrow_names = {name: str(layout.columns.index(name)) for name in column_names}
    last_arrow_name = str(len(layout.columns) - 1)
    blank_rows: list[int] = []
    width_errors: list[UserError] = []

    def handle_invalid_row(row: pyarrow.csv.InvalidRow) -> str:
        if not row.text.strip(f" \t\r\n{layout.separator}"):
            blank_rows.append(row.number)
            return "skip"
        width_errors.append(_create_width_error(source, row.number, row.actual_columns, row.text, is_quoted))
        return "error"

    next_row = layout.skipped_rows + 1
    last_cell = b""
    column_types = {last_arrow_name: pa.binary()} | dict.fromkeys(arrow_names.values(), pa.string())
    with open_bytes(source.path) as stream:
        try:
            for batch in _open_csv_reader(stream, source, column_types, is_quoted, handle_invalid_row):
                if not len(batch):
                    continue
                row_numbers = np.arange(next_row, next_row + len(batch) + len(blank_rows))
                row_numbers = row_numbers[~np.isin(row_numbers, blank_rows)][: len(batch)]
                yield RawBatch({name: batch[arrow_name] for name, arrow_name in arrow_names.items()}, row_numbers)
                next_row = int(row_numbers[-1]) + 1
                last_cell = batch[last_arrow_name][-1].cast(pa.binary()).as_py()
        except pa.ArrowInvalid as error:
            if "Empty CSV" not in str(error):  # A file with only a header is reported later, as an empty table.
                raise width_errors[0] if width_errors else error from None
    if b"\n" in last_cell and not _has_final_quote(source):
        # Arrow closes an open quote at the end of the file, which would merge all later rows into one cell.
        raise UserError(f"{source.path}, row {next_row - 1}: a quote opens and never closes. {QUOTE_HINT}")
    yield _create_empty_batch(column_names, {"empty row": len(blank_rows)})


def _open_csv_reader(
    stream: Any,
    source: Source,
    column_types: dict[str, pa.DataType],
    is_quoted: bool,
    invalid_row_handler: Callable[[pyarrow.csv.InvalidRow], str],
) -> pyarrow.csv.CSVStreamingReader:
    """Open a reader for the columns in `column_types`, whose keys are column indices as text."""
    return pyarrow.csv.open_csv(
        stream,
        pyarrow.csv.ReadOptions(
            use_threads=False,
            block_size=BLOCK_BYTES,
            skip_rows=source.layout.skipped_rows,
            column_names=[str(index) for index in range(len(source.layout.columns))],
            encoding=source.table.encoding,
        ),
        pyarrow.csv.ParseOptions(
            delimiter=source.layout.separator,
            quote_char='"' if is_quoted else False,
            newlines_in_values=is_quoted,
            ignore_empty_lines=False,
            invalid_row_handler=invalid_row_handler,
        ),
        pyarrow.csv.ConvertOptions(column_types=column_types, include_columns=list(column_types)),
    )


def _has_final_quote(source: Source) -> bool:
    last_lines = [lines.text[-1].as_py() for lines, _ in _read_data_lines(source) if len(lines.text)]
    return last_lines[-1].rstrip().endswith('"')


def _read_data_lines(source: Source) -> Iterator[tuple[Lines, Counter[str]]]:
    """Yield blocks of the non-empty lines below the header, each with its count of empty lines."""
    for lines in read_lines(source.path, source.table.encoding, BLOCK_BYTES):
        lines = lines.skip_lines(source.layout.skipped_rows)
        is_empty = pc.binary_length(pc.utf8_ltrim(lines.text, f" \t{source.layout.separator}")).to_numpy() == 0
        yield lines.select_lines(~is_empty), Counter({"empty row": int(is_empty.sum())})


def _read_unquoted_lines(source: Source, column_names: list[str]) -> Iterator[RawBatch]:
    layout = source.layout
    for lines, dropped in _read_data_lines(source):
        rows = split_cells(lines.text, layout.separator)
        widths = pc.list_value_length(rows).to_numpy()
        has_wrong_width = widths != len(layout.columns)
        if has_wrong_width.any():
            index = int(has_wrong_width.argmax())
            text = lines.text[index].as_py()
            raise _create_width_error(source, lines.line_numbers[index], widths[index], text, is_quoted=False)
        columns = {name: pc.list_element(rows, layout.columns.index(name)) for name in column_names}
        yield RawBatch(columns, lines.line_numbers, dropped)


def _read_json_lines(source: Source, column_names: list[str]) -> Iterator[RawBatch]:
    # Numbers are quoted before parsing, so that 7 and "7" can be in one column and long IDs keep every digit.
    key_pattern = rf"((?:{build_json_key_pattern(column_names)})\s*:\s*)"
    unquoted_value_pattern = key_pattern + r"([-\d][\d.eE+-]*?|true|false|-?Infinity)(?:\.0+)?(\s*[,}])"
    schema = pa.schema((name, source.layout.types[name]) for name in column_names)
    for lines, dropped in _read_data_lines(source):
        _reject_undetected_keys(source, lines)
        text = pc.replace_substring_regex(lines.text, key_pattern + "NaN", r"\1null")
        text = pc.replace_substring_regex(text, unquoted_value_pattern, r'\1"\2"\3')
        try:
            table = parse_json(text, schema)
        except InvalidValueError as error:
            raise UserError(f"{source.path}, row {lines.line_numbers[error.index]}: {error}") from None
        yield RawBatch({name: table[name].combine_chunks() for name in column_names}, lines.line_numbers, dropped)


def _reject_undetected_keys(source: Source, lines: Lines) -> None:
    """Reject an optional key that format detection did not reach, which would otherwise be silently ignored."""
    missing_fields = source.table.get_requested_columns().keys() - source.columns.keys()
    if not missing_fields:
        return
    for key in sample_json_columns(source.path, lines, missing_fields).keys() - source.layout.columns:
        field = normalize_name(key)
        if field in missing_fields:
            raise UserError(
                f"{source.path}: the key '{key}' first appears after row {lines.line_numbers[0] - 1}, too late to be "
                f"detected. Set `data.{source.name}.{field}` to {key} to read it, or to false."
            )


def _create_width_error(source: Source, row_number: int, width: int, text: str, is_quoted: bool) -> UserError:
    message = (
        f"{source.path}, row {row_number}: {width} cells where {len(source.layout.columns)} were expected, "
        f"in {text[:80]!r}. Fix the row, or quote a cell that contains {source.layout.separator!r}."
    )
    if is_quoted and '"' in text:
        message += f" {QUOTE_HINT}"
    return UserError(message)
