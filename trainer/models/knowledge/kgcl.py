"""KGCL: Yang, Huang, Xia and Li, "Knowledge Graph Contrastive Learning for Recommendation", SIGIR 2022.

Where the paper and the authors' code differ, this follows the code. docs/models.md lists our departures from both.
"""

from typing import Any

import numpy as np
import tensorflow as tf

from configs.models.knowledge import KgclSettings
from preprocessing.columns import Columns, encode_pairs, mark_run_starts
from preprocessing.dataset.training_data import TrainingData
from preprocessing.features.knowledge_graph import KNOWLEDGE_TABLES
from preprocessing.features.subgraphs import Subgraphs
from trainer.layers.graph.attention import RelationAttention
from trainer.layers.graph.interaction_graph import InteractionGraph, LightGraphConvolution
from trainer.layers.graph.kg_embedding import Translation
from trainer.layers.ops.noise import apply_dropout
from trainer.layers.ops.vectors import compute_dots, normalize_vectors
from trainer.layers.precision import DEFAULT_POLICY, ComputePolicy
from trainer.layers.sampling import sample_excluding
from trainer.models.base.contrastive import ContrastiveModel, count_contrastive_logits
from trainer.models.base.memory import ADAM_COPIES, FLOAT_BYTES, MemoryCoefficients, Workload
from trainer.models.base.phase import Batch, TrainingPhase
from trainer.models.knowledge.item_triples import get_item_triples
from trainer.runtime.id_hashing import get_relation_vocabulary, get_vocabulary, pad_if_empty

MAX_KEEP_PROBABILITY = 0.95
TRANSLATION_REGULARIZATION = 1e-3


