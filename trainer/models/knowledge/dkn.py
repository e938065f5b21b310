"""DKN: Wang, Zhang, Xie and Guo, "Deep Knowledge-Aware Network for News Recommendation", WWW 2018.

The authors' code includes the target click in its own history. Here a history has only other, earlier clicks.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
import tf_keras as keras

from configs.models.knowledge import DknSettings
from preprocessing.columns import Columns, encode_pairs
from preprocessing.dataset.training_data import TrainingData
from preprocessing.features.knowledge_graph import KNOWLEDGE_TABLES
from serving.scoring.query import Query
from trainer.layers.ops.batching import map_batches
from trainer.layers.ops.noise import sample_seed
from trainer.layers.ops.vectors import compute_dots, compute_masked_softmax
from trainer.layers.precision import DEFAULT_POLICY, ComputePolicy
from trainer.models.base.click import MAX_TIME_STEP, ClickModel
from trainer.models.base.phase import Batch, TrainingPhase
from trainer.models.knowledge.title_encoder import TitleEncoder

TRANSLATION_MARGIN = 1.0
ENCODING_BATCH_SIZE = 4096


class PairNetworkSnapshot(NamedTuple):
    """The function of a `PairNetwork` as a nest of tensors, which a scorer can hold."""

    first_kernel: tf.Tensor
    second_kernel: tf.Tensor
    bias: tf.Tensor
    output_kernel: tf.Tensor

    def __call__(self, first: tf.Tensor, second: tf.Tensor, policy: ComputePolicy = DEFAULT_POLICY) -> tf.Tensor:
        first_term = policy.project(first, self.first_kernel)
        second_term = policy.project(second, self.second_kernel) + self.bias
        return tf.squeeze(policy.project(tf.nn.relu(first_term + second_term), self.output_kernel), -1)


class PairNetwork(keras.layers.Layer):
    """relu(a W1 + b W2 + c) . z: one hidden layer over the concatenation [a; b], which is never materialized.

    Args:
        input_dim: The size of a and of b.
        hidden_dim: The size of c and z.
        seeds: The initializer seeds of W1, W2, c and z.
        name: Name of the layer, and prefix of its weights.
    """

    def __init__(self, input_dim: int, hidden_dim: int, seeds: Sequence[int], name: str, **kwargs: Any) -> None:
        super().__init__(name=name, **kwargs)
        self.input_dim = input_dim
        self.hidden_dim = hidden_dim
        self.seeds = tuple(seeds)
        kernel_shape = (input_dim, hidden_dim)
        shapes = {"first": kernel_shape, "second": kernel_shape, "bias": (hidden_dim,), "output": (hidden_dim, 1)}
        for (suffix, shape), seed in zip(shapes.items(), seeds, strict=True):
            self.add_weight(f"{name}_{suffix}", shape, initializer=keras.initializers.GlorotUniform(seed))

    def call(self, first: tf.Tensor, second: tf.Tensor, policy: ComputePolicy = DEFAULT_POLICY) -> tf.Tensor:
        """Map `first` a and `second` b, which broadcast to [..., input_dim], to [...]."""
        return self.create_snapshot()(first, second, policy)

    def create_snapshot(self) -> PairNetworkSnapshot:
        """Read the current weights. The result is differentiable with respect to them."""
        return PairNetworkSnapshot(*map(tf.identity, self.weights))

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"input_dim": self.input_dim, "hidden_dim": self.hidden_dim, "seeds": self.seeds}


class ClickHead(NamedTuple):
    """The logit of a candidate j, from the title encodings e of a user's clicks h:

        e_u = sum_h softmax_h(H([e_h; e_j])) e_h        logit = G([e_u; e_j]) + b

    Without `attention` H, e_u is the mean of the history. Without `output` G, the logit is e_u . e_j + b.
    """

    attention: PairNetworkSnapshot | None
    output: PairNetworkSnapshot | None
    bias: tf.Tensor

    def __call__(
        self, history: tf.Tensor, candidates: tf.Tensor, mask: tf.Tensor, policy: ComputePolicy = DEFAULT_POLICY
    ) -> tf.Tensor:
        """Compute the logits [B, L] from `history` [B, H, d], `candidates` [B, L, d] and the `mask` [B, L, H]."""
        attention_logits = self.attention(history[:, None], candidates[:, :, None], policy) if self.attention else 0.0
        users = compute_masked_softmax(attention_logits, mask) @ history
        logits = self.output(users, candidates, policy) if self.output else compute_dots(users, candidates)
        return logits + self.bias


class DknPairModel(NamedTuple):
    """A trained DKN."""

    head: ClickHead
    encodings: tf.Tensor
    """[M, d] the encoding of each title."""
    histories: tf.Tensor
    """[N, H] each user's latest clicks, newest first, padded with -1."""

    @property
    def reads_history(self) -> bool:
        return True

    def compute_logits(self, query: Query, items: tf.Tensor) -> tf.Tensor:
        """Compute the logits [B, L] of `items` [B, L]. The query's new items displace the oldest stored clicks."""
        is_known = query.user_indices[:, None] >= 0
        history = tf.where(is_known, tf.gather(self.histories, query.clamped_user_indices), -1)
        if query.new_items is not None:
            history = tf.concat([query.new_items[:, ::-1], history], 1)
            positions = tf.math.top_k(tf.cast(history >= 0, tf.int32), self.histories.shape[1]).indices
            history = tf.gather(history, positions, batch_dims=1)
        mask = (history[:, None] >= 0) & (history[:, None] != items[:, :, None])
        return self.head(tf.gather(self.encodings, tf.maximum(history, 0)), tf.gather(self.encodings, items), mask)


