"""CDNE: Gao, Yang, Wu, Zhou, Lu and Hu, "Recommendation with Multi-Source Heterogeneous Information", IJCAI 2018.

The equations are reconstructed from its item model, TriDNR (Pan et al., 2016), and weighted matrix factorization.
"""

import math
from typing import Any

import numpy as np
import scipy.sparse
import tensorflow as tf

from configs.models.network import CdneSettings
from preprocessing.columns import Columns
from preprocessing.dataset.training_data import TrainingData
from preprocessing.features.cache import FeatureCache
from preprocessing.features.knowledge_graph import KNOWLEDGE_TABLES
from preprocessing.features.random_walks import sample_random_walks
from preprocessing.sparse import count_pairs
from serving.scoring.scorers.linear import LinearScorer
from trainer.layers.id_embedding import index_by
from trainer.layers.linear.least_squares import LeastSquares
from trainer.layers.losses import NegativeSampling
from trainer.layers.ops.vectors import compute_dots
from trainer.layers.sampling import WeightedSampler, sample_columns
from trainer.models.base.item_words import count_item_words
from trainer.models.base.model import GradientModel
from trainer.models.base.phase import Batch, TrainingPhase, choose_batch_size
from trainer.runtime.id_hashing import Vocabulary, get_vocabulary

TARGET_EPOCH_SIZE = 1 << 14
"""An epoch repeats the items of a small catalog, up to `MAX_REPEATS` times, to reach this number of examples."""
MAX_REPEATS = 16


class Cdne(GradientModel):
    """Weighted matrix factorization, with each item's factors regularized toward its network embedding.

        score = p_u . q_i
        L = sum_ui c_ui (r_ui - p_u . q_i)^2 + l_u sum |p_u|^2 + l_v sum |q_i - v_i|^2
        L_net(i) = (1 - a) ns(v_i, walk) + a (ns(v_i, word) + ns(tag, word) + w ns(v_i, tag)) + k / 2 |q_i - v_i|^2
        ns(x, y) = softplus(-x . y) + n mean softplus(x . y')

    ns is averaged over a sample of the item's contexts y, and is 0 if it has none. An epoch is one gradient pass on
    L_net, followed by least-squares updates of p and q on L. An item without interactions has q_i = v_i.

    Symbols:
        p, q: `users` and `items`.
        v: `node_embeddings`.
        y, y': `context_embeddings` of an observed context and of a sampled negative.
        r_ui, c_ui: 1 and 1 + `settings.alpha` times the sample weight for a positive, and otherwise 0 and 1.
        l_u, l_v: `settings.regularization` and `settings.offset_regularization`.
        a, w, k, n: `content_share`, `item_tag_weight`, `coupling` and `negatives_per_link` in the settings.
    """

    settings: CdneSettings
    settings_class = CdneSettings
    optional_tables = ("item_links", "tags", "titles", "descriptions", *KNOWLEDGE_TABLES)
    embeds_new_items = True

    def __init__(self, settings: CdneSettings, data: TrainingData, seed: int, **kwargs: Any) -> None:
        super().__init__(settings, data, seed, **kwargs)
        if self.features is None:
            raise ValueError("Cdne requires `features`, the result of `Cdne.prepare_features`.")
        dim = settings.embedding_dim
        self.negative_sampling = NegativeSampling(settings.negatives_per_link, settings.centred)
        context_counts, vocabularies = _count_contexts(settings, data, self.features)
        self._context_counts = context_counts
        self._samplers = {
            kind: WeightedSampler((counts.sum(0) > 0) * counts.sum(0) ** settings.negative_power)
            for kind, counts in context_counts.items()
        }
        self.has_content = np.zeros(data.num_items, bool)
        for counts in context_counts.values():
            self.has_content |= np.diff(counts.indptr) > 0

        node_embeddings = self.create_embedding("places", "item", (dim,), settings.initial_scale)
        context_embeddings = {
            kind: self.create_embedding(kind, vocabularies[kind], (dim,), settings.initial_scale)
            for kind in context_counts
        }
        # This list fixes the order of `weights`, on which positional checkpoints rely. Keras sorts a dict by key.
        self._ordered_layers = [*context_embeddings.values(), node_embeddings]
        self.node_embeddings = node_embeddings
        self.context_embeddings = context_embeddings
        self.users = index_by(get_vocabulary(data, "user"), self._add_state("users", (data.num_users, dim)))
        self.items = index_by(get_vocabulary(data, "item"), self._add_state("items", (data.num_items, dim)))
        self.epoch_count = self._add_state("rounds", ())

        self._user_solver = LeastSquares(data.positives, settings.alpha, settings.regularization, settings.solver_steps)
        self._item_solver = LeastSquares(
            data.positives.T.tocsr(), settings.alpha, settings.offset_regularization, settings.solver_steps
        )
        self._warm_mask = data.is_warm[:, None].astype(np.float32)
        self._num_repeats = math.ceil(min(TARGET_EPOCH_SIZE / data.num_items, MAX_REPEATS))

    def _add_state(self, name: str, shape: tuple[int, ...]) -> tf.Variable:
        """Add a weight that `finish_epoch` updates instead of the optimizer."""
        return self.add_weight(name, shape, initializer="zeros", trainable=False)

    @classmethod
    def get_tables(cls, settings: CdneSettings) -> set[str]:
        tables: set[str] = set()
        if settings.text:
            tables.update(("titles", "descriptions"))
        if settings.tags:
            tables.add("tags")
        if settings.links in (None, "given"):
            tables.add("item_links")
        if settings.links in (None, "attributes"):
            tables.update(KNOWLEDGE_TABLES)
        return tables

    @classmethod
    def prepare_features(cls, settings: CdneSettings, data: TrainingData, cache: FeatureCache, seed: int) -> np.ndarray:
        """Sample [M, num_walks, walk_length] random walks on the item graph."""
        return sample_random_walks(data, settings, seed, cache)

    # Training

    def get_phases(self) -> list[TrainingPhase]:
        batch_size = self.settings.batch_size or choose_batch_size(self._num_repeats * self.data.num_items) // 4 + 1
        return [
            TrainingPhase("network", batch_size, self.sample_examples, self.compute_batch_loss, self.sample_step_inputs)
        ]

    def sample_examples(self, rng: np.random.Generator) -> tuple[Columns, Batch]:
        items = np.arange(self.data.num_items, dtype=np.int32).repeat(self._num_repeats)
        contexts = {
            kind: sample_columns(rng, self._context_counts[kind], items, self.settings.links_per_item)
            for kind in sorted(self._context_counts)
        }
        return contexts | {"item": items}, {}

    def sample_step_inputs(self, rng: np.random.Generator) -> Batch:
        negatives = {kind: self._samplers[kind](rng, self.settings.num_negatives) for kind in sorted(self._samplers)}
        return {"negatives": negatives}

    def compute_batch_loss(self, batch: Batch) -> tf.Tensor:
        """Return L_net [B]. `batch` has [B, links_per_item] contexts of each kind, and -1 where an item has none."""
        settings = self.settings
        nodes = self.node_embeddings(batch["item"])
        contexts = {kind: layer(tf.maximum(batch[kind], 0)) for kind, layer in self.context_embeddings.items()}

        def compute_context_loss(anchors: tf.Tensor, kind: str) -> tf.Tensor:
            positive_losses = self.negative_sampling.compute_positive_loss(tf.linalg.matvec(contexts[kind], anchors))
            negatives = self.context_embeddings[kind](batch["negatives"][kind])
            negative_loss = self.negative_sampling.compute_negative_loss(anchors, negatives, policy=self.policy)
            return tf.where(batch[kind][:, 0] >= 0, tf.reduce_mean(positive_losses, 1) + negative_loss, 0.0)

        offsets = (tf.gather(self.items, batch["item"]) - nodes) * tf.gather(self._warm_mask, batch["item"])
        is_coupled = self.epoch_count >= max(settings.pretraining_epochs, 1)
        loss = tf.where(is_coupled, settings.coupling / 2, 0.0) * compute_dots(offsets, offsets)
        content_weight = settings.content_share
        weights = {"walk": 1 - content_weight, "word": content_weight, "tag": content_weight * settings.item_tag_weight}
        for kind, weight in weights.items():
            if kind in contexts and weight:
                loss += weight * compute_context_loss(nodes, kind)
        if "tag" in contexts and "word" in contexts:
            tag_word_loss = compute_context_loss(contexts["tag"][:, 0], "word")
            loss += content_weight * tf.where(batch["tag"][:, 0] >= 0, tag_word_loss, 0.0)
        return loss

    def finish_epoch(self) -> None:
        users, items = self._solve_factors()
        self.users.assign(users)
        self.items.assign(items)
        self.epoch_count.assign_add(1)

    @tf.function(autograph=False)
    def _solve_factors(self) -> tuple[tf.Tensor, tf.Tensor]:
        """Return p and q after one iteration of alternating least squares."""
        nodes = self.node_embeddings.embeddings * (self.has_content | self.data.is_warm)[:, None].astype(np.float32)
        items = tf.where(self.epoch_count > 0, self.items, nodes) * self._warm_mask
        users = self._user_solver.solve(self.users, items)
        return users, tf.where(self._warm_mask > 0, self._item_solver.solve(items, users, nodes), nodes)

    # Scoring

    def call(self, inputs: Batch) -> tf.Tensor:
        return compute_dots(tf.gather(self.users, inputs["user"]), tf.gather(self.items, inputs["item"]))

    def build_scorer(self) -> LinearScorer:
        return LinearScorer.from_products(
            (self.users.numpy(), self.items.numpy().T), eligible_items=self.find_eligible_items(self.has_content)
        )


