"""Converts a file's raw batches to typed tables, and counts every dropped row."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from configs.data import Items, Tags
from configs.errors import UserError
from configs.loading import resolve_path
from preprocessing.columns import BEFORE_LOG, DataSplit
from preprocessing.parsing import value_parsers
from preprocessing.parsing.timestamps import TimestampParser
from preprocessing.readers import item_content
from preprocessing.readers.batches import RawBatch, read_batches
from preprocessing.readers.format_detection import normalize_name
from preprocessing.readers.sources import Source

ROW_NUMBER_BITS = 40
IMAGES_PER_BATCH = 2048

type Parser = Callable[[pa.Array], Any]


@dataclasses.dataclass(frozen=True)
class ValidatedBatch:
    """Typed rows of one table.

    Attributes:
        name: The table's name. One file can yield several tables, such as `interactions` and `reviews`.
        rows: One column per field. IDs are dictionary-encoded strings, and `position` orders rows across all files.
        dropped: The number of dropped rows, by cause. The causes are stored as keys in `manifest.json`.
    """

    name: str
    rows: pa.Table
    dropped: Counter[str] = dataclasses.field(default_factory=Counter)


def read_validated_batches(source: Source) -> Iterator[ValidatedBatch]:
    """Yield the rows of `source`, and of the tables that are derived from its text, attributes and images.

    Raises:
        UserError: If a value is invalid. The message names its file, row and column.
    """
    parsers = _create_parsers(source)
    for raw in read_batches(source):
        raw, columns, dropped = _drop_unusable_rows(source, raw)
        for field in source.columns:
            if field in parsers:
                columns[field] = _parse_field(source, raw, field, parsers[field])
        _reject_totals_row(source, raw, columns)
        columns["position"] = (source.index << ROW_NUMBER_BITS) + raw.row_numbers
        columns["split"] = np.full(len(raw), source.split, np.int8)
        if "time" in columns:  # Clicks from before the log are never targets, even in a test file.
            columns["split"][columns["time"] == BEFORE_LOG] = DataSplit.TRAIN
        if isinstance(source.table, Tags):
            columns["tag"] = pc.utf8_lower(columns["tag"].dictionary_decode()).dictionary_encode()
            columns["user"] = _parse_tag_users(source, raw)
        rows = pa.table(columns)
        yield ValidatedBatch(source.name, rows, +dropped)
        if isinstance(source.table, Items):
            yield from _extract_item_content(source, raw, rows)
        elif "text" in source.columns:
            yield _extract_reviews(source, raw, rows)


def list_image_paths(source: Source) -> Iterator[str]:
    """Yield the path of each image file that `source` refers to."""
    if "image" not in source.columns:
        return
    for raw in read_batches(source):
        _, paths, _ = _parse_image_paths(source, raw)
        yield from paths


def _create_parsers(source: Source) -> dict[str, Parser]:
    """Return a parser for each optional field. They keep state between the batches of one file."""
    parse_numbers = value_parsers.NumberParser(source.table.decimal, has_semicolons=source.layout.separator == ";")
    return {
        "rating": lambda column: parse_numbers(column, value_parsers.MAX_RATING).astype(np.float32),
        "weight": lambda column: _to_weights(parse_numbers(column)),
        "label": value_parsers.to_labels,
        "time": TimestampParser(source.table.date_order),
        "title": value_parsers.to_text,
        "category": lambda column: value_parsers.to_categories(column, _get_list_separator(source, "category")),
    }


def _parse_field(source: Source, raw: RawBatch, field: str, parser: Parser) -> Any:
    """Apply `parser` to the column of `field`, and add the location to its errors."""
    name = source.columns[field]
    column = raw.columns[name]
    try:
        return parser(column)
    except value_parsers.InvalidValueError as error:
        value = str(column[error.index].as_py())[:60]
        row_number = raw.row_numbers[error.index]
        raise UserError(f"{source.path}, row {row_number}, column '{name}': {value!r} {error}") from None
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError, pa.ArrowTypeError) as error:
        raise UserError(
            f"{source.path}, column '{name}': its values of type {column.type} cannot be read as "
            f"`{field}` ({error}). Save them as text, or name another column."
        ) from None


def _drop_unusable_rows(source: Source, raw: RawBatch) -> tuple[RawBatch, dict[str, Any], Counter[str]]:
    """Drop empty rows, rows without an ID and repeated headers.

    Returns:
        The remaining rows, their parsed ID columns, and the number of dropped rows by cause.
    """
    ids = {field: _parse_field(source, raw, field, value_parsers.to_ids) for field in source.table.required_fields}
    is_kept = np.ones(len(raw), bool)
    dropped = raw.dropped.copy()
    for cause, mask in _find_unusable_rows(source, raw, ids).items():
        dropped[cause] += int((is_kept & mask).sum())
        is_kept &= ~mask
    if is_kept.all():
        return raw, ids, dropped
    ids = {field: column.filter(is_kept).dictionary_decode().dictionary_encode() for field, column in ids.items()}
    return raw.select_rows(is_kept), ids, dropped


def _find_unusable_rows(source: Source, raw: RawBatch, ids: dict[str, pa.DictionaryArray]) -> dict[str, np.ndarray]:
    """Return a row mask for each cause, in order of precedence."""
    first_field = source.table.required_fields[0]
    masks = {"empty row": _match_cells(raw, _match_id(ids[first_field], ""), dict.fromkeys(raw.columns, ""))}
    masks |= {f"no {field}": _match_id(column, "") for field, column in ids.items()}
    header_cells = {name: normalize_name(name) for name in list(raw.columns)[:2]}
    if len(header_cells) > 1:  # Concatenated files repeat their header.
        candidates = _match_id(ids[first_field], normalize_name(source.columns[first_field]))
        masks["repeated header"] = _match_cells(raw, candidates, header_cells)
    return masks


def _match_id(ids: pa.DictionaryArray, lowercase_id: str) -> np.ndarray:
    """Return a mask of the rows whose ID equals `lowercase_id`, ignoring case."""
    return value_parsers.to_mask(pc.equal(pc.utf8_lower(ids.dictionary), lowercase_id))[ids.indices.to_numpy()]


def _match_cells(raw: RawBatch, candidates: np.ndarray, expected_cells: dict[str, str]) -> np.ndarray:
    """Return a mask of the `candidates` whose text columns equal `expected_cells`, ignoring case and padding."""
    mask = candidates.copy()
    for name, expected in expected_cells.items():
        if mask.any() and pa.types.is_string(raw.columns[name].type):
            cells = pc.utf8_lower(value_parsers.trim_padding(raw.columns[name].filter(mask)))
            mask[mask] = value_parsers.to_mask(pc.equal(cells, expected))
    return mask


def _reject_totals_row(source: Source, raw: RawBatch, columns: dict[str, Any]) -> None:
    """Reject a spreadsheet's final row of totals. As a rating, its sum would distort the rating scale."""
    if len(raw) <= 2:
        return
    for field in columns.keys() & {"rating", "weight"}:
        has_total_label = any("total" in columns[id_field][-1].as_py().lower() for id_field in ("user", "item"))
        if has_total_label and np.isclose(np.nansum(columns[field][:-1]), columns[field][-1]):
            raise UserError(
                f"{source.path}, row {raw.row_numbers[-1]}: this row holds the totals of the other rows. Remove it."
            )


