"""The rules of the leak-free split. They depend on one user's rows at a time, so buckets are split independently.

A *unit* is assigned to one split atomically. It is a (user, item) pair or, if repeats are targets, a single row.
"""

import dataclasses
import itertools
from collections.abc import Iterable

import numpy as np

from configs.data import Split
from configs.errors import UserError
from preprocessing.columns import NO_TIME, Columns, DataSplit, encode_pairs
from preprocessing.splitting.time_histogram import TimeHistogram

MIN_VALIDATION_USERS = 200


@dataclasses.dataclass(frozen=True)
class SplitPlan:
    """The split settings, resolved against the statistics of the input."""

    kind: str
    settings: Split
    repeats: bool
    cutoffs: tuple[int, int] | None = None
    """The times at which validation and test begin."""
    validates_on_latest: bool = False
    """Whether a time split validates on each user's latest training rows, instead of on a period."""

    @property
    def takes_validation_from_train(self) -> bool:
        return self.validates_on_latest or (self.kind == "given" and not self.settings.validation)

    @property
    def holds_out_per_user(self) -> bool:
        """Whether a fraction of each user's training units is held out after `assign_initial_splits`."""
        return self.kind == "random" or self.takes_validation_from_train

    def resolve_cutoffs(self, times: TimeHistogram) -> SplitPlan:
        """Return the plan with the cutoffs of a time split. Other kinds are unchanged."""
        if self.kind != "time":
            return self
        if len(times.bins) < 2:
            raise UserError("The interactions' times are all equal or empty. Set `data.split.kind: random`.")
        test_fraction = self.settings.test_share
        held_out_fraction = self.settings.validation_share + test_fraction
        cutoffs = times.find_cutoff(held_out_fraction), times.find_cutoff(test_fraction)
        return dataclasses.replace(self, cutoffs=cutoffs)

    def resolve_validation(self, user_counts: Iterable[int]) -> SplitPlan:
        """Fall back to each user's latest rows if the validation period has too few users for early stopping.

        Args:
            user_counts: For each bucket, the number of users with positives in both training and validation.
                It is consumed only until the total reaches `MIN_VALIDATION_USERS`.
        """
        if self.cutoffs is None or not self.settings.validation_share:
            return self
        if any(total >= MIN_VALIDATION_USERS for total in itertools.accumulate(user_counts)):
            return self
        return dataclasses.replace(self, cutoffs=(self.cutoffs[1], self.cutoffs[1]), validates_on_latest=True)

    def assign_initial_splits(self, rows: Columns) -> Columns:
        """Set each interaction's `split` from its own time or item. Otherwise it keeps the split of its input file."""
        if self.cutoffs:
            return rows | {"split": self.split_by_time(rows["time"])}
        if self.kind == "items":
            return rows | {"split": self._split_by_item(rows["item"])}
        return rows

    def split_by_time(self, times: np.ndarray) -> np.ndarray:
        """Return the split of each timestamp. A missing one is `UNMEASURED`."""
        assert self.cutoffs is not None
        splits = np.searchsorted(self.cutoffs, times, "right")
        return np.where(times == NO_TIME, DataSplit.UNMEASURED, splits).astype(np.int8)

    def compute_holdout_keys(self, units: Columns) -> list[np.ndarray]:
        """Return sort keys, most significant first, that order units by user and then test, validation, training.

        `units` needs `user`, `item` and `occurrence`, the unit's position among those of its pair.
        """
        hashes = _hash_keys(
            encode_pairs(units["user"], units["item"]), self.settings.seed + (units["occurrence"] << 32)
        )
        if self.takes_validation_from_train and "time" in units:
            keys = [units["user"], ~units["time"], hashes]
        else:
            keys = [encode_pairs(units["user"], (hashes >> np.uint64(32)).astype(np.int64))]
        return [*keys, units["item"], units["occurrence"]]  # These break ties between equal hashes.

    def count_held_out_units(self, users: np.ndarray, unit_counts: np.ndarray, has_times: bool) -> np.ndarray:
        """Return [2, len(users)] counts: each user's test units, and their test and validation units together.

        Counts are rounded stochastically, or up when validating on the latest rows. One unit always stays in training.
        """
        test_fraction = self.settings.test_share
        validation_fraction = self.settings.validation_share
        if self.takes_validation_from_train:
            if self.cutoffs:
                validation_fraction /= 1 - test_fraction
            test_fraction = 0.0
        rounds_up = self.takes_validation_from_train and has_times
        rounding = 1 - 1e-9 if rounds_up else _hash_keys(users, self.settings.seed) / 2.0**64
        fractions = np.array([[test_fraction], [test_fraction + validation_fraction]])
        return np.minimum(unit_counts * fractions + rounding, unit_counts - 1).astype(int)

    def _split_by_item(self, items: np.ndarray) -> np.ndarray:
        uniform = _hash_keys(items, self.settings.seed) / 2.0**64
        test_fraction = self.settings.test_share
        conditions = [uniform < test_fraction, uniform < test_fraction + self.settings.validation_share]
        return np.select(conditions, [DataSplit.TEST, DataSplit.VALIDATION]).astype(np.int8)


def _hash_keys(keys: np.ndarray, seed: int | np.ndarray) -> np.ndarray:
    """Apply SplitMix64, so that a row's random value does not depend on its file, position or bucket."""
    increment = (np.atleast_1d(seed).astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    state = keys.astype(np.uint64) + increment
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return state ^ (state >> np.uint64(31))
