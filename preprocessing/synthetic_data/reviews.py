"""Samples the text of the shop's reviews."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from preprocessing.synthetic_data.word_lists import CATEGORIES, RATING_WORDS


def sample_reviews(
    rng: np.random.Generator, topics: np.ndarray, ratings: np.ndarray, on_topic_probability: float
) -> pa.Array:
    """Return one review per purchase: a word for its rating, followed by 4 to 8 topic words.

    Args:
        rng: The random generator.
        topics: The topic index of each purchased item.
        ratings: The rating of each purchase, from 1 to 5.
        on_topic_probability: The probability that a word is from the item's topic instead of a random one.
    """
    vocabulary = np.array([words.split() for _, words in CATEGORIES.values()])
    num_topics, words_per_topic = vocabulary.shape
    lengths = rng.integers(4, 9, len(topics))
    word_count = lengths.sum()
    is_on_topic = rng.random(word_count, np.float32) < on_topic_probability
    random_topics = rng.integers(0, num_topics, word_count, np.int16)
    word_topics = np.where(is_on_topic, topics.astype(np.int16).repeat(lengths), random_topics)
    word_indices = word_topics * words_per_topic + rng.integers(0, words_per_topic, word_count, np.int16)
    words = pa.array(vocabulary.ravel()).take(word_indices)
    bodies = pc.binary_join(pa.ListArray.from_arrays(np.append(0, lengths.cumsum()), words), " ")
    return pc.binary_join_element_wise(pa.array(RATING_WORDS.split()).take(ratings - 1), bodies, " ")
