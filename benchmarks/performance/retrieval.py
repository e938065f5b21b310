"""Retrieval speed of an export: approximate search and batch inference."""

import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.datasets.files import write_tsv
from benchmarks.harness.context import BenchmarkContext, Result
from benchmarks.harness.jobs import open_dataset, train_model
from benchmarks.harness.results import round_values
from configs.job import ExportConfig
from configs.loading import load_config
from configs.models import get_settings_class
from preprocessing.columns import DataSplit
from preprocessing.dataset.reader import Dataset
from preprocessing.dataset.training_data import TrainingData
from preprocessing.pipeline.build import ensure_dataset
from serving.calls import lists_over_grpc
from serving.retrieval.ranker import Ranker
from serving.saved_model.batch_pipeline import write_recommendations
from serving.saved_model.publisher import publish_version
from serving.saved_model.servable import Servable
from serving.scoring.scorers.linear import LinearScorer
from serving.server.launcher import launch_server
from trainer.evaluation.ranking import evaluate_ranker
from trainer.export.builder import build_recommender

NUM_USERS = 2_000
NUM_ITEMS = 1_000_000
NUM_CLUSTERS = 1_000
EMBEDDING_DIM = 64
REQUEST_COUNT = 500
USERS_PER_REQUEST = 512


def measure_approximate_search(context: BenchmarkContext) -> Iterator[Result]:
    """Compare approximate with exact search on a million clustered item embeddings.

    An item is a random centroid plus noise of half its norm. A user is the mean of three centroids.
    """
    directory = context.work_directory
    write_tsv(
        pa.table({"user": np.arange(NUM_ITEMS) % NUM_USERS, "item": np.arange(NUM_ITEMS)}), directory / "rows.tsv"
    )
    config_path = directory / "million.yaml"
    config_path.write_text("data: {interactions: rows.tsv}")
    dataset = ensure_dataset(load_config(str(config_path)).data, str(directory / "million"))
    data = dataset.load_training_data(DataSplit.TRAIN)

    rng = np.random.default_rng(0)
    centroids = rng.standard_normal((NUM_CLUSTERS, EMBEDDING_DIM), np.float32)
    item_embeddings = centroids[rng.integers(NUM_CLUSTERS, size=NUM_ITEMS)]
    item_embeddings += 0.5 * rng.standard_normal((NUM_ITEMS, EMBEDDING_DIM), np.float32)
    user_embeddings = centroids[rng.integers(NUM_CLUSTERS, size=(NUM_USERS, 3))].mean(1)
    ranker = _build_ranker(user_embeddings, item_embeddings, data)

    def export_ranker(config: ExportConfig) -> tuple[str, Result]:
        settings = get_settings_class("ials")(name="ials")
        recommender, search = build_recommender(ranker, [settings], dataset, data, config)
        return publish_version(recommender, str(directory / "export"), "0", {}), search

    exact_version, _ = export_ranker(ExportConfig(approximate_from=2 * NUM_ITEMS))
    start_time = time.perf_counter()
    approximate_version, search = export_ranker(ExportConfig())
    export_seconds = time.perf_counter() - start_time
    comparison = _compare_with_exact_search(approximate_version, exact_version, dataset)
    yield {"vectors": "clustered", "export_seconds": round(export_seconds, 1), **search, **comparison}


def measure_gowalla_search(context: BenchmarkContext) -> Iterator[Result]:
    """Compare approximate with exact search on Gowalla, whose catalog is below the default `approximate_from`."""
    _, config_path = context.prepare_dataset("gowalla")
    job_directory = context.work_directory / "gowalla"
    for model_name in context.model_names:
        exact, approximate = (
            train_model(config_path, job_directory, model_name, 0, "model.search={}", f"export.approximate_from={size}")
            for size in (10**6, 1)
        )
        comparison = _compare_with_exact_search(approximate["export"], exact["export"], open_dataset(job_directory))
        yield {"vectors": f"{model_name} on gowalla", **approximate["search"], **comparison}


