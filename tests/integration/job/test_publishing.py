"""Incomplete input does not replace the live version, and a rollback stays in effect."""

import json
import os
import shutil

import pytest

from configs.errors import RunError, UserError
from serving.saved_model.versions import METADATA_FILE
from tests.support.helpers import run_training, write_config

MODEL = "model.name=popularity"
ROWS = [(user, (7 * user + step) % 40) for user in range(60) for step in range(20 if user < 10 else 2)]


def write_rows(directory, rows):
    text = "user,item\n" + "".join(f"{user},{item}\n" for user, item in rows)
    follows = "follower,followee\n" + "".join(f"{user},0\n" for user in range(1, 60))
    return write_config(directory, {"a.csv": text, "f.csv": follows}, interactions="a.csv", follows="f.csv")


@pytest.fixture(scope="module")
def first_job(tmp_path_factory):
    directory = tmp_path_factory.mktemp("first")
    run_training(write_rows(directory, ROWS), directory / "job", MODEL)
    return directory / "job"


@pytest.fixture
def job(first_job, tmp_path):
    return shutil.copytree(first_job, tmp_path / "job")


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([row for row in ROWS if row[0] < 10], "only 10 of 60 users, which"),
        ([(user, f"{item}.0") for user, item in ROWS], "only 0 of 40 items, which"),
        (ROWS[:200:10] + ROWS[200:], "only 120 of 300 interactions, which"),
    ],
)
def test_input_below_min_retention_is_rejected_before_training(job, tmp_path, rows, message):
    metrics = (job / "metrics.json").read_text()
    with pytest.raises(RunError, match=message) as rejection:
        run_training(write_rows(tmp_path, rows), job, MODEL)
    assert (rejection.value.code, os.listdir(job / "export")) == (3, ["1"])
    assert (job / "metrics.json").read_text() == metrics


def test_rollback_persists_and_its_version_number_is_not_reused(job, tmp_path):
    truncated = write_rows(tmp_path, ROWS[:100])
    assert run_training(truncated, job, MODEL, "export.min_retention=0")[0] == f"{job}/export/2"
    shutil.rmtree(job / "export/2")
    assert run_training(truncated, job, MODEL, "export.min_retention=0")[0] == f"{job}/export/1"

    changed = write_rows(tmp_path, ROWS[1:])
    with pytest.raises(RunError, match="The gate rejected"):
        run_training(changed, job, MODEL, "export.gate=true")
    assert os.listdir(job / "export") == ["1"]
    assert run_training(changed, job, MODEL)[0] == f"{job}/export/3"


def test_incomplete_version_is_not_live(job, tmp_path):
    (job / "export/2/variables").mkdir(parents=True)
    assert run_training(write_rows(tmp_path, ROWS), job, MODEL, "export.gate=true")[0] == f"{job}/export/1"
    with pytest.raises(RunError, match=f"a test row that {job}/export/1 has not seen"):
        run_training(write_rows(tmp_path, ROWS[1:]), job, MODEL, "export.gate=true")


def test_live_version_with_a_newer_format_is_not_replaced(job, tmp_path):
    (job / "export/1" / METADATA_FILE).write_text(json.dumps({"format_version": 99}))
    with pytest.raises(UserError, match="format_version 99"):
        run_training(write_rows(tmp_path, ROWS), job, MODEL)
