"""Converts a raw Arrow column to text, IDs, numbers, labels or lists."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

MISSING_TOKENS = pa.array(["", "na", "n/a", "nan", "nat", "null", "none", "\\n", "#n/a"])
LABELS = {"0": 0, "0.0": 0, "0,0": 0, "false": 0, "no": 0, "1": 1, "1.0": 1, "1,0": 1, "true": 1, "yes": 1}
CATEGORY_SEPARATOR = "\n"
MAX_CELL_BYTES = 1 << 20
# These limits keep sums of weights, and of squared ratings, within float32.
MAX_NUMBER = 1e30
MAX_RATING = 1e9
PADDING_CHARACTERS = "\0\ufeff" + "".join(filter(str.isspace, map(chr, range(0x3001))))
NUMBER_PATTERN = r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"


class InvalidValueError(Exception):
    """A value that cannot be parsed. The reader that catches it adds the file name and the row number.

    Attributes:
        index: The index of the value in its column.
    """

    def __init__(self, index: int, message: str) -> None:
        super().__init__(message)
        self.index = index


def reject_values(is_invalid: pa.Array | np.ndarray, message: str) -> None:
    """Raise an `InvalidValueError` for the first true element of `is_invalid`, if there is one."""
    mask = is_invalid if isinstance(is_invalid, np.ndarray) else to_mask(is_invalid)
    if mask.any():
        raise InvalidValueError(int(mask.argmax()), message)


@contextmanager
def _map_error_index(to_row_index: Callable[[int], int]) -> Iterator[None]:
    """Map the index of an `InvalidValueError` in a derived array back to the original column."""
    try:
        yield
    except InvalidValueError as error:
        raise InvalidValueError(to_row_index(error.index), str(error)) from None


def to_mask(booleans: pa.Array) -> np.ndarray:
    """Convert a boolean array to NumPy, with False for nulls."""
    return booleans.fill_null(False).to_numpy(zero_copy_only=False)


def match_pattern(text: pa.Array, pattern: str) -> np.ndarray:
    """Return a mask of the strings that contain a match of the RE2 expression `pattern`."""
    return to_mask(pc.match_substring_regex(text, pattern))


def parse_json(lines: pa.Array, schema: pa.Schema) -> pa.Table:
    """Parse one JSON object per line into a table. Keys that are not in `schema` are ignored."""
    if not len(lines):
        return schema.empty_table()
    block = pc.binary_join(pa.ListArray.from_arrays([0, len(lines)], lines), "\n")[0].as_buffer()
    try:
        table = pyarrow.json.read_json(
            pa.BufferReader(block),
            pyarrow.json.ReadOptions(use_threads=False, block_size=block.size + 1),
            pyarrow.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="ignore"),
        )
    except pa.ArrowInvalid as error:
        cause, _, row = str(error).partition(" in row ")
        index = min(int(row), len(lines) - 1) if row.isdigit() else 0
        message = f"{cause.rstrip('.')}. Each line must be JSON, and the values of a key must have one type."
        raise InvalidValueError(index, message) from None
    if len(table) != len(lines):
        raise InvalidValueError(0, "this or a later line does not contain exactly one JSON object.")
    return table


def is_list(column: pa.Array) -> bool:
    """Return whether `column` has one of Arrow's list types."""
    return isinstance(column, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray)


def to_text(column: pa.Array) -> pa.Array:
    """Convert scalars to trimmed strings, with "" for nulls. The number 7.0 becomes "7"."""
    if pa.types.is_nested(column.type):
        first_index = int(to_mask(column.is_valid()).argmax())
        raise InvalidValueError(first_index, "is a list or object where one value was expected.")
    if isinstance(column.type, pa.UuidType):
        column = _format_uuids(column.storage)
    if pa.types.is_decimal(column.type):
        column = pc.replace_substring_regex(column.cast(pa.string()), r"\.0+$", "")
    if pa.types.is_floating(column.type):
        column = _format_floats(column)
    text = trim_padding(column.cast(pa.string()))
    is_too_long = pc.binary_length(text).to_numpy() > MAX_CELL_BYTES
    reject_values(is_too_long, f"is over {MAX_CELL_BYTES >> 20} MB. Shorten it.")
    return text


