"""NERM: Zhao, Huang and Wen, AIRS 2016.

The paper is "Learning Distributed Representations for Recommender Systems with a Network Embedding Approach". The
equations are reconstructed from LINE (Tang et al., 2015), on which it is based.
"""

import dataclasses
import functools
from typing import Any

import numpy as np
import tensorflow as tf

from configs.models.network import NermSettings
from preprocessing.columns import Columns, count_rows, select_rows
from preprocessing.dataset.training_data import TrainingData
from preprocessing.sparse import count_pairs
from serving.scoring.scorers.linear import LinearScorer
from trainer.layers.graph.propagation import normalize_rows
from trainer.layers.linear.least_squares import impute_vectors
from trainer.layers.losses import NegativeSampling, compute_l2_penalty
from trainer.layers.ops.vectors import compute_dots, map_rows
from trainer.layers.sampling import WeightedSampler
from trainer.models.base.model import GradientModel
from trainer.models.base.phase import Batch, TrainingPhase, choose_batch_size
from trainer.runtime.id_hashing import get_vocabulary


@dataclasses.dataclass(frozen=True)
class LinkSet:
    """The links between two kinds of node that the tag assignments imply."""

    kinds: tuple[str, str]
    loss_weight: float
    rows: Columns


class Nerm(GradientModel):
    """Embeds users, items and tags in one space, with score = x_u . x_i. The loss of a link between a and b is

        softplus(-x_a . x_b) + n / 2 (mean softplus(x_a . x_b') + mean softplus(x_a' . x_b))

    An epoch is one pass over the positives, and each step adds an equal number of links from each `LinkSet`. The
    embedding of an item without interactions is predicted from the mean embedding of its tags.

    Symbols:
        x: `embeddings`, by kind of node.
        a', b': sampled negatives of the same kind as a and as b.
        n: `settings.negatives_per_link`.
    """

    settings: NermSettings
    settings_class = NermSettings
    optional_tables = ("tags",)
    embeds_new_items = True
    patience = 8

    def __init__(self, settings: NermSettings, data: TrainingData, seed: int, **kwargs: Any) -> None:
        super().__init__(settings, data, seed, **kwargs)
        self.negative_sampling = NegativeSampling(settings.negatives_per_link, settings.centred)
        self.batch_size = settings.batch_size or choose_batch_size(data.positives.nnz)
        assignments = select_rows(data.read_edges("tags"), slice(None if settings.tags else 0))
        tag_indices, assignments["tag"] = np.unique(assignments["tag"], return_inverse=True)
        self.tag_assignments = assignments
        self._link_sets = _build_link_sets(settings, assignments)

        link_endpoints = {"user": data.get_positive_rows()["user"], "item": data.positives.indices}
        vocabularies = {kind: get_vocabulary(data, kind) for kind in link_endpoints}
        if any("tag" in link_set.kinds for link_set in self._link_sets):
            link_endpoints["tag"] = assignments["tag"]
            vocabularies["tag"] = get_vocabulary(data, "tag")[tag_indices]
        embeddings = {
            kind: self.create_embedding(kind, vocabulary, (settings.embedding_dim,), settings.initial_scale)
            for kind, vocabulary in vocabularies.items()
        }
        self._ordered_layers = list(embeddings.values())  # Fixes the order of `weights`: Keras sorts a dict by key.
        self.embeddings = embeddings
        # Negatives are sampled by degree and then reweighted. Sampled by degree^power, a high-degree node would get
        # rare, large gradients.
        degrees = {kind: np.bincount(indices) for kind, indices in link_endpoints.items()}
        self._samplers = {kind: WeightedSampler(degrees[kind]) for kind in degrees}
        self._importance_weights = {
            kind: _compute_importance_weights(degrees[kind], settings.negative_power) for kind in degrees
        }

    @classmethod
    def get_tables(cls, settings: NermSettings) -> set[str]:
        return super().get_tables(settings) if settings.tags else set()

    # Training

    def get_phases(self) -> list[TrainingPhase]:
        return [
            TrainingPhase(
                "links", self.batch_size, self.sample_examples, self.compute_batch_loss, self.sample_step_inputs
            )
        ]

    def sample_examples(self, rng: np.random.Generator) -> tuple[Columns, Batch]:
        return self.data.get_positive_rows(), {}

    def sample_step_inputs(self, rng: np.random.Generator) -> Batch:
        negatives = {kind: self._samplers[kind](rng, self.settings.num_negatives) for kind in sorted(self._samplers)}
        tag_links = [
            select_rows(link_set.rows, rng.integers(count_rows(link_set.rows), size=self.batch_size))
            for link_set in self._link_sets
        ]
        return {"negatives": negatives, "tag_links": tag_links}

    def compute_batch_loss(self, batch: Batch) -> tf.Tensor:
        """Return [B] losses of the positives, each with the mean losses of the step's tag links added."""
        negatives = batch["negatives"]
        loss = batch["sample_weight"] * self._compute_link_loss(("user", "item"), batch, negatives)
        for link_set, links in zip(self._link_sets, batch["tag_links"], strict=True):
            loss += link_set.loss_weight * tf.reduce_mean(self._compute_link_loss(link_set.kinds, links, negatives))
        return loss

    def _compute_link_loss(self, kinds: tuple[str, str], links: Batch, negatives: Batch) -> tf.Tensor:
        """Return the [B] losses of `links`. Both `links` and `negatives` map a kind of node to its indices."""
        sources, targets = (self.embeddings[kind](links[kind]) for kind in kinds)
        loss = self.negative_sampling.compute_positive_loss(compute_dots(sources, targets))
        loss += self.settings.regularization * compute_l2_penalty(sources, targets)
        directions = (kinds, kinds[::-1]) if self.settings.both_directions else (kinds,)
        for anchor_kind, negative_kind in directions:
            indices = negatives[negative_kind]
            compute_negative_loss = functools.partial(
                self.negative_sampling.compute_negative_loss,
                negatives=self.embeddings[negative_kind](indices),
                weights=tf.gather(self._importance_weights[negative_kind], indices),
                policy=self.policy,
            )
            anchor_table = self.embeddings[anchor_kind].embeddings
            loss += map_rows(compute_negative_loss, links[anchor_kind], anchor_table) / len(directions)
        return loss

    # Scoring

    def call(self, inputs: Batch) -> tf.Tensor:
        return compute_dots(self.embeddings["user"](inputs["user"]), self.embeddings["item"](inputs["item"]))

    def build_scorer(self) -> LinearScorer:
        tables = {kind: layer.embeddings.numpy() for kind, layer in self.embeddings.items()}
        items = tables["item"]
        has_tags = np.zeros(len(items), bool)
        if "tag" in tables:
            shape = len(items), len(tables["tag"])
            item_tags = count_pairs(self.tag_assignments["item"], self.tag_assignments["tag"], shape) > 0
            has_tags = np.diff(item_tags.indptr) > 0
            is_warm = self.data.is_warm
            items = impute_vectors(items, normalize_rows(item_tags) @ tables["tag"], is_warm, is_warm & has_tags)
        return LinearScorer.from_products((tables["user"], items.T), eligible_items=self.find_eligible_items(has_tags))


def _build_link_sets(settings: NermSettings, assignments: Columns) -> list[LinkSet]:
    """Return the link sets that have rows and a nonzero loss weight."""
    user_assignments = select_rows(assignments, assignments["user"] >= 0)
    link_sets = [
        LinkSet(("item", "tag"), settings.item_tag_weight, assignments),
        LinkSet(("user", "tag"), settings.user_tag_weight, user_assignments),
        LinkSet(("user", "item"), settings.tagged_item_weight, user_assignments),
    ]
    return [link_set for link_set in link_sets if link_set.loss_weight and count_rows(link_set.rows)]


def _compute_importance_weights(degrees: np.ndarray, power: float) -> tf.Tensor:
    """Return the importance weights from a proposal ~ `degrees` to a target ~ `degrees`^`power`."""
    target = (degrees > 0) * degrees**power
    return tf.constant(target / target.sum() * degrees.sum() / np.maximum(degrees, 1), tf.float32)
