"""Graph attention on TF-GNN: of items over their entities, and of users over the leaders that they follow."""

from typing import Any

import numpy as np
import scipy.sparse
import tensorflow as tf
import tensorflow_gnn as tfgnn
import tf_keras as keras

from trainer.layers.base import DataLayer
from trainer.layers.graph.propagation import EdgeSum
from trainer.layers.ops.vectors import MASKED_LOGIT
from trainer.layers.precision import DEFAULT_POLICY, ComputePolicy

EDGE_SET = "edges"


class RelationAttention(DataLayer):
    """The attention weights alpha = softmax, over an item's triples, of leaky_relu(x_r . (W [x_i; x_e] + b)).

    With W = [W1, W2], the argument is (W1^T x_r) . x_i + (W2^T x_r) . x_e + x_r . b. Each term is looked up in a
    node-by-relation table, so no vector is materialized for each triple.

    Args:
        items: [T] the sorted item of each triple.
        relations: [T] the relation of each triple.
        entities: [T] the entity of each triple.
        num_items: M, the size of the catalog.
        embedding_dim: d, the size of x_i, x_r and x_e.
        seed: Seed of the initializer of W.

    Attributes:
        entity_indices: [K] the distinct `entities`. `call` and `pool` take the embeddings of only these.
        pool: Maps the weights [T] and the entity embeddings [K, d] to each item's weighted sum [M, d].
    """

    def __init__(
        self,
        items: np.ndarray,
        relations: np.ndarray,
        entities: np.ndarray,
        num_items: int,
        embedding_dim: int,
        seed: int,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.num_items = num_items
        self.embedding_dim = embedding_dim
        self.seed = seed
        entity_indices, entities = np.unique(entities, return_inverse=True)
        self.entity_indices = tf.constant(entity_indices, tf.int64)
        self.graph = build_bipartite_graph(
            entities, items, len(entity_indices), num_items, relation=tf.constant(relations, tf.int64)
        )
        self.pool = EdgeSum(items, entities, (num_items, len(entity_indices)))
        self.kernel = self.add_weight(
            "attention_kernel", (embedding_dim, 2 * embedding_dim), initializer=keras.initializers.GlorotUniform(seed)
        )
        self.bias = self.add_weight("attention_bias", (embedding_dim,), initializer="zeros")

    def call(
        self, items: tf.Tensor, entities: tf.Tensor, relations: tf.Tensor, triple_mask: tf.Tensor | None
    ) -> tf.Tensor:
        """Compute alpha [T] from the embeddings `items` [M, d], `entities` [K, d] and `relations` [R, d].

        Where `triple_mask` [T] is false, a triple is excluded from the softmax and has weight 0.
        """
        triples = self.graph.edge_sets[EDGE_SET]

        def compute_logits(endpoint: int, nodes: tf.Tensor, queries: tf.Tensor) -> tf.Tensor:
            indices = tf.stack([triples.adjacency[endpoint], triples["relation"]], 1)
            return tf.gather_nd(tf.matmul(nodes, queries, transpose_b=True), indices)

        item_queries, entity_queries = tf.split(relations @ self.kernel, 2, axis=1)
        logits = tf.gather(tf.linalg.matvec(relations, self.bias), triples["relation"])
        logits += compute_logits(tfgnn.TARGET, items, item_queries)
        logits += compute_logits(tfgnn.SOURCE, entities, entity_queries)
        logits = tf.nn.leaky_relu(logits, 0.2)
        if triple_mask is None:
            return compute_edge_softmax(self.graph, logits)
        weights = compute_edge_softmax(self.graph, tf.where(triple_mask, logits, MASKED_LOGIT))
        return tf.where(triple_mask, weights, 0.0)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {
            "num_items": self.num_items,
            "embedding_dim": self.embedding_dim,
            "seed": self.seed,
        }


class LeaderAttention(DataLayer):
    """n_u = sum_k softmax_k(z . relu(W [e_u; k] + b)) k, over the leaders k that u follows, or 0 if there are none.

    W is applied once to each user and each leader, and the two results are added for each edge.

    Args:
        followed: [N, L] users by the leaders that they follow.
        embedding_dim: d, the size of e_u and k.
        hidden_dim: The size of z.
        seed: Seed of the initializers.
    """

    def __init__(
        self, followed: scipy.sparse.csr_array, embedding_dim: int, hidden_dim: int, seed: int, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.embedding_dim = embedding_dim
        self.hidden_dim = hidden_dim
        self.seed = seed
        users, leaders = followed.tocoo().coords
        num_users, num_leaders = followed.shape
        self.graph = build_bipartite_graph(leaders, users, num_leaders, num_users)
        self._pool = EdgeSum(users, leaders, followed.shape)
        self.kernel = self.add_weight(
            "attention_kernel", (2 * embedding_dim, hidden_dim), initializer=keras.initializers.GlorotUniform(seed)
        )
        self.bias = self.add_weight("attention_bias", (hidden_dim,), initializer="zeros")
        self.query = self.add_weight(
            "attention_query", (hidden_dim,), initializer=keras.initializers.GlorotUniform(seed + 1)
        )

    def call(self, users: tf.Tensor, leaders: tf.Tensor, policy: ComputePolicy = DEFAULT_POLICY) -> tf.Tensor:
        """Compute n [N, d] from the embeddings `users` [N, d] and `leaders` [L, d]."""
        user_kernel, leader_kernel = tf.split(self.kernel, 2)
        user_terms = users @ user_kernel + self.bias
        leader_terms = leaders @ leader_kernel
        hidden = tfgnn.broadcast_node_to_edges(self.graph, EDGE_SET, tfgnn.TARGET, feature_value=user_terms)
        hidden += tfgnn.broadcast_node_to_edges(self.graph, EDGE_SET, tfgnn.SOURCE, feature_value=leader_terms)
        logits = tf.linalg.matvec(tf.nn.relu(hidden), self.query)
        return self._pool(compute_edge_softmax(self.graph, logits), leaders, policy)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {
            "embedding_dim": self.embedding_dim,
            "hidden_dim": self.hidden_dim,
            "seed": self.seed,
        }


def build_bipartite_graph(
    sources: np.ndarray, targets: np.ndarray, source_count: int, target_count: int, **edge_features: tf.Tensor
) -> tfgnn.GraphTensor:
    """Build a graph with two node sets and the one edge set `EDGE_SET`, from `sources` [E] to `targets` [E]."""
    # TensorFlow would keep int32 indices in host memory on a GPU.
    adjacency = tfgnn.Adjacency.from_indices(
        ("source", tf.constant(sources, tf.int64)), ("target", tf.constant(targets, tf.int64))
    )
    edges = tfgnn.EdgeSet.from_fields(sizes=[len(sources)], features=edge_features, adjacency=adjacency)
    # A node set has a static size only if it has a feature.
    node_sets = {
        name: tfgnn.NodeSet.from_fields(sizes=[size], features={"empty": tf.zeros([size, 0])})
        for name, size in (("source", source_count), ("target", target_count))
    }
    return tfgnn.GraphTensor.from_pieces(node_sets=node_sets, edge_sets={EDGE_SET: edges})


def compute_edge_softmax(graph: tfgnn.GraphTensor, logits: tf.Tensor) -> tf.Tensor:
    """Normalize `logits` [E] over the incoming edges of each target of a graph from `build_bipartite_graph`."""
    return tfgnn.softmax(graph, tfgnn.TARGET, edge_set_name=EDGE_SET, feature_value=logits)
