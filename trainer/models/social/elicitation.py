"""GoRec's elicitation stage, which learns leader and item embeddings from the opinions of leaders."""

from typing import Any, Self

import numpy as np
import tensorflow as tf
import tf_keras as keras

from configs.models.social import GoRecSettings
from preprocessing.columns import Columns, count_rows, encode_pairs, mark_run_starts, select_rows
from preprocessing.dataset.training_data import TrainingData
from preprocessing.features.opinions import OPINION_KINDS, build_opinion_triples
from trainer.layers.base import DataLayer
from trainer.layers.graph.kg_embedding import Translation
from trainer.layers.id_embedding import index_by
from trainer.layers.losses import compute_pairwise_loss
from trainer.layers.ops.vectors import compute_dots
from trainer.layers.precision import DEFAULT_POLICY, ComputePolicy
from trainer.layers.sampling import WeightedSampler, sample_excluding
from trainer.models.base.phase import Batch
from trainer.runtime.id_hashing import Vocabulary, get_vocabulary, hash_ids, pad_if_empty


class Elicitation(DataLayer):
    """Translation embeddings of (leader k, opinion o, item i) triples. Calling the layer returns their loss:

        L = mean max(0, gamma + D(k, o, i) - D(k, o, j))  +  beta mean softplus(k . j - k . i)

    The first mean is over triples. It weights each kind of opinion equally, because words would otherwise dominate.
    The second mean is over distinct (leader, item) pairs. Only items that occur in a triple have an embedding.

    Symbols:
        D: squared distance of the `translation` layer.
        j: a sampled negative item.
        gamma: `settings.margin`.
        beta: `settings.preference_weight`.

    Args:
        settings: Settings of the GoRec model.
        data: Training data, from which the triples are built.
        leaders: [K] sorted user indices.
        seed: Seed of the initial weights.
    """

    def __init__(
        self, settings: GoRecSettings, data: TrainingData, leaders: np.ndarray, seed: int, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.settings = settings
        self.seed = seed
        triples = build_opinion_triples(data, leaders, settings.min_uses)
        self.item_indices, local_items = np.unique(triples["item"], return_inverse=True)
        self._triples = triples = triples | {"item": local_items.astype(np.int32)}
        self.leaders_with_opinions = np.unique(triples["leader"])
        """Indices into `leaders`."""
        # A segment is the triples of one (leader, opinion) pair.
        self._segment_indices = np.cumsum(mark_run_starts(triples["leader"], triples["opinion"]))
        self._triple_keys = encode_pairs(self._segment_indices, triples["item"])
        self._pair_keys = np.unique(encode_pairs(triples["leader"], triples["item"]))
        self._triple_sampler = WeightedSampler(1 / np.bincount(triples["kind"])[triples["kind"]])

        opinions = pad_if_empty(_build_opinion_vocabulary(data, triples))
        self.translation = Translation(settings.translation, opinions, settings.embedding_dim, seed, clip=True)
        self.leaders = self._add_embedding("leaders", get_vocabulary(data, "user")[leaders], seed + 2)
        self.items = self._add_embedding("opined_items", get_vocabulary(data, "item")[self.item_indices], seed + 3)

    def _add_embedding(self, name: str, vocabulary: Vocabulary, seed: int) -> tf.Variable:
        shape = len(vocabulary), self.translation.entity_dim
        initializer = keras.initializers.RandomNormal(0, self.settings.initial_scale, seed)
        return index_by(vocabulary, self.add_weight(name, shape, initializer=initializer))

    @property
    def has_opinions(self) -> bool:
        return count_rows(self._triples) > 0

    def embed_leaders(self) -> tf.Tensor:
        """Return the [K, d] leader embeddings."""
        return self.translation.get_vectors(self.leaders)

    def embed_items(self, num_items: int) -> tf.Tensor:
        """Return the [num_items, d] item embeddings, which are 0 for items that occur in no triple."""
        embeddings = self.translation.get_vectors(self.items)
        return tf.scatter_nd(self.item_indices[:, None], embeddings, [num_items, embeddings.shape[1]])

    def sample_examples(self, rng: np.random.Generator) -> Batch:
        """Sample the `triples` and `pairs` of one step, each with a `negative` item."""

        def sample_items(count: int) -> np.ndarray:
            return rng.integers(len(self.item_indices), size=count)

        batch_size = min(self.settings.opinion_batch_size, count_rows(self._triples))
        indices = np.sort(self._triple_sampler(rng, batch_size))
        triples = select_rows(dict(self._triples), indices)
        triples["negative"] = sample_excluding(sample_items, self._segment_indices[indices], self._triple_keys)
        leaders, items = np.divmod(np.sort(rng.choice(self._pair_keys, batch_size)), 1 << 32)
        negatives = sample_excluding(sample_items, leaders, self._pair_keys)
        return {"triples": triples, "pairs": {"leader": leaders, "item": items, "negative": negatives}}

    def call(self, triples: Batch, pairs: Batch, policy: ComputePolicy = DEFAULT_POLICY) -> tf.Tensor:
        """Return the scalar loss L on the output of `sample_examples`."""
        opinion_loss = self._compute_opinion_loss(triples, policy)
        return opinion_loss + self.settings.preference_weight * self._compute_preference_loss(pairs)

    def _compute_opinion_loss(self, triples: Batch, policy: ComputePolicy) -> tf.Tensor:
        leaders = tf.gather(self.leaders, triples["leader"])
        positive_distances, negative_distances = (
            self.translation(leaders, triples["opinion"], tf.gather(self.items, triples[column]), policy=policy)
            for column in ("item", "negative")
        )
        return tf.reduce_mean(tf.nn.relu(self.settings.margin + positive_distances - negative_distances))

    def _compute_preference_loss(self, pairs: Batch) -> tf.Tensor:
        positives, negatives = (
            self.translation.get_vectors(tf.gather(self.items, pairs[column])) for column in ("item", "negative")
        )
        leaders = tf.gather(self.embed_leaders(), pairs["leader"])
        return tf.reduce_mean(compute_pairwise_loss(compute_dots(leaders, positives - negatives)))

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"settings": self.settings.model_dump(mode="json"), "seed": self.seed}

    @classmethod
    def from_config(cls, config: dict[str, Any], **data_arguments: Any) -> Self:
        settings = GoRecSettings.model_validate(config["settings"])
        return super().from_config(config | {"settings": settings}, **data_arguments)


def _build_opinion_vocabulary(data: TrainingData, triples: Columns) -> Vocabulary:
    """Identify each opinion by its kind and its value: a rating level, a tag or a word."""
    opinions = select_rows(triples, np.unique(triples["opinion"], return_index=True)[1])
    vocabularies = []
    for index, kind in enumerate(OPINION_KINDS):  # Opinions are numbered in this order.
        values = opinions["value"][opinions["kind"] == index]
        if kind in ("tag", "word"):
            vocabularies.append(get_vocabulary(data, kind)[values.astype(int)])
        else:
            vocabularies.append(hash_ids(kind, [str(float(value)) for value in values]))
    return np.concatenate(vocabularies)
