"""Splits reviews, titles and descriptions into words, with TensorFlow Text."""

import html

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import tensorflow as tf
import tensorflow_text

from preprocessing.columns import find_run_bounds
from preprocessing.parsing.value_parsers import match_pattern

SLICE_BYTES = 1 << 22
HTML_TAG_PATTERN = r"(?i)</?(?:a|b|br|div|em|h\d|i|li|p|span|strong|ul)(?:\s[^<>]*)?/?>"
UNSPACED_SCRIPT_PATTERN = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}]"


def strip_html(texts: pa.Array) -> pa.Array:
    """Replace common HTML tags with spaces, and decode character references such as `&#34;`."""
    texts = pc.replace_substring_regex(texts, HTML_TAG_PATTERN, " ")
    # Splitting around each reference lets Python decode only the few distinct ones.
    segments = pc.split_pattern(pc.replace_substring_regex(texts, r"\x00|(&#?\w{1,32};)", "\0\\1\0"), "\0")
    is_reference = pc.match_substring_regex(segments.values, r"^&#?\w{1,32};$")
    references = segments.values.filter(is_reference).dictionary_encode()
    characters = pa.array(map(html.unescape, references.dictionary.to_pylist()), pa.string()).take(references.indices)
    decoded = pc.replace_with_mask(segments.values, is_reference, characters)
    return pc.binary_join(pa.ListArray.from_arrays(segments.offsets, decoded), "")


def split_words(texts: pa.Array) -> pa.ListArray:
    """Return the words of each text, in order and dictionary-encoded.

    A word is a run of characters of one script that contains a letter, case-folded and normalized to NFKC. In
    scripts that are written without spaces, the words are character bigrams.
    """
    slice_indices = np.cumsum(pc.binary_length(texts).to_numpy(), dtype=np.int64) // SLICE_BYTES
    chunks = [_tokenize_slice(texts[start:stop]) for start, stop in find_run_bounds(slice_indices)]
    if not chunks:
        return pa.array([], pa.list_(pa.dictionary(pa.int32(), pa.string())))
    return pa.concat_arrays(chunks)


def _tokenize_slice(texts: pa.Array) -> pa.ListArray:
    folded = tensorflow_text.case_fold_utf8(texts.to_numpy(zero_copy_only=False))
    tokens = tensorflow_text.UnicodeScriptTokenizer().tokenize(folded)
    distinct_tokens, token_indices = tf.unique(tokens.values)
    words = _expand_tokens(distinct_tokens).take(token_indices.numpy())
    return pa.ListArray.from_arrays(words.offsets.take(tokens.row_splits.numpy()), words.values)


def _expand_tokens(tokens: tf.Tensor) -> pa.ListArray:
    """Return each token's words: none for punctuation, bigrams for an unspaced script, and otherwise the token."""
    text = pa.array(tokens.numpy(), pa.string())
    lengths = pc.utf8_length(text).to_numpy()
    is_unspaced = match_pattern(text, UNSPACED_SCRIPT_PATTERN)
    word_counts = np.where(is_unspaced, np.maximum(lengths - 1, 1), match_pattern(text, r"\pL"))
    characters = tf.strings.unicode_split(tf.boolean_mask(tokens, is_unspaced), "UTF-8")
    bigrams = pa.array(tf.strings.ngrams(characters, 2, "").values.numpy(), pa.string())
    is_bigram = (is_unspaced & (lengths > 1)).repeat(word_counts)
    words = pc.replace_with_mask(text.take(np.arange(len(text)).repeat(word_counts)), is_bigram, bigrams)
    return pa.ListArray.from_arrays(np.append(0, word_counts.cumsum()).astype(np.int32), words.dictionary_encode())
