"""The base class of models that score with one embedding for each user and each item."""

import abc
import functools
from typing import Any

import numpy as np
import tensorflow as tf

from configs.models.collaborative import EmbeddingSettings
from preprocessing.columns import Columns, encode_pairs
from preprocessing.dataset.training_data import TrainingData
from serving.scoring.scorers.linear import LinearScorer
from trainer.layers.id_embedding import IdEmbedding
from trainer.layers.losses import compute_l2_penalty, compute_pairwise_loss, sum_exponentials
from trainer.layers.ops.vectors import compute_dots, map_rows, normalize_vectors
from trainer.layers.sampling import sample_excluding, sample_indices
from trainer.models.base.memory import ADAM_COPIES, Workload, estimate_embedding_bytes
from trainer.models.base.model import GradientModel
from trainer.models.base.phase import Batch, TrainingPhase, choose_batch_size
from trainer.runtime.id_hashing import Vocabulary


class EmbeddingModel(GradientModel):
    """Scores and ranking losses for the embeddings p_u and q_i, which a subclass computes in `encode`.

        loss     score                                      loss of the positive (u, i)
        bpr      s_ui = p_u . q_i                           softplus(s_uj - s_ui), j uniform outside u's positives
        softmax  s_ui = cos(p_u, q_i) + t b ln(1 + n_i)     ln(1 + sum_j exp((s_uj - s_ui) / t)), j shared by a batch

    t is `temperature`, b is `popularity_power` and n_i is the item's number of users. A cosine cannot express
    popularity through a norm, so the softmax has it as a fixed prior. Each loss is multiplied by the positive's sample
    weight, and has an L2 penalty on the example's base embeddings.

    The N users and then the M items form one table of nodes.
    """

    settings: EmbeddingSettings

    def __init__(self, settings: EmbeddingSettings, data: TrainingData, seed: int, **kwargs: Any) -> None:
        super().__init__(settings, data, seed, **kwargs)
        # Larger catalogs need a lower temperature. The curve was fitted on the validation splits of public datasets.
        self.temperature = settings.temperature or float(np.clip(1.5 * data.num_items**-0.24, 0.08, 0.3))
        log_popularity = data.compute_log_popularity(self.embeds_new_items)
        self.log_prior = (settings.popularity_power * log_popularity).astype(np.float32)
        self.negative_pool = np.flatnonzero(data.is_warm | (not self.embeds_new_items)).astype(np.int32)
        self.has_content = np.ones(data.num_items, bool)

    @classmethod
    def estimate_memory(cls, settings: Any, data: TrainingData, workload: Workload) -> float:
        return estimate_embedding_bytes(settings.embedding_dim, data, ADAM_COPIES)

    def create_node_embedding(self, name: str, vocabulary: str | Vocabulary, dim: int | None = None) -> IdEmbedding:
        """Create an embedding layer with the settings' `initial_scale` and, by default, their `embedding_dim`."""
        entry_shape = (dim or self.settings.embedding_dim,)
        return self.create_embedding(name, vocabulary, entry_shape, self.settings.initial_scale)

    @abc.abstractmethod
    def get_base_embeddings(self) -> tf.Tensor:
        """Return each node's own parameters [N + M, d], to which the L2 penalty applies."""

    @abc.abstractmethod
    def encode(self, batch: Batch | None) -> tf.Tensor:
        """Compute p and q [N + M, d] for a training `batch` or, given None, for scoring."""

    def call(self, inputs: Batch) -> tf.Tensor:
        """Compute s_ui [B]."""
        nodes = self._encode_for_scoring()
        users = tf.gather(nodes, inputs["user"])
        items = tf.gather(nodes, inputs["item"] + self.data.num_users)
        scores = compute_dots(users, items)
        if self.settings.loss == "softmax":
            scores += self.temperature * tf.gather(self.log_prior, inputs["item"])
        return scores

    # Sampling

    def get_phases(self) -> list[TrainingPhase]:
        batch_size = self.settings.batch_size or choose_batch_size(self.data.positives.nnz)
        return [
            TrainingPhase("ranking", batch_size, self.sample_examples, self.compute_batch_loss, self.sample_step_inputs)
        ]

    def sample_examples(self, rng: np.random.Generator) -> tuple[Columns, Batch]:
        """Return the examples and the constants of the ranking phase."""
        return self.add_negatives(rng, self.data.get_positive_rows()), {}

    def add_negatives(self, rng: np.random.Generator, examples: Columns) -> Columns:
        """Add per-example negatives to the positive `examples`, if the loss needs them."""
        if self.settings.loss != "bpr":
            return examples
        return examples | {"negative": self.sample_unseen_items(rng, examples["user"], self.negative_pool)}

    def sample_unseen_items(self, rng: np.random.Generator, users: np.ndarray, pool: int | np.ndarray) -> np.ndarray:
        """Sample for each of `users` a uniform item of `pool` that is not one of that user's positives."""
        return sample_excluding(lambda count: rng.choice(pool, count), users, self._positive_keys)

    @functools.cached_property
    def _positive_keys(self) -> np.ndarray:
        return encode_pairs(*self.data.positives.tocoo(copy=False).coords)

    def sample_step_inputs(self, rng: np.random.Generator) -> Batch:
        """Sample the inputs that the examples of one ranking step share."""
        if self.settings.loss != "softmax":
            return {}
        positions = sample_indices(rng, len(self.negative_pool), self.settings.num_negatives)
        return {"negatives": self.negative_pool[positions]}

    # Losses

    def compute_batch_loss(self, batch: Batch) -> tf.Tensor:
        """Compute the loss [B] of the ranking phase."""
        return self.compute_ranking_loss(self.encode(batch), batch)

    def compute_ranking_loss(self, nodes: tf.Tensor, batch: Batch) -> tf.Tensor:
        """Compute the weighted and regularized BPR or softmax loss [B] for the embeddings `nodes` [N + M, d]."""
        item_nodes = [batch[name] + self.data.num_users for name in ("item", "negative") if name in batch]
        indices = tf.concat([batch["user"], *item_nodes], 0)
        if self.settings.loss == "bpr":
            users, positives, negatives = tf.split(tf.gather(nodes, indices), 3)
            loss = compute_pairwise_loss(compute_dots(users, positives - negatives))
        else:
            users, positives = tf.split(map_rows(normalize_vectors, indices, nodes), 2)
            loss = self._compute_softmax_loss(nodes, users, positives, batch)
        loss *= batch["sample_weight"]
        if self.settings.regularization:
            penalties = map_rows(compute_l2_penalty, indices, tf.convert_to_tensor(self.get_base_embeddings()))
            loss += self.settings.regularization * tf.add_n(tf.split(penalties, 1 + len(item_nodes)))
        return loss

    def _compute_softmax_loss(
        self, nodes: tf.Tensor, users: tf.Tensor, positives: tf.Tensor, batch: Batch
    ) -> tf.Tensor:
        num_users = self.data.num_users
        log_prior = tf.constant(self.log_prior)
        keys = normalize_vectors(tf.gather(nodes, batch["negatives"] + num_users)) / self.temperature
        priors = tf.exp(tf.gather(log_prior, batch["negatives"]))
        if num_users <= users.shape[0]:  # Users repeat within the batch, so compute each user's sum once.
            all_users = normalize_vectors(tf.gather(nodes, tf.range(num_users)))
            negative_sums = tf.gather(sum_exponentials(all_users, keys, priors, self.policy), batch["user"])
        else:
            negative_sums = sum_exponentials(users, keys, priors, self.policy)
        return tf.math.softplus(
            tf.math.log(negative_sums)
            - compute_dots(users, positives) / self.temperature
            - tf.gather(log_prior, batch["item"])
        )

    # Scoring

    def build_scorer(self) -> LinearScorer:
        users, items = self.compute_scoring_vectors()
        if self.settings.loss == "softmax":  # The prior becomes one more coordinate.
            users = np.c_[users, np.ones(len(users), np.float32)]
            items = np.c_[items, self.temperature * self.log_prior]
        return LinearScorer.from_products((users, items.T), eligible_items=self.find_eligible_items(self.has_content))

    def compute_scoring_vectors(self) -> list[np.ndarray]:
        """Compute the scorer's user embeddings [N, d] and item embeddings [M, d]."""
        return np.split(self.compute_final_embeddings().numpy(), [self.data.num_users])

    def compute_final_embeddings(self) -> tf.Tensor:
        """Compute p and q [N + M, d] for scoring. They have unit length under the softmax loss."""
        return self._encode_in_graph_mode()

    @tf.function(autograph=False)
    def _encode_in_graph_mode(self) -> tf.Tensor:
        return self._encode_for_scoring()

    def _encode_for_scoring(self) -> tf.Tensor:
        nodes = self.encode(None)
        return normalize_vectors(nodes) if self.settings.loss == "softmax" else tf.identity(nodes)
