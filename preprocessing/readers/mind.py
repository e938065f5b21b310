"""Converts the two files of MIND (Wu et al., ACL 2020) to the standard fields."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from preprocessing.columns import BEFORE_LOG
from preprocessing.parsing.value_parsers import match_pattern, parse_json, reject_values

ArrowColumns = dict[str, pa.Array]
ENTITY_TYPE = pa.struct({"WikidataId": pa.string(), "Label": pa.string(), "SurfaceForms": pa.list_(pa.string())})


class FileFormat(NamedTuple):
    """The columns of a MIND file, and a function that returns its fields and the line index of each output row."""

    columns: tuple[str, ...]
    parse: Callable[[ArrowColumns], tuple[ArrowColumns, np.ndarray]]


def parse_behaviors(lines: ArrowColumns) -> tuple[ArrowColumns, np.ndarray]:
    """Return a labeled row for each candidate and each click in a history, and the line index of each row."""
    has_user = match_pattern(lines["user"], r"\S")
    times = pc.strptime(lines["time"], "%m/%d/%Y %I:%M:%S %p", "us", error_is_null=True)
    reject_values(has_user & np.asarray(times.is_null()), "the time is not in the format 11/13/2019 5:53:12 PM.")
    is_labeled = match_pattern(lines["candidates"], r"^\s*(\S+-[01]\s*)*$")
    reject_values(~is_labeled, "a candidate does not end in -0 or -1. Training requires a file with click labels.")
    candidates, candidate_lines = _split_tokens(lines["candidates"])
    # Every impression of a user repeats the history, so only its first occurrence is read.
    histories = pc.binary_join_element_wise(lines["user"], lines["history"], " ").dictionary_encode()
    first_lines = np.unique(histories.indices, return_index=True)[1]
    clicks, history_indices = _split_tokens(lines["history"].take(first_lines))
    line_indices = np.append(first_lines[history_indices], candidate_lines)
    fields = {
        "user": lines["user"].take(line_indices),
        "item": pa.concat_arrays([clicks, pc.utf8_slice_codeunits(candidates, 0, -2)]),
        "label": pa.concat_arrays([pa.repeat("1", len(clicks)), pc.utf8_slice_codeunits(candidates, -1)]),
        "time": pa.concat_arrays([pa.repeat(BEFORE_LOG, len(clicks)).cast(times.type), times.take(candidate_lines)]),
    }
    return fields, line_indices


def parse_news(lines: ArrowColumns) -> tuple[ArrowColumns, np.ndarray]:
    """Return the file's columns, with the title's entities as lists of `id:words`, and the line index of each row."""
    json_arrays = pc.if_else(pc.equal(lines["entities"], ""), "[]", lines["entities"])
    json_objects = pc.binary_join_element_wise('{"entities": ', json_arrays, "}", "")
    entity_lists = parse_json(json_objects, pa.schema({"entities": pa.list_(ENTITY_TYPE)}))["entities"].combine_chunks()
    entities = entity_lists.flatten()
    words = pc.binary_join(entities.field("SurfaceForms"), " ").fill_null("")
    words = pc.if_else(pc.equal(words, ""), entities.field("Label"), words)
    mentions = pc.binary_join_element_wise(entities.field("WikidataId"), words, ":")
    return lines | {"entities": pa.ListArray.from_arrays(entity_lists.offsets, mentions)}, np.arange(len(json_arrays))


def _split_tokens(texts: pa.Array) -> tuple[pa.Array, np.ndarray]:
    """Return the whitespace-separated tokens of all `texts`, and the text index of each."""
    token_lists = pc.ascii_split_whitespace(texts)
    is_nonempty = pc.not_equal(token_lists.flatten(), "")
    return token_lists.flatten().filter(is_nonempty), pc.list_parent_indices(token_lists).filter(is_nonempty).to_numpy()


FILE_FORMATS = {
    "interactions": FileFormat(("impression", "user", "time", "history", "candidates"), parse_behaviors),
    "items": FileFormat(
        ("item", "category", "subcategory", "title", "text", "url", "entities", "text_entities"), parse_news
    ),
}
