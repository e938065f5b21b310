"""The ops that an export may use. All are linked into the stock TF Serving binary.

After changing `ALLOWED_OPS`, record the op definitions again with the command in `tests/support/op_definitions.py`.
"""

from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

ALLOWED_OPS = frozenset(
    """
    AddN AddV2 All Any Asinh Assert AssignVariableOp BatchMatMulV2 BroadcastTo Cast ConcatV2 Const Cumsum
    DisableCopyOnRead EnsureShape Equal ExpandDims Fill FloorDiv FloorMod GatherNd GatherV2 Greater GreaterEqual
    HashTableV2 Identity If InitializeTableFromTextFileV2 Less LessEqual Log LogicalAnd LogicalNot LogicalOr
    LookupTableFindV2 LookupTableImportV2 LowerBound MatMul Max Maximum MergeV2Checkpoints Min Minimum Mul Neg NoOp
    NotEqual OnesLike Pack Pad PadV2 PartitionedCall Placeholder Prod RaggedBincount RaggedGather RaggedRange Range
    ReadVariableOp RealDiv Relu Reshape ResourceGather ResourceGatherNd RestoreV2 RightShift SaveV2 Select SelectV2
    Shape ShardedFilename Sigmoid Size Softmax Softplus SparseTensorDenseMatMul Squeeze StatefulPartitionedCall
    StatelessIf StatelessWhile StaticRegexFullMatch StridedSlice StringJoin Sub Sum TensorListFromTensor
    TensorListGetItem TensorListReserve TensorListSetItem TensorListStack TensorScatterUpdate Tile TopKV2 Transpose
    Unpack UnsortedSegmentSum VarHandleOp VarIsInitializedOp Where While ZerosLike
    """.split()  # noqa: SIM905
)


def find_disallowed_ops(serialized_model: bytes) -> set[str]:
    """Return the ops of a `saved_model.pb` that are not in `ALLOWED_OPS`, and "XLA" if it requires compilation."""
    graph = SavedModel.FromString(serialized_model).meta_graphs[0].graph_def
    nodes = [*graph.node, *(node for function in graph.library.function for node in function.node_def)]
    compiled = {"XLA" for node in nodes if "_XlaMustCompile" in node.attr and node.attr["_XlaMustCompile"].b}
    return ({node.op for node in nodes} - ALLOWED_OPS) | compiled
