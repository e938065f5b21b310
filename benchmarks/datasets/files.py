"""Reading, writing and locating the files of datasets."""

from pathlib import Path

import pyarrow as pa
from pyarrow import csv

from configs.errors import UserError


def read_string_table(path: Path | str, columns: list[str] | None = None, delimiter: str = "\t") -> pa.Table:
    """Read an unquoted file and cast every column to strings. `columns` are the names for a file with no header."""
    parse_options = csv.ParseOptions(delimiter=delimiter, quote_char=False)
    table = csv.read_csv(path, csv.ReadOptions(column_names=columns), parse_options)
    return table.cast(pa.schema((name, pa.string()) for name in table.column_names))


def read_interactions(path: Path) -> pa.Table:
    """Read a TSV file, keeping the exact text of the IDs in its `user` and `item` columns."""
    convert_options = csv.ConvertOptions(column_types={"user": pa.string(), "item": pa.string()})
    return csv.read_csv(path, parse_options=csv.ParseOptions(delimiter="\t"), convert_options=convert_options)


def read_user_items(path: Path) -> dict[str, list[str]]:
    """Return the item IDs of each user in a TSV file, in file order."""
    grouped = read_interactions(path).group_by("user", use_threads=False).aggregate([("item", "list")])
    return dict(zip(grouped["user"].to_pylist(), grouped["item_list"].to_pylist(), strict=True))


def write_tsv(table: pa.Table, path: Path) -> None:
    """Write an unquoted TSV file, creating its directory."""
    path.parent.mkdir(parents=True, exist_ok=True)
    csv.write_csv(table, path, csv.WriteOptions(delimiter="\t", quoting_style="none", quoting_header="none"))


def require_file(path: Path) -> Path:
    """Return the absolute form of `path`, or raise a `UserError` if the file is missing."""
    if not path.is_file():
        raise UserError(f"{path} does not exist. Download the dataset's file to that path, or pass another directory.")
    return path.resolve()
