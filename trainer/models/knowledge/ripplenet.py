"""RippleNet: Wang, Zhang, Wang, Zhao, Li, Xie and Guo, CIKM 2018, as in the paper and as in the authors' code."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from configs.models.knowledge import RippleNetSettings
from preprocessing.columns import mark_run_starts
from preprocessing.dataset.training_data import TrainingData
from preprocessing.features.cache import FeatureCache
from preprocessing.features.knowledge_graph import KNOWLEDGE_TABLES, KnowledgeGraph
from preprocessing.features.ripple_sets import sample_ripple_sets
from serving.scoring.query import Query
from trainer.layers.graph.relation_projection import project_by_relation
from trainer.layers.ops.vectors import compute_dots, compute_masked_softmax
from trainer.layers.precision import DEFAULT_POLICY, ComputePolicy
from trainer.models.base.click import ClickModel
from trainer.models.base.phase import Batch
from trainer.runtime.id_hashing import get_node_vocabulary, get_relation_vocabulary


@dataclasses.dataclass(frozen=True)
class RippleSets:
    """For each of N users, m triples at each of H hops from the user's positives."""

    graph: KnowledgeGraph
    triples: np.ndarray
    """[N, H, m] indices of the graph's triples, or -1 for none."""
    origins: np.ndarray
    """[N, H, m] the positive that each triple was reached from, or -1 for none."""


def propagate_preferences(
    items: tf.Tensor,
    keys: tf.Tensor,
    values: tf.Tensor,
    mask: tf.Tensor,
    transform: tf.Tensor | None,
    policy: ComputePolicy = DEFAULT_POLICY,
) -> tf.Tensor:
    """Compute the logits [B, L] of L candidates for each of B users.

        o_k = sum softmax(v_(k-1) . R_r h) t over the triples of hop k, where v_0 is the candidate's embedding

        with T, as in the authors' code:   v_k = (v_(k-1) + o_k) T     logit = v_H . sum_k o_k
        without T, as in the paper:        v_k = o_k                   logit = v_0 . sum_k o_k

    Args:
        items: v_0 [B, L, d].
        keys: R_r h [B, H, m, d].
        values: t [B, H, m, d].
        mask: [B, H, L, m] the triples that each candidate attends to.
        transform: T [d, d], or None.
        policy: The precision of the product with T.
    """
    query = items
    responses = []
    hops = zip(*(tf.unstack(tensor, axis=1) for tensor in (keys, values, mask)), strict=True)
    for hop_keys, hop_values, hop_mask in hops:
        response = compute_masked_softmax(tf.matmul(query, hop_keys, transpose_b=True), hop_mask) @ hop_values
        responses.append(response)
        query = response if transform is None else policy.project(query + response, transform)
    return compute_dots(items if transform is None else query, tf.add_n(responses))


def _build_attention_mask(origins: tf.Tensor, masked_items: tf.Tensor) -> tf.Tensor:
    """Build the mask [B, H, L, m] that excludes padding and the triples whose origin is `masked_items` [B, L]."""
    return (origins[:, :, None] >= 0) & (origins[:, :, None] != masked_items[:, None, :, None])


class RippleNetPairModel(NamedTuple):
    """A trained RippleNet. The last three fields, each [N, H, m], index `keys`, `nodes` and the items."""

    nodes: tf.Tensor
    keys: tf.Tensor
    transform: tf.Tensor | None
    key_indices: tf.Tensor
    tails: tf.Tensor
    origins: tf.Tensor

    @property
    def reads_history(self) -> bool:
        return False

    def compute_logits(self, query: Query, items: tf.Tensor) -> tf.Tensor:
        """Compute the logits [B, L] of `items` [B, L] from the stored ripple sets of the query's users."""
        users = query.clamped_user_indices
        keys = tf.gather(self.keys, tf.gather(self.key_indices, users))
        values = tf.gather(self.nodes, tf.gather(self.tails, users))
        mask = _build_attention_mask(tf.gather(self.origins, users), items)
        return propagate_preferences(tf.gather(self.nodes, items), keys, values, mask, self.transform)