def measure_batch_inference(context: BenchmarkContext) -> Iterator[Result]:
    """Compare batch inference with evaluation. Its startup cost, Beam and loading the export, is a run for one user."""
    _, config_path = context.prepare_dataset("amazon-book-kgcl")
    directory = context.work_directory
    model_override = f"model={{name: ials, embedding_dim: {EMBEDDING_DIM}, search: {{}}}}"
    version = train_model(config_path, directory / "job", "ials", 0, model_override)["export"]
    dataset = open_dataset(directory / "job")
    data = dataset.load_training_data(DataSplit.VALIDATION)
    targets = dataset.read_targets(DataSplit.TEST)
    users = np.flatnonzero(np.diff(targets.indptr))
    rng = np.random.default_rng(0)
    user_embeddings = rng.standard_normal((data.num_users, EMBEDDING_DIM), np.float32)
    item_embeddings = rng.standard_normal((data.num_items, EMBEDDING_DIM), np.float32)
    ranker = _build_ranker(user_embeddings, item_embeddings, data)
    one_user_path = directory / "one.txt"
    one_user_path.write_text(dataset.read_ids("user")[0])

    workloads = {
        "evaluation": lambda: evaluate_ranker(ranker, targets, users, [20], exact_ranks=False),
        "start_up": lambda: write_recommendations(version, str(directory / "one"), "parquet", str(one_user_path)),
        "whole": lambda: write_recommendations(version, str(directory / "all"), "parquet", None),
    }
    seconds = {name: _time_second_call(workload) for name, workload in workloads.items()}

    table = pq.read_table(directory / "all-00000-of-00001.parquet")
    with launch_server(Path(version).parent) as server:
        batches = (batch["user_id"].to_pylist() for batch in table.to_batches(USERS_PER_REQUEST))
        served_items = [
            items for user_ids in batches for items in lists_over_grpc(server.grpc_target, "shop", user_ids)
        ]
    item_pairs = zip(table["item_ids"].to_pylist(), served_items, strict=True)
    yield {
        "users": len(table),
        "equal_to_the_servers": sum(written == served for written, served in item_pairs),
        **round_values(seconds, 2),
        "ratio": round((seconds["whole"] - seconds["start_up"]) / seconds["evaluation"], 2),
    }


def _build_ranker(user_embeddings: np.ndarray, item_embeddings: np.ndarray, data: TrainingData) -> Ranker:
    scorer = LinearScorer.from_products((user_embeddings, item_embeddings.T))
    return Ranker.from_scorer(scorer, data.positives, data.excluded)


def _time_second_call(workload: Callable[[], object]) -> float:
    workload()  # The first call includes tracing and imports.
    start_time = time.perf_counter()
    workload()
    return time.perf_counter() - start_time


def _compare_with_exact_search(approximate_version: str, exact_version: str, dataset: Dataset) -> Result:
    user_ids = np.random.default_rng(1).choice(np.array(dataset.read_ids("user"), object), (REQUEST_COUNT, 1))
    exact_items, exact_seconds = _time_requests(exact_version, user_ids)
    items, seconds = _time_requests(approximate_version, user_ids)
    return {
        "served_recall@20": round((items[:, :, None] == exact_items[:, None]).any(1).mean(), 4),
        "exact_ms": round(1e3 * exact_seconds, 2),
        "ms": round(1e3 * seconds, 2),
        "ratio": round(exact_seconds / seconds, 1),
    }


def _time_requests(version_directory: str, user_ids: np.ndarray) -> tuple[np.ndarray, float]:
    """Send one request for each of [R, 1] `user_ids`. Return the [R, k] item IDs and the median latency."""
    servable = Servable(version_directory)
    item_ids = []
    latencies = []
    for user_id in user_ids:
        start_time = time.perf_counter()
        item_ids.append(servable.predict("serving_default", {"user_id": user_id})["item_ids"][0])
        latencies.append(time.perf_counter() - start_time)
    return np.array(item_ids), statistics.median(latencies)
