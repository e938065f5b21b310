"""Random subgraphs of the interaction graph, which Beam writes once and training reads one at a time.

Each subgraph has every node, and each positive is an edge of exactly one subgraph.
"""

import math
import posixpath
from collections.abc import Iterable

import apache_beam as beam
import numpy as np
import pyarrow as pa
import tensorflow as tf
import tensorflow_gnn as tfgnn
from google.protobuf import text_format

from configs.errors import UserError
from preprocessing.columns import Columns, count_rows, select_rows
from preprocessing.dataset.tfrecords import serialize_graph
from preprocessing.dataset.training_data import TrainingData
from preprocessing.features.cache import FeatureCache
from preprocessing.schema import build_graph_schema
from preprocessing.splitting.external_sort import read_spilled_rows
from preprocessing.storage.scratch_files import SpilledBatch, Workspace

FORMAT_VERSION = 1
EDGE_SET = "interactions"
WEIGHT_FEATURE = "strength"
"""The stored name of the edges' sample weights."""
BLOCK_EDGES = 1 << 20

IndexedBlock = tuple[int, SpilledBatch]
"""The index of a block of positives, and some or all of its edges."""


class Subgraphs:
    """The stored subgraphs of one `TrainingData`. Create them with `sample_subgraphs`."""

    def __init__(self, directory: str, num_subgraphs: int) -> None:
        self.directory = directory
        self._num_subgraphs = num_subgraphs
        self.max_edge_count = count_rows(self.read_edges(0))  # No subgraph is larger than the first.

    def __len__(self) -> int:
        return self._num_subgraphs

    def read_edges(self, index: int) -> Columns:
        """Read the `user`, `item` and `sample_weight` of one subgraph's edges, sorted by user and item."""
        path = posixpath.join(self.directory, _format_file_name(index))
        try:
            return {name: column.numpy() for name, column in _parse_edges(tf.constant(path)).items()}
        except tf.errors.DataLossError, tf.errors.InvalidArgumentError:
            raise UserError(f"{path} is corrupt. Delete it, and it will be sampled again.") from None


def sample_subgraphs(data: TrainingData, subgraph_size: int, cache: FeatureCache) -> Subgraphs:
    """Partition the positives at random into the fewest subgraphs that average at most `subgraph_size` edges."""
    positives = data.positives
    num_subgraphs = max(1, math.ceil(positives.nnz / subgraph_size))
    header = f"{FORMAT_VERSION} {num_subgraphs} {positives.shape}".encode()
    directory = cache.ensure_entry(
        "subgraphs",
        [header, positives.indptr, positives.indices, positives.data],
        [_format_file_name(index) for index in range(num_subgraphs)],
        lambda workspace, _: _write_subgraphs(data, num_subgraphs, cache, workspace),
    )
    return Subgraphs(directory, num_subgraphs)


def build_subgraph_schema() -> tfgnn.GraphSchema:
    """Build the TF-GNN schema of a stored subgraph."""
    schema = build_graph_schema([EDGE_SET])
    schema.edge_sets[EDGE_SET].features[WEIGHT_FEATURE].dtype = tf.float32.as_datatype_enum
    return schema


@tf.function(autograph=False)
def _parse_edges(path: tf.Tensor) -> dict[str, tf.Tensor]:
    record = tf.data.TFRecordDataset(path).get_single_element()
    graph = tfgnn.parse_single_example(tfgnn.create_graph_spec_from_schema_pb(build_subgraph_schema()), record)
    edges = graph.edge_sets[EDGE_SET]
    return {"user": edges.adjacency.source, "item": edges.adjacency.target, "sample_weight": edges[WEIGHT_FEATURE]}


def _write_subgraphs(data: TrainingData, num_subgraphs: int, cache: FeatureCache, workspace: Workspace) -> None:
    positives = data.get_positive_rows()
    edges = {"user": positives["user"], "item": positives["item"], WEIGHT_FEATURE: positives["sample_weight"]}
    blocks = (
        select_rows(edges, slice(start, start + BLOCK_EDGES)) for start in range(0, count_rows(edges), BLOCK_EDGES)
    )
    spilled_blocks = workspace.spill_batches(map(pa.record_batch, blocks))
    workspace.write_text("schema.pbtxt", text_format.MessageToString(build_subgraph_schema()))
    with cache.open_pipeline(list(enumerate(spilled_blocks)), workspace) as indexed_blocks:
        _ = (
            indexed_blocks
            | "Partition" >> beam.FlatMap(_partition_block, num_subgraphs, workspace)
            | "Subgraphs" >> beam.GroupByKey()
            | "Write" >> beam.Map(_write_subgraph, data.counts, workspace)
        )


def _partition_block(block: IndexedBlock, num_subgraphs: int, workspace: Workspace) -> list[tuple[int, IndexedBlock]]:
    """Split one block's edges evenly into a shard per subgraph. The first shards take the remainder."""
    block_index, spilled_block = block
    edges = read_spilled_rows([spilled_block])
    shards = np.array_split(np.random.default_rng(block_index).permutation(count_rows(edges)), num_subgraphs)
    spilled_shards = workspace.spill_batches(pa.record_batch(select_rows(edges, np.sort(shard))) for shard in shards)
    return [(subgraph_index, (block_index, shard)) for subgraph_index, shard in enumerate(spilled_shards)]


def _write_subgraph(
    group: tuple[int, Iterable[IndexedBlock]], node_counts: dict[str, int], workspace: Workspace
) -> None:
    subgraph_index, shards = group
    shards_by_block = dict(shards)
    edges = read_spilled_rows(shards_by_block[index] for index in sorted(shards_by_block))
    workspace.write_records([(_format_file_name(subgraph_index), serialize_graph(EDGE_SET, edges, node_counts))])


def _format_file_name(index: int) -> str:
    return f"{index:05d}.tfrecord"
