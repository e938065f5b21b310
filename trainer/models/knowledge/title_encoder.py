"""DKN's title encoder, KCNN: a convolution over words, their entities, and the neighbors of those entities."""

import dataclasses
from typing import Any, Self

import numpy as np
import tensorflow as tf
import tf_keras as keras

from configs.models.knowledge import DknSettings
from preprocessing.dataset.documents import Documents
from preprocessing.dataset.training_data import TrainingData
from preprocessing.features.knowledge_graph import KnowledgeGraph
from trainer.layers.base import DataLayer
from trainer.layers.graph.kg_embedding import Translation
from trainer.layers.graph.propagation import FixedProduct, normalize_rows
from trainer.layers.id_embedding import index_by
from trainer.layers.ops.noise import apply_dropout
from trainer.layers.precision import DEFAULT_POLICY, ComputePolicy
from trainer.runtime.id_hashing import (
    Vocabulary,
    get_node_vocabulary,
    get_relation_vocabulary,
    get_vocabulary,
    pad_if_empty,
)


@dataclasses.dataclass(frozen=True)
class Titles:
    """The title of each of M items, truncated or padded to T tokens."""

    words: np.ndarray
    """[M, T] indices into `word_vocabulary`, or -1 for none."""
    nodes: np.ndarray
    """[M, T] the node of `graph` that each token mentions, or -1 for none."""
    word_vocabulary: Vocabulary
    graph: KnowledgeGraph
    """The one-hop neighborhood of the items and of the mentioned entities."""

    @classmethod
    def from_data(cls, settings: DknSettings, data: TrainingData) -> Titles:
        """Read the titles. If a title mentions no entity and its item is in the graph, each token mentions it."""
        table = data.read_catalog("titles")
        items = table["item"]
        documents = Documents.unpack(table["words"])

        def pad_documents(documents: Documents) -> np.ndarray:
            padded = np.full((data.num_items, settings.title_length), -1, np.int32)
            padded[items] = documents.to_padded(np.arange(len(items)), settings.title_length)
            return padded

        # A word that occurs only in the titles of new items would keep its random embedding.
        warm_documents = Documents.unpack(table["words"][data.is_warm[items]])
        word_indices = warm_documents.find_most_frequent(
            data.read_ids("word"), settings.vocabulary_size, stop_words=True
        )
        words = pad_documents(documents.reindex_words(word_indices))
        word_vocabulary = pad_if_empty(get_vocabulary(data, "word")[word_indices[: words.max() + 1]])

        entities = pad_documents(Documents.unpack(table["entities"]))
        roots = entities[entities >= 0]
        graph = KnowledgeGraph.from_data(data, 1, settings.inverse_relations, settings.min_links, roots)
        nodes = np.append(graph.entity_nodes, -1)[entities]
        is_trained = np.append(graph.degrees > 0, False)
        is_trained[nodes[data.is_warm]] = True
        nodes = np.where(is_trained[nodes], nodes, -1)

        lengths = np.ones(data.num_items, int)
        lengths[items] = documents.lengths
        uses_item_node = (nodes < 0).all(1) & (graph.degrees[: data.num_items] > 0)
        mentions_item = uses_item_node[:, None] & (np.arange(settings.title_length) < lengths[:, None])
        nodes = np.where(mentions_item, np.arange(data.num_items)[:, None], nodes).astype(np.int32)
        return cls(words, nodes, word_vocabulary, graph)

    @property
    def mask(self) -> np.ndarray:
        """[M, T] whether each token has a word or a node."""
        return (self.words >= 0) | (self.nodes >= 0)