def _to_weights(numbers: np.ndarray) -> np.ndarray:
    value_parsers.reject_values(numbers < 0, "is negative, which a weight must not be.")
    return np.nan_to_num(numbers, nan=1.0).astype(np.float32)


def _get_list_separator(source: Source, field: str) -> str | None:
    assert isinstance(source.table, Items)
    if source.table.list_separator:
        return source.table.list_separator
    return " " if source.columns[field].endswith(":token_seq") else None  # RecBole's type for lists.


def _parse_tag_users(source: Source, raw: RawBatch) -> pa.DictionaryArray:
    if "user" not in source.columns:
        return pa.repeat("", len(raw)).dictionary_encode()
    return _parse_field(source, raw, "user", value_parsers.to_ids)


def _extract_reviews(source: Source, raw: RawBatch, interactions: pa.Table) -> ValidatedBatch:
    texts, words = _tokenize_field(source, raw, "text")
    if "votes" in source.columns:
        votes = _parse_field(source, raw, "votes", value_parsers.to_votes)
    else:
        votes = np.zeros(len(texts), np.int32)
    keys = interactions.select(["user", "item", "position"])
    return _create_text_batch("reviews", keys, texts, words, text=texts, votes=votes)


def _extract_item_content(source: Source, raw: RawBatch, items: pa.Table) -> Iterator[ValidatedBatch]:
    assert isinstance(source.table, Items)
    keys = items.select(["item", "position"])
    for attribute in source.table.attributes:
        field = f"attributes.{attribute}"
        separator = _get_list_separator(source, field)
        to_triples = functools.partial(item_content.build_attribute_triples, keys["item"], attribute, separator)
        yield ValidatedBatch("attributes", _parse_field(source, raw, field, to_triples))
    if "title" in source.columns:
        texts, words = _tokenize_field(source, raw, "title")
        if "entities" in source.columns:
            entities = _parse_field(source, raw, "entities", functools.partial(item_content.align_entities, words))
        else:
            entities = item_content.align_entities(words, pa.repeat("", len(words)))
        yield _create_text_batch("titles", keys, texts, words, entities=entities)
    if "text" in source.columns:
        yield _create_text_batch("descriptions", keys, *_tokenize_field(source, raw, "text"))
    if "image" in source.columns:
        yield from _read_image_batches(source, raw, keys)


