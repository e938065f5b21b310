"""The third pass: splits one bucket's rows, and writes them as TFRecords."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from preprocessing.columns import Columns, DataSplit, count_rows, is_positive, mark_run_starts, select_rows
from preprocessing.dataset import tfrecords
from preprocessing.dataset.manifest import MERGED_REPEATS_KEY
from preprocessing.pipeline.partitioning import Bucket, PipelineContext
from preprocessing.pipeline.vocabulary import VocabularySize
from preprocessing.pipeline.writers.counters import Counters
from preprocessing.pipeline.writers.side_tables import split_reviews, split_side_table
from preprocessing.schema import ROW_TABLES, TABLES
from preprocessing.splitting.assignment import merge_interactions, split_interactions
from preprocessing.splitting.external_sort import SpilledPartition
from preprocessing.splitting.plan import SplitPlan


def count_validation_users(buckets: list[Bucket], context: PipelineContext, plan: SplitPlan) -> Iterator[int]:
    """Yield each bucket's number of users with positives in both training and validation, cheapest bucket first."""
    partitions = [
        SpilledPartition.from_batches(context.workspace, bucket.batches["interactions"])
        for bucket in buckets
        if "interactions" in bucket.batches
    ]
    for partition in sorted(partitions, key=len):
        rows = merge_interactions(split_interactions(partition, plan))
        rows = select_rows(rows, is_positive(rows, context.min_rating))
        training_users = rows["user"][rows["split"] == DataSplit.TRAIN]
        validation_users = rows["user"][rows["split"] == DataSplit.VALIDATION]
        yield len(np.intersect1d(training_users, validation_users))


def write_bucket(
    bucket: Bucket, context: PipelineContext, plan: SplitPlan, vocabulary_sizes: Mapping[str, VocabularySize]
) -> Counters:
    """Write one file per table and split of `bucket`, and return the counts for the manifest."""
    counters = Counters()
    merged_interactions = None
    for table in TABLES:  # The interactions come first, and the tables keyed by pair depend on their split.
        if table not in bucket.batches:
            continue
        partition = SpilledPartition.from_batches(context.workspace, bucket.batches[table])
        dropped_counts = Counter[str]()
        chunks: Iterable[Columns]
        if table == "interactions":
            interactions = split_interactions(partition, plan)
            merged_interactions = merge_interactions(interactions)
            dropped_counts[MERGED_REPEATS_KEY] = sum(map(count_rows, interactions)) - count_rows(merged_interactions)
            counters.interactions = _count_interactions(merged_interactions, context.min_rating)
            chunks = [merged_interactions]
        elif table == "reviews":
            chunks = split_reviews(partition, interactions)
        else:
            is_mutual = table == "follows" and context.has_mutual_follows
            chunks = split_side_table(table, partition, plan, is_mutual, merged_interactions, dropped_counts)
        records = _serialize_chunks(table, bucket.index, chunks, context, vocabulary_sizes, counters)
        with context.workspace.record_user_errors():
            counters.file_sizes.update(context.workspace.write_records(records))
        counters.dropped.update({(table, cause): count for cause, count in dropped_counts.items()})
    return counters


def _serialize_chunks(
    table: str,
    bucket_index: int,
    chunks: Iterable[Columns],
    context: PipelineContext,
    vocabulary_sizes: Mapping[str, VocabularySize],
    counters: Counters,
) -> Iterator[tuple[str, bytes]]:
    """Yield (file name, record) pairs, and add the rows to `counters`."""
    node_counts = {kind: size.total for kind, size in vocabulary_sizes.items()}
    for chunk in chunks:
        counters.joined[table] += _count_joined_rows(table, chunk, vocabulary_sizes)
        for split in map(DataSplit, np.flatnonzero(np.bincount(chunk["split"])).tolist()):
            rows = select_rows(chunk, chunk["split"] == split)
            counters.stored[table, split] += count_rows(rows)
            file_name = f"{table}/{split.label}-{bucket_index:05d}.tfrecord"
            if table in ROW_TABLES:
                columns = {field: column for field, column in rows.items() if field in tfrecords.FIELD_TYPES}
                for record in tfrecords.serialize_row_blocks(columns):
                    yield file_name, record
            if TABLES[table].is_edge_set:
                edges = select_rows(rows, is_positive(rows, context.min_rating)) if table == "interactions" else rows
                for record in tfrecords.serialize_graph_blocks(table, edges, node_counts):
                    yield f"graph/{file_name}", record


def _count_interactions(rows: Columns, min_rating: float | None) -> Counter[str]:
    counts = Counter[str]()
    counts["pairs"] = int(mark_run_starts(rows["user"], rows["item"]).sum())
    counts["training_positives"] = int((is_positive(rows, min_rating) & (rows["split"] == DataSplit.TRAIN)).sum())
    if "rating" in rows:
        ratings = rows["rating"][~np.isnan(rows["rating"])]
        counts["ratings"] = len(ratings)
        counts["low_ratings"] = int((~is_positive({"rating": ratings}, min_rating)).sum())
    return counts


def _count_joined_rows(table: str, rows: Columns, vocabulary_sizes: Mapping[str, VocabularySize]) -> int:
    schema = TABLES[table]
    if set(schema.join_fields).isdisjoint(schema.vocabulary_fields):  # Rows with unknown IDs were already dropped.
        return count_rows(rows)
    masks = [rows[field] < vocabulary_sizes[schema.ids[field]].joined for field in schema.join_fields]
    return int(np.logical_or.reduce(masks).sum())
