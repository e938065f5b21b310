"""KGIN: Wang et al., "Learning Intents behind Interactions with Knowledge Graph for Recommendation", WWW 2021.

This follows the authors' code, which adds the intent keys k_p and the "1 +" to the paper's user aggregation.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
import tf_keras as keras

from configs.models.knowledge import KginSettings
from preprocessing.dataset.training_data import TrainingData
from preprocessing.features.knowledge_graph import KNOWLEDGE_TABLES, KnowledgeGraph
from trainer.layers.base import DataLayer
from trainer.layers.graph.propagation import EdgeSum, RelationSum
from trainer.layers.id_embedding import index_by
from trainer.layers.ops.noise import apply_dropout, sample_seed
from trainer.layers.ops.vectors import normalize_vectors
from trainer.models.base.embedding import EmbeddingModel
from trainer.models.base.phase import Batch
from trainer.runtime.id_hashing import Vocabulary, get_node_vocabulary, get_relation_vocabulary

EPSILON = 1e-8


class IntentAttention(DataLayer):
    """Each user's mixture of intents, where an intent is a mixture of relations:

        e_p = sum_r softmax_r(w_pr) e_r        intent_u = sum_p softmax_p(e_u . k_p) e_p

    Args:
        relations: [R] the vocabulary of the relations.
        num_intents: P.
        embedding_dim: d.
        seeds: The initializer seeds of w (`relation_logits`) and k (`keys`).
    """

    def __init__(
        self, relations: Vocabulary, num_intents: int, embedding_dim: int, seeds: Sequence[int], **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.num_intents = num_intents
        self.embedding_dim = embedding_dim
        self.seeds = tuple(seeds)
        logit_initializer, key_initializer = map(keras.initializers.GlorotUniform, seeds)
        self.relation_logits = self.add_weight(
            "intent_weights", (num_intents, len(relations)), initializer=logit_initializer
        )
        index_by(relations, self.relation_logits, axis=1)
        self.keys = self.add_weight("intent_keys", (num_intents, embedding_dim), initializer=key_initializer)

    def compute_intents(self, relations: tf.Tensor) -> tf.Tensor:
        """Compute e_p [P, d] from the relation embeddings `relations` [R, d]."""
        return tf.nn.softmax(self.relation_logits) @ relations

    def call(self, users: tf.Tensor, intents: tf.Tensor) -> tf.Tensor:
        """Compute intent_u [N, d] from `users` [N, d] and `intents` [P, d]."""
        return tf.nn.softmax(tf.matmul(users, self.keys, transpose_b=True)) @ intents

    def compute_distance_correlation(self) -> tf.Tensor:
        """Compute the distance correlation of the intents' w, summed over pairs of intents."""
        logits = tf.convert_to_tensor(self.relation_logits)
        distances = tf.sqrt(tf.square(logits[:, :, None] - logits[:, None]) + EPSILON)
        for axis in (1, 2):
            distances -= tf.reduce_mean(distances, axis, keepdims=True)
        products = tf.einsum("pab,qab->pq", distances, distances) / logits.shape[1] ** 2
        covariances = tf.sqrt(tf.nn.relu(products) + EPSILON)
        variances = tf.linalg.diag_part(covariances)
        correlations = covariances / tf.sqrt(variances[:, None] * variances + EPSILON)
        return tf.reduce_sum(correlations * np.triu(np.ones(products.shape, np.float32), 1))

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {
            "num_intents": self.num_intents,
            "embedding_dim": self.embedding_dim,
            "seeds": self.seeds,
        }


