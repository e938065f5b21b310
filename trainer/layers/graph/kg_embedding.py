"""Translation-based knowledge graph embeddings."""

from typing import Any

import tensorflow as tf
import tf_keras as keras

from configs.models.knowledge import TranslationKind
from trainer.layers.base import DataLayer
from trainer.layers.graph.relation_projection import project_by_relation
from trainer.layers.id_embedding import exclude_from_transfer, index_by
from trainer.layers.losses import compute_l2_penalty, compute_pairwise_loss
from trainer.layers.ops.vectors import normalize_vectors
from trainer.layers.precision import DEFAULT_POLICY, ComputePolicy
from trainer.runtime.id_hashing import Vocabulary


class Translation(DataLayer):
    """The squared distance D(h, r, t) = |f(h) + r - f(t)|^2 of a triple, where f projects an entity for the relation.

        transe  f(e) = e                     Bordes et al., 2013
        transh  f(e) = e - (w_r . e) w_r     Wang et al., 2014; w_r has unit length
        transr  f(e) = e M_r                 Lin et al., 2015
        transd  f(e) = e + (e_p . e) r_p     Ji et al., 2015

    The layer owns `relations` (r) and `projections` (w_r, M_r or r_p). The model owns the entity parameters, which have
    `entity_dim` columns: e, followed for TransD by e_p.

    Args:
        kind: The projection f.
        relations: The vocabulary of the relations or, if they have no IDs, their count. A warm start then skips them.
        embedding_dim: d, the size of e and r.
        seed: Seed of the initializers.
        clip: Whether to clip e and r to the unit ball. A margin loss needs this, or scaling alone would satisfy it.
    """

    def __init__(
        self,
        kind: TranslationKind,
        relations: Vocabulary | int,
        embedding_dim: int,
        seed: int = 0,
        clip: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.kind = kind
        self.embedding_dim = embedding_dim
        self.seed = seed
        self.clip = clip
        self.entity_dim = 2 * embedding_dim if kind == "transd" else embedding_dim
        num_relations = relations if isinstance(relations, int) else len(relations)
        shape = (num_relations, embedding_dim)
        self.relations = self.add_weight("relations", shape, initializer=keras.initializers.RandomNormal(0, 0.1, seed))
        if kind == "transr":
            identities = keras.initializers.Constant(tf.eye(embedding_dim, batch_shape=[num_relations]).numpy())
            self.projections = self.add_weight("projections", (*shape, embedding_dim), initializer=identities)
        elif kind != "transe":
            normal = keras.initializers.RandomNormal(0, 0.1, seed + 1)
            self.projections = self.add_weight("projections", shape, initializer=normal)
        for weight in self.weights:
            if isinstance(relations, int):
                exclude_from_transfer(weight)
            else:
                index_by(relations, weight)

    def call(
        self, heads: tf.Tensor, relations: tf.Tensor, tails: tf.Tensor, policy: ComputePolicy = DEFAULT_POLICY
    ) -> tf.Tensor:
        """Compute D [B] for `heads` and `tails` [B, entity_dim] and the relation indices `relations` [B]."""
        translations = self._clip_norms(tf.gather(self.relations, relations))
        if self.kind == "transd" or self.clip:
            differences = self.project(heads, relations, policy) - self.project(tails, relations, policy)
        else:  # f is linear, so one projection suffices.
            differences = self.project(heads - tails, relations, policy)
        return tf.reduce_sum(tf.square(differences + translations), -1)

    def get_vectors(self, entities: tf.Tensor) -> tf.Tensor:
        """Return e [B, d] from the entity parameters `entities` [B, entity_dim]."""
        return self._clip_norms(entities[:, : self.embedding_dim] if self.kind == "transd" else entities)

    def project(self, entities: tf.Tensor, relations: tf.Tensor, policy: ComputePolicy = DEFAULT_POLICY) -> tf.Tensor:
        """Compute f(e) [B, d] for `entities` [B, entity_dim] and the relation indices `relations` [B]."""
        vectors = self.get_vectors(entities)
        if self.kind == "transe":
            return vectors
        if self.kind == "transr":
            relations = tf.cast(relations, tf.int32)
            return project_by_relation(vectors, relations, self.projections, vectors.shape[0], policy)
        projections = tf.gather(self.projections, relations)
        if self.kind == "transh":
            normals = normalize_vectors(projections)
            return vectors - tf.reduce_sum(normals * vectors, -1, keepdims=True) * normals
        return vectors + tf.reduce_sum(entities[:, self.embedding_dim :] * vectors, -1, keepdims=True) * projections

    def compute_pairwise_loss(
        self,
        heads: tf.Tensor,
        relations: tf.Tensor,
        tails: tf.Tensor,
        corrupted_tails: tf.Tensor,
        regularization: float,
        policy: ComputePolicy = DEFAULT_POLICY,
    ) -> tf.Tensor:
        """Compute softplus(D(h, r, t) - D(h, r, t')) [B], plus an L2 penalty on h, r, t and t'."""
        margins = self(heads, relations, corrupted_tails, policy=policy) - self(heads, relations, tails, policy=policy)
        penalty = compute_l2_penalty(heads, tf.gather(self.relations, relations), tails, corrupted_tails)
        return compute_pairwise_loss(margins) + regularization * penalty

    def compute_triple_loss(
        self,
        nodes: tf.Tensor,
        triples: dict[str, tf.Tensor],
        regularization: float,
        policy: ComputePolicy = DEFAULT_POLICY,
    ) -> tf.Tensor:
        """Compute the pairwise loss of `triples`, from `KnowledgeGraph.corrupt_tails`, which index `nodes`."""
        indices = tf.stack([triples["head"], triples["tail"], triples["corrupted_tail"]])
        heads, tails, corrupted_tails = tf.unstack(tf.gather(nodes, indices))
        return self.compute_pairwise_loss(heads, triples["relation"], tails, corrupted_tails, regularization, policy)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {
            "kind": self.kind,
            "embedding_dim": self.embedding_dim,
            "seed": self.seed,
            "clip": self.clip,
        }

    def _clip_norms(self, vectors: tf.Tensor) -> tf.Tensor:
        return tf.math.l2_normalize(vectors, -1, epsilon=1.0) if self.clip else vectors
