"""Linear propagation over the user-item graph, either resident on the device or streamed in blocks."""

import dataclasses
from typing import Any

import numpy as np
import scipy.sparse
import tensorflow as tf
import tf_keras as keras

from preprocessing.columns import encode_pairs, find_run_bounds
from trainer.layers.graph.propagation import LinearMap, apply_linear_map, build_sparse_product
from trainer.layers.ops.noise import apply_dropout
from trainer.layers.precision import DEFAULT_POLICY, ComputePolicy


@dataclasses.dataclass(eq=False)
class DeviceGraph:
    """N users and then M items as one node set, with two directed edges for each of E interactions.

    Augmentation and dropout change only the edge weights, so they cause no retracing.
    """

    shape: tuple[int, int]
    """(N, M)."""
    indices: tf.Tensor
    """[2E, 2] the edges, in row-major order."""
    edge_interactions: tf.Tensor
    """[2E] the index of each edge's interaction."""
    weights: tf.Tensor
    """[2E] the entries of the normalized adjacency matrix A."""

    def drop_edges(self, rate: float, seed: tf.Tensor | None, stream: int) -> tf.Tensor:
        """Return the weights [2E] after dropout. Both edges of an interaction are dropped together."""
        if seed is None or rate == 0:
            return self.weights
        interaction_weights = self.weights[: self.weights.shape[0] // 2]
        return tf.gather(apply_dropout(interaction_weights, rate, seed, stream), self.edge_interactions)

    def propagate(
        self, nodes: tf.Tensor, weights: tf.Tensor, num_layers: int, policy: ComputePolicy = DEFAULT_POLICY
    ) -> tf.Tensor:
        """Compute the mean of A^l `nodes` [N + M, d] over l = 0 .. `num_layers`, where A has the entries `weights`."""
        num_nodes = sum(self.shape)
        compute_product = build_sparse_product(self.indices, weights, (num_nodes, num_nodes), policy)
        average_powers = _build_power_average(compute_product, num_layers)
        return apply_linear_map(nodes, average_powers, average_powers)  # A is symmetric.

    def split_directions(
        self, weights: tf.Tensor, policy: ComputePolicy = DEFAULT_POLICY
    ) -> tuple[LinearMap, LinearMap]:
        """Return one propagation step from items to users, and one from users to items."""
        count = weights.shape[0] // 2
        num_users = self.shape[0]
        to_users = build_sparse_product(self.indices[:count] - [0, num_users], weights[:count], self.shape, policy)
        to_items = build_sparse_product(
            self.indices[count:] - [num_users, 0], weights[count:], self.shape[::-1], policy
        )
        return (
            lambda items: apply_linear_map(items, to_users, to_items),
            lambda users: apply_linear_map(users, to_items, to_users),
        )


class InteractionGraph(DeviceGraph):
    """A device graph that also keeps its interactions on the host, where augmented views are sampled.

    Args:
        users: [E] the users of the interactions, which are sorted by user and item.
        items: [E] their items.
        shape: (N, M).
        is_valid: [E] false for padding, which has weight 0.
    """

    def __init__(
        self, users: np.ndarray, items: np.ndarray, shape: tuple[int, int], is_valid: np.ndarray | bool = True
    ) -> None:
        self.users = users
        self.items = items
        self._is_valid = is_valid
        # Equivalent to a stable argsort of `items`, but faster.
        item_order = np.sort(encode_pairs(items, np.arange(len(items)))).astype(np.int32)
        self._edge_interactions = np.append(np.arange(len(items), dtype=np.int32), item_order)
        user_edges = np.stack([users, items + shape[0]], 1)
        super().__init__(
            shape,
            indices=tf.constant(np.concatenate([user_edges, user_edges[item_order, ::-1]]), tf.int64),
            # TensorFlow would keep int32 indices in host memory on a GPU.
            edge_interactions=tf.constant(self._edge_interactions, tf.int64),
            weights=self.compute_edge_weights(np.ones(len(users), bool)),
        )

    def compute_edge_weights(self, mask: np.ndarray) -> tf.Tensor:
        """Compute 1 / sqrt(deg(u) deg(i)) [2E] within the interactions where `mask` [E] is true, and 0 elsewhere."""
        mask = mask & self._is_valid
        degrees = np.bincount(self.users, mask)[self.users] * np.bincount(self.items, mask)[self.items]
        return tf.constant((mask / np.sqrt(np.maximum(degrees, 1))).astype(np.float32)[self._edge_interactions])


class BlockwiseGraph:
    """The full graph for eager scoring, sent to the device in blocks of about `block_edge_count` edges.

    It has the interface of `DeviceGraph`, but no dropout, and it computes the weights of each block on demand.
    """

    weights = None

    def __init__(self, positives: scipy.sparse.csr_array, block_edge_count: int) -> None:
        transposed = positives.T.tocsr()
        user_scales = _compute_inverse_sqrt_degrees(positives)
        item_scales = _compute_inverse_sqrt_degrees(transposed)
        self._num_users = positives.shape[0]
        self._to_users = _build_blockwise_product(positives, user_scales, item_scales, block_edge_count)
        self._to_items = _build_blockwise_product(transposed, item_scales, user_scales, block_edge_count)

    def drop_edges(self, rate: float, seed: None, stream: int) -> None:
        """Return no weights, because scoring has no dropout."""

    def propagate(
        self, nodes: tf.Tensor, weights: None, num_layers: int, policy: ComputePolicy = DEFAULT_POLICY
    ) -> tf.Tensor:
        """Compute the mean of A^l `nodes` [N + M, d] over l = 0 .. `num_layers`."""

        def compute_product(vectors: tf.Tensor) -> tf.Tensor:
            users = vectors[: self._num_users]
            items = vectors[self._num_users :]
            return tf.concat([self._to_users(items), self._to_items(users)], 0)

        return _build_power_average(compute_product, num_layers)(tf.convert_to_tensor(nodes))

    def split_directions(self, weights: None, policy: ComputePolicy = DEFAULT_POLICY) -> tuple[LinearMap, LinearMap]:
        """Return one propagation step from items to users, and one from users to items."""
        return self._to_users, self._to_items


class LightGraphConvolution(keras.layers.Layer):
    """The mean of `num_layers` rounds of linear propagation and of the input (He et al., SIGIR 2020)."""

    def __init__(self, num_layers: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.num_layers = num_layers

    def call(
        self,
        nodes: tf.Tensor,
        graph: DeviceGraph | BlockwiseGraph,
        edge_weights: tf.Tensor | None,
        policy: ComputePolicy = DEFAULT_POLICY,
    ) -> tf.Tensor:
        """Propagate `nodes` [N + M, d] over `graph`, with `edge_weights` [2E], and return [N + M, d]."""
        return graph.propagate(nodes, edge_weights, self.num_layers, policy)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"num_layers": self.num_layers}


def _build_power_average(compute_product: LinearMap, max_power: int) -> LinearMap:
    def average_powers(vectors: tf.Tensor) -> tf.Tensor:
        scaled = vectors / (max_power + 1.0)
        total = scaled
        for _ in range(max_power):  # Horner's rule.
            total = compute_product(total) + scaled
        return total

    return average_powers


def _compute_inverse_sqrt_degrees(matrix: scipy.sparse.csr_array) -> np.ndarray:
    return np.maximum(np.diff(matrix.indptr), 1).astype(np.float32) ** -0.5


def _build_blockwise_product(
    pattern: scipy.sparse.csr_array, row_scales: np.ndarray, column_scales: np.ndarray, block_edge_count: int
) -> LinearMap:
    """Build the product with the matrix that has `row_scales[i] * column_scales[j]` at each entry of `pattern`."""

    def build_block_product(start: int, stop: int) -> LinearMap:
        block = pattern[start:stop].tocoo(copy=False)
        weights = row_scales[start + block.row] * column_scales[block.col]
        return build_sparse_product(tf.constant(np.stack(block.coords, 1), tf.int64), tf.constant(weights), block.shape)

    block_bounds = list(find_run_bounds(pattern.indptr[:-1] // block_edge_count))
    return lambda vectors: tf.concat([build_block_product(*bounds)(vectors) for bounds in block_bounds], 0)
