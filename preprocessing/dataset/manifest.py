"""`manifest.json`: the contents of a dataset, its inputs, and the rows that were dropped."""

import json
import posixpath

import pydantic
import tensorflow as tf

from configs.errors import UserError

FORMAT = "hearsay-dataset"
FORMAT_VERSION = 2
MANIFEST_FILE = "manifest.json"
SCHEMA_FILE = "graph/schema.pbtxt"
FEATURE_CACHE_DIRECTORY = "samples"
MERGED_REPEATS_KEY = "merged into a repeat"
"""The key of `TableReport.dropped` for the interactions that were merged with another row of the same pair."""
MAX_LISTED_CAUSES = 6


class TableReport(pydantic.BaseModel):
    """The input columns and row counts of one table."""

    columns: dict[str, str]
    """The input column of each field."""
    ignored_columns: list[str]
    rows_read: int
    dropped: dict[str, int]
    """The number of rows that were not stored, by cause."""
    stored: dict[str, int]
    """The number of rows in each split."""
    joined: int | None = None
    """For a side table, the number of stored rows that join a user or item of the interactions."""


class SplitReport(pydantic.BaseModel):
    """How the interactions were split."""

    kind: str
    validation: str
    """How validation rows were chosen: `given`, `time`, `random`, `items`, or `latest` for each user's latest."""
    validation_from_train: bool
    """Whether validation was sampled from a given training set. If so, it is trained on again before testing."""
    cuts: tuple[str, str] | None = None
    """The times at which validation and test begin."""


class Manifest(pydantic.BaseModel):
    """The contents of `manifest.json`. The field names are its keys."""

    format: str = FORMAT
    format_version: int = FORMAT_VERSION
    fingerprint: str
    """Identifies the rows for checkpoints and caches: the first `input_fingerprint` that produced them."""
    input_fingerprint: str | None = None
    """A digest of the reader's code, the settings and the input files' contents."""
    counts: dict[str, int]
    """The size of each vocabulary."""
    new_items: int = 0
    """The number of catalog items without interactions. They have the highest indices."""
    tables: dict[str, TableReport]
    split: SplitReport
    min_rating: float | None
    repeats: bool
    repeat_share: float
    """The fraction of valid interactions that repeat an earlier pair."""
    low_rating_share: float | None
    """The fraction of stored ratings below `min_rating`."""
    files: dict[str, int]
    """The size in bytes of every other file of the dataset."""

    def is_complete(self, directory: str) -> bool:
        """Return whether every listed file exists in `directory` with its recorded size."""
        sizes = {posixpath.join(directory, name): size for name, size in self.files.items()}
        return all(tf.io.gfile.exists(path) and tf.io.gfile.stat(path).length == size for path, size in sizes.items())

    def to_json(self) -> str:
        return self.model_dump_json(indent=2) + "\n"


def read_manifest(directory: str) -> Manifest | None:
    """Read the manifest of the dataset in `directory`, or return None if there is no dataset."""
    path = posixpath.join(directory, MANIFEST_FILE)
    try:
        with tf.io.gfile.GFile(path, "rb") as file:
            content = json.load(file)
    except tf.errors.NotFoundError, tf.errors.FailedPreconditionError, ValueError:
        return None
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        return None
    if content["format_version"] > FORMAT_VERSION:
        raise UserError(f"{directory} has dataset format {content['format_version']}. Upgrade Hearsay to open it.")
    return Manifest.model_validate(content)


def describe_manifest(manifest: Manifest) -> list[str]:
    """Return the lines that summarize a dataset on the console and in the report."""
    vocabularies = ", ".join(f"{count:,} {kind} IDs" for kind, count in manifest.counts.items() if count)
    if manifest.new_items:
        vocabularies += f"; {manifest.new_items:,} items have no interactions"
    lines = [vocabularies]
    lines += [f"{name}: {_describe_table(table)}" for name, table in manifest.tables.items()]
    lines += _describe_split(manifest.split, manifest.tables["interactions"].stored)
    lines.append(f"repeats: {manifest.repeat_share:.1%} of rows, {'kept as targets' if manifest.repeats else 'merged'}")
    if manifest.low_rating_share is not None and manifest.min_rating is not None:
        low_ratings = f"{manifest.low_rating_share:.1%} are below {manifest.min_rating:g}"
        lines.append(f"ratings: {low_ratings}, and are not positives (data.min_rating)")
    elif manifest.low_rating_share is not None:
        lines.append("ratings: all count as positives, however low (data.min_rating)")
    return lines


def _describe_table(table: TableReport) -> str:
    clauses = [f"{table.rows_read:,} rows"]
    if table.columns:
        clauses.append("read " + ", ".join(f"{field}={column}" for field, column in table.columns.items()))
    if table.ignored_columns:
        clauses.append(f"ignored {', '.join(table.ignored_columns)}")
    if MERGED_REPEATS_KEY in table.dropped:
        clauses.append(f"merged {table.dropped[MERGED_REPEATS_KEY]:,} repeated rows")
    causes = [f"{count:,} ({cause})" for cause, count in table.dropped.items() if cause != MERGED_REPEATS_KEY]
    if len(causes) > MAX_LISTED_CAUSES:
        causes[MAX_LISTED_CAUSES:] = [f"and {len(causes) - MAX_LISTED_CAUSES:,} more in {MANIFEST_FILE}"]
    if causes:
        clauses.append("dropped " + ", ".join(causes))
    if table.joined is not None:
        clauses.append(f"{table.joined:,} joined")
    return "; ".join(clauses)


def _describe_split(split: SplitReport, row_counts: dict[str, int]) -> list[str]:
    cutoff = f" (test from {split.cuts[1]})" if split.cuts else ""
    sizes = ", ".join(f"{count:,} {label}" for label, count in row_counts.items())
    lines = [f"split: {split.kind}{cutoff}; {sizes}"]
    if split.kind == "time" and split.validation == "latest":
        lines.append("A time cutoff leaves too few known users for validation, which uses each user's latest rows.")
    if split.validation_from_train:
        lines.append("Validation rows are held out from the training file, and trained on again before testing.")
    return lines
