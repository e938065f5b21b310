"""Row and file counters. They are passed as pipeline data, because not every runner supports Beam's metrics."""

import dataclasses
from collections import Counter
from collections.abc import Iterable

from preprocessing.columns import DataSplit


@dataclasses.dataclass
class Counters:
    """The counts of one step, from which the manifest is built."""

    dropped: Counter[tuple[str, str]] = dataclasses.field(default_factory=Counter)
    """Rows by table and cause."""
    stored: Counter[tuple[str, DataSplit]] = dataclasses.field(default_factory=Counter)
    """Rows by table and split."""
    joined: Counter[str] = dataclasses.field(default_factory=Counter)
    """Joined rows by table."""
    interactions: Counter[str] = dataclasses.field(default_factory=Counter)
    """The numbers of `pairs`, `training_positives`, `ratings` and `low_ratings`."""
    file_sizes: Counter[str] = dataclasses.field(default_factory=Counter)


def merge_counters(all_counters: Iterable[Counters]) -> Counters:
    """Sum the counters of several steps."""
    merged = Counters()
    for counters in all_counters:
        for field in dataclasses.fields(Counters):
            getattr(merged, field.name).update(getattr(counters, field.name))
    return merged