class Kgcl(ContrastiveModel):
    """LightGCN over the users x_u and the knowledge-aware items

        h_i = x_i + sum_(r, e) alpha(i, r, e) x_e

    x_u, x_i and x_e are `users`, `items` and `entities`, and alpha is `attention` over the item's triples.

    Each epoch runs a translation phase over the triples and then samples two views of the knowledge graph. Two matching
    views of the interaction graph keep an item's interactions with a probability p_i, which grows with the consistency
    c_i of h_i between the views. The ranking phase contrasts the two.
    """

    settings_class = KgclSettings
    settings: KgclSettings
    required_tables = KNOWLEDGE_TABLES
    embeds_new_items = True
    patience = 10
    memory_coefficients = MemoryCoefficients(vectors_per_node=20, vectors_per_example=18, bytes_per_edge=130)

    def __init__(
        self, settings: KgclSettings, data: TrainingData, seed: int, subgraphs: Subgraphs | None = None, **kwargs: Any
    ) -> None:
        super().__init__(settings, data, seed, subgraphs, **kwargs)
        self.triples = get_item_triples(data)
        attended = self.triples.sample_per_item(
            np.random.default_rng(seed), settings.max_triples, settings.shared_first
        )
        self.attended_triples = attended
        self.has_content = np.bincount(self.triples.items, minlength=data.num_items) > 0

        dim = settings.embedding_dim
        relations = pad_if_empty(get_relation_vocabulary(data, self.triples.relation_indices))
        entities = pad_if_empty(get_vocabulary(data, "entity")[self.triples.entity_indices])
        self.translation = Translation(settings.translation, relations, dim, self.generate_seed())
        self.attention = RelationAttention(
            attended.items, attended.relations, attended.entities, data.num_items, dim, self.generate_seed()
        )
        self.users = self.create_node_embedding("users", "user")
        self.items = self.create_node_embedding("items", "item", self.translation.entity_dim)
        self.entities = self.create_node_embedding("entities", entities, self.translation.entity_dim)
        self.convolution = LightGraphConvolution(settings.num_layers)

    @classmethod
    def estimate_memory(cls, settings: KgclSettings, data: TrainingData, workload: Workload) -> float:
        entity_count = max(len(get_item_triples(data).entity_indices), 1)
        float_count = 2 * ADAM_COPIES * entity_count * settings.embedding_dim
        float_count += count_contrastive_logits(settings, data, workload.resolve_batch_size(settings.batch_size))
        return super().estimate_memory(settings, data, workload) + FLOAT_BYTES * float_count

    # The encoder

    def get_base_embeddings(self) -> tf.Tensor:
        return tf.concat([self.users.embeddings, self.translation.get_vectors(self.items.embeddings)], 0)

    def encode_items(
        self, triple_mask: tf.Tensor | None, seed: tf.Tensor | None, policy: ComputePolicy = DEFAULT_POLICY
    ) -> tf.Tensor:
        """Compute h [M, d] over the attended triples where `triple_mask` [T] is true. A `seed` enables dropout."""
        rate = self.settings.dropout
        items = apply_dropout(self.translation.get_vectors(self.items.embeddings), rate, seed, 0)
        if not self.has_content.any():
            return items
        entities = self.translation.get_vectors(self.entities(self.attention.entity_indices))
        entities = apply_dropout(entities, rate, seed, 1)
        alpha = apply_dropout(self.attention(items, entities, self.translation.relations, triple_mask), rate, seed, 2)
        return apply_dropout(items + self.attention.pool(alpha, entities, policy), rate, seed, 3)

    def encode(self, batch: Batch | None) -> tf.Tensor:
        graph = self.get_graph(batch)
        policy = self.get_policy(batch)
        seed = None if batch is None else batch["seeds"][2]
        nodes = tf.concat([self.users.embeddings, self.encode_items(None, seed, policy)], 0)
        edge_weights = graph.drop_edges(1 - self.settings.graph_keep, seed, 4)
        return self.convolution(nodes, graph, edge_weights, policy=policy)

    def encode_view(self, batch: Batch, view: int) -> tf.Tensor:
        items = self.encode_items(batch["triple_masks"][view], batch["seeds"][view], self.policy)
        nodes = tf.concat([self.users.embeddings, items], 0)
        return self.convolution(nodes, self.get_graph(batch), batch["edge_weights"][view], policy=self.policy)

    # The views

    def sample_epoch_inputs(self, rng: np.random.Generator) -> Batch:
        triple_dropout = self.settings.triple_dropout if self.settings.knowledge_contrast else 0.0
        triple_masks = rng.random((2, len(self.attended_triples.items))) >= triple_dropout
        probabilities = self.compute_keep_probabilities(triple_masks)
        if not self.settings.guided_augmentation:
            probabilities = np.full_like(probabilities, probabilities[self.data.positives.indices].mean())
        return {"triple_masks": list(triple_masks), "keep_probabilities": probabilities}

    def sample_views(self, rng: np.random.Generator, graph: InteractionGraph, epoch_inputs: Batch) -> Batch:
        probabilities = epoch_inputs["keep_probabilities"]
        if self.settings.drop == "edges":
            uniform_samples = rng.random((2, len(graph.items)))
        else:
            uniform_samples = rng.random((2, len(probabilities)))[:, graph.items]
        edge_masks = uniform_samples < probabilities[graph.items]
        return {"edge_weights": [graph.compute_edge_weights(mask) for mask in edge_masks]}

    def sample_step_inputs(self, rng: np.random.Generator) -> Batch:
        # One dropout seed for each of the two views, and one for the full graph.
        return super().sample_step_inputs(rng) | {"seeds": rng.integers(1 << 30, size=(3, 2))}

    def compute_keep_probabilities(self, triple_masks: np.ndarray) -> np.ndarray:
        """Compute p [M] from the two views `triple_masks` [2, T] of the knowledge graph.

            c_i = cos(h_i in view 1, h_i in view 2)        p_i = p_a w_i / mean(w)

        w is exp(c), min-max scaled and then floored at `min_consistency`. p_a is `view_keep`.
        """
        consistency = self._compute_consistency(tf.constant(triple_masks)).numpy().astype(np.float64)
        # An item without triples never changes, which is no evidence that it is reliable, so it gets the mean.
        mean_consistency = consistency[self.has_content].mean() if self.has_content.any() else 1.0
        weights = np.exp(np.where(self.has_content, consistency, mean_consistency))
        weight_range = np.ptp(weights)
        weights = (weights - weights.min()) / weight_range if weight_range > 1e-5 else np.ones_like(weights)
        weights = np.maximum(weights, self.settings.min_consistency)
        return np.minimum(self.settings.view_keep * weights / weights.mean(), MAX_KEEP_PROBABILITY)

    @tf.function(autograph=False)
    def _compute_consistency(self, triple_masks: tf.Tensor) -> tf.Tensor:
        views = [normalize_vectors(self.encode_items(mask, None)) for mask in tf.unstack(triple_masks)]
        return compute_dots(*views)

    # The translation phase

    def get_phases(self) -> list[TrainingPhase]:
        if not (self.settings.translation_pass and len(self.triples.items)):
            return super().get_phases()
        translation_phase = TrainingPhase(
            "translation", self.settings.translation_batch_size, self.sample_triples, self.compute_translation_loss
        )
        return [translation_phase, *super().get_phases()]

    def sample_triples(self, rng: np.random.Generator) -> tuple[Columns, Batch]:
        """Sample one triple of each item that has any. Its corrupted tail is from a random triple of a random item."""
        triples = self.triples
        offsets = np.flatnonzero(mark_run_starts(triples.items))
        counts = np.diff(offsets, append=len(triples.items))

        def sample_segment_entries(segments: np.ndarray) -> np.ndarray:
            return offsets[segments] + rng.integers(counts[segments])

        def sample_tails(count: int) -> np.ndarray:
            return triples.entities[sample_segment_entries(rng.integers(len(offsets), size=count))]

        indices = sample_segment_entries(np.arange(len(offsets)))
        groups = np.cumsum(mark_run_starts(triples.items, triples.relations))
        examples = {
            "head": triples.items[indices],
            "relation": triples.relations[indices],
            "tail": triples.entities[indices],
            "corrupted_tail": sample_excluding(sample_tails, groups[indices], encode_pairs(groups, triples.entities)),
        }
        return examples, {}

    def compute_translation_loss(self, batch: Batch) -> tf.Tensor:
        """Compute the pairwise loss [B] of the triples of `sample_triples`."""
        return self.translation.compute_pairwise_loss(
            self.items(batch["head"]),
            batch["relation"],
            self.entities(batch["tail"]),
            self.entities(batch["corrupted_tail"]),
            TRANSLATION_REGULARIZATION,
            self.policy,
        )