class RippleNet(ClickModel):
    """Represents a user by ripple sets instead of an embedding. The click loss has these terms added, by `form`:

        reference   - l_kg sum_k mean sigmoid(h R_r t)  +  l_2 (the squared norms of each triple's h, R_r and t)
        paper       l_kg / 2 mean ((1 - h R_r t)^2 + (h R_r t')^2)  +  l_2 / 2 (the squared norms of all parameters)

    The triples are those of the user's ripple sets, and t' is a random node. `nodes` holds h and t, `matrices` holds
    R_r, l_kg is `triple_weight` and l_2 is `regularization`.
    """

    settings_class = RippleNetSettings
    settings: RippleNetSettings
    features: RippleSets
    required_tables = KNOWLEDGE_TABLES
    max_group_size = 160  # Gathering a ripple set costs more than scoring a candidate against it.

    @classmethod
    def prepare_features(
        cls, settings: RippleNetSettings, data: TrainingData, cache: FeatureCache, seed: int
    ) -> RippleSets:
        graph, samples = sample_ripple_sets(data, settings, seed, cache)
        return RippleSets(graph, triples=samples[:, 0], origins=samples[:, 1])

    def __init__(self, settings: RippleNetSettings, data: TrainingData, seed: int, **kwargs: Any) -> None:
        super().__init__(settings, data, seed, **kwargs)
        if self.features is None:
            raise ValueError("RippleNet requires `features`, the result of `RippleNet.prepare_features`.")
        graph = self.features.graph
        triples = np.maximum(self.features.triples, 0)
        # Triples with the same head and relation share one key.
        is_new_key = mark_run_starts(graph.heads, graph.relations)
        used_keys, key_indices = np.unique((np.cumsum(is_new_key) - 1)[triples], return_inverse=True)
        self._key_heads = tf.constant(graph.heads[is_new_key][used_keys])
        self._key_relations = tf.constant(graph.relations[is_new_key][used_keys])
        self._key_indices = tf.constant(key_indices, tf.int32)
        self._tails = tf.constant(graph.tails[triples])
        self._origins = tf.constant(self.features.origins)

        dim = settings.embedding_dim
        relations = get_relation_vocabulary(data, graph.relation_indices)
        self.nodes = self.create_embedding("nodes", get_node_vocabulary(data, graph), (dim,), settings.initial_scale)
        self.matrices = self.create_embedding("matrices", relations, (dim, dim), dim**-0.5)
        self.transform = None
        if settings.form == "reference":
            self.transform = self.add_weight("transform", (dim, dim), initializer="identity")

    def _project_heads(
        self, key_indices: tf.Tensor, matrices: tf.Tensor, max_count: int, policy: ComputePolicy = DEFAULT_POLICY
    ) -> tf.Tensor:
        """Compute h `matrices[r]` for the at most `max_count` (head, relation) pairs `key_indices`."""
        heads = self.nodes(tf.gather(self._key_heads, key_indices))
        relations = tf.gather(self._key_relations, key_indices)
        return project_by_relation(heads, relations, matrices, min(max_count, len(self._key_heads)), policy)

    # Training

    def sample_step_inputs(self, rng: np.random.Generator) -> Batch:
        return {"corrupted_tails": rng.integers(self.features.graph.num_nodes, size=self._tails.shape[1:])}

    def compute_logits_and_penalty(self, batch: Batch) -> tuple[tf.Tensor, tf.Tensor]:
        key_indices = tf.gather(self._key_indices, batch["user"])
        tails = tf.gather(self._tails, batch["user"])
        unique_keys, positions = self.policy.deduplicate(key_indices, len(self._key_heads))

        def project_heads(matrices: tf.Tensor) -> tf.Tensor:
            projected = self._project_heads(unique_keys, matrices, key_indices.shape.num_elements(), self.policy)
            return tf.gather(projected, positions)

        keys = project_heads(tf.linalg.matrix_transpose(self.matrices.embeddings))
        values = self.nodes(tails)
        mask = _build_attention_mask(tf.gather(self._origins, batch["user"]), batch["masked_item"])
        logits = propagate_preferences(self.nodes(batch["item"]), keys, values, mask, self.transform, self.policy)

        penalty = self.settings.regularization * self._compute_l2_penalty(key_indices, tails)
        if self.settings.triple_weight:
            penalty += self._compute_triple_loss(project_heads(self.matrices.embeddings), values, batch)
        return logits, penalty

    def _compute_l2_penalty(self, key_indices: tf.Tensor, tails: tf.Tensor) -> tf.Tensor:
        nodes = self.nodes.embeddings
        matrices = self.matrices.embeddings
        if self.settings.form == "paper":
            return tf.nn.l2_loss(nodes) + tf.nn.l2_loss(matrices)
        node_norms = compute_dots(nodes, nodes)
        matrix_norms = tf.reduce_sum(tf.square(matrices), [1, 2])
        key_norms = tf.gather(node_norms, self._key_heads) + tf.gather(matrix_norms, self._key_relations)
        return tf.reduce_sum(tf.gather(key_norms, key_indices) + tf.gather(node_norms, tails), [1, 2])

    def _compute_triple_loss(self, projected_heads: tf.Tensor, tails: tf.Tensor, batch: Batch) -> tf.Tensor:
        """Compute the l_kg term [B] from h R_r and t, both [B, H, m, d]."""
        weight = self.settings.triple_weight
        scores = compute_dots(projected_heads, tails)
        if self.settings.form == "reference":
            return -weight * tf.reduce_sum(tf.reduce_mean(tf.sigmoid(scores), 2), 1)
        corrupted_scores = compute_dots(projected_heads, self.nodes(batch["corrupted_tails"]))
        return weight / 2 * tf.reduce_mean(tf.square(1 - scores) + tf.square(corrupted_scores), [1, 2])

    # Scoring

    def build_pair_model(self) -> RippleNetPairModel:
        key_count = len(self._key_heads)
        transposed_matrices = tf.linalg.matrix_transpose(self.matrices.embeddings)
        return RippleNetPairModel(
            nodes=tf.identity(self.nodes.embeddings),
            keys=self._project_heads(tf.range(key_count), transposed_matrices, key_count),
            transform=None if self.transform is None else tf.identity(self.transform),
            key_indices=self._key_indices,
            tails=self._tails,
            origins=self._origins,
        )

    def get_item_embeddings(self, pair_model: RippleNetPairModel) -> tuple[np.ndarray, np.ndarray]:
        # The embedding of a new item is trained only if the item is a tail in some ripple set.
        is_tail = np.isin(np.arange(self.data.num_items), self._tails)
        return pair_model.nodes.numpy()[: self.data.num_items], is_tail
