"""Groups reviews into one document for each item or user, and fits LDA to those documents."""

import dataclasses

import numpy as np
import tensorflow as tf

from configs.models.reviews import TopicSettings
from preprocessing.columns import Columns, concatenate_rows, count_rows, select_rows
from preprocessing.dataset.documents import Documents, sum_groups
from preprocessing.dataset.training_data import TrainingData
from preprocessing.features.cache import cache_per_data
from trainer.layers.topics import Corpus

CATALOG_AUTHOR = -1
"""The user index of a title or description that is used as a review."""


@dataclasses.dataclass(frozen=True)
class TopicModel:
    """LDA with K topics, fitted to D documents over V words."""

    corpus: Corpus
    item_corpus: Corpus
    """One document for each item. It is `corpus`, unless that has a document for each user."""
    word_indices: np.ndarray
    """[V] indices into the dataset's word vocabulary."""
    theta: tf.Tensor
    """[D, K] topic proportions of each document."""
    phi: tf.Tensor
    """[K, V] word distribution of each topic."""


def append_catalog_text(data: TrainingData, reviews: Columns) -> Columns:
    """Append the description and title of each item without a review to `reviews`, as reviews by `CATALOG_AUTHOR`."""
    tables = (data.read_catalog(table) for table in ("descriptions", "titles"))
    texts = concatenate_rows({column: table[column] for column in ("item", "words")} for table in tables)
    texts = select_rows(texts, ~np.isin(texts["item"], reviews["item"]))
    num_texts = count_rows(texts)
    texts |= {"user": np.full(num_texts, CATALOG_AUTHOR, np.int32), "votes": np.zeros(num_texts, np.int32)}
    return concatenate_rows([reviews, texts])


def fit_topic_model(
    data: TrainingData, settings: TopicSettings, document_kind: str, num_topics: int, seed: int
) -> TopicModel:
    """Fit LDA to the training reviews, grouped by `document_kind`: "item" or "user".

    The result is cached by the settings that affect it, so the trials of a hyperparameter search reuse it.
    """
    return _fit_topic_model(data, document_kind, settings.vocabulary_size, num_topics, settings.topic_iterations, seed)


@cache_per_data
def _fit_topic_model(
    data: TrainingData, document_kind: str, vocabulary_size: int, num_topics: int, num_iterations: int, seed: int
) -> TopicModel:
    rows = append_catalog_text(data, data.read_reviews())
    texts = Documents.unpack(rows.pop("words"))
    num_reviews = np.count_nonzero(rows["user"] != CATALOG_AUTHOR)
    reviews = Documents(texts.words[: texts.offsets[num_reviews]], texts.offsets[: num_reviews + 1])
    word_indices = reviews.find_most_frequent(data.read_ids("word"), vocabulary_size)
    word_counts = texts.count_words(word_indices)
    corpus = item_corpus = Corpus(sum_groups(rows["item"], data.num_items, word_counts))
    if document_kind == "user":
        corpus = Corpus(sum_groups(rows["user"][:num_reviews], data.num_users, word_counts[:num_reviews]))
    theta, phi = corpus.fit_lda(num_topics, num_iterations, seed)
    return TopicModel(corpus, item_corpus, word_indices, theta, phi)
