"""The training commands, from input tables to a server's responses."""

import json
import os
import subprocess
import sys
from collections import defaultdict

import numpy as np
import pytest
import tensorflow as tf

from benchmarks.harness.list_metrics import evaluate_recommendations
from preprocessing.columns import DataSplit
from preprocessing.dataset.reader import Dataset
from preprocessing.synthetic_data import generate_shop
from serving.calls import lists_over_grpc, lists_over_rest
from serving.saved_model.servable import WARMUP_FILE, RequestError, Servable
from serving.saved_model.versions import METADATA_FILE
from serving.server.launcher import launch_server
from tests.support.helpers import read_pairs
from trainer import compare, task


def run_command(module, *arguments):
    return subprocess.run([sys.executable, "-m", module, *arguments], capture_output=True, text=True)


@pytest.fixture(scope="module")
def finished_command(tiny_config, tmp_path_factory):
    """The directory and process of a `kgcl` job that exports the tested model."""
    job_dir = tmp_path_factory.mktemp("job")
    overrides = "train.refit=false", "train.epochs=4", "data.min_rating=null"  # Every purchase is a target.
    process = run_command("trainer.task", "--config", tiny_config, "--job-dir", job_dir, *overrides)
    assert (process.returncode, process.stderr) == (0, "")
    return job_dir, process


@pytest.fixture(scope="module")
def job_dir(finished_command):
    return finished_command[0]


def test_console_shows_the_results_and_the_conclusion(finished_command):
    job_dir, process = finished_command
    lines = process.stdout.splitlines()
    test_ndcg = json.loads((job_dir / "metrics.json").read_text())["test"]["ndcg@20"]
    assert len(lines) < 35
    assert {"validation", "test"} <= {line.split()[0] for line in lines if "ndcg@20" in line}
    (conclusion,) = (line for line in lines if f"popularity baseline: NDCG@20 is {test_ndcg:.4f}" in line)
    assert conclusion in (job_dir / "report.html").read_text()
    assert lines[-1] == f"export: {job_dir}/export/1"


def test_job_directory_contents(job_dir):
    assert sorted(os.listdir(job_dir)) == [
        ".hearsay-versions.json",
        "checkpoints",
        "config.yaml",
        "dataset",
        "export",
        "metrics.json",
        "report.html",
        "tensorboard",
    ]
    assert os.listdir(job_dir / "export") == ["1"]
    assert len(list(tf.data.TFRecordDataset(str(job_dir / "export/1" / WARMUP_FILE)))) == 5
    assert json.loads((job_dir / "export/1" / METADATA_FILE).read_text())["format_version"] == 1
    metrics = json.loads((job_dir / "metrics.json").read_text())
    assert metrics["timing"]["epoch_seconds"] == np.median(metrics["history"]["seconds"])
    assert metrics["validation"]["ndcg@20"] == pytest.approx(max(metrics["history"]["scores"]))
    assert metrics["test"].keys() == metrics["popularity"]["test"].keys() > {"ncrr", "mrr", "map@20", "coverage@10"}


def test_metrics_of_server_responses_equal_the_reported_metrics(job_dir):
    dataset = Dataset(str(job_dir / "dataset"))
    known_users = {user for user, _ in read_pairs(dataset, DataSplit.TRAIN)}
    test_items = defaultdict(list)
    for user, item in sorted(read_pairs(dataset, DataSplit.TEST)):
        if user in known_users:
            test_items[user].append(item)
    users = [*test_items, "unknown user"]
    with launch_server(job_dir / "export") as server:
        responses = lists_over_rest(server.rest_url, users)
        recommendations = [response["item_ids"] for response in responses]
        assert lists_over_grpc(server.grpc_target, "shop", users) == recommendations
    served = evaluate_recommendations(dict(zip(users, recommendations, strict=True)), test_items)
    reported = json.loads((job_dir / "metrics.json").read_text())["test"]
    assert served == pytest.approx({key: reported[key] for key in served}, abs=1e-12)

    assert [response["source"] for response in responses] == ["model"] * len(test_items) + ["popular"]
    training_items = dataset.read_interactions(DataSplit.TRAIN)["item"]
    counts = dict(zip(dataset.read_ids("item"), np.bincount(training_items), strict=False))
    assert [counts[item] for item in recommendations[-1]] == sorted(counts.values(), reverse=True)[:20]


