"""Sparse products over the edges of a graph, with memory-efficient gradients."""

from collections.abc import Callable

import numpy as np
import scipy.sparse
import tensorflow as tf

from preprocessing.columns import encode_pairs
from trainer.layers.precision import DEFAULT_POLICY, ComputePolicy, upcast

type LinearMap = Callable[[tf.Tensor], tf.Tensor]


def build_sparse_product(
    indices: tf.Tensor, values: tf.Tensor, shape: tuple[int, int], policy: ComputePolicy = DEFAULT_POLICY
) -> LinearMap:
    """Build the function that multiplies a dense matrix by a sparse one from the left.

    This is the only function that selects the kernel. CSR is several times faster than gather and segment sum, but it
    supports neither XLA nor bfloat16, and its matrix must be built inside the `tf.function` that uses it.

    Args:
        indices: [E, 2] the coordinates of the entries, in row-major order.
        values: [E] the entries.
        shape: The dense shape of the sparse matrix.
        policy: Selects the kernel and the precision.
    """
    if policy == DEFAULT_POLICY:
        matrix = tf.raw_ops.SparseTensorToCSRSparseMatrix(indices=indices, values=values, dense_shape=shape)
        return lambda dense: tf.raw_ops.SparseMatrixMatMul(a=matrix, b=dense)
    rows, columns = tf.unstack(indices, axis=1)
    weights = policy.downcast(values)[:, None]

    def compute_product(dense: tf.Tensor) -> tf.Tensor:
        # Accumulate in float32, because a bfloat16 sum stops growing after a few hundred terms.
        messages = upcast(weights * tf.gather(policy.downcast(dense), columns))
        return tf.math.unsorted_segment_sum(messages, rows, shape[0])

    return compute_product


def apply_linear_map(vectors: tf.Tensor, forward: LinearMap, transposed: LinearMap) -> tf.Tensor:
    """Compute `forward(vectors)` with `transposed` as its gradient, so that no activations are stored."""

    @tf.custom_gradient
    def apply_forward(inputs: tf.Tensor) -> tuple[tf.Tensor, LinearMap]:
        return forward(inputs), lambda upstream: transposed(tf.convert_to_tensor(upstream))

    return apply_forward(tf.convert_to_tensor(vectors))


@tf.function(autograph=False, jit_compile=True)  # XLA fuses the gathers, so no [E, d] tensor is materialized.
def compute_edge_dots(left: tf.Tensor, right: tf.Tensor, indices: tf.Tensor) -> tf.Tensor:
    """Compute `left[a] . right[b]` for each pair (a, b) of `indices` [E, 2]."""
    return tf.reduce_sum(upcast(tf.gather(left, indices[:, 0]) * tf.gather(right, indices[:, 1])), -1)


class FixedProduct:
    """Multiplication by a constant sparse `matrix` [N, M]."""

    def __init__(self, matrix: scipy.sparse.sparray) -> None:
        self._forward = _convert_to_tensors(matrix)
        self._transposed = _convert_to_tensors(matrix.T)

    def __call__(self, vectors: tf.Tensor, policy: ComputePolicy = DEFAULT_POLICY) -> tf.Tensor:
        """Map `vectors` [M, d] to [N, d]."""
        forward = build_sparse_product(*self._forward, policy)
        transposed = build_sparse_product(*self._transposed, policy)
        return apply_linear_map(vectors, forward, transposed)


def _convert_to_tensors(matrix: scipy.sparse.sparray) -> tuple[tf.Tensor, tf.Tensor, tuple[int, int]]:
    entries = matrix.tocsr().tocoo()
    return tf.constant(np.stack(entries.coords, 1), tf.int64), tf.constant(entries.data, tf.float32), entries.shape


class EdgeSum:
    """Multiplication by a sparse matrix with a fixed pattern and differentiable entries.

    Args:
        rows: [E] the sorted row of each edge.
        columns: [E] the column of each edge.
        shape: The dense shape (N, M).
    """

    def __init__(self, rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]) -> None:
        indices = np.stack([rows, columns], 1)
        column_order = np.argsort(columns, kind="stable")
        self._shape = shape
        self._indices = tf.constant(indices, tf.int64)
        self._transposed_indices = tf.constant(indices[column_order, ::-1], tf.int64)
        self._column_order = tf.constant(column_order, tf.int64)

    def __call__(self, weights: tf.Tensor, vectors: tf.Tensor, policy: ComputePolicy = DEFAULT_POLICY) -> tf.Tensor:
        """Map `vectors` [M, d] to [N, d], with the edge `weights` [E]."""

        @tf.custom_gradient
        def compute_product(weights: tf.Tensor, vectors: tf.Tensor) -> tuple[tf.Tensor, Callable]:
            def compute_gradients(upstream: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
                upstream = tf.convert_to_tensor(upstream)
                transposed = build_sparse_product(
                    self._transposed_indices, tf.gather(weights, self._column_order), self._shape[::-1], policy
                )
                weight_gradients = compute_edge_dots(policy.downcast(upstream), policy.downcast(vectors), self._indices)
                return weight_gradients, transposed(upstream)

            return build_sparse_product(self._indices, weights, self._shape, policy)(vectors), compute_gradients

        return compute_product(weights, vectors)


class RelationSum:
    """For each head h, the weighted sum of e_r * e_t over its triples (h, r, t).

    The elementwise product is computed once for each distinct (head, relation) or once for each distinct
    (tail, relation), whichever are fewer. The triples must be sorted by head and relation.
    """

    def __init__(
        self, heads: np.ndarray, relations: np.ndarray, tails: np.ndarray, num_heads: int, num_tails: int
    ) -> None:
        head_keys, head_groups = np.unique(encode_pairs(heads, relations), return_inverse=True)
        tail_keys, tail_groups = np.unique(encode_pairs(tails, relations), return_inverse=True)
        self._num_heads = num_heads
        self._groups_by_head = len(head_keys) <= len(tail_keys)
        group_nodes, group_relations = np.divmod(head_keys if self._groups_by_head else tail_keys, 1 << 32)
        self._group_nodes = tf.constant(group_nodes, tf.int64)
        self._group_relations = tf.constant(group_relations, tf.int64)
        if not len(heads):
            self._edge_sum = None
        elif self._groups_by_head:
            self._edge_sum = EdgeSum(head_groups, tails, (len(head_keys), num_tails))
        else:
            self._edge_sum = EdgeSum(heads, tail_groups, (num_heads, len(tail_keys)))

    def __call__(
        self, weights: tf.Tensor, relations: tf.Tensor, nodes: tf.Tensor, policy: ComputePolicy = DEFAULT_POLICY
    ) -> tf.Tensor:
        """Return [num_heads, d] for the triples' `weights` [T], `relations` [R, d] and `nodes` [num_tails, d]."""
        if self._edge_sum is None:
            return tf.zeros([self._num_heads, nodes.shape[1]])
        group_relations = tf.gather(relations, self._group_relations)
        if self._groups_by_head:
            tail_sums = self._edge_sum(weights, tf.convert_to_tensor(nodes), policy)
            return tf.math.unsorted_segment_sum(tail_sums * group_relations, self._group_nodes, self._num_heads)
        return self._edge_sum(weights, group_relations * tf.gather(nodes, self._group_nodes), policy)


def normalize_rows(matrix: scipy.sparse.csr_array, power: float = 1.0) -> scipy.sparse.csr_array:
    """Divide each row by its number of entries raised to `power`."""
    return scipy.sparse.diags_array(np.maximum(np.diff(matrix.indptr), 1.0) ** -power) @ matrix
