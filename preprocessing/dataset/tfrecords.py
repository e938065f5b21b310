"""The two record types of a dataset: blocks of rows, and TF-GNN graph tensors."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import tensorflow as tf
import tensorflow_gnn as tfgnn

from preprocessing.columns import Columns, count_rows, find_run_bounds, select_rows
from preprocessing.schema import NODE_SETS, TABLES

# These keep each record at a few megabytes, far below the 2 GB limit of a protocol buffer.
BLOCK_ROWS = 1 << 16
TEXT_BLOCK_BYTES = 1 << 24
FIELD_TYPES = {
    "user": np.int32,
    "item": np.int32,
    "rating": np.float32,
    "weight": np.float32,
    "label": np.int8,
    "time": np.int64,
    "title": np.object_,
    "category": np.object_,
    "text": np.object_,
    "votes": np.int32,
    "words": np.object_,
    "entities": np.object_,
    "pixels": np.object_,
}
SCALAR_FIELDS = ("rating", "weight", "label", "time", "title", "category")
"""The fields that are stored in their input table. Tokenized text and images are stored in separate tables."""


def serialize_row_blocks(rows: Columns) -> Iterator[bytes]:
    """Yield one `tf.train.Example` per block of rows, with one feature per column. Text columns contain bytes."""
    return map(_serialize_example, _split_into_blocks(rows))


def read_rows(paths: Sequence[str], fields: Sequence[str]) -> Columns:
    """Read and concatenate `fields` from files that `serialize_row_blocks` produced."""
    features = {field: _build_feature_spec(np.dtype(FIELD_TYPES[field])) for field in fields}
    chunks = {field: [np.zeros(0, FIELD_TYPES[field])] for field in features}
    for record in _read_records(paths):
        for field, column in tf.io.parse_single_example(record, features).items():
            chunks[field].append(column.numpy().astype(FIELD_TYPES[field]))
    return {field: np.concatenate(chunks.pop(field)) for field in features}  # Only one column is in memory twice.


def serialize_graph_blocks(name: str, edges: Columns, node_counts: Mapping[str, int]) -> Iterator[bytes]:
    """Yield graph tensors that each contain every node and one block of the edge set `name`."""
    for block in _split_into_blocks({field: edges[field] for field in TABLES[name].ids}):
        yield serialize_graph(name, block, node_counts)


def serialize_graph(name: str, edges: Columns, node_counts: Mapping[str, int]) -> bytes:
    """Serialize one graph tensor in TF-GNN's encoding. Every column of `edges` but the endpoints is an edge feature."""
    endpoint_keys = dict(zip(TABLES[name].endpoints, (tfgnn.SOURCE_NAME, tfgnn.TARGET_NAME), strict=True))
    node_features = {f"nodes/{kind}.{tfgnn.SIZE_NAME}": np.array([node_counts[kind]]) for kind in NODE_SETS}
    columns = edges | {tfgnn.SIZE_NAME: np.array([count_rows(edges)])}
    edge_features = {f"edges/{name}.{endpoint_keys.get(field, field)}": column for field, column in columns.items()}
    return _serialize_example(node_features | edge_features)


def read_graph(paths: Sequence[str], schema: tfgnn.GraphSchema, node_counts: Mapping[str, int]) -> tfgnn.GraphTensor:
    """Read the graph tensors in `paths`, and concatenate their edges into one graph."""
    spec = tfgnn.create_graph_spec_from_schema_pb(schema)
    graphs = [tfgnn.parse_single_example(spec, record) for record in _read_records(paths)]

    def concatenate_columns(columns: Iterator[tf.Tensor]) -> tf.Tensor:
        return tf.concat([tf.zeros([0], tf.int32), *columns], 0)

    edge_sets = {}
    for name, edge_schema in schema.edge_sets.items():
        blocks = [graph.edge_sets[name] for graph in graphs]
        sources = concatenate_columns(block.adjacency.source for block in blocks)
        targets = concatenate_columns(block.adjacency.target for block in blocks)
        edge_sets[name] = tfgnn.EdgeSet.from_fields(
            sizes=tf.shape(sources),
            features={key: concatenate_columns(block[key] for block in blocks) for key in edge_schema.features},
            adjacency=tfgnn.Adjacency.from_indices((edge_schema.source, sources), (edge_schema.target, targets)),
        )
    node_sets = {kind: tfgnn.NodeSet.from_fields(sizes=[node_counts[kind]]) for kind in schema.node_sets}
    return tfgnn.GraphTensor.from_pieces(node_sets=node_sets, edge_sets=edge_sets)


def _split_into_blocks(rows: Columns) -> Iterator[Columns]:
    """Yield blocks of `BLOCK_ROWS` rows, or fewer if the rows contain text."""
    row_bytes = np.full(count_rows(rows), TEXT_BLOCK_BYTES // BLOCK_ROWS)
    for column in rows.values():
        if column.dtype == object:
            row_bytes += np.fromiter(map(len, column), np.int64, len(column))
    block_indices = (np.cumsum(row_bytes) - row_bytes) // TEXT_BLOCK_BYTES
    for start, stop in find_run_bounds(block_indices):
        yield select_rows(rows, slice(start, stop))


def _serialize_example(columns: Columns) -> bytes:
    example = tf.train.Example()
    for name, column in columns.items():
        feature = example.features.feature[name]
        values = {"O": feature.bytes_list, "f": feature.float_list, "i": feature.int64_list}[column.dtype.kind]
        values.value.extend(column.tolist())
    return example.SerializeToString(deterministic=True)


def _build_feature_spec(dtype: np.dtype) -> tf.io.FixedLenSequenceFeature:
    stored_dtype = {"O": tf.string, "f": tf.float32, "i": tf.int64}[dtype.kind]
    return tf.io.FixedLenSequenceFeature([], stored_dtype, allow_missing=True)


def _read_records(paths: Sequence[str]) -> Iterator[tf.Tensor]:
    return iter(tf.data.TFRecordDataset(list(paths))) if paths else iter(())