def trim_padding(text: pa.Array) -> pa.Array:
    """Strip whitespace, NUL bytes and byte-order marks from both ends, and replace nulls with ""."""
    return pc.utf8_trim(text, PADDING_CHARACTERS).fill_null("")


def _format_floats(column: pa.Array) -> pa.Array:
    numbers = column.to_numpy(zero_copy_only=False)
    is_integer = (numbers == np.floor(numbers)) & (np.abs(numbers) < 2.0**63)
    integer_text = pa.array(np.where(is_integer, numbers, 0).astype(np.int64)).cast(pa.string())
    return pc.if_else(is_integer, integer_text, pa.array(numbers, from_pandas=True).cast(pa.string()))


def _format_uuids(uuid_bytes: pa.Array) -> pa.Array:
    digits = np.frombuffer(b"".join(uuid_bytes.fill_null(bytes(16)).to_pylist()).hex().encode(), "S32")
    formatted = pc.replace_substring_regex(pa.array(digits), "^(.{8})(.{4})(.{4})(.{4})", r"\1-\2-\3-\4-")
    return pc.if_else(uuid_bytes.is_valid(), formatted, None)


def to_ids(column: pa.Array) -> pa.DictionaryArray:
    """Convert a column to dictionary-encoded string IDs."""
    ids = to_text(column).dictionary_encode()
    is_invalid = match_pattern(ids.dictionary, r"[\n\r\x00]")[ids.indices.to_numpy()]
    reject_values(is_invalid, "contains a line break or a NUL byte, which an ID must not. Check for an unclosed quote.")
    return ids


def replace_missing_with_null(text: pa.Array) -> pa.Array:
    """Replace empty strings and tokens such as "NA" with nulls."""
    return pc.if_else(pc.is_in(pc.utf8_lower(text), MISSING_TOKENS), None, text)


class NumberParser:
    """Parses the numeric columns of one file, batch by batch.

    Args:
        decimal_mark: "." or ",", or None to infer it. A batch without evidence uses the last mark inferred.
        has_semicolons: Whether the file is separated by semicolons. This suggests a locale in which a point
            separates thousands, so that `1.500` is ambiguous.
    """

    def __init__(self, decimal_mark: str | None, has_semicolons: bool = False) -> None:
        self._configured_mark = decimal_mark
        self._inferred_mark: str | None = None
        self._has_semicolons = has_semicolons

    def __call__(self, column: pa.Array, limit: float = MAX_NUMBER) -> np.ndarray:
        """Return float64 values, with NaN for missing ones. Magnitudes above `limit` are rejected."""
        if not (pa.types.is_integer(column.type) or pa.types.is_floating(column.type)):
            encoded = to_text(column).dictionary_encode()  # Few values are distinct, so parse each only once.
            codes = encoded.indices.to_numpy()
            with _map_error_index(lambda code: int((codes == code).argmax())):
                column = self._parse_text(replace_missing_with_null(encoded.dictionary)).take(codes)
        numbers = column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
        reject_values(np.abs(numbers) > limit, f"is beyond the limit of {limit:g}. Fix it, or rescale the column.")
        return numbers

    def _parse_text(self, text: pa.Array) -> pa.Array:
        mark = self._configured_mark or self._infer_decimal_mark(text)
        grouping = rf"[{'.' if mark == ',' else ','}'\pZ]"
        is_grouped = pc.match_substring_regex(text, rf"^[+-]?[1-9]\d{{0,2}}({grouping}\d{{3}})+(\{mark}\d*)?$")
        text = pc.if_else(is_grouped, pc.replace_substring_regex(text, grouping, ""), text)
        text = pc.replace_substring(text, mark, ".")
        is_invalid = pc.invert(pc.match_substring_regex(text, NUMBER_PATTERN))
        reject_values(is_invalid, "is not a number. Fix it, or leave the cell empty.")
        return text.cast(pa.float64())

    def _infer_decimal_mark(self, text: pa.Array) -> str:
        """Take a number's last mark as the decimal mark, unless it repeats or could be a thousands separator."""
        is_ambiguous = match_pattern(text, r"^[+-]?[1-9]\d{0,2}[.,]\d{3}$")
        for mark, other in ((",", "."), (".", ",")):
            implies_mark = match_pattern(text, rf"^[^{mark}]*\{mark}[^.,]*$|^[^{mark}]*\{other}\d{{3}}\{other}")
            if (implies_mark & ~is_ambiguous).any():
                self._inferred_mark = mark
                break
        if self._inferred_mark is None:
            reject_values(
                is_ambiguous & match_pattern(text, "[.,]" if self._has_semicolons else ","),
                'may have a decimal mark or a thousands separator. Set the table\'s `decimal` to "," or ".".',
            )
        return self._inferred_mark or "."


