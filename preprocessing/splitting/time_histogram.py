"""A mergeable histogram of timestamps, from which a time split takes its cutoffs."""

import dataclasses
from collections.abc import Iterable

import numpy as np

from preprocessing.columns import BEFORE_LOG, mark_run_starts

MAX_BINS = 1 << 17


@dataclasses.dataclass(frozen=True)
class TimeHistogram:
    """Row counts in the narrowest power-of-two bins that number at most `MAX_BINS`. Merging is order-independent."""

    bins: np.ndarray
    """The sorted, distinct values of `time >> shift`."""
    counts: np.ndarray
    shift: int = 0

    @classmethod
    def from_times(cls, times: np.ndarray) -> TimeHistogram:
        """Count `times`, ignoring `NO_TIME` and `BEFORE_LOG`."""
        return cls.from_histograms([cls(*np.unique(times[times > BEFORE_LOG], return_counts=True))])

    @classmethod
    def from_histograms(cls, histograms: Iterable[TimeHistogram]) -> TimeHistogram:
        """Merge zero or more histograms."""
        histograms = [cls(np.zeros(0, np.int64), np.zeros(0, np.int64)), *histograms]
        shift = max(histogram.shift for histogram in histograms)
        bins = np.concatenate([histogram.bins >> (shift - histogram.shift) for histogram in histograms])
        order = np.argsort(bins, kind="stable")
        bins = bins[order]
        counts = np.concatenate([histogram.counts for histogram in histograms])[order]
        while mark_run_starts(bins).sum() > MAX_BINS:
            bins >>= 1
            shift += 1
        offsets = np.flatnonzero(mark_run_starts(bins))
        return cls(bins[offsets], np.add.reduceat(counts, offsets), shift)

    def find_cutoff(self, later_fraction: float) -> int:
        """Return the time at or after which about `later_fraction` of the rows fall.

        Unless `later_fraction` is 0, at least one bin remains on each side.
        """
        if later_fraction == 0:
            return int(self.bins[-1] + 1) << self.shift
        earlier_fractions = np.cumsum(self.counts)[:-1] / self.counts.sum()
        return int(self.bins[1 + np.abs(earlier_fractions - (1 - later_fraction)).argmin()]) << self.shift
