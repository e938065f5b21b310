"""Retraining on newer data: warm starts, the gate, and version numbers."""

import dataclasses
import json
import os
import shutil

import numpy as np
import pyarrow.compute as pc
import pytest

from configs.errors import RunError, UserError
from preprocessing.columns import DataSplit
from preprocessing.dataset.reader import Dataset
from preprocessing.synthetic_data import generate_shop
from serving.saved_model.publisher import prune_versions
from serving.saved_model.versions import METADATA_FILE
from tests.support.helpers import build_dataset, make_model, read_pairs, run_training
from trainer.evaluation.gate import SEEN_PAIRS_FILE
from trainer.job.run_directory import read_metrics
from trainer.training.warm_start import WarmStart

MODEL = "model={name: ials, embedding_dim: 8, search: {regularization: [10, 45]}}"
NO_SIDE_TABLES = "data.follows=null", "data.items=null", "data.interactions.text=false"


@pytest.fixture(scope="module")
def shop():
    return generate_shop(3, 900, 300, purchases_per_user=24, topics=5)


@pytest.fixture(scope="module")
def old_config(shop, tmp_path_factory):
    """The first 95% of the purchases."""
    purchases = shop.purchases.slice(0, len(shop.purchases) * 95 // 100)
    return dataclasses.replace(shop, purchases=purchases).write(tmp_path_factory.mktemp("old"))


@pytest.fixture(scope="module")
def new_config(shop, tmp_path_factory):
    """All purchases, except those of one deleted user and one deleted item."""
    rows = shop.purchases
    is_retained = (pc.field("user") != rows["user"][0]) & (pc.field("item") != rows["item"][1])
    return dataclasses.replace(shop, purchases=rows.filter(is_retained)).write(tmp_path_factory.mktemp("new"))


@pytest.fixture(scope="module")
def old_job_dir(old_config, tmp_path_factory):
    job_dir = tmp_path_factory.mktemp("old_job")
    run_training(old_config, job_dir, MODEL, *NO_SIDE_TABLES)
    return job_dir


@pytest.fixture(scope="module")
def old_checkpoints(old_job_dir):
    return old_job_dir / read_metrics(str(old_job_dir))["checkpoints"]


@pytest.fixture
def job_dir(old_job_dir, tmp_path):
    return shutil.copytree(old_job_dir, tmp_path / "job")


def test_warm_start_from_the_same_directory_passes_the_gate_and_is_not_repeated(new_config, job_dir, caplog):
    overrides = MODEL, *NO_SIDE_TABLES, f"train.warm_start={job_dir}", "export.gate=true"
    old_metrics = read_metrics(str(job_dir))
    version, metrics = run_training(new_config, job_dir, *overrides)
    assert caplog.text.count("ials fit") == 1  # No search.
    assert metrics["protocol"]["chosen"] == old_metrics["protocol"]["chosen"]
    assert metrics["history"]["losses"][0]["solver"] < 0.9 * old_metrics["history"]["losses"][0]["solver"]
    assert (version, metrics["gate"]["passed"]) == (f"{job_dir}/export/2", True)
    assert run_training(new_config, job_dir, *overrides, "export.keep_versions=1")[0] == version
    assert os.listdir(job_dir / "export") == ["2"]


def test_warm_start_is_skipped_if_most_held_out_rows_were_trained_on(new_config, old_checkpoints, caplog):
    dataset = build_dataset(new_config, *NO_SIDE_TABLES, "data.split.kind=random")
    assert WarmStart.from_checkpoints(str(old_checkpoints), dataset) is None
    assert "Training from scratch: the earlier job trained on" in caplog.text


def test_warm_start_moves_previously_trained_rows_to_the_training_split(new_config, old_job_dir, old_checkpoints):
    dataset = build_dataset(new_config, *NO_SIDE_TABLES, "data.split.validation_share=0.2")
    validation_pairs = read_pairs(dataset, DataSplit.VALIDATION)
    leaked_pairs = validation_pairs & read_pairs(Dataset(str(old_job_dir / "dataset")), DataSplit.TRAIN)
    assert leaked_pairs
    adjusted = WarmStart.from_checkpoints(str(old_checkpoints), dataset).dataset
    assert read_pairs(adjusted, DataSplit.VALIDATION) == validation_pairs - leaked_pairs
    assert read_pairs(adjusted, DataSplit.TRAIN) == read_pairs(dataset, DataSplit.TRAIN) | leaked_pairs


def test_warm_start_loads_the_stage_that_saw_no_held_out_row(new_config, old_job_dir, old_checkpoints):
    dataset = build_dataset(new_config, *NO_SIDE_TABLES)
    warm_start = WarmStart.from_checkpoints(str(old_checkpoints), dataset)
    record = json.loads(next(old_checkpoints.glob("chosen-*")).read_text())
    model = make_model(dataset, "ials", **{key: value for key, value in record["settings"].items() if key != "name"})
    old_index = Dataset(str(old_job_dir / "dataset")).read_ids("user").index(dataset.read_ids("user")[5])
    for last_split, stage in ((DataSplit.TRAIN, record["stage"]), (DataSplit.UNMEASURED, "refit")):
        model.data = dataset.load_training_data(last_split)
        assert warm_start.load_weights(model)
        expected = np.load(old_checkpoints / stage / "parameters.npz")["values/users"][old_index]
        np.testing.assert_array_equal(model.users[5], expected)


def test_gate_rejects_a_worse_model_and_one_that_it_cannot_compare(old_config, new_config, job_dir):
    overrides = "model.name=popularity", *NO_SIDE_TABLES, "export.gate=true"
    with pytest.raises(RunError, match=r"rejected.*neither has seen") as rejection:
        run_training(new_config, job_dir, *overrides)
    metrics = read_metrics(str(job_dir))
    assert (rejection.value.code, metrics["export"], os.listdir(job_dir / "export")) == (3, None, ["1"])
    assert metrics["gate"]["new"] + metrics["gate"]["margin"] < metrics["gate"]["live"]
    with pytest.raises(RunError, match="Only 0 users"):
        run_training(old_config, job_dir, *overrides)
    (job_dir / "export/1" / SEEN_PAIRS_FILE).unlink()
    with pytest.raises(RunError, match="does not record"):
        run_training(old_config, job_dir, *overrides)


def test_deleted_version_number_is_not_reused(tiny_config, tmp_path):
    shutil.rmtree(run_training(tiny_config, tmp_path, "model.name=popularity")[0])
    assert run_training(tiny_config, tmp_path, "model.name=popularity")[0] == f"{tmp_path}/export/2"


def test_warm_start_from_a_missing_job_is_rejected(tiny_config, tmp_path):
    with pytest.raises(UserError, match="holds no finished job"):
        run_training(tiny_config, tmp_path, f"train.warm_start={tmp_path}/misspelled")


def test_pruning_deletes_only_old_versions_with_metadata(tmp_path):
    for name in ("1", "2", "9", "10", "notes"):
        (tmp_path / name / METADATA_FILE).parent.mkdir(parents=True)
        if name != "2":
            (tmp_path / name / METADATA_FILE).write_text("{}")
    assert prune_versions(str(tmp_path), 2) == [f"{tmp_path}/1"]
    assert sorted(os.listdir(tmp_path)) == ["10", "2", "9", "notes"]
