"""KGAT: Wang, He, Cao, Liu and Chua, "Knowledge Graph Attention Network for Recommendation", KDD 2019."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
import tf_keras as keras

from configs.models.knowledge import KgatSettings
from preprocessing.columns import Columns, mark_run_starts
from preprocessing.dataset.training_data import TrainingData
from preprocessing.features.knowledge_graph import KNOWLEDGE_TABLES, KnowledgeGraph
from trainer.layers.graph.attention import build_bipartite_graph, compute_edge_softmax
from trainer.layers.graph.kg_embedding import Translation
from trainer.layers.graph.propagation import EdgeSum, compute_edge_dots
from trainer.layers.graph.relation_projection import project_by_relation
from trainer.layers.ops.noise import apply_dropout, sample_seed
from trainer.layers.ops.vectors import normalize_vectors
from trainer.layers.precision import DEFAULT_POLICY, ComputePolicy
from trainer.layers.sampling import sample_indices
from trainer.models.base.embedding import EmbeddingModel
from trainer.models.base.phase import Batch, TrainingPhase
from trainer.runtime.id_hashing import get_node_vocabulary, get_relation_vocabulary, get_vocabulary

TRANSLATION_REGULARIZATION = 1e-5


class BiInteractionAggregator(keras.layers.Layer):
    """e_h <- leaky_relu((e_h + n_h) W1) + leaky_relu((e_h * n_h) W2), with its own W1 and W2 at each depth.

    Args:
        dims: The size of e_h at the input and after each depth.
        seeds: One initializer seed for each W1, and then one for each W2.
    """

    def __init__(self, dims: Sequence[int], seeds: Sequence[int], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.dims = tuple(dims)
        self.seeds = tuple(seeds)
        initializers = map(keras.initializers.GlorotUniform, seeds)

        def add_kernels(prefix: str) -> list[tf.Variable]:
            return [
                self.add_weight(f"{prefix}_{depth}", shape, initializer=next(initializers))
                for depth, shape in enumerate(itertools.pairwise(dims))
            ]

        self.sum_kernels = add_kernels("sum")
        self.product_kernels = add_kernels("product")

    def call(
        self, nodes: tf.Tensor, neighborhoods: tf.Tensor, depth: int, policy: ComputePolicy = DEFAULT_POLICY
    ) -> tf.Tensor:
        """Map `nodes` e and `neighborhoods` n, both [nodes, dims[depth]], to [nodes, dims[depth + 1]]."""
        sums = policy.matmul(nodes + neighborhoods, self.sum_kernels[depth])
        products = policy.matmul(nodes * neighborhoods, self.product_kernels[depth])
        return tf.nn.leaky_relu(sums) + tf.nn.leaky_relu(products)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"dims": self.dims, "seeds": self.seeds}


class Kgat(EmbeddingModel):
    """Attentive propagation over one graph of items, entities and users, where an interaction is a triple each way.

        pi(h, r, t) = softmax over h's triples of (e_t W_r) . tanh(e_h W_r + e_r)        n_h = sum pi e_t

    `nodes` holds e at layer 0, `translation` holds e_r and W_r, and `aggregator` computes each later layer from e_h and
    n_h. A node's embedding concatenates layer 0 and the normalized later layers.

    Each epoch runs a TransR phase, computes pi from layer 0 without a gradient, and runs the ranking phase.
    """

    settings_class = KgatSettings
    settings: KgatSettings
    required_tables = KNOWLEDGE_TABLES
    embeds_new_items = True
    patience = 8

    def __init__(self, settings: KgatSettings, data: TrainingData, seed: int, **kwargs: Any) -> None:
        super().__init__(settings, data, seed, **kwargs)
        depth = len(settings.layers)
        knowledge_graph = KnowledgeGraph.from_data(data, depth, settings.inverse_relations, settings.min_links)
        self.has_content = knowledge_graph.degrees[: data.num_items] > 0

        # The users follow the nodes of the knowledge graph, which start with the items.
        num_nodes = knowledge_graph.num_nodes + data.num_users
        user_nodes = np.arange(knowledge_graph.num_nodes, num_nodes)
        users, items = data.positives.tocoo().coords
        graph = knowledge_graph.add_links(user_nodes[users], items, num_nodes).add_links(items, user_nodes[users])
        self.graph = graph
        self._user_and_item_nodes = np.append(user_nodes, np.arange(data.num_items)).astype(np.int32)
        self._sum_neighbors = EdgeSum(graph.heads, graph.tails, (num_nodes, num_nodes))
        self._attention_graph = build_bipartite_graph(graph.tails, graph.heads, num_nodes, num_nodes)
        is_new_query = mark_run_starts(graph.heads, graph.relations)
        self._query_heads = tf.constant(graph.heads[is_new_query])
        self._query_relations = tf.constant(graph.relations[is_new_query])
        self._query_tail_pairs = tf.constant(np.stack([np.cumsum(is_new_query) - 1, graph.tails], 1))

        node_vocabulary = np.append(get_node_vocabulary(data, knowledge_graph), get_vocabulary(data, "user"))
        nodes = self.create_node_embedding("nodes", node_vocabulary)
        relations = get_relation_vocabulary(data, graph.relation_indices)
        self.translation = Translation("transr", relations, settings.embedding_dim, self.generate_seed())
        kernel_seeds = [self.generate_seed() for _ in range(2 * depth)]
        self.aggregator = BiInteractionAggregator((settings.embedding_dim, *settings.layers), kernel_seeds)
        # Assigned last: Keras orders weights by assignment, and released checkpoints are positional.
        self.nodes = nodes

    # The encoder

    def get_base_embeddings(self) -> tf.Tensor:
        return self.nodes(self._user_and_item_nodes)

    @tf.function(autograph=False)
    def compute_attention(self) -> tf.Tensor:
        """Compute pi [T]. Triples with the same head and relation share the query tanh(e_h W_r + e_r) W_r^T."""
        translation = self.translation
        heads = self.nodes(self._query_heads)
        relations = self._query_relations
        translated = tf.tanh(translation.project(heads, relations) + tf.gather(translation.relations, relations))
        transposed_projections = tf.linalg.matrix_transpose(translation.projections)
        queries = project_by_relation(translated, relations, transposed_projections, heads.shape[0])
        logits = compute_edge_dots(queries, tf.convert_to_tensor(self.nodes.embeddings), self._query_tail_pairs)
        return compute_edge_softmax(self._attention_graph, logits)

    def encode(self, batch: Batch | None) -> tf.Tensor:
        attention = tf.stop_gradient(self.compute_attention()) if batch is None else batch["attention"]
        seed = None if batch is None else batch["seed"]
        policy = self.get_policy(batch)
        nodes = tf.convert_to_tensor(self.nodes.embeddings)
        outputs = [self.get_base_embeddings()]
        for depth in range(len(self.settings.layers)):
            nodes = self.aggregator(nodes, self._sum_neighbors(attention, nodes, policy), depth, policy=policy)
            nodes = apply_dropout(nodes, self.settings.dropout, seed, depth)
            outputs.append(normalize_vectors(tf.gather(nodes, self._user_and_item_nodes)))
        return tf.concat(outputs, 1)

    # Training

    def get_phases(self) -> list[TrainingPhase]:
        translation_phase = TrainingPhase(
            "translation", self.settings.triple_batch_size, self.sample_triples, self.compute_translation_loss
        )
        return [translation_phase, *super().get_phases()]

    def sample_examples(self, rng: np.random.Generator) -> tuple[Columns, Batch]:
        examples, constants = super().sample_examples(rng)
        return examples, constants | {"attention": self.compute_attention()}

    def sample_step_inputs(self, rng: np.random.Generator) -> Batch:
        return super().sample_step_inputs(rng) | {"seed": sample_seed(rng)}

    def sample_triples(self, rng: np.random.Generator) -> tuple[Columns, Batch]:
        """Sample `triples_per_epoch` triples, each with a corrupted tail."""
        triple_count = len(self.graph.heads)
        indices = sample_indices(rng, triple_count, self.settings.triples_per_epoch or triple_count)
        return self.graph.corrupt_tails(rng, indices), {}

    def compute_translation_loss(self, batch: Batch) -> tf.Tensor:
        """Compute the TransR loss [B] of the triples of `sample_triples`."""
        return self.translation.compute_triple_loss(
            self.nodes.embeddings, batch, TRANSLATION_REGULARIZATION, self.policy
        )
