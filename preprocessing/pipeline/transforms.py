"""The Beam pipeline from input files to a dataset.

It has three parallel steps: reading files, encoding batches and writing buckets. Batches and buckets have about a
million rows, and all work on them is columnar. After each step, one worker gathers the results and emits the next
step's work items. Only the vocabularies must fit in memory.
"""

import dataclasses
import posixpath
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import apache_beam as beam
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from configs.errors import UserError
from preprocessing.dataset.rating_threshold import infer_min_rating
from preprocessing.pipeline.input_statistics import InputStatistics, TableBatch, merge_statistics, read_source
from preprocessing.pipeline.partitioning import PipelineContext, collect_buckets, partition_batch
from preprocessing.pipeline.vocabulary import Vocabulary, VocabularySize, build_vocabularies
from preprocessing.pipeline.writers.bucket_writer import count_validation_users, write_bucket
from preprocessing.pipeline.writers.counters import Counters, merge_counters
from preprocessing.pipeline.writers.manifest_writer import write_manifest
from preprocessing.readers.sources import Source
from preprocessing.runners.options import open_pipeline
from preprocessing.splitting.plan import SplitPlan
from preprocessing.storage.scratch_files import Workspace, load_object

NUM_EXAMPLE_IDS = 3


@dataclasses.dataclass(frozen=True)
class PipelineState:
    """The results of the earlier steps. It is saved in the workspace, and each work item carries its path."""

    statistics: InputStatistics
    """Has no batches, and only `NUM_EXAMPLE_IDS` IDs per field, for error messages."""
    context: PipelineContext
    plan: SplitPlan
    vocabularies_path: str
    vocabulary_sizes: dict[str, VocabularySize]
    counters: Counters


def run_pipeline(
    sources: list[Source], context: PipelineContext, plan: SplitPlan, fingerprint: str, beam_options: Sequence[str]
) -> None:
    """Write the dataset to the output directory of `context.workspace`. The manifest is written last."""
    paths = [context.workspace.scratch_directory, *(source.path for source in sources)]
    with open_pipeline(sources, beam_options, paths) as files:
        _ = (
            files
            | "Read" >> beam.Map(read_source, context.workspace)
            | "Vocabularies" >> Gather(_plan_encoding, context, plan)
            | "Batches" >> beam.GroupByKey()
            | "Encode" >> beam.ParDo(EncodeBatch(context))
            | "Plan" >> Gather(_plan_buckets)
            | "Buckets" >> beam.GroupByKey()
            | "Write" >> beam.Map(_write_bucket)
            | "Manifest" >> Gather(_finalize_dataset, sources, fingerprint)
        )


class Gather(beam.PTransform):
    """Calls `function(results, *arguments)` once, with the values of (index, result) elements in index order."""

    def __init__(self, function: Callable[..., Iterable | None], *arguments: object) -> None:
        super().__init__()
        self._function = function
        self._arguments = arguments

    def expand(self, indexed_results: beam.PCollection) -> beam.PCollection:
        return (
            indexed_results
            | beam.WithKeys(0)
            | beam.GroupByKey()
            | beam.MapTuple(lambda _, results: [result for _, result in sorted(dict(results).items())])
            | beam.FlatMap(self._function, *self._arguments)
        )


class EncodeBatch(beam.DoFn):
    """Applies `partition_batch`, and loads the vocabularies once per bundle."""

    def __init__(self, context: PipelineContext) -> None:
        self._context = context
        self._side_inputs: tuple[dict[str, Vocabulary], dict[str, int]] | None = None

    def process(self, work_item: tuple[int, Iterable[Any]]) -> Iterator[tuple[int, Any]]:
        index, ((state_path, batch), *_) = work_item
        if self._side_inputs is None:
            state: PipelineState = load_object(state_path)
            self._side_inputs = load_object(state.vocabularies_path), state.statistics.weighted_row_counts
        yield index, (state_path, batch.table, partition_batch(batch, self._context, *self._side_inputs))

    def finish_bundle(self) -> None:
        self._side_inputs = None


