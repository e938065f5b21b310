"""Properties of the split, on one chunk. test_skew.py checks that several chunks give the same result."""

from collections import Counter, defaultdict

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from configs.data import Split
from configs.errors import UserError
from preprocessing.columns import NO_TIME, DataSplit, mark_run_starts, merge_repeats, select_rows
from preprocessing.splitting import time_histogram
from preprocessing.splitting.assignment import split_interactions
from preprocessing.splitting.external_sort import SpilledPartition
from preprocessing.splitting.plan import SplitPlan
from preprocessing.splitting.time_histogram import TimeHistogram

EVENTS = st.lists(st.tuples(st.integers(0, 5), st.integers(0, 30), st.integers(0, 99)), min_size=1, max_size=150)
PLANS = st.sampled_from(
    [
        SplitPlan("random", Split(), False),
        SplitPlan("time", Split(), False, (60, 80)),
        SplitPlan("time", Split(), False, (80, 80), validates_on_latest=True),
        SplitPlan("given", Split(test="test.csv"), False),
    ]
)


def build_rows(events):
    users, items, times = np.array(events).T
    rows = {"user": users.astype(np.int32), "item": items.astype(np.int32), "time": times}
    return rows | {"position": np.arange(len(events)), "split": np.zeros(len(events), np.int8)}


def split_rows(rows, plan):
    (result,) = split_interactions(SpilledPartition(workspace=None, chunks=[rows]), plan)  # One chunk never spills.
    return result


def to_tuples(rows):
    return sorted(zip(*(rows[name].tolist() for name in ("user", "item", "time", "split")), strict=True))


@given(EVENTS, PLANS)
def test_no_row_is_lost_and_each_pair_is_in_one_split(events, plan):
    result = to_tuples(split_rows(build_rows(events), plan))
    splits_by_pair = defaultdict(set)
    assert [row[:3] for row in result] == sorted(events)
    for user, item, _, split in result:
        splits_by_pair[user, item] |= {split} - {DataSplit.UNMEASURED}
    assert {len(splits) for splits in splits_by_pair.values()} == {1}


@given(EVENTS, PLANS)
def test_order_and_bucketing_do_not_affect_the_split(events, plan):
    rows = build_rows(events[::-1])
    buckets = [select_rows(rows, rows["user"] % 2 == bucket) for bucket in np.unique(rows["user"] % 2)]
    bucketed = sorted(row for bucket in buckets for row in to_tuples(split_rows(bucket, plan)))
    assert bucketed == to_tuples(split_rows(build_rows(events), plan))


@given(EVENTS, st.booleans())
def test_time_split_uses_global_cutoffs(events, repeats):
    result = to_tuples(split_rows(build_rows(events), SplitPlan("time", Split(), repeats, (60, 80))))
    first_times = {(user, item): time for user, item, time, _ in reversed(result)}

    def get_period(time):
        return (time >= 60) + (time >= 80)

    for user, item, time, split in result:
        is_evaluated = repeats or get_period(time) == get_period(first_times[user, item])
        assert split == (get_period(time) if is_evaluated else DataSplit.UNMEASURED)


@given(EVENTS)
def test_latest_validation_follows_each_users_training_rows(events):
    events = list({(user, item): (user, item, time) for user, item, time in events}.values())
    times = defaultdict(lambda: defaultdict(list))
    plan = SplitPlan("time", Split(), False, (80, 80), validates_on_latest=True)
    for user, _, time, split in to_tuples(split_rows(build_rows(events), plan)):
        times[user][split].append(time)
    for user_times in times.values():
        assert min(user_times[DataSplit.TEST], default=80) >= 80
        if len(user_times[DataSplit.TRAIN] + user_times[DataSplit.VALIDATION]) > 1:
            assert max(user_times[DataSplit.TRAIN]) <= min(user_times[DataSplit.VALIDATION]) < 80


@pytest.mark.parametrize("items_per_user", [2, 3, 7, 20])
def test_random_split_matches_the_fractions_and_trains_on_every_user(items_per_user):
    rows = build_rows([(user, item, 0) for user in range(3000) for item in range(items_per_user)])
    result = split_rows(rows, SplitPlan("random", Split(test_share=0.2), False))
    assert np.bincount(result["split"]) / len(rows["user"]) == pytest.approx([0.7, 0.1, 0.2], abs=0.015)
    assert len(set(result["user"][result["split"] == DataSplit.TRAIN])) == 3000
    test_fraction_by_item = np.bincount(result["item"][result["split"] == DataSplit.TEST]) / 3000
    assert test_fraction_by_item == pytest.approx([0.2] * items_per_user, abs=0.035)
    assert to_tuples(split_rows(rows, SplitPlan("random", Split(test_share=0.2, seed=1), False))) != to_tuples(result)


def test_undated_rows_are_never_evaluated():
    result = split_rows(build_rows([(0, 0, NO_TIME), (0, 1, 5)]), SplitPlan("time", Split(), False, (60, 80)))
    assert result["split"].tolist() == [DataSplit.UNMEASURED, DataSplit.TRAIN]


def test_cutoff_is_the_quantile_regardless_of_batching(monkeypatch):
    monkeypatch.setattr(time_histogram, "MAX_BINS", 512)
    times = np.append(np.random.default_rng(0).integers(10**15, 2 * 10**15, 20_000), [0, NO_TIME])
    merged = TimeHistogram.from_histograms(map(TimeHistogram.from_times, np.array_split(np.sort(times), 7)))
    assert len(merged.bins) <= 512
    assert merged.find_cutoff(0.2) == TimeHistogram.from_times(times).find_cutoff(0.2)
    assert (times >= merged.find_cutoff(0.2)).mean() == pytest.approx(0.2, abs=0.005)


def test_time_split_rejects_equal_times():
    with pytest.raises(UserError, match="kind: random"):
        SplitPlan("time", Split(), False).resolve_cutoffs(TimeHistogram.from_times(np.array([5, 5])))


def test_merge_repeats_aggregates_each_column():
    rows = {
        "user": np.array([0, 0, 0, 1]),
        "weight": np.array([1, 2, 3, 4], np.float32),
        "label": np.array([0, 1, 0, 0], np.int8),
        "rating": np.array([5, 2, np.nan, np.nan], np.float32),
    }
    merged = merge_repeats(rows, mark_run_starts(rows["user"]))
    assert Counter(merged["user"]) == {0: 1, 1: 1}
    np.testing.assert_equal([merged["weight"], merged["label"], merged["rating"]], [[6, 4], [1, 0], [2, np.nan]])
