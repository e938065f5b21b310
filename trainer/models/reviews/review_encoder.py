"""Item embeddings from a GRU over the most helpful reviews, after an unpublished idea of Arthur Lee's on HFT."""

from typing import Any

import numpy as np
import tensorflow as tf
import tf_keras as keras

from configs.models.reviews import ReviewEncoderSettings
from configs.tasks import Task
from preprocessing.columns import (
    Columns,
    compute_run_positions,
    count_rows,
    mark_run_starts,
    select_rated_rows,
    select_rows,
)
from preprocessing.dataset.documents import Documents
from preprocessing.dataset.training_data import TrainingData
from serving.scoring.rating_scale import RatingScale
from serving.scoring.scorers.linear import LinearScorer
from trainer.layers.id_embedding import index_by
from trainer.layers.ops.batching import map_batches
from trainer.layers.ops.vectors import compute_dots, normalize_vectors
from trainer.layers.precision import DEFAULT_POLICY, ComputePolicy
from trainer.layers.sampling import choose_group_size, group_rows, sample_indices
from trainer.models.base.model import GradientModel
from trainer.models.base.phase import Batch, TrainingPhase
from trainer.models.reviews.documents import append_catalog_text, fit_topic_model
from trainer.runtime.id_hashing import PADDING, get_vocabulary

MAX_GROUP_SIZE = 256
SCORING_BATCH_SIZE = 1024
DEFAULT_REGULARIZATION = {Task.RATING: 15.0, Task.RANKING: 0.3}
NO_AUTHOR = -2
"""Marks an empty review slot. It differs from every user index and from `CATALOG_AUTHOR`."""
NO_TOPIC = -1