def _plan_encoding(statistics_paths: list[str], context: PipelineContext, plan: SplitPlan) -> Iterator[tuple[int, Any]]:
    """Resolve the settings that depend on the data, write the vocabularies, and emit one work item per batch."""
    statistics = merge_statistics(map(load_object, statistics_paths))
    workspace = context.workspace
    with workspace.record_user_errors():
        _check_tables_have_rows(statistics, context)
        plan = plan.resolve_cutoffs(statistics.times)
        if context.infers_min_rating:
            context = dataclasses.replace(context, min_rating=infer_min_rating(statistics.rating_counts))
    vocabularies = build_vocabularies(statistics.ids)
    batches = statistics.batches
    if "triples" in context.fields and "item_entities" not in context.fields:
        batches = [*batches, *_infer_item_entities(vocabularies, workspace)]
    example_ids = {key: ids.take(np.arange(min(NUM_EXAMPLE_IDS, len(ids)))) for key, ids in statistics.ids.items()}
    state = PipelineState(
        statistics=dataclasses.replace(statistics, ids=example_ids, batches=[]),
        context=context,
        plan=plan,
        vocabularies_path=workspace.save_object(vocabularies),
        vocabulary_sizes={
            kind: VocabularySize(len(vocabulary), vocabulary.num_joined) for kind, vocabulary in vocabularies.items()
        },
        counters=_write_vocabularies(vocabularies, workspace),
    )
    state_path = workspace.save_object(state)
    return enumerate((state_path, batch) for batch in batches)


def _plan_buckets(results: list[Any]) -> Iterator[tuple[int, Any]]:
    """Resolve the validation split, and emit one work item per bucket."""
    state: PipelineState = load_object(results[0][0])
    buckets = collect_buckets((table, batches) for _, table, batches in results)
    plan = state.plan.resolve_validation(count_validation_users(buckets, state.context, state.plan))
    state_path = state.context.workspace.save_object(dataclasses.replace(state, plan=plan))
    return enumerate((state_path, bucket) for bucket in buckets)


def _write_bucket(work_item: tuple[int, Iterable[Any]]) -> tuple[int, Any]:
    index, ((state_path, bucket), *_) = work_item
    state: PipelineState = load_object(state_path)
    return index, (state_path, write_bucket(bucket, state.context, state.plan, state.vocabulary_sizes))


def _finalize_dataset(results: list[Any], sources: list[Source], fingerprint: str) -> None:
    state: PipelineState = load_object(results[0][0])
    counters = merge_counters([state.counters, *(bucket_counters for _, bucket_counters in results)])
    write_manifest(counters, sources, state.context, fingerprint, state.statistics, state.plan, state.vocabulary_sizes)


def _check_tables_have_rows(statistics: InputStatistics, context: PipelineContext) -> None:
    for table in context.fields:
        if not statistics.row_counts[table]:
            dropped_counts = statistics.dropped_counts.items()
            causes = [f"{count:,} dropped: {cause}" for (name, cause), count in dropped_counts if name == table]
            raise UserError(f"data.{table} has no usable rows ({', '.join(causes) or 'none read'}). Check its files.")


def _infer_item_entities(vocabularies: dict[str, Vocabulary], workspace: Workspace) -> Iterator[TableBatch]:
    """Yield a default `item_entities` table, which links each item to the entity with the same ID."""
    entity_ids = vocabularies["entity"].list_ids()
    shared_ids = entity_ids.filter(pc.is_in(entity_ids, vocabularies["item"].sorted_ids)).dictionary_encode()
    if len(shared_ids):
        (spilled,) = workspace.spill_batches([pa.record_batch({"item": shared_ids, "entity": shared_ids})])
        yield TableBatch("item_entities", spilled)


def _write_vocabularies(vocabularies: dict[str, Vocabulary], workspace: Workspace) -> Counters:
    counters = Counters()
    for kind, vocabulary in vocabularies.items():
        text = "\n".join([*vocabulary.list_ids().to_pylist(), ""])
        counters.file_sizes.update(workspace.write_text(posixpath.join("vocabularies", f"{kind}.txt"), text))
    return counters