def _read_image_batches(source: Source, raw: RawBatch, keys: pa.Table) -> Iterator[ValidatedBatch]:
    row_indices, paths, url_count = _parse_image_paths(source, raw)
    for start in range(0, max(len(paths), 1), IMAGES_PER_BATCH):  # At least one batch, to report `url_count`.
        batch = slice(start, start + IMAGES_PER_BATCH)
        is_readable, pixels, dropped = item_content.read_images(paths[batch])
        if start == 0 and url_count:
            dropped["a web address, which is never fetched"] = url_count
        rows = keys.take(row_indices[batch][is_readable]).append_column("pixels", pixels)
        yield ValidatedBatch("images", rows, dropped)


def _parse_image_paths(source: Source, raw: RawBatch) -> tuple[np.ndarray, list[str], int]:
    """Return the indices of the rows that name an image file, its resolved path, and the number of HTTP URLs."""
    names = _parse_field(
        source, raw, "image", lambda column: value_parsers.to_text(value_parsers.take_first_elements(column))
    )
    is_url = value_parsers.match_pattern(names, "(?i)^https?://")
    is_present = value_parsers.to_mask(value_parsers.replace_missing_with_null(names).is_valid())
    row_indices = np.flatnonzero(is_present & ~is_url)
    paths = [resolve_path(name, source.root) for name in names.take(row_indices).to_pylist()]
    return row_indices, paths, int(is_url.sum())


def _tokenize_field(source: Source, raw: RawBatch, field: str) -> tuple[pa.Array, pa.ListArray]:
    """Return the text of `field` without HTML, and its words."""
    from preprocessing.parsing import tokenization  # Slow to import, and most tables have no text.

    texts = tokenization.strip_html(_parse_field(source, raw, field, value_parsers.to_joined_text))
    return texts, tokenization.split_words(texts)


def _create_text_batch(
    name: str, keys: pa.Table, texts: pa.Array, words: pa.ListArray, **extra_columns: pa.Array
) -> ValidatedBatch:
    """Return the rows that have words. A non-empty text without words counts as dropped."""
    rows = pa.table(dict(zip(keys.column_names, keys.columns, strict=True)) | {"words": words} | extra_columns)
    has_words = pc.list_value_length(words).to_numpy() > 0
    has_text = pc.binary_length(texts).to_numpy() > 0
    return ValidatedBatch(name, rows.filter(has_words), +Counter({"no words": int((has_text & ~has_words).sum())}))