class ReviewEncoder(GradientModel):
    """Encodes each item from its most helpful reviews s.

        q_i = W max_s GRU(s) + b + e_i
        score(u, i) = (p_u + p) . q_i + b_i

        ranking loss  softplus(score(u, j) - score(u, i)),  over sampled items j
        rating loss   (b_u + score(u, i) - r_ui)^2,  with standardized ratings r
        topic loss    eta |unit(q_i) - unit(q_j)|^2,  over the sampled items j that have the topic of i

    A user's own review is excluded from the max pooling that predicts their row. An example is a group of G rows of one
    item, so that its reviews are encoded once for the group.

    Symbols:
        W, b: `kernel` and `bias`.
        e_i: `items`, which exists only if `settings.item_vectors`.
        p_u, p: `users` and `mean_user`.
        b_u, b_i: `user_biases` and `item_biases`.
        eta: `settings.topic_weight`.
    """

    settings: ReviewEncoderSettings
    settings_class = ReviewEncoderSettings
    required_tables = ("reviews",)
    embeds_new_items = True
    text_free_baseline = "latent_factor"

    def __init__(self, settings: ReviewEncoderSettings, data: TrainingData, seed: int, **kwargs: Any) -> None:
        super().__init__(settings, data, seed, **kwargs)
        dim = settings.embedding_dim
        self.tokens, self.authors, word_indices = _select_helpful_reviews(settings, data)
        self._review_tensors = tf.constant(self.tokens), tf.constant(self.authors)  # Each trace would copy an array.
        self.topics = _assign_topics(settings, data, seed)

        self.rating_scale: RatingScale | None = None
        if data.task.predicts_ratings:
            self.rows = select_rated_rows(data.interactions)
            self.rating_scale = scale = RatingScale.from_ratings(self.rows, data.positives.shape)
            self.user_biases = self._create_biases("user", scale.user_biases[1:] / scale.spread)
            self.item_biases = self._create_biases("item", scale.item_biases[1:] / scale.spread)
        else:
            self.rows = data.get_positive_rows()
            self.item_biases = self._create_biases("item", tf.zeros(data.num_items))

        words = get_vocabulary(data, "word")[word_indices[: self.tokens.max() + 1]]
        self.words = self.add_embedding("words", np.append(PADDING, words), (dim,), 0.1)
        cell = keras.layers.GRUCell(
            dim,
            kernel_initializer=keras.initializers.GlorotUniform(self.generate_seed()),
            recurrent_initializer=keras.initializers.Orthogonal(seed=self.generate_seed()),
            name="gru",
        )
        self.gru = keras.layers.RNN(cell)
        self.gru.build(tf.TensorShape([None, None, dim]))
        self.empty_state = self.add_normal_weight("blank", (dim,), 0.01)
        """Replaces the pooled state if there is no review to pool."""
        self.kernel = self.add_glorot_weight("kernel", (dim, dim))
        self.bias = self.add_normal_weight("bias", (dim,), 0.01)
        self.mean_user = self.add_normal_weight("shared_taste", (dim,), 0.01)
        self.users = self.add_embedding("users", "user", (dim,), 0.02)
        self.items = self.add_embedding("items", "item", (dim,), 0.02) if settings.item_vectors else None

    def _create_biases(self, kind: str, initial_value: tf.Tensor) -> tf.Variable:
        return index_by(get_vocabulary(self.data, kind), tf.Variable(initial_value, name=f"{kind}_biases"))

    def encode_items(
        self, items: tf.Tensor, excluded_authors: tf.Tensor, policy: ComputePolicy = DEFAULT_POLICY
    ) -> tf.Tensor:
        """Return q_i [B, G, d] for `items` [B], each without the review by one of `excluded_authors` [B, G]."""
        tokens, authors = (tf.gather(table, items) for table in self._review_tensors)
        # Empty slots are skipped, except under XLA, which needs static shapes.
        slots = np.argwhere(np.ones(authors.shape)) if policy.is_compiled else tf.where(authors != NO_AUTHOR)
        tokens = tf.gather_nd(tokens, slots)
        states = self.gru(tf.gather(self.words, tokens + 1), mask=tokens >= 0)
        states = tf.scatter_nd(slots, states, [*authors.shape, self.settings.embedding_dim])
        is_pooled = (authors[:, None] != NO_AUTHOR) & (authors[:, None] != excluded_authors[:, :, None])
        pooled = tf.reduce_max(tf.where(is_pooled[..., None], states[:, None], -1.0), 2)  # States are in (-1, 1).
        pooled = tf.where(tf.reduce_any(is_pooled, 2, keepdims=True), pooled, self.empty_state)
        embeddings = policy.project(pooled, self.kernel) + self.bias
        if self.items is None:
            return embeddings
        return embeddings + tf.gather(self.items * self.data.is_warm[:, None].astype(np.float32), items)[:, None]

    # Training

    def get_phases(self) -> list[TrainingPhase]:
        name, batch_size = self.data.task.value, self.settings.batch_size
        return [TrainingPhase(name, batch_size, self.sample_examples, self.compute_batch_loss, self.sample_step_inputs)]

    def sample_examples(self, rng: np.random.Generator) -> tuple[Columns, Batch]:
        num_rows = count_rows(self.rows)
        group_size = choose_group_size(4 * num_rows, len(np.unique(self.rows["item"])), MAX_GROUP_SIZE)
        return group_rows(dict(self.rows), "item", rng.integers(1 << 30, size=num_rows), group_size), {}

    def sample_step_inputs(self, rng: np.random.Generator) -> Batch:
        warm_items = np.flatnonzero(self.data.is_warm).astype(np.int32)
        return {"negatives": warm_items[sample_indices(rng, len(warm_items), self.settings.num_negatives)]}

    def compute_batch_loss(self, batch: Batch) -> tf.Tensor:
        """Return one loss for each of B groups, whose `item` is [B] and whose other columns are [B, G]."""
        items, negatives = self._encode_batch(batch)
        users = tf.gather(self.users, batch["user"]) + self.mean_user
        scores = compute_dots(users, items) + tf.gather(self.item_biases, batch["item"])[:, None]
        if self.rating_scale:
            targets = (batch["rating"] - self.rating_scale.mean) / self.rating_scale.spread
            losses = tf.square(scores + tf.gather(self.user_biases, batch["user"]) - targets)
        else:
            negative_scores = self.policy.project(users, tf.transpose(negatives))
            negative_scores += tf.gather(self.item_biases, batch["negatives"])
            losses = batch["sample_weight"] * tf.reduce_mean(tf.math.softplus(negative_scores - scores[..., None]), 2)
        losses += self._compute_topic_loss(items, negatives, batch)
        return compute_dots(batch["weight"], losses) + self._compute_penalty() / count_rows(self.rows)

    def _encode_batch(self, batch: Batch) -> tuple[tf.Tensor, tf.Tensor]:
        """Return q of the rows [B, G, d] and of the negatives [K, d], from one pass of the GRU."""
        num_groups, group_size = batch["user"].shape
        no_exclusions = tf.fill([batch["negatives"].shape[0], group_size], NO_AUTHOR)
        embeddings = self.encode_items(
            tf.concat([batch["item"], batch["negatives"]], 0), tf.concat([batch["user"], no_exclusions], 0), self.policy
        )
        items, negatives = tf.split(embeddings, [num_groups, -1])
        return items, negatives[:, 0]

    def _compute_topic_loss(self, items: tf.Tensor, negatives: tf.Tensor, batch: Batch) -> tf.Tensor:
        """Return the weighted topic loss [B, G], given the output of `_encode_batch`."""
        topics = tf.gather(self.topics, batch["item"])[:, None]
        has_same_topic = (topics != NO_TOPIC) & (topics == tf.gather(self.topics, batch["negatives"]))
        mask = tf.cast(has_same_topic, tf.float32)[:, None]
        distances = 2 - 2 * self.policy.project(normalize_vectors(items), tf.transpose(normalize_vectors(negatives)))
        return self.settings.topic_weight * compute_dots(mask, distances) / tf.maximum(tf.reduce_sum(mask, 2), 1)

    def _compute_penalty(self) -> tf.Tensor:
        regularization = self.settings.regularization
        if regularization is None:
            regularization = DEFAULT_REGULARIZATION[self.data.task]
        weights = [weight for weight in (self.users, self.items, self.mean_user, self.kernel) if weight is not None]
        penalty = regularization * sum(map(tf.nn.l2_loss, weights))
        if self.rating_scale:
            penalty += self.settings.bias_regularization * sum(map(tf.nn.l2_loss, (self.user_biases, self.item_biases)))
        return 2 * penalty  # `l2_loss` is half the squared norm.

    # Scoring

    def call(self, inputs: Batch) -> tf.Tensor:
        users = tf.gather(self.users, inputs["user"]) + self.mean_user
        scores = compute_dots(users, self._encode_all_reviews(inputs["item"]))
        scores += tf.gather(self.item_biases, inputs["item"])
        if not self.rating_scale:
            return scores
        scores += tf.gather(self.user_biases, inputs["user"])
        return self.rating_scale.mean + self.rating_scale.spread * scores

    def build_scorer(self) -> LinearScorer:
        num_users, num_items = self.data.positives.shape
        users = np.c_[self.users + self.mean_user, np.ones(num_users)]
        items = np.c_[map_batches(self._encode_all_reviews, num_items, SCORING_BATCH_SIZE), self.item_biases.numpy()]
        has_text = (self.authors != NO_AUTHOR).any(1)
        scale = self.rating_scale
        if scale:
            users = np.c_[scale.spread * users, scale.mean + scale.spread * self.user_biases]
            items = np.c_[items, np.ones(num_items)]
            scale = scale.add_content_items(has_text)
        return LinearScorer.from_products(
            (users, items.T), rating_scale=scale, eligible_items=self.find_eligible_items(has_text)
        )

    @tf.function(autograph=False)
    def _encode_all_reviews(self, items: tf.Tensor) -> tf.Tensor:
        """Return q_i [B, d] with no review excluded."""
        return self.encode_items(items, tf.fill([items.shape[0], 1], NO_AUTHOR))[:, 0]


