"""GoRec: Wang, Ding, Zhu, Zhang and Caverlee, "Key Opinion Leaders in Recommendation Systems", WSDM 2020.

No code was published, and the equations are reconstructed from a description of the paper. docs/social.md lists the
choices made here.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
import tf_keras as keras

from configs.models.social import GoRecSettings
from preprocessing.columns import Columns
from preprocessing.dataset.training_data import TrainingData
from preprocessing.features.opinions import select_leaders
from preprocessing.features.subgraphs import Subgraphs
from serving.scoring.scorers.linear import LinearScorer
from trainer.layers.graph.attention import LeaderAttention
from trainer.layers.graph.propagation import FixedProduct, normalize_rows
from trainer.layers.id_embedding import index_by
from trainer.layers.losses import compute_l2_penalty, compute_sampled_squared_loss
from trainer.layers.ops.noise import sample_seed
from trainer.layers.ops.vectors import compute_dots
from trainer.layers.precision import DEFAULT_POLICY, ComputePolicy
from trainer.models.base.explanations import Explanation, LeaderExplanation
from trainer.models.base.graph import GraphModel
from trainer.models.base.memory import MemoryCoefficients
from trainer.models.base.phase import Batch
from trainer.models.social.elicitation import Elicitation
from trainer.runtime.id_hashing import get_vocabulary


class GoRec(GraphModel):
    """A graph autoencoder of the interactions, whose inputs include embeddings learned from leaders' opinions.

        fusion     x_u = f(W_u [n_u; e_u])    x_i = f(W_i [o_i; e_i])
        diffusion  x_u <- f(W_ul (s x_u + sum_i Rn_ui x_i)),  and likewise for items
        decoder    y_ui = sigmoid(V_i . x_u + c_i)

    The loss is the decoder's plus lambda times that of `Elicitation`. Leaders remain users, and get recommendations.

    Symbols:
        e_u, e_i: `users` and `items`, the input embeddings.
        n_u: attention over the embeddings of the leaders that u follows.
        o_i: the item's embedding in `elicitation`.
        W_u, W_ul, W_i, W_il: `user_layers` and `item_layers`, with the activation f.
        Rn: the symmetrically normalized interaction matrix.
        V, c: `decoder` and `biases`. Only the squared loss has the biases and the sigmoid.
        s, lambda: `settings.self_weight` and `settings.elicitation_weight`.
    """

    settings: GoRecSettings
    settings_class = GoRecSettings
    required_tables = ("follows",)
    memory_coefficients = MemoryCoefficients(vectors_per_node=21, vectors_per_example=8, bytes_per_edge=100)
    patience = 10

    def __init__(
        self, settings: GoRecSettings, data: TrainingData, seed: int, subgraphs: Subgraphs | None = None, **kwargs: Any
    ) -> None:
        super().__init__(settings, data, seed, subgraphs, **kwargs)
        dim = settings.embedding_dim
        self._has_history = np.diff(data.positives.indptr) > 0
        self.users = self.add_embedding("users", "user", (dim,), settings.initial_scale)
        self.decoder = self.add_embedding("decoder", "item", (dim,), settings.initial_scale)
        if settings.loss == "squared":
            self.biases = self.add_weight("biases", (data.num_items, 1), initializer="zeros")
            index_by(get_vocabulary(data, "item"), self.biases)
        self.user_layers = [self._create_layer("user", depth) for depth in range(settings.num_layers + 1)]
        # Items need one layer fewer, because their last output would reach no user.
        self.item_layers = [self._create_layer("item", depth) for depth in range(settings.num_layers)]
        if settings.num_layers:
            self.items = self.add_embedding("items", "item", (dim,), settings.initial_scale)
        if settings.use_leaders:
            self.leaders = select_leaders(data, settings.num_leaders)
            self.elicitation = Elicitation(settings, data, self.leaders, self.generate_seed())
            followed_leaders = data.follows[:, self.leaders]
            if settings.attention:
                self.attention = LeaderAttention(followed_leaders, dim, settings.attention_dim, self.generate_seed())
            else:
                self._average_leaders = FixedProduct(normalize_rows(followed_leaders))

    def _create_layer(self, kind: str, depth: int) -> Fusion:
        """Create the fusion layer (`depth` 0) or a diffusion layer for the node type `kind`."""
        return Fusion(
            self.settings.embedding_dim,
            num_inputs=2 if depth == 0 and self.settings.use_leaders else 1,
            activation=self.settings.activation,
            initialization=self.settings.initial_weights,
            seed=self.generate_seed(),
            name=f"{kind}_{depth}",
        )

    @classmethod
    def get_explanations(cls, settings: GoRecSettings) -> tuple[Explanation, ...]:
        return (LeaderExplanation(settings.num_leaders, settings.min_uses),) if settings.use_leaders else ()

    # Encoding

    def get_base_embeddings(self) -> tf.Tensor:
        return tf.concat([self.users, self.decoder], 0)

    def encode(self, batch: Batch | None) -> tf.Tensor:
        return tf.concat([self.encode_users(batch), self.decoder], 0)

    def encode_users(self, batch: Batch | None) -> tf.Tensor:
        """Return x_u [N, d] after the last layer. Edge dropout applies only to a training `batch`."""
        settings = self.settings
        policy = self.get_policy(batch)
        # e_u is never trained for a user without history.
        user_inputs = [self.users * self._has_history[:, None].astype(np.float32)]
        item_inputs = [self.items] if settings.num_layers else []
        if settings.use_leaders:
            user_inputs.insert(0, self._pool_leaders(user_inputs[0], policy))
            item_inputs.insert(0, self.elicitation.embed_items(self.data.num_items))
        users = self.user_layers[0](user_inputs, policy=policy)
        if not settings.num_layers:
            return users
        return self._diffuse_embeddings(users, self.item_layers[0](item_inputs, policy=policy), batch)

    def _pool_leaders(self, users: tf.Tensor, policy: ComputePolicy) -> tf.Tensor:
        """Return n_u [N, d], given e_u."""
        leaders = self.elicitation.embed_leaders()
        if self.settings.attention:
            return self.attention(users, leaders, policy=policy)
        return self._average_leaders(leaders, policy)

    def _diffuse_embeddings(self, users: tf.Tensor, items: tf.Tensor, batch: Batch | None) -> tf.Tensor:
        """Apply the diffusion layers to the fused embeddings, and return those of the users."""
        settings = self.settings
        policy = self.get_policy(batch)
        graph = self.get_graph(batch)
        edge_weights = graph.drop_edges(settings.edge_dropout, None if batch is None else batch["seed"], 0)
        to_users, to_items = graph.split_directions(edge_weights, policy)
        for depth in range(1, settings.num_layers + 1):
            next_users = self.user_layers[depth]([settings.self_weight * users + to_users(items)], policy=policy)
            if depth < settings.num_layers:
                items = self.item_layers[depth]([settings.self_weight * items + to_items(users)], policy=policy)
            users = next_users
        return users

    # Training

    @property
    def _has_elicitation_loss(self) -> bool:
        return self.settings.use_leaders and self.settings.elicitation_weight > 0 and self.elicitation.has_opinions

    def add_negatives(self, rng: np.random.Generator, examples: Columns) -> Columns:
        if self.settings.loss != "squared":
            return super().add_negatives(rng, examples)
        num_negatives = self.settings.num_zeros
        negatives = self.sample_unseen_items(rng, examples["user"].repeat(num_negatives), self.data.num_items)
        return examples | {"negatives": negatives.reshape(-1, num_negatives)}

    def sample_step_inputs(self, rng: np.random.Generator) -> Batch:
        inputs = super().sample_step_inputs(rng) | {"seed": sample_seed(rng)}
        if self._has_elicitation_loss:
            inputs |= self.elicitation.sample_examples(rng)
        return inputs

    def compute_batch_loss(self, batch: Batch) -> tf.Tensor:
        is_squared = self.settings.loss == "squared"
        loss = self._compute_squared_loss(batch) if is_squared else super().compute_batch_loss(batch)
        if self._has_elicitation_loss:
            elicitation_loss = self.elicitation(batch["triples"], batch["pairs"], policy=self.policy)
            loss += self.settings.elicitation_weight * elicitation_loss
        return loss

    def _compute_squared_loss(self, batch: Batch) -> tf.Tensor:
        """Return the [B] reconstruction errors, decoding only each positive and its sampled negatives."""
        item_indices = tf.concat([batch["item"][:, None], batch["negatives"]], 1)
        users = tf.gather(self.encode_users(batch), batch["user"])
        items = tf.gather(self.decoder, item_indices)
        predictions = tf.sigmoid(compute_dots(users[:, None], items) + tf.gather(self.biases, item_indices)[..., 0])
        errors = compute_sampled_squared_loss(predictions, batch["sample_weight"])
        penalty = compute_l2_penalty(tf.gather(self.users, batch["user"]), items[:, 0])
        return errors + self.settings.regularization * penalty

    # Scoring

    def call(self, inputs: Batch) -> tf.Tensor:
        scores = super().call(inputs)
        if self.settings.loss == "squared":
            scores += tf.gather(self.biases, inputs["item"])[:, 0]
        return scores

    def compute_scoring_vectors(self) -> list[np.ndarray]:
        """Give each user without history also the mean embedding of their followees, whether leaders or not."""
        users, items = super().compute_scoring_vectors()
        if self.settings.use_leaders:
            is_cold = ~self._has_history
            users[is_cold] += normalize_rows(self.data.follows[is_cold][:, ~is_cold]) @ users[~is_cold]
        if self.settings.loss == "squared":
            return [np.c_[users, np.ones(len(users))], np.c_[items, self.biases]]
        return [users, items]

    def build_scorer(self) -> LinearScorer:
        scorer = super().build_scorer()
        if not self.settings.use_leaders:
            return scorer
        is_informative = self._has_history.copy()
        is_informative[self.leaders[self.elicitation.leaders_with_opinions]] = True
        return dataclasses.replace(scorer, cold_start_users=tf.constant(self.data.follows @ is_informative > 0))


class Fusion(keras.layers.Layer):
    """f(W [x_1; ...; x_n]): a dense layer without bias over concatenated inputs, which avoids the concatenation.

    Args:
        dim: Width of each input and of the output.
        num_inputs: n.
        activation: Name of the Keras activation f.
        initialization: "glorot", or "identity" for a kernel that initially sums the inputs.
        seed: Seed of the Glorot initializer.
        name: Name of the layer and of its kernel.
    """

    def __init__(
        self, dim: int, num_inputs: int, activation: str, initialization: str, seed: int, name: str, **kwargs: Any
    ) -> None:
        super().__init__(name=name, **kwargs)
        self.dim = dim
        self.num_inputs = num_inputs
        self.activation = activation
        self.initialization = initialization
        self.seed = seed
        if initialization == "identity":
            initializer = keras.initializers.Constant(np.tile(np.eye(dim), (num_inputs, 1)))
        else:
            initializer = keras.initializers.GlorotUniform(seed)
        self.kernel = self.add_weight(name, (num_inputs * dim, dim), initializer=initializer)

    def call(self, inputs: Sequence[tf.Tensor], policy: ComputePolicy = DEFAULT_POLICY) -> tf.Tensor:
        """Map `num_inputs` tensors of shape [B, dim] to one."""
        blocks = tf.split(self.kernel, self.num_inputs)
        products = [policy.matmul(values, block) for values, block in zip(inputs, blocks, strict=True)]
        return keras.activations.get(self.activation)(tf.add_n(products))

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {
            "dim": self.dim,
            "num_inputs": self.num_inputs,
            "activation": self.activation,
            "initialization": self.initialization,
            "seed": self.seed,
        }
