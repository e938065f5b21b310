"""Documents as ragged arrays of word indices, and the vocabularies and word counts derived from them."""

import dataclasses

import numpy as np
import pyarrow as pa
import scipy.sparse

from preprocessing.sparse import count_pairs

STOP_WORDS = """
    a about after again all also am an and any are as at be because been before being but by can could d did do does
    for from had has have he her here him his how i if in into is it its just ll m me more most my of on once one only
    or other our out over re s she so some such t than that the their them then there these they this those to too up
    us ve very was we were what when where which while who why will with would you your
""".split()  # noqa: SIM905


@dataclasses.dataclass(frozen=True)
class Documents:
    """A ragged array of word indices, in which document `d` is `words[offsets[d]:offsets[d + 1]]`."""

    words: np.ndarray
    offsets: np.ndarray

    @classmethod
    def unpack(cls, column: np.ndarray) -> Documents:
        """Decode a stored column, which has the little-endian int32 bytes of one document per row."""
        lengths = np.fromiter(map(len, column), np.int64, len(column)) // 4
        return cls(np.frombuffer(b"".join(column), "<i4"), np.append(0, lengths.cumsum()))

    def pack(self) -> np.ndarray:
        """Encode the documents as a column for storage."""
        byte_offsets = (4 * (self.offsets - self.offsets[0])).astype(np.int32)
        buffers = [None, pa.py_buffer(byte_offsets), pa.py_buffer(self.words.astype("<i4"))]
        return np.asarray(pa.Array.from_buffers(pa.binary(), len(byte_offsets) - 1, buffers))

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self.offsets)

    def find_most_frequent(
        self, tokens: list[str], count: int, min_uses: int = 1, stop_words: bool = False
    ) -> np.ndarray:
        """Return the indices of the most frequent words of these documents, in descending order of frequency.

        Args:
            tokens: The dataset's word vocabulary. Ties keep its order, which is alphabetical.
            count: The maximum number of words.
            min_uses: The minimum number of occurrences of a word.
            stop_words: Whether to include stop words.
        """
        frequencies = np.zeros(len(tokens), np.int64)
        np.add.at(frequencies, self.words, 1)
        if not stop_words:
            frequencies[is_stop_word(tokens)] = 0
        return np.argsort(-frequencies, kind="stable")[: min(count, np.count_nonzero(frequencies >= min_uses))]

    def reindex_words(self, word_indices: np.ndarray) -> Documents:
        """Replace each word with its position in `word_indices`, or with -1 if it is absent."""
        positions = np.full(max(self.words.max(initial=0), word_indices.max(initial=0)) + 1, -1, np.int32)
        positions[word_indices] = np.arange(len(word_indices))
        return Documents(positions[self.words], self.offsets)

    def keep_words(self, word_indices: np.ndarray) -> Documents:
        """Replace each word with its position in `word_indices`, and drop the absent words."""
        positions = self.reindex_words(word_indices).words
        is_kept = positions >= 0
        lengths = np.add.reduceat(np.append(is_kept, False), self.offsets[:-1], dtype=np.int32)
        lengths[self.lengths == 0] = 0  # `reduceat` returns the next element for an empty segment.
        return Documents(positions[is_kept], np.append(0, lengths.cumsum()))

    def count_words(self, word_indices: np.ndarray) -> scipy.sparse.csr_array:
        """Return the [num_documents, len(word_indices)] matrix of word counts. It has at least one column."""
        kept = self.keep_words(word_indices)
        offsets = kept.offsets.astype(scipy.sparse.get_index_dtype(maxval=len(kept.words)))
        shape = len(offsets) - 1, max(len(word_indices), 1)
        counts = scipy.sparse.csr_array((np.ones(len(kept.words), np.float32), kept.words, offsets), shape)
        counts.sum_duplicates()
        return counts

    def to_padded(self, document_indices: np.ndarray, width: int) -> np.ndarray:
        """Return the [len(document_indices), width] first words of those documents, padded with -1."""
        is_word = np.arange(width) < self.lengths[document_indices, None]
        padded = np.full(is_word.shape, -1, np.int32)
        padded[is_word] = self.words[(self.offsets[document_indices, None] + np.arange(width))[is_word]]
        return padded


def is_stop_word(tokens: list[str]) -> np.ndarray:
    """Return a mask of the `tokens` that are English stop words."""
    return np.isin(np.array(tokens, object), STOP_WORDS)


def sum_groups(group_indices: np.ndarray, num_groups: int, counts: scipy.sparse.csr_array) -> scipy.sparse.csr_array:
    """Sum the rows of `counts` that have the same group index, into a matrix of `num_groups` rows."""
    num_rows = len(group_indices)
    membership = count_pairs(group_indices, np.arange(num_rows, dtype=np.int32), (num_groups, num_rows))
    return (membership @ counts).sorted_indices()