class Kgin(EmbeddingModel):
    """The embeddings are the sum of layers 0 .. L, where

        e_h^(l+1) = normalize(mean over (h, r, t) of e_r * e_t^l)
        e_u^(l+1) = normalize(mean over u's items of e_i^l * (1 + intent_u^l))

    L is `num_layers`. `users`, `nodes` and `relations` hold e_u^0, e_h^0 and e_r, and `intents` computes intent_u.
    The loss adds `independence_weight` times the distance correlation between intents.
    """

    settings_class = KginSettings
    settings: KginSettings
    required_tables = KNOWLEDGE_TABLES
    embeds_new_items = True
    patience = 8

    def __init__(self, settings: KginSettings, data: TrainingData, seed: int, **kwargs: Any) -> None:
        super().__init__(settings, data, seed, **kwargs)
        graph = KnowledgeGraph.from_data(data, settings.num_layers, settings.inverse_relations, settings.min_links)
        self.graph = graph
        self.has_content = graph.degrees[: data.num_items] > 0

        relations = get_relation_vocabulary(data, graph.relation_indices)
        self.users = self.create_node_embedding("users", "user")
        self.nodes = self.create_node_embedding("nodes", get_node_vocabulary(data, graph))
        self.relations = self.create_embedding("relations", relations, (settings.embedding_dim,), 1.0)
        intent_seeds = (self.generate_seed(), self.generate_seed())
        self.intents = IntentAttention(relations, settings.num_intents, settings.embedding_dim, intent_seeds)

        positives = data.get_positive_rows()
        self._sum_user_items = EdgeSum(positives["user"], positives["item"], data.positives.shape)
        # Items have few relations and entities have few neighbors, so `RelationSum` groups each differently.
        self._item_triple_count = graph.offsets[data.num_items]
        self._sum_item_triples = _build_relation_sum(graph, 0, data.num_items)
        self._sum_entity_triples = _build_relation_sum(graph, data.num_items, graph.num_nodes)

    def get_base_embeddings(self) -> tf.Tensor:
        return tf.concat([self.users.embeddings, self.nodes(tf.range(self.data.num_items))], 0)

    def encode(self, batch: Batch | None) -> tf.Tensor:
        settings = self.settings
        seed = None if batch is None else batch["seed"]
        policy = self.get_policy(batch)

        def sample_edge_weights(edge_count: int, stream: int) -> tf.Tensor:
            return apply_dropout(tf.ones(edge_count), settings.edge_dropout, seed, stream)

        def normalize_sums(sums: tf.Tensor, stream: int) -> tf.Tensor:
            # After normalization, a sum equals the paper's mean.
            return normalize_vectors(apply_dropout(sums, settings.dropout, seed, stream))

        user_weights = sample_edge_weights(self.data.positives.nnz, 0)
        item_weights = sample_edge_weights(self._item_triple_count, 1)
        entity_weights = sample_edge_weights(len(self.graph.heads) - self._item_triple_count, 2)
        relations = self.relations.embeddings
        intents = self.intents.compute_intents(relations)
        users = tf.convert_to_tensor(self.users.embeddings)
        items = self.nodes(tf.range(self.data.num_items))
        nodes = self.nodes.embeddings
        total = tf.concat([users, items], 0)
        for layer in range(1, settings.num_layers + 1):
            stream = 3 * layer
            user_intents = self.intents(users, intents)
            users = normalize_sums(self._sum_user_items(user_weights, items, policy) * (1 + user_intents), stream)
            items = normalize_sums(self._sum_item_triples(item_weights, relations, nodes, policy), stream + 1)
            if layer < settings.num_layers:
                entity_sums = self._sum_entity_triples(entity_weights, relations, nodes, policy)
                nodes = tf.concat([items, normalize_sums(entity_sums, stream + 2)], 0)
            total += tf.concat([users, items], 0)
        return total

    def sample_step_inputs(self, rng: np.random.Generator) -> Batch:
        return super().sample_step_inputs(rng) | {"seed": sample_seed(rng)}

    def compute_batch_loss(self, batch: Batch) -> tf.Tensor:
        ranking_loss = super().compute_batch_loss(batch)
        return ranking_loss + self.settings.independence_weight * self.intents.compute_distance_correlation()


def _build_relation_sum(graph: KnowledgeGraph, start: int, stop: int) -> RelationSum:
    """Build the sum over the triples whose heads are the nodes `start:stop`."""
    triples = slice(graph.offsets[start], graph.offsets[stop])
    heads = graph.heads[triples] - start
    return RelationSum(heads, graph.relations[triples], graph.tails[triples], stop - start, graph.num_nodes)