def test_rank_preserves_the_order_and_marks_unknown_items(job_dir):
    servable = Servable(str(job_dir / "export/1"))
    user_ids = Dataset(str(job_dir / "dataset")).read_ids("user")[:1]
    top = servable.predict("serving_default", {"user_id": np.array(user_ids, object)})
    candidates = np.array([[top["item_ids"][0, 5], "no such item", top["item_ids"][0, 0], ""]], object)
    response = servable.predict("rank", {"user_id": np.array(user_ids, object), "item_ids": candidates})
    assert response["known"].tolist() == [[True, False, True, False]]
    assert response["scores"][0, [0, 2]] == pytest.approx(top["scores"][0, [5, 0]], abs=1e-5)
    assert -np.inf < response["scores"][0, 1] < response["scores"][0, 0]
    with pytest.raises(RequestError, match="one list for each"):
        servable.predict("rank", {"user_id": np.array(user_ids * 2, object), "item_ids": candidates})


def test_diverged_loss_is_named_and_nothing_is_exported(tiny_config, tmp_path, capsys):
    arguments = ["--config", str(tiny_config), "--job-dir", str(tmp_path), "model.name=bpr", "train.batch_size=64"]
    with pytest.raises(SystemExit, match="2"):
        task.main([*arguments, "model.learning_rate=1e30"])
    assert "The ranking loss of bpr diverged" in capsys.readouterr().err
    assert not (tmp_path / "export").exists()
    assert not (tmp_path / "metrics.json").exists()


def test_gate_rejection_still_prints_the_summary(tiny_config, tmp_path, capsys):
    arguments = ["--config", str(tiny_config), "--job-dir", str(tmp_path), "model.name=popularity"]
    task.main(arguments)
    capsys.readouterr()
    with pytest.raises(SystemExit, match="3"):
        task.main([*arguments, "train.seed=1", "export.gate=true"])
    output = capsys.readouterr()
    assert f"report: {tmp_path}/report.html" in output.out
    assert "export: " not in output.out
    assert "The gate rejected the new model." in output.err


@pytest.mark.slow
def test_leaderboard_agrees_with_each_job_and_survives_a_failure(tmp_path):
    shop = generate_shop(0, 400, 200, purchases_per_user=14, topics=5)
    arguments = ["--config", str(shop.write(tmp_path)), "--job-dir", str(tmp_path / "job"), "data.follows=null"]
    compare.main([*arguments, "--models", "popularity,sf,item_filter"])
    leaderboard = json.loads((tmp_path / "job/leaderboard.json").read_text())
    best, other = leaderboard["leaderboard"]
    (failed,) = leaderboard["failed"]
    assert (best["model"], best["p"], other["model"], failed["model"]) == ("item_filter", None, "popularity", "sf")
    assert "needs `data.follows`" in failed["failed"]
    metrics = json.loads((tmp_path / "job/models/item_filter/metrics.json").read_text())
    expected = metrics["test"]["ndcg@20"], metrics["popularity"]["test"]["ndcg@20"]
    assert (best["NDCG@20"], other["NDCG@20"]) == pytest.approx(expected)
    assert other["p"] < 0.01
    assert all(other[key] < best[key] for key in ("tail", "novelty", "coverage"))


def test_demo_serves_recommendations_and_states_that_its_data_is_synthetic(tmp_path):
    overrides = "train.time_budget=0.01", "train.epochs=1", "train.refit=false"
    process = run_command("trainer.demo", "--job-dir", tmp_path, *overrides)
    assert process.returncode == 0, process.stderr
    output = process.stdout
    assert "synthetic" in output
    assert "ials was selected alone" in output
    assert (output.count("REST (model)"), output.count("REST (popular)"), output.count("gRPC: ")) == (2, 1, 3)