def to_labels(column: pa.Array) -> np.ndarray:
    """Convert the tokens of `LABELS` to int8 values of 0 or 1."""
    indices = pc.index_in(pc.utf8_lower(to_text(column)), pa.array(list(LABELS)))
    reject_values(indices.is_null(), "is not a label. Use 1 or 0, or set `label: false` to ignore the column.")
    return np.array(list(LABELS.values()), np.int8)[indices.to_numpy()]


def to_votes(column: pa.Array) -> np.ndarray:
    """Convert helpful votes to int32, with 0 for missing values.

    A list, or text such as `[2, 3]`, holds the helpful votes followed by the total votes.
    """
    text = pc.replace_substring_regex(to_text(take_first_elements(column)), r"^\[\s*([^,\]]*).*", r"\1")
    counts = NumberParser(".")(pc.replace_substring_regex(text, r"^([1-9]\d{0,2})\.(\d{3})$", r"\1\2"))
    return np.nan_to_num(counts).clip(-1e9, 1e9).astype(np.int32)


def take_first_elements(column: pa.Array) -> pa.Array:
    """Return the first element of each list, or null if it is empty. A column of scalars is returned unchanged."""
    if not is_list(column):
        return column
    column = column.cast(pa.list_(column.type.value_type))
    has_elements = to_mask(pc.greater(pc.list_value_length(column), 0))
    return column.values.take(pa.array(column.offsets.to_numpy()[:-1], mask=~has_elements))


def split_lists(column: pa.Array, separator: str | None) -> tuple[np.ndarray, pa.Array]:
    """Flatten a column of lists, or of text that is split at `separator`.

    Returns:
        The row index of each non-empty value, and the values as text.
    """
    row_indices = np.arange(len(column))
    if separator and not is_list(column):
        column = pc.split_pattern(to_text(column), separator)
    while is_list(column):
        row_indices = row_indices[pc.list_parent_indices(column).to_numpy()]
        column = pc.list_flatten(column)
    with _map_error_index(row_indices.item):
        text = pc.replace_substring_regex(to_text(column), r"[\s\x00]+", " ")
    is_nonempty = match_pattern(text, ".")
    return row_indices[is_nonempty], text.filter(is_nonempty)


def to_categories(column: pa.Array, separator: str | None) -> pa.Array:
    """Return each row's categories as one string, joined by `CATEGORY_SEPARATOR`."""
    row_indices, names = split_lists(column, separator)
    offsets = np.searchsorted(row_indices, np.arange(len(column) + 1)).astype(np.int32)
    return pc.binary_join(pa.ListArray.from_arrays(offsets, names), CATEGORY_SEPARATOR)


def to_joined_text(column: pa.Array) -> pa.Array:
    """Convert a column to text, joining lists of paragraphs with spaces."""
    return to_text(pc.binary_join(column.cast(pa.list_(pa.string())), " ") if is_list(column) else column)
