"""Parity between the metrics of a running server's responses and `metrics.json`."""

import itertools
from collections.abc import Iterator
from pathlib import Path

from benchmarks.datasets.files import read_user_items
from benchmarks.harness.context import BenchmarkContext, Result
from benchmarks.harness.jobs import train_model
from benchmarks.harness.list_metrics import evaluate_recommendations
from serving.calls import lists_over_grpc, lists_over_rest
from serving.server.launcher import launch_server

USERS_PER_REQUEST = 50


def check_serving_parity(context: BenchmarkContext) -> Iterator[Result]:
    """Request the recommendations of every test user over REST and gRPC, and recompute the test metrics."""
    for dataset_name, model_name in itertools.product(context.dataset_names, context.model_names):
        public, config_path = context.prepare_dataset(dataset_name)
        metrics = train_model(config_path, context.work_directory / dataset_name, model_name, seed=0)
        targets = read_user_items(public.test)
        batches = [list(batch) for batch in itertools.batched(targets, USERS_PER_REQUEST, strict=False)]
        with launch_server(Path(metrics["export"]).parent, model_name) as server:
            rest_items = [row["item_ids"] for batch in batches for row in lists_over_rest(server.rest_url, batch)]
            grpc_items = [row for batch in batches for row in lists_over_grpc(server.grpc_target, model_name, batch)]
        served_metrics = evaluate_recommendations(dict(zip(targets, rest_items, strict=True)), targets)
        yield {
            "set": dataset_name,
            "model": model_name,
            "served_ndcg@20": served_metrics["ndcg@20"],
            "reported_ndcg@20": metrics["test"]["ndcg@20"],
            "largest_difference": max(abs(value - metrics["test"][key]) for key, value in served_metrics.items()),
            "grpc_equals_rest": grpc_items == rest_items,
        }