def _count_contexts(
    settings: CdneSettings, data: TrainingData, walks: np.ndarray
) -> tuple[dict[str, scipy.sparse.csr_array], dict[str, Vocabulary]]:
    """Return the [M, V] co-occurrence counts and the vocabulary of each kind of context that the loss uses."""
    counts = {"walk": _count_visits(walks)}
    vocabularies = {"walk": get_vocabulary(data, "item")}
    if settings.text:
        counts["word"], vocabularies["word"] = count_item_words(data, settings.vocabulary_size)
    if settings.tags:
        counts["tag"], vocabularies["tag"] = _count_shared_tags(data)
    counts = {kind: matrix for kind, matrix in counts.items() if matrix.nnz}
    if "word" not in counts and not settings.item_tag_weight:
        counts.pop("tag", None)
    return counts, vocabularies


def _count_visits(walks: np.ndarray) -> scipy.sparse.csr_array:
    """Return [M, M] counts of the items that each item's walks visit."""
    is_valid = walks >= 0
    return count_pairs(np.nonzero(is_valid)[0], walks[is_valid], (len(walks), len(walks)))


def _count_shared_tags(data: TrainingData) -> tuple[scipy.sparse.csr_array, Vocabulary]:
    """Return [M, V] counts of the tags that more than one item has, and the vocabulary of those tags."""
    tags = data.read_edges("tags")
    counts = count_pairs(tags["item"], tags["tag"], (data.num_items, data.counts["tag"]))
    is_shared = (counts > 0).sum(0) > 1
    return counts[:, is_shared], get_vocabulary(data, "tag")[is_shared]
