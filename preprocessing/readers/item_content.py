"""Converts catalog columns to attribute triples, entities aligned with title words, and pixels."""

import io
import os
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from apache_beam.io.filesystems import FileSystems
from PIL import Image, ImageOps

from preprocessing.columns import encode_pairs
from preprocessing.parsing.value_parsers import match_pattern, split_lists, to_text

IMAGE_SIDE = 64
IMAGE_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
MAX_IMAGE_BYTES = 1 << 26
MAX_IMAGE_PIXELS = 1 << 26
MAX_REPORTED_ERRORS = 100


def build_attribute_triples(items: pa.Array, attribute: str, list_separator: str | None, column: pa.Array) -> pa.Table:
    """Return an (item, `attribute`, `attribute=value`) triple for each value in `column`."""
    row_indices, values = split_lists(column, list_separator)
    entities = pc.binary_join_element_wise(attribute, values, "=").dictionary_encode()
    relations = pa.repeat(attribute, len(entities)).dictionary_encode()
    return pa.table({"item": items.take(row_indices), "relation": relations, "value": entities})


def align_entities(titles: pa.ListArray, mentions: pa.Array) -> pa.ListArray:
    """Return the entity ID of each word of `titles`, or "" for a word that is not in a mention.

    Args:
        titles: The dictionary-encoded words of each title.
        mentions: The mentions in each title, as a list or separated by semicolons. A mention is `id:words`, or
            only `id`, which applies to all remaining words of the title.
    """
    from preprocessing.parsing.tokenization import split_words  # Slow to import, and most tables have no text.

    title_of_mention, mention_text = split_lists(mentions, ";")
    groups = pc.extract_regex(mention_text, "^(?P<id>[^:]*):?(?P<words>.*)$")
    title_words = titles.flatten()
    title_of_word = pc.list_parent_indices(titles).to_numpy()
    title_keys = encode_pairs(title_of_word, title_words.indices.to_numpy())

    mention_words = split_words(groups.field("words"))
    mention_of_word = pc.list_parent_indices(mention_words).to_numpy()
    word_codes = pc.index_in(mention_words.flatten().dictionary_decode(), title_words.dictionary).fill_null(-1)
    mention_keys = encode_pairs(title_of_mention[mention_of_word], word_codes.to_numpy())
    word_mentions = pa.array(mention_of_word).take(pc.index_in(title_keys, pa.array(mention_keys)))

    id_only_mentions = np.flatnonzero(~match_pattern(groups.field("words"), r"\S"))
    id_only_titles = pa.array(title_of_mention[id_only_mentions])
    default_mentions = pa.array(id_only_mentions).take(pc.index_in(title_of_word, id_only_titles))

    entity_ids = to_text(groups.field("id").take(pc.coalesce(word_mentions, default_mentions)))
    return pa.ListArray.from_arrays(titles.offsets, entity_ids.dictionary_encode())


def read_images(paths: list[str]) -> tuple[np.ndarray, pa.Array, Counter[str]]:
    """Read and resize images in parallel.

    Returns:
        A mask of the readable paths, the 64 x 64 x 3 RGB bytes of each readable image, and the count of each error.
    """
    with warnings.catch_warnings(action="ignore"), ThreadPoolExecutor(os.cpu_count()) as pool:
        results = np.array(list(pool.map(_read_image, paths)), object)
    is_readable = np.array([isinstance(result, bytes) for result in results], bool)
    reported_errors, other_errors = np.split(results[~is_readable], [MAX_REPORTED_ERRORS])
    error_counts = Counter(reported_errors) + Counter({"other unreadable pictures": len(other_errors)})
    return is_readable, pa.array(results[is_readable], pa.binary()), error_counts


def _read_image(path: str) -> bytes | str:
    """Return the RGB bytes of the resized image on a white background, or an error message."""
    size_error = f"{path}: over {MAX_IMAGE_BYTES >> 20} MB or {MAX_IMAGE_PIXELS >> 20} megapixels"
    try:
        with FileSystems.open(path) as file:
            content = file.read(MAX_IMAGE_BYTES + 1)
        if len(content) > MAX_IMAGE_BYTES:
            return size_error
        image = Image.open(io.BytesIO(content), formats=IMAGE_FORMATS)
        if image.width * image.height > MAX_IMAGE_PIXELS:
            return size_error
        image.draft("RGB", (IMAGE_SIDE, IMAGE_SIDE))
        resized = ImageOps.exif_transpose(image).convert("RGBA").resize((IMAGE_SIDE, IMAGE_SIDE))
        return Image.alpha_composite(Image.new("RGBA", resized.size, "white"), resized).convert("RGB").tobytes()
    except Image.DecompressionBombError:
        return size_error
    except FileNotFoundError:
        return f"{path}: no such file"
    except OSError, ValueError, SyntaxError:
        return f"{path}: not a readable picture"