class Dkn(ClickModel):
    """Scores a candidate by attending from its title to the titles of the user's clicks.

    `encoder` is the paper's KCNN, `attention_network` is H and `output_network` is G. Each epoch runs a translation
    phase, over one triple of each node of the encoder's graph, and then the click phase.
    """

    settings_class = DknSettings
    settings: DknSettings
    required_tables = ("titles",)
    optional_tables = KNOWLEDGE_TABLES

    def __init__(self, settings: DknSettings, data: TrainingData, seed: int, **kwargs: Any) -> None:
        super().__init__(settings, data, seed, **kwargs)
        self.encoder = TitleEncoder(settings, data, self.generate_seed())
        self.attention_network = self._create_network("attention") if settings.attention else None
        self.output_network = self._create_network("output") if settings.output == "network" else None
        self.bias = self.add_weight("bias", (), initializer="zeros")

    def _create_network(self, name: str) -> PairNetwork:
        encoding_dim = len(self.settings.filter_widths) * self.settings.num_filters
        return PairNetwork(encoding_dim, self.settings.hidden_dim, [self.generate_seed() for _ in range(4)], name)

    def _build_head(self) -> ClickHead:
        networks = (self.attention_network, self.output_network)
        attention, output = (None if network is None else network.create_snapshot() for network in networks)
        return ClickHead(attention, output, tf.identity(self.bias))

    def sample_histories(self, rng: np.random.Generator, users: np.ndarray, time_steps: np.ndarray) -> Columns:
        """Select for each of `users` [B] the latest clicks before `time_steps` [B], or random ones without timestamps.

        Returns:
            `history` [B, H], newest first and padded with -1, and its `history_time_step` [B, H].
        """
        clicks = self.clicks
        click_count = len(clicks["user"])
        click_steps = clicks["time_step"] if self.has_timestamps else rng.integers(MAX_TIME_STEP, size=click_count)
        keys = encode_pairs(clicks["user"], click_steps)
        order = np.lexsort([rng.random(click_count), keys]) if self.has_timestamps else np.argsort(keys)
        stops = np.searchsorted(keys[order], encode_pairs(users, time_steps))
        positions = stops[:, None] - 1 - np.arange(self.settings.history_length)
        is_same_user = positions >= self.data.positives.indptr[users, None]
        indices = order[np.maximum(positions, 0)]
        return {
            "history": np.where(is_same_user, clicks["item"][indices], -1),
            "history_time_step": click_steps[indices].astype(np.int32),
        }

    # The click phase

    def sample_examples(self, rng: np.random.Generator) -> tuple[Columns, Batch]:
        groups, constants = super().sample_examples(rng)
        return groups | self.sample_histories(rng, groups["user"], groups["time_step"].max(1)), constants

    def sample_step_inputs(self, rng: np.random.Generator) -> Batch:
        return {"seed": sample_seed(rng)}

    def compute_logits_and_penalty(self, batch: Batch) -> tuple[tf.Tensor, tf.Tensor]:
        history = batch["history"]
        items = tf.concat([tf.maximum(history, 0), batch["item"]], 1)
        unique_items, positions = self.policy.deduplicate(items, self.data.num_items)
        encodings = tf.gather(self.encoder(unique_items, batch["seed"], policy=self.policy), positions)
        mask = (history[:, None] >= 0) & (history[:, None] != batch["masked_item"][:, :, None])
        mask &= batch["history_time_step"][:, None] < batch["time_step"][:, :, None]
        history_encodings, candidate_encodings = tf.split(encodings, [history.shape[1], self.group_size], 1)
        logits = self._build_head()(history_encodings, candidate_encodings, mask, self.policy)
        penalty = tf.add_n([tf.nn.l2_loss(weight) for weight in self.trainable_variables])
        return logits, self.settings.regularization * penalty

    # The translation phase

    def get_phases(self) -> list[TrainingPhase]:
        if not self.encoder.learns_triples:
            return super().get_phases()
        translation_phase = TrainingPhase(
            "translation", self.settings.triple_batch_size, self.sample_triples, self.compute_translation_loss
        )
        return [translation_phase, *super().get_phases()]

    def sample_triples(self, rng: np.random.Generator) -> tuple[Columns, Batch]:
        """Sample one triple of each node that has any, with a corrupted tail."""
        graph = self.encoder.titles.graph
        return graph.corrupt_tails(rng, graph.sample_head_triples(rng, np.flatnonzero(graph.degrees))), {}

    def compute_translation_loss(self, batch: Batch) -> tf.Tensor:
        """Compute the margin loss [B] of the triples of `sample_triples`."""
        heads, tails, corrupted_tails = (
            tf.gather(self.encoder.nodes, batch[column]) for column in ("head", "tail", "corrupted_tail")
        )
        distances = self.encoder.translation(heads, batch["relation"], tails, policy=self.policy)
        corrupted_distances = self.encoder.translation(heads, batch["relation"], corrupted_tails, policy=self.policy)
        return tf.nn.relu(TRANSLATION_MARGIN + distances - corrupted_distances)

    # Scoring

    def build_pair_model(self) -> DknPairModel:
        num_users, num_items = self.data.positives.shape
        encodings = map_batches(self.encoder, num_items, ENCODING_BATCH_SIZE)
        latest = self.sample_histories(
            np.random.default_rng(0), np.arange(num_users), np.full(num_users, MAX_TIME_STEP)
        )
        return DknPairModel(self._build_head(), encodings, tf.constant(latest["history"]))

    def get_item_embeddings(self, pair_model: DknPairModel) -> tuple[np.ndarray, np.ndarray]:
        return pair_model.encodings.numpy(), self.encoder.titles.mask.any(1)