def _assign_topics(settings: ReviewEncoderSettings, data: TrainingData, seed: int) -> np.ndarray:
    """Return [M] topics: one of each item's categories or, in a catalog without any, its dominant LDA topic."""
    items, categories = data.read_categories()[1].nonzero()
    if settings.topic_weight and not len(items):
        lda = fit_topic_model(data, settings, "item", settings.num_topics, seed)
        return np.where(lda.corpus.lengths > 0, lda.theta.numpy().argmax(1), NO_TOPIC)
    topics = np.full(data.num_items, NO_TOPIC)
    topics[items] = categories
    return topics


def _select_helpful_reviews(
    settings: ReviewEncoderSettings, data: TrainingData
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Tokenize the `settings.num_reviews` reviews of each item with the most votes, preferring longer ones in a tie.

    Returns:
        tokens: [M, num_reviews, length] indices into `word_indices`, padded with -1. Other words are skipped.
        authors: [M, num_reviews] user indices, padded with `NO_AUTHOR`.
        word_indices: [V] indices into the dataset's word vocabulary.
    """
    rows = append_catalog_text(data, data.read_reviews("votes"))
    lengths = np.fromiter(map(len, rows["words"]), np.int64, count_rows(rows))
    rows = select_rows(rows, np.lexsort([-lengths, -rows["votes"], rows["item"]]))
    rows["slot"] = compute_run_positions(mark_run_starts(rows["item"]))
    rows = select_rows(rows, rows["slot"] < settings.num_reviews)
    training_texts = Documents.unpack(rows["words"][data.is_warm[rows["item"]]])
    word_indices = training_texts.find_most_frequent(data.read_ids("word"), settings.vocabulary_size, stop_words=True)
    texts = Documents.unpack(rows["words"]).keep_words(word_indices)

    length = int(np.clip(texts.lengths.max(), 1, settings.review_length))
    tokens = np.full((data.num_items, settings.num_reviews, length), -1, np.int32)
    tokens[rows["item"], rows["slot"]] = texts.to_padded(np.arange(count_rows(rows)), length)
    authors = np.full((data.num_items, settings.num_reviews), NO_AUTHOR, np.int32)
    authors[rows["item"], rows["slot"]] = rows["user"]
    return tokens, authors, word_indices
