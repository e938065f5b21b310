"""CKE: Zhang, Yuan, Lian, Xie and Ma, "Collaborative Knowledge Base Embedding for Recommender Systems", KDD 2016.

The sign of the paper's triple term pushes true triples apart. This implementation uses the opposite sign.
"""

from typing import Any

import numpy as np
import tensorflow as tf

from configs.models.knowledge import CkeSettings
from preprocessing.columns import Columns, count_rows
from preprocessing.dataset.training_data import TrainingData
from preprocessing.features.knowledge_graph import KNOWLEDGE_TABLES, KnowledgeGraph
from trainer.layers.content.autoencoders import ImageAutoencoder, ItemAutoencoder, TextAutoencoder
from trainer.layers.graph.kg_embedding import Translation
from trainer.layers.graph.propagation import FixedProduct, normalize_rows
from trainer.layers.ops.noise import sample_seed
from trainer.layers.precision import DEFAULT_POLICY, ComputePolicy
from trainer.layers.sampling import sample_indices
from trainer.models.base.embedding import EmbeddingModel
from trainer.models.base.item_words import count_item_words
from trainer.models.base.phase import Batch
from trainer.runtime.id_hashing import get_node_vocabulary, get_relation_vocabulary


class Cke(EmbeddingModel):
    """score(u, i) = p_u . q_i, where q_i = eta_i + v_i + text_i + image_i.

    p_u is `users`, eta_i is `offsets`, v_i is the item's entry of `nodes` in the knowledge graph, and text_i and
    image_i are the codes of the `autoencoders`. A missing component is 0, and so is the offset of a new item. With
    `offset_dropout`, an item without its offset also replaces v_i with the mean of its neighbors.

    Each step adds to the ranking loss the translation loss of sampled triples, and the reconstruction errors of sampled
    texts and images. The other items keep their codes from the start of the epoch.
    """

    settings_class = CkeSettings
    settings: CkeSettings
    required_tables = (*KNOWLEDGE_TABLES, "descriptions", "titles", "images")
    embeds_new_items = True
    patience = 8

    def __init__(self, settings: CkeSettings, data: TrainingData, seed: int, **kwargs: Any) -> None:
        super().__init__(settings, data, seed, **kwargs)
        hop_count = int(settings.structure)
        self.graph = KnowledgeGraph.from_data(data, hop_count, settings.inverse_relations, settings.min_links)
        self.is_in_graph = self.graph.degrees[: data.num_items] > 0
        self.uses_structure = bool(self.is_in_graph.any())

        users = self.create_node_embedding("users", "user")
        offsets = self.create_node_embedding("offsets", "item")
        nodes = None
        if self.uses_structure:
            relations = get_relation_vocabulary(data, self.graph.relation_indices)
            self.translation = Translation(
                settings.translation, relations, settings.embedding_dim, self.generate_seed()
            )
            node_vocabulary = get_node_vocabulary(data, self.graph)
            nodes = self.create_node_embedding("nodes", node_vocabulary, self.translation.entity_dim)
            self._average_neighbors = FixedProduct(normalize_rows(self.graph.adjacency[: data.num_items]))
        self.autoencoders = self._create_autoencoders()
        # Assigned last: Keras orders weights by assignment, and released checkpoints are positional.
        self.users = users
        self.offsets = offsets
        if nodes is not None:
            self.nodes = nodes

        self.has_content = self.is_in_graph.copy()
        for autoencoder in self.autoencoders.values():
            self.has_content[autoencoder.items] = True

    def _create_autoencoders(self) -> dict[str, ItemAutoencoder]:
        settings = self.settings
        autoencoders: dict[str, ItemAutoencoder] = {}
        counts, words = count_item_words(self.data, settings.vocabulary_size)
        if settings.text and counts.nnz:
            layer_dims = (*settings.text_layers, settings.embedding_dim)
            autoencoders["text"] = TextAutoencoder(counts, words, layer_dims, settings.text_noise, self.generate_seed())
        if settings.image:
            images = self.data.read_catalog("images", "pixels")
            if count_rows(images):
                autoencoders["image"] = ImageAutoencoder(
                    images,
                    self.data.num_items,
                    settings.image_filters,
                    settings.embedding_dim,
                    settings.image_noise,
                    self.generate_seed(),
                )
        return autoencoders

    # The encoder

    def get_base_embeddings(self) -> tf.Tensor:
        return tf.concat([self.users.embeddings, self.offsets.embeddings], 0)

    def encode(self, batch: Batch | None) -> tf.Tensor:
        codes = [autoencoder.encode_catalog() for autoencoder in self.autoencoders.values()]
        return self._sum_components(self.data.is_warm, codes)

    def _sum_components(
        self, has_offset: tf.Tensor, codes: list[tf.Tensor], policy: ComputePolicy = DEFAULT_POLICY
    ) -> tf.Tensor:
        """Compute p and q [N + M, d], given the mask `has_offset` [M] and the autoencoders' `codes`, each [M, d]."""
        components = [self.offsets.embeddings * tf.cast(has_offset, tf.float32)[:, None], *codes]
        if self.uses_structure:
            structure = self.translation.get_vectors(self.nodes(tf.range(self.data.num_items)))
            if self.settings.offset_dropout:
                neighbor_means = self._average_neighbors(self.translation.get_vectors(self.nodes.embeddings), policy)
                structure = tf.where(has_offset[:, None], structure, neighbor_means)
            components.append(structure * self.is_in_graph[:, None].astype(np.float32))
        return tf.concat([self.users.embeddings, tf.add_n(components)], 0)

    # Training

    def sample_examples(self, rng: np.random.Generator) -> tuple[Columns, Batch]:
        examples, constants = super().sample_examples(rng)
        for modality, autoencoder in self.autoencoders.items():
            constants[f"{modality}_codes"] = autoencoder.encode_catalog()
        return examples, constants

    def sample_step_inputs(self, rng: np.random.Generator) -> Batch:
        settings = self.settings
        inputs = super().sample_step_inputs(rng)
        is_dropped = self.has_content & (rng.random(len(self.has_content)) < settings.offset_dropout)
        inputs["has_offset"] = self.data.is_warm & ~is_dropped
        inputs["seed"] = sample_seed(rng)
        batch_sizes = {"text": settings.text_batch_size, "image": settings.image_batch_size}
        for modality, autoencoder in self.autoencoders.items():
            inputs[f"{modality}_positions"] = sample_indices(rng, len(autoencoder.items), batch_sizes[modality])
        if self.uses_structure:
            heads = rng.choice(np.flatnonzero(self.is_in_graph), settings.triple_batch_size)
            inputs["triples"] = self.graph.corrupt_tails(rng, self.graph.sample_head_triples(rng, heads))
        return inputs

    def compute_batch_loss(self, batch: Batch) -> tf.Tensor:
        settings = self.settings
        sum_to_mean = 1 / self.data.positives.nnz  # The paper sums over the positives, and a step averages.
        reconstruction_weights = {"text": settings.text_weight, "image": settings.image_weight}
        codes = []
        loss = 0.0
        for modality, autoencoder in self.autoencoders.items():
            positions = batch[f"{modality}_positions"]
            updated_codes, error = autoencoder(batch[f"{modality}_codes"], positions, batch["seed"], policy=self.policy)
            codes.append(updated_codes)
            penalty = settings.network_regularization * autoencoder.compute_l2_penalty()
            penalty = penalty * positions.shape[0] / len(autoencoder.items)
            loss += sum_to_mean * (reconstruction_weights[modality] * error + penalty)
        if self.uses_structure:
            triple_losses = self.translation.compute_triple_loss(
                self.nodes.embeddings, batch["triples"], settings.triple_regularization, self.policy
            )
            loss += settings.triple_weight * tf.reduce_mean(triple_losses)
            if settings.translation != "transe":
                loss += sum_to_mean * settings.network_regularization * tf.nn.l2_loss(self.translation.projections)
        return loss + self.compute_ranking_loss(self._sum_components(batch["has_offset"], codes, self.policy), batch)