class TitleEncoder(DataLayer):
    """Encodes a title as the concatenation, over the filters H of each width l, of

        c = max over t of relu(H . [x_t; ...; x_(t+l-1)] + b)
        x_t = [w_t; g(e_t); g(context(e_t))]        g(e) = tanh(e M + b_M)

    w_t is a row of `word_vectors`, e_t is a row of `nodes`, M is `entity_kernel`, and context(e) is the mean of e's
    neighbors. A missing word, entity or context is 0.
    """

    def __init__(self, settings: DknSettings, data: TrainingData, seed: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.settings = settings
        self.seed = seed
        self.titles = Titles.from_data(settings, data)
        graph = self.titles.graph
        # The appended -1 makes position 0 the padding, whether or not a title has any.
        mentioned_nodes, positions = np.unique(np.append(self.titles.nodes, -1), return_inverse=True)
        self._mentioned_nodes = mentioned_nodes[1:]
        node_positions = positions[:-1].reshape(self.titles.nodes.shape) - 1
        # A tensor is captured as an argument of the step, whereas an array would be copied into its graph.
        self._tokens = tf.constant(np.stack([self.titles.words, node_positions, self.titles.mask], 1), tf.int64)

        has_triples = len(graph.heads) > 0
        has_entities = len(self._mentioned_nodes) > 0
        is_enabled = {"entities": settings.entities, "context": settings.context and has_triples}
        self.channels = tuple(channel for channel in is_enabled if has_entities and is_enabled[channel])
        self.learns_triples = bool(self.channels) and has_triples

        dim = settings.embedding_dim
        rng = np.random.default_rng(seed)

        def add_normal_weight(name: str, shape: tuple[int, ...], stddev: float) -> tf.Variable:
            initializer = keras.initializers.RandomNormal(0, stddev, int(rng.integers(1 << 30)))
            return self.add_weight(name, shape, initializer=initializer)

        def add_embedding(name: str, vocabulary: Vocabulary, size: int) -> tf.Variable:
            return index_by(vocabulary, add_normal_weight(name, (len(vocabulary), size), settings.initial_scale))

        self.word_vectors = add_embedding("words", self.titles.word_vocabulary, dim)
        if self.learns_triples:
            relations = get_relation_vocabulary(data, graph.relation_indices)
            self.translation = Translation(settings.translation, relations, dim, seed, clip=True)
            self._average_neighbors = FixedProduct(normalize_rows(graph.adjacency[self._mentioned_nodes]))
        if self.channels:
            entity_dim = self.translation.entity_dim if self.learns_triples else dim
            self.nodes = add_embedding("nodes", get_node_vocabulary(data, graph), entity_dim)
            self.entity_kernel = add_normal_weight("entity_kernel", (dim, dim), dim**-0.5)
            self.entity_bias = add_normal_weight("entity_bias", (dim,), 0)
        window_dims = [width * dim * (1 + len(self.channels)) for width in settings.filter_widths]
        self.filters = [
            add_normal_weight(f"filters_{index}", (window_dim, settings.num_filters), window_dim**-0.5)
            for index, window_dim in enumerate(window_dims)
        ]
        self.filter_bias = add_normal_weight("filter_bias", (len(self.filters), settings.num_filters), 0)

    def call(
        self, items: tf.Tensor, seed: tf.Tensor | None = None, policy: ComputePolicy = DEFAULT_POLICY
    ) -> tf.Tensor:
        """Encode the titles of `items` [B] as [B, len(filter_widths) * num_filters]. A `seed` enables dropout."""
        settings = self.settings
        words, node_positions, mask = tf.unstack(tf.gather(self._tokens, items), axis=1)
        inputs = [_gather_or_zero(apply_dropout(self.word_vectors, settings.dropout, seed, 0), words)]
        for stream, channel in enumerate(self.channels, 1):
            vectors = apply_dropout(self._encode_channel(channel, policy), settings.dropout, seed, stream)
            inputs.append(_gather_or_zero(vectors, node_positions))
        padded = tf.pad(tf.concat(inputs, 2), [(0, 0), (0, max(settings.filter_widths) - 1), (0, 0)])
        mask = tf.cast(mask, tf.float32)[:, :, None]
        pooled = []
        for width, kernel, bias in zip(settings.filter_widths, self.filters, tf.unstack(self.filter_bias), strict=True):
            windows = tf.concat([padded[:, start : start + settings.title_length] for start in range(width)], 2)
            pooled.append(tf.reduce_max(tf.nn.relu(policy.project(windows, kernel) + bias) * mask, 1))
        return tf.concat(pooled, 1)

    def _encode_channel(self, channel: str, policy: ComputePolicy) -> tf.Tensor:
        """Compute g(e) or g(context(e)) for each mentioned node."""
        nodes = self.translation.get_vectors(self.nodes) if self.learns_triples else self.nodes
        if channel == "entities":
            return tf.tanh(tf.gather(nodes, self._mentioned_nodes) @ self.entity_kernel + self.entity_bias)
        contexts = tf.tanh(self._average_neighbors(nodes, policy) @ self.entity_kernel + self.entity_bias)
        return contexts * (self.titles.graph.degrees[self._mentioned_nodes, None] > 0).astype(np.float32)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"settings": self.settings.model_dump(mode="json"), "seed": self.seed}

    @classmethod
    def from_config(cls, config: dict[str, Any], **data_arguments: Any) -> Self:
        settings = DknSettings.model_validate(config["settings"])
        return super().from_config(config | {"settings": settings}, **data_arguments)


def _gather_or_zero(table: tf.Tensor, indices: tf.Tensor) -> tf.Tensor:
    """Gather rows of `table`, with a zero row for the index -1."""
    return tf.gather(tf.pad(table, [(1, 0), (0, 0)]), indices + 1)
