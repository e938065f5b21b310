"""Detects an input that lacks much of the data that the live version was trained on."""

import posixpath

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from preprocessing.columns import DataSplit
from preprocessing.dataset.reader import Dataset
from preprocessing.storage.atomic_files import read_text
from serving.saved_model.versions import read_metadata
from trainer.evaluation.gate import read_seen_pairs


def count_input(dataset: Dataset) -> dict[str, int]:
    """Count the interactions, and the users and items that have any. Those come first in their vocabularies."""
    splits = [dataset.read_interactions(split) for split in DataSplit]
    counts = {kind: 1 + max(int(np.max(rows[kind], initial=-1)) for rows in splits) for kind in ("user", "item")}
    return counts | {"interaction": sum(dataset.manifest.tables["interactions"].stored.values())}


def find_retention_violations(
    live_version: str, dataset: Dataset, counts: dict[str, int], min_retention: float
) -> list[str]:
    """Check that `dataset` retains a fraction `min_retention` of the live version's users, items and interactions.

    Users and items are matched by ID. Interactions are only counted, since a log may be a moving time window.
    `counts` is the result of `count_input(dataset)`.

    Returns:
        A phrase for each violation, such as `10 of 50 users`.
    """
    metadata = read_metadata(live_version) if min_retention else None
    if metadata is None:
        return []
    # An export without counts is compared by its full vocabularies.
    live_counts = metadata.get("counts", {})
    retention = {}
    for kind in ("user", "item"):
        live_vocabulary = read_text(posixpath.join(live_version, f"assets/{kind}.txt")).split("\n")[:-1]
        live_ids = live_vocabulary[: live_counts.get(kind)]
        ids = dataset.read_ids(kind)[: counts[kind] if live_counts else None]
        is_retained = pc.is_in(pa.array(live_ids, pa.string()), pa.array(ids, pa.string()))
        retention[kind] = is_retained.true_count, len(live_ids)
    retention["interaction"] = counts["interaction"], live_counts.get("interaction") or _count_seen_pairs(live_version)
    return [
        f"{count:,} of {live_count:,} {kind}s"
        for kind, (count, live_count) in retention.items()
        if count < min_retention * live_count
    ]


def _count_seen_pairs(version_directory: str) -> int:
    seen_pairs = read_seen_pairs(version_directory)
    return 0 if seen_pairs is None else len(seen_pairs)
