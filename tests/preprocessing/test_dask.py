"""Pipelines on a real Dask scheduler, with two worker processes on loopback."""

import os
import shutil
import signal
import tempfile
from pathlib import Path

import distributed
import numpy as np
import pytest

from configs.errors import RunError, UserError
from configs.loading import load_config
from preprocessing.columns import DataSplit
from preprocessing.features import cache
from preprocessing.features.random_walks import sample_random_walks
from preprocessing.features.subgraphs import sample_subgraphs
from preprocessing.pipeline import partitioning, transforms
from preprocessing.pipeline.build import ensure_dataset
from preprocessing.runners import dask_cluster
from preprocessing.runners.options import open_pipeline
from serving.saved_model import batch_pipeline
from tests.support.dataset_snapshot import read_contents
from tests.support.helpers import make_settings, run_training, write_config


@pytest.fixture(scope="module")
def client():
    settings = {"n_workers": 2, "memory_limit": None}
    with (
        dask_cluster.start_local_cluster(**settings) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture
def flags(client, tmp_path_factory, monkeypatch):
    """Beam options for the cluster. Checks afterward that no temporary directory or connection remains."""
    scratch = tmp_path_factory.mktemp("temporary")
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    monkeypatch.setattr(partitioning, "BUCKET_ROWS", 500)
    client.wait_for_workers(2)
    yield ["--runner=DaskRunner", f"--dask_client_address={client.scheduler.address}", "--dask_npartitions=4"]
    assert not [path for path in scratch.iterdir() if path.is_dir() and path.name != "__pycache__"]
    with pytest.raises(ValueError, match="No clients"):
        distributed.default_client()


def patch_first_bucket_write(action, marker):
    """Patch a worker so that the first to finish a bucket runs `action` before it returns its result."""
    write = transforms.write_bucket

    def write_and_run_action(*arguments):
        counters = write(*arguments)
        transforms.write_bucket = write
        try:
            Path(marker).touch(exist_ok=False)
        except FileExistsError:
            return counters
        return action()

    transforms.write_bucket = write_and_run_action


def kill_process():
    os.kill(os.getpid(), signal.SIGKILL)


def test_dataset_and_features_match_the_local_runner(rich_config, client, flags, tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "BLOCK_SIZE", 32)
    tags = "data.tags={path: purchases.csv, tag: rating}"
    data = load_config(str(rich_config[0]), [*rich_config[1], tags]).data
    local = ensure_dataset(data, str(tmp_path / "local"))
    with distributed.get_task_stream(client) as stream:
        remote = ensure_dataset(data, str(tmp_path / "dask"), flags)
    assert len({task["worker"] for task in stream.data}) == 2
    assert read_contents(remote) == read_contents(local)
    assert remote.manifest.files == local.manifest.files
    assert os.listdir(tmp_path / "dask") == ["dataset"]

    inputs = [
        (dataset.load_training_data(DataSplit.TRAIN), cache.FeatureCache.from_dataset(dataset))
        for dataset in (local, remote)
    ]
    walks = [sample_random_walks(data, make_settings("cdne"), 0, feature_cache) for data, feature_cache in inputs]
    np.testing.assert_array_equal(*walks)
    assert walks[0].max() > 32
    assert {path.suffix for path in tmp_path.glob("dask/dataset/samples/*/*")} == {".tfrecord"}
    subgraphs = [sample_subgraphs(data, 100, feature_cache) for data, feature_cache in inputs]
    np.testing.assert_equal(*([sample.read_edges(index) for index in range(len(sample))] for sample in subgraphs))
    assert len(subgraphs[0]) > 1


def test_batch_recommendations_match_the_local_runner(tiny_config, flags, tmp_path, monkeypatch):
    version, _ = run_training(
        tiny_config, tmp_path / "job", "model.name=item_filter", "model.search={}", "train.refit=false"
    )
    monkeypatch.setattr(batch_pipeline, "USERS_PER_SHARD", 50)
    written = {}
    for name, options in {"local": [], "dask": flags}.items():
        assert (
            batch_pipeline.write_recommendations(version, f"{tmp_path}/{name}/recommendations", "jsonl", None, options)[
                1
            ]
            == 90
        )
        written[name] = {path.name: path.read_text() for path in (tmp_path / name).iterdir()}
    assert written["dask"] == written["local"]
    assert [text.count("\n") for _, text in sorted(written["dask"].items())] == [50, 40]

    corrupt_version = shutil.copytree(version, tmp_path / "broken")
    (corrupt_version / "saved_model.pb").write_text("corrupt")
    with pytest.raises(UserError, match="does not load"):
        batch_pipeline.write_recommendations(
            str(corrupt_version), f"{tmp_path}/none/recommendations", "jsonl", None, flags
        )


def test_user_error_on_a_worker_is_propagated(flags, tmp_path):
    config = write_config(tmp_path, {"a.csv": "user,item,rating\na,x,bad\n"}, interactions="a.csv")
    with pytest.raises(UserError, match=r"a.csv, row 2, column 'rating': 'bad' [^\[]*$"):
        ensure_dataset(load_config(str(config)).data, str(tmp_path / "job"), flags)
    assert os.listdir(tmp_path / "job") == []


def test_path_missing_on_a_worker_is_rejected(flags, tmp_path):
    with pytest.raises(UserError, match=r"worker at tcp://127.0.0.1:\d+ cannot find .*elsewhere. Mount it"):
        open_pipeline([1], flags, [str(tmp_path / "elsewhere")]).__enter__()


def test_killed_worker_gives_a_correct_dataset_or_an_error(tiny_config, client, flags, tmp_path, monkeypatch):
    data = load_config(str(tiny_config)).data
    client.run(patch_first_bucket_write, kill_process, tmp_path / "killed")
    retried = ensure_dataset(data, str(tmp_path / "retried"), flags)
    assert (tmp_path / "killed").exists()
    assert read_contents(retried) == read_contents(ensure_dataset(data, str(tmp_path / "local")))
    assert os.listdir(tmp_path / "retried") == ["dataset"]

    monkeypatch.setattr(client.cluster.scheduler, "allowed_failures", 0)
    client.wait_for_workers(2)
    client.run(patch_first_bucket_write, kill_process, tmp_path / "killed again")
    with pytest.raises(RunError, match="workers died repeatedly"):
        ensure_dataset(data, str(tmp_path / "failed"), flags)
    assert os.listdir(tmp_path / "failed") == []


def test_cluster_without_workers_times_out(tiny_config, tmp_path, monkeypatch):
    monkeypatch.setattr(dask_cluster, "WORKER_TIMEOUT_SECONDS", 0.2)
    with dask_cluster.start_local_cluster(n_workers=0) as cluster:
        flags = ["--runner=dask", f"--dask_client_address={cluster.scheduler_address}"]
        with pytest.raises(RunError, match="no worker"):
            ensure_dataset(load_config(str(tiny_config)).data, str(tmp_path), flags)
    assert os.listdir(tmp_path) == []
