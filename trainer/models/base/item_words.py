"""Bags of words from item titles and descriptions."""

import scipy.sparse

from preprocessing.columns import concatenate_rows
from preprocessing.dataset.documents import Documents, sum_groups
from preprocessing.dataset.training_data import TrainingData
from trainer.runtime.id_hashing import Vocabulary, get_vocabulary, pad_if_empty


def count_item_words(data: TrainingData, vocabulary_size: int) -> tuple[scipy.sparse.csr_array, Vocabulary]:
    """Count the most frequent words in each item's text, omitting words that occur once and so link no items.

    Returns:
        The counts [M, V] and their vocabulary [V].
    """
    tables = (data.read_catalog(table) for table in ("titles", "descriptions"))
    rows = concatenate_rows({field: table[field] for field in ("item", "words")} for table in tables)
    documents = Documents.unpack(rows["words"])
    word_indices = documents.find_most_frequent(data.read_ids("word"), vocabulary_size, min_uses=2)
    counts = sum_groups(rows["item"], data.num_items, documents.count_words(word_indices))
    return counts, pad_if_empty(get_vocabulary(data, "word")[word_indices])
