"""A topic model's top words, the item genres that its topics define, and each item's representative reviews."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import scipy.optimize

from configs.models import ModelSettings
from preprocessing.columns import Columns, compute_run_positions, count_rows, mark_run_starts, select_rows
from preprocessing.dataset.documents import Documents
from preprocessing.dataset.training_data import TrainingData
from serving.scoring.scorer import Scorer, Topics
from trainer.layers.topics import Corpus

MIN_REVIEW_WORDS = 20
REVIEWS_PER_ITEM = 3
REVIEW_BATCH_SIZE = 1 << 17
EXAMPLE_ITEM_COUNT = 5


@dataclasses.dataclass(frozen=True)
class CategoryMatch:
    """A topic and the catalog category that is assigned to it."""

    topic: int
    category: str
    f1: float


@dataclasses.dataclass(frozen=True)
class TopicsResult:
    """The topics of a model. An item's genre is its largest topic.

    Attributes:
        topics: The columns topic, items (the size of the genre) and words.
        genres: The columns item, genre and share (the topic's proportion), for each item with review text.
        category_matches: Empty if the catalog has no categories.
        representative_reviews: The columns item, place (the rank, from 1), distance, votes and review.
        example_reviews: The top-ranked rows of `representative_reviews` for the most-reviewed items.
    """

    topics: pa.Table
    genres: pa.Table
    category_matches: Sequence[CategoryMatch]
    representative_reviews: pa.Table
    example_reviews: pa.Table


def analyze_topics(settings: ModelSettings, data: TrainingData, scorer: Scorer) -> TopicsResult:
    """Describe the topics of `scorer`."""
    topics = scorer.components.topics
    assert topics is not None
    item_ids = pa.array(data.read_ids("item"))
    labels = [label.decode() for label in topics.labels.numpy()]
    item_topics = topics.item_topics.numpy()
    items = np.flatnonzero(np.ptp(item_topics, axis=1) > 1e-6)  # An item without text has a uniform distribution.
    genres = item_topics[items].argmax(axis=1)
    genre_sizes = np.bincount(genres, minlength=len(labels))

    reviews = data.read_reviews("text", "votes")
    representative = select_representative_reviews(reviews, topics)
    review_table = pa.table(
        {
            "item": item_ids.take(representative["item"]),
            "place": representative["rank"] + 1,
            "distance": representative["distance"],
            "votes": representative["votes"],
            "review": pa.array(representative["text"], pa.large_string()),
        }
    )
    most_reviewed_items = np.argsort(-np.bincount(reviews["item"]), kind="stable")[:EXAMPLE_ITEM_COUNT]
    is_example = np.isin(representative["item"], most_reviewed_items) & (representative["rank"] == 0)
    return TopicsResult(
        topics=pa.table({"topic": np.arange(len(labels)), "items": genre_sizes, "words": labels}),
        genres=pa.table({"item": item_ids.take(items), "genre": genres, "share": item_topics[items].max(axis=1)}),
        category_matches=match_categories(data, items, genres, len(labels)),
        representative_reviews=review_table,
        example_reviews=review_table.filter(is_example),
    )


def match_categories(
    data: TrainingData, items: np.ndarray, genres: np.ndarray, topic_count: int
) -> list[CategoryMatch]:
    """Return the one-to-one assignment of topics to categories that maximizes the total F1 score.

    Args:
        data: Provides the item categories.
        items: [n] Item indices.
        genres: [n] The largest topic of each of `items`.
        topic_count: The number of topics.
    """
    names, item_categories = data.read_categories()
    positions, categories = item_categories[items].nonzero()
    if not len(positions):
        return []
    overlaps = np.zeros((topic_count, len(names)))
    np.add.at(overlaps, (genres[positions], categories), 1)
    genre_sizes = np.bincount(genres[np.unique(positions)], minlength=topic_count)
    f1 = 2 * overlaps / np.maximum(genre_sizes[:, None] + overlaps.sum(axis=0), 1)
    assignment = zip(*scipy.optimize.linear_sum_assignment(f1, maximize=True), strict=True)
    return [CategoryMatch(int(topic), names[category], float(f1[topic, category])) for topic, category in assignment]


def select_representative_reviews(reviews: Columns, topics: Topics) -> Columns:
    """Return each item's `REVIEWS_PER_ITEM` nearest reviews, with the added columns distance and rank.

    The distance is the squared Euclidean distance between the topic distributions of the review and of its item.
    Short reviews rank last, because their distributions are unreliable.
    """
    review_count = count_rows(reviews)
    distances = np.zeros(review_count, np.float32)
    is_short = np.zeros(review_count, bool)
    for start in range(0, review_count, REVIEW_BATCH_SIZE):
        batch = slice(start, start + REVIEW_BATCH_SIZE)
        corpus = Corpus(Documents.unpack(reviews["words"][batch]).count_words(topics.word_indices.numpy()))
        item_topics = topics.item_topics.numpy()[reviews["item"][batch]]
        topic_counts = corpus.compute_expected_counts(item_topics, topics.topic_words).document_topics.numpy()
        review_topics = topic_counts / np.maximum(corpus.lengths, 1)[:, None]
        distances[batch] = np.sum((review_topics - item_topics) ** 2, axis=1)
        is_short[batch] = corpus.lengths < MIN_REVIEW_WORDS
    ranked = select_rows(reviews | {"distance": distances}, np.lexsort([distances, is_short, reviews["item"]]))
    ranked["rank"] = compute_run_positions(mark_run_starts(ranked["item"]))
    return select_rows(ranked, ranked["rank"] < REVIEWS_PER_ITEM)
