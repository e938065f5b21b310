"""A killed, failed or concurrent build never exposes a partial dataset, and deletes only its own files."""

import dataclasses
import os
import resource
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import tensorflow as tf

from configs.errors import UserError
from configs.loading import load_config
from preprocessing.dataset.reader import Dataset
from preprocessing.pipeline import build
from preprocessing.pipeline.build import ensure_dataset
from preprocessing.readers.row_validation import read_validated_batches
from preprocessing.storage import locking
from tests.support.dataset_snapshot import read_contents
from tests.support.helpers import write_config


@pytest.fixture
def configs(tmp_path):
    """An old and a new data config. Their datasets differ in content, but not in file sizes."""
    files = {f"{name}.csv": "user,item\n" + "".join(f"{name}{n % 7},i{n}\n" for n in range(900)) for name in "ab"}
    config = str(write_config(tmp_path, files, interactions="a.csv"))
    return [load_config(config, [f"data.interactions={name}.csv"]).data for name in "ab"]


@pytest.mark.parametrize("scheme", ["", "file://"])
def test_kill_at_any_point_leaves_a_complete_dataset_or_none(configs, tmp_path, monkeypatch, scheme):
    """A snapshot before each file operation simulates SIGKILL. `file://` is treated as an object store."""
    monkeypatch.setattr(locking, "LEASE_SECONDS", 0.05)
    job_dir = tmp_path / "job"
    snapshots = []
    old = read_contents(ensure_dataset(configs[0], scheme + str(job_dir)))

    def add_snapshot_hook(operation):
        def run_operation(*args, **kwargs):
            snapshots.append(shutil.copytree(job_dir, tmp_path / f"snapshot{len(snapshots)}"))
            return operation(*args, **kwargs)

        return run_operation

    with monkeypatch.context() as patch:
        for name in ("rename", "remove", "rmtree"):
            patch.setattr(tf.io.gfile, name, add_snapshot_hook(getattr(tf.io.gfile, name)))
        new = read_contents(ensure_dataset(configs[1], scheme + str(job_dir)))
    states = {"old": [], "none": [], "new": []}
    for snapshot in snapshots:
        try:
            contents = read_contents(Dataset(str(snapshot / "dataset")))
        except UserError:
            assert scheme or not (snapshot / "dataset").exists()
            states["none"].append(snapshot)
        else:
            assert contents in (old, new)
            states["old" if contents == old else "new"].append(snapshot)
    for snapshot in {group[index] for group in states.values() for index in (len(group) // 2, -1)}:
        assert read_contents(ensure_dataset(configs[1], scheme + str(snapshot))) == new
        assert os.listdir(snapshot) == ["dataset"]


@pytest.mark.parametrize("max_file_bytes", [100, 5000, 16_000])
def test_failed_write_keeps_the_old_dataset(configs, tmp_path, max_file_bytes):
    old = read_contents(ensure_dataset(configs[0], str(tmp_path / "job")))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, limits[1]))
    try:
        with pytest.raises(Exception, match="File too large"):
            ensure_dataset(configs[1], str(tmp_path / "job"))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert os.listdir(tmp_path / "job") == ["dataset"]
    assert read_contents(Dataset(str(tmp_path / "job/dataset"))) == old


def test_jobs_that_share_a_dataset_build_it_once(configs, tmp_path, monkeypatch):
    shared = configs[0].model_copy(update={"dataset": str(tmp_path / "in/shared")})
    builds = []
    run_pipeline = build.run_pipeline
    monkeypatch.setattr(build, "run_pipeline", lambda *arguments: builds.append(run_pipeline(*arguments)))
    with ThreadPoolExecutor(3) as pool:
        datasets = list(pool.map(ensure_dataset, [shared] * 3, ["one", "two", "three"]))
    assert (len(builds), [dataset.num_users for dataset in datasets]) == (1, [7] * 3)
    assert os.listdir(tmp_path / "in") == ["shared"]


@pytest.mark.parametrize("name", ["graph/notes.txt", "samples/mine/notes.txt"])
def test_foreign_file_at_any_depth_is_preserved(configs, tmp_path, name):
    path = Path(ensure_dataset(configs[0], str(tmp_path)).directory, name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("mine")
    with pytest.raises(UserError, match=name):
        ensure_dataset(configs[1], str(tmp_path))
    assert path.read_text() == "mine"


def test_symlinked_dataset_is_replaced_at_its_target(configs, tmp_path):
    target = ensure_dataset(configs[0], str(tmp_path / "disk")).directory
    (tmp_path / "dataset").symlink_to(target)
    ensure_dataset(configs[1], str(tmp_path))
    assert (tmp_path / "dataset").is_symlink()
    assert Dataset(target).read_ids("user")[0] == "b0"


def test_reader_change_rebuilds_and_keeps_the_fingerprint_only_if_contents_are_equal(tmp_path, monkeypatch):
    config = write_config(tmp_path, {"a.csv": "user,item\na,x\nb,y\nc,z\n"}, interactions="a.csv")
    data = load_config(str(config)).data

    def build_with_reader(digest):
        monkeypatch.setattr("preprocessing.pipeline.fingerprint.digest_reader", lambda: digest)
        return ensure_dataset(data, str(tmp_path / "job"))

    def drop_last_row(source):
        return (dataclasses.replace(batch, rows=batch.rows[:-1]) for batch in read_validated_batches(source))

    with monkeypatch.context() as patch:
        patch.setattr("preprocessing.pipeline.input_statistics.read_validated_batches", drop_last_row)
        misread = build_with_reader("faulty")
    fixed = build_with_reader("fixed")
    refactored = build_with_reader("refactored")
    row_counts = [dataset.manifest.tables["interactions"].rows_read for dataset in (misread, fixed, refactored)]
    assert row_counts == [2, 3, 3]
    assert misread.manifest.fingerprint != fixed.manifest.fingerprint == refactored.manifest.fingerprint
