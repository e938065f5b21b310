"""`TrainingData` is an immutable, lazy view, and values derived from it are cached per instance."""

import dataclasses
import gc
import pickle
import shutil
import weakref

import numpy as np
import pytest

from configs.errors import RunError
from configs.tasks import Task
from preprocessing.columns import DataSplit, select_rows
from preprocessing.dataset.reader import Dataset
from preprocessing.features.cache import cache_per_data


def test_replacing_interactions_updates_derived_matrices(tiny):
    data = tiny.load_training_data(DataSplit.TRAIN)
    originals = [matrix.toarray() > 0 for matrix in (data.positives, data.excluded)]
    assert data.is_warm[3]
    changed = data.replace_tables(interactions=select_rows(data.interactions, data.interactions["item"] != 3))
    for matrix, original in zip((changed.positives, changed.excluded), originals, strict=True):
        np.testing.assert_array_equal(matrix.toarray() > 0, original & (np.arange(data.num_items) != 3))
    assert not changed.is_warm[3]
    assert data.positives.nnz == originals[0].sum()


def test_replacing_a_side_table_shares_the_interaction_matrices(tiny):
    data = tiny.load_training_data(DataSplit.TRAIN)
    assert data.follows.nnz
    changed = data.replace_tables(follows=select_rows(data.read_edges("follows"), slice(0)))
    assert changed.follows.nnz == 0
    assert changed.tables == data.tables - {"follows"}
    assert changed.positives is data.positives


def test_training_data_is_immutable(tiny):
    data = tiny.load_training_data(DataSplit.TRAIN, "rating")
    assert data.task is Task.RATING
    with pytest.raises(dataclasses.FrozenInstanceError):
        data.task = Task.RANKING


def test_pickle_omits_cached_rows(tiny):
    data = tiny.load_training_data(DataSplit.VALIDATION)
    pickle_before_reading = pickle.dumps(data)
    positives = data.positives
    assert data.follows.nnz
    assert len(pickle.dumps(data)) == len(pickle_before_reading)
    assert (pickle.loads(pickle_before_reading).positives != positives).nnz == 0


def test_reading_fails_after_another_job_rebuilds_the_dataset(tiny, tmp_path):
    data = Dataset(str(shutil.copytree(tiny.directory, tmp_path / "shared"))).load_training_data(DataSplit.TRAIN)
    rebuilt_manifest = tiny.manifest.model_copy(update={"fingerprint": "other inputs"})
    (tmp_path / "shared/manifest.json").write_text(rebuilt_manifest.to_json())
    for read in (lambda: data.positives, lambda: data.read_ids("user")):
        with pytest.raises(RunError, match="rebuilt or removed"):
            read()


def test_cache_per_data_keys_on_instance_and_arguments_and_frees_results(tiny):
    @cache_per_data
    def build_array(data, size):
        return np.zeros(size)

    data = tiny.load_training_data(DataSplit.TRAIN)
    result = weakref.ref(build_array(data, 2))
    assert build_array(data, 2) is result()
    assert len(build_array(data, 3)) == 3
    assert build_array(data.replace_tables(), 2) is not result()
    del data
    gc.collect()
    assert result() is None
