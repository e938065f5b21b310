"""The last step: validates the joins between tables, and writes the graph schema and the manifest."""

from collections.abc import Mapping

import numpy as np
from google.protobuf import text_format

from configs.errors import UserError
from preprocessing.columns import DataSplit
from preprocessing.dataset.manifest import MANIFEST_FILE, SCHEMA_FILE, Manifest, SplitReport, TableReport
from preprocessing.pipeline.input_statistics import InputStatistics
from preprocessing.pipeline.partitioning import PipelineContext
from preprocessing.pipeline.vocabulary import IdsByField, VocabularySize
from preprocessing.pipeline.writers.counters import Counters
from preprocessing.readers.sources import Source
from preprocessing.schema import TABLES, build_graph_schema
from preprocessing.splitting.plan import SplitPlan


def write_manifest(
    counters: Counters,
    sources: list[Source],
    context: PipelineContext,
    fingerprint: str,
    statistics: InputStatistics,
    plan: SplitPlan,
    vocabulary_sizes: Mapping[str, VocabularySize],
) -> None:
    """Write the manifest, which completes the dataset.

    Raises:
        UserError: If training has no positives, a side table joins nothing, or no image is readable.
    """
    counted_tables = {table for table, _ in (*counters.stored, *statistics.dropped_counts)}
    tables = [table for table in TABLES if statistics.row_counts[table] or table in counted_tables]
    reports = {table: _build_table_report(table, sources, statistics, counters) for table in tables}
    counts = counters.interactions
    with context.workspace.record_user_errors():
        if not counts["training_positives"]:
            raise UserError("No training row is a positive. Check the `label` column, `data.min_rating` and the split.")
        _check_joins(reports, statistics.ids)
        _check_images(reports, sources)
    schema_size = context.workspace.write_text(SCHEMA_FILE, text_format.MessageToString(build_graph_schema(tables)))
    manifest = Manifest(
        fingerprint=fingerprint,
        input_fingerprint=fingerprint,
        counts={kind: size.total for kind, size in vocabulary_sizes.items()},
        new_items=vocabulary_sizes["item"].total - vocabulary_sizes["item"].joined,
        tables=reports,
        split=_build_split_report(plan, "time" in context.fields["interactions"]),
        min_rating=context.min_rating,
        repeats=plan.repeats,
        repeat_share=1 - counts["pairs"] / statistics.row_counts["interactions"],
        low_rating_share=counts["low_ratings"] / counts["ratings"] if counts["ratings"] else None,
        files=dict(sorted((dict(counters.file_sizes) | schema_size).items())),
    )
    context.workspace.write_text(MANIFEST_FILE, manifest.to_json())


def _build_table_report(
    table: str, sources: list[Source], statistics: InputStatistics, counters: Counters
) -> TableReport:
    sources = [source for source in sources if source.name == table]
    num_invalid = sum(count for (name, _), count in statistics.dropped_counts.items() if name == table)
    num_read = statistics.row_counts[table] + num_invalid
    stored = {split.label: counters.stored[table, split] for split in DataSplit if counters.stored[table, split]}
    dropped = sorted((statistics.dropped_counts + counters.dropped).items())
    return TableReport(
        columns={field: column for source in sources for field, column in source.columns.items()},
        ignored_columns=list(dict.fromkeys(column for source in sources for column in source.list_ignored_columns())),
        rows_read=num_read or sum(stored.values()),  # An inferred `item_entities` table has no input rows.
        dropped={cause: count for (name, cause), count in dropped if name == table},
        stored=stored,
        joined=counters.joined[table] if TABLES[table].join_fields else None,
    )


def _build_split_report(plan: SplitPlan, has_times: bool) -> SplitReport:
    validation = plan.kind
    if plan.takes_validation_from_train:
        validation = "latest" if has_times else "random"
    cuts = plan.cutoffs and tuple(f"{np.datetime64(time, 'us').astype('datetime64[s]')}Z" for time in plan.cutoffs)
    is_from_train = plan.takes_validation_from_train and plan.kind == "given"
    return SplitReport(kind=plan.kind, validation=validation, validation_from_train=is_from_train, cuts=cuts)


def _check_joins(reports: dict[str, TableReport], example_ids: IdsByField) -> None:
    def describe_ids(table: str, field: str) -> str:
        return f"{table}.{field} has IDs like {', '.join(map(repr, example_ids[table, field].to_pylist()))}"

    for table, report in reversed(reports.items()):  # Report `item_entities` before the triples that depend on it.
        if report.joined != 0:
            continue
        field = TABLES[table].join_fields[0]
        left = table, field
        right = "interactions", "user" if TABLES[table].ids[field] == "user" else "item"
        hint = "Check the columns and the format of the IDs."
        if table == "triples":
            hint = "Add `data.item_entities` to map each item to its entity."
        elif table == "item_entities" and "entity not in triples" in report.dropped:
            left = table, "entity"
            right = "triples", "head"
        raise UserError(f"data.{table} joins nothing: {describe_ids(*left)}, but {describe_ids(*right)}. {hint}")


def _check_images(reports: dict[str, TableReport], sources: list[Source]) -> None:
    """Reject an explicitly configured image column in which no image is readable: its paths must be wrong."""
    is_configured = any(getattr(source.table, "image", None) for source in sources)
    if is_configured and "images" in reports and not reports["images"].stored:
        raise UserError(
            f"No image of data.items.image can be read, such as {next(iter(reports['images'].dropped))}. "
            "Paths are relative to `data.root`."
        )
