"""Presents datasets of earlier formats as the current format. No other module depends on a format version."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from preprocessing.columns import Columns, DataSplit, mark_run_starts
from preprocessing.dataset.documents import Documents
from preprocessing.dataset.files import DatasetFiles
from preprocessing.dataset.manifest import Manifest

REVIEW_WORDS = "review_words"
"""The edge set in which format 1 stores reviews: one (user, item, word) edge per word, without text or votes."""


def open_dataset_files(directory: str, manifest: Manifest) -> DatasetFiles:
    """Return the reader for the format of `manifest`. Its own `manifest` lists only current tables."""
    if REVIEW_WORDS not in manifest.tables:
        return DatasetFiles(directory, manifest)
    tables = {"reviews" if name == REVIEW_WORDS else name: report for name, report in manifest.tables.items()}
    return _Format1Files(directory, manifest.model_copy(update={"tables": tables}))


class _Format1Files(DatasetFiles):
    def read_rows(self, table: str, split: DataSplit, extra_fields: Sequence[str]) -> Columns:
        if table != "reviews":
            return super().read_rows(table, split, extra_fields)
        reviews = self._read_reviews(split)
        return {field: reviews[field] for field in ("user", "item", "words", *extra_fields)}

    def _read_reviews(self, split: DataSplit) -> Columns:
        edges = self.read_graph([split], [REVIEW_WORDS]).edge_sets[REVIEW_WORDS]
        users, items, words = map(np.asarray, (edges.adjacency.source, edges.adjacency.target, edges["word"]))
        first_edges = np.flatnonzero(mark_run_starts(users, items))
        offsets = np.append(first_edges, len(words)).astype(np.int32)
        tokens = pa.ListArray.from_arrays(offsets, pa.array(self.read_ids("word"), pa.binary()).take(words))
        return {
            "user": users[first_edges],
            "item": items[first_edges],
            "words": Documents(words, offsets).pack(),
            "text": np.asarray(pc.binary_join(tokens, b" ")),
            "votes": np.zeros(len(first_edges), np.int32),
        }
