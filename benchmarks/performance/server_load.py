"""Throughput and latency of the embedded server, compared with Cornac's Flask server and between models."""

import itertools
import json
import os
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from benchmarks.datasets.files import read_user_items
from benchmarks.datasets.public import PublicDataset
from benchmarks.harness.context import BenchmarkContext, Result
from benchmarks.harness.jobs import train_model
from benchmarks.harness.load_generator import (
    LoadResult,
    Request,
    build_predict_request,
    get_rest_port,
    repeat_requests,
    send_requests,
    summarize_rounds,
)
from benchmarks.peers.environments import THREAD_LIMIT_VARIABLES, install_peer
from serving.server.launcher import launch_server

DATASET_NAME = "ml-100k"
TOP_K = 10
ROUND_COUNT = 5
WARM_UP_REQUESTS = 500
THROUGHPUT_ROUND_REQUESTS = 2000
LATENCY_ROUND_REQUESTS = 500


class Endpoint(NamedTuple):
    """A server's port on loopback, and the requests to cycle through."""

    port: int
    requests: list[Request]


def compare_servers(context: BenchmarkContext) -> Iterator[Result]:
    """Serve BPR from both servers, with one and four clients, with and without keep-alive."""
    public, user_ids, version_directory = train_bpr(context)
    cornac_requests = [Request("GET", f"/recommend?uid={user_id}&k={TOP_K}&remove_seen=true") for user_id in user_ids]
    with launch_server(version_directory.parent) as server, _launch_cornac_server(context, public) as cornac_port:
        endpoints = {
            "hearsay": Endpoint(get_rest_port(server), list(map(build_predict_request, user_ids))),
            "cornac": Endpoint(cornac_port, cornac_requests),
        }
        response = _warm_up_endpoint(endpoints["hearsay"])
        cornac_response = _warm_up_endpoint(endpoints["cornac"])
        if not len(response["predictions"][0]["item_ids"]) == len(cornac_response["recommendations"]) == TOP_K:
            raise RuntimeError(f"Expected {TOP_K} items from each server, got {response} and {cornac_response}.")
        for keep_alive, client_count in itertools.product((False, True), (1, 4)):
            summaries = _run_rounds(endpoints, THROUGHPUT_ROUND_REQUESTS, client_count, keep_alive)
            ratios = {
                key: round(summaries["hearsay"][key] / summaries["cornac"][key], 2)
                for key in ("requests_per_second", "p50_ms", "p99_ms")
            }
            yield {"clients": client_count, "keep_alive": keep_alive, **summaries, "ratios": ratios}


def compare_latency_with_ials(context: BenchmarkContext) -> Iterator[Result]:
    """Compare the single-user REST latency of each model's default export with that of `ials`."""
    for dataset_name, model_name in itertools.product(context.dataset_names, context.model_names):
        public, config_path = context.prepare_dataset(dataset_name)
        requests = list(map(build_predict_request, read_user_items(public.train)))
        base_path, ials_base_path = (
            Path(train_model(config_path, context.work_directory / f"{dataset_name}-{name}", name, 0)["export"]).parent
            for name in (model_name, "ials")
        )
        with launch_server(base_path) as server, launch_server(ials_base_path) as ials_server:
            endpoints = {
                "model": Endpoint(get_rest_port(server), requests),
                "ials": Endpoint(get_rest_port(ials_server), requests),
            }
            model, ials = _run_rounds(endpoints, LATENCY_ROUND_REQUESTS, client_count=1, keep_alive=True).values()
        yield {
            "set": dataset_name,
            "model": model_name,
            "p50_ms": [model["p50_ms"], ials["p50_ms"]],
            "failed": model["failed"] + ials["failed"],
            "ratio": round(model["p50_ms"] / ials["p50_ms"], 1),
        }


def train_bpr(context: BenchmarkContext) -> tuple[PublicDataset, list[str], Path]:
    """Train the model of the server benchmarks. Return its dataset, its user IDs and its version directory."""
    public, config_path = context.prepare_dataset(DATASET_NAME)
    overrides = ["model.embedding_dim=64", f"export.top_k={TOP_K}"]
    metrics = train_model(config_path, context.work_directory / DATASET_NAME, "bpr", 0, *overrides)
    return public, list(read_user_items(public.train)), Path(metrics["export"])


def _warm_up_endpoint(endpoint: Endpoint) -> Result:
    """Send the warm-up requests, and return the last response."""
    requests = repeat_requests(endpoint.requests, WARM_UP_REQUESTS)
    return json.loads(send_requests(endpoint.port, requests, client_count=1, keep_alive=False).last_body)


def _run_rounds(
    endpoints: Mapping[str, Endpoint], request_count: int, client_count: int, keep_alive: bool
) -> dict[str, Result]:
    """Load the endpoints in interleaved rounds, so that drift affects all equally, and summarize each."""
    rounds: dict[str, list[LoadResult]] = {name: [] for name in endpoints}
    for _ in range(ROUND_COUNT):
        for name, endpoint in endpoints.items():
            requests = repeat_requests(endpoint.requests, request_count)
            rounds[name].append(
                send_requests(endpoint.port, requests, client_count=client_count, keep_alive=keep_alive)
            )
    return {name: summarize_rounds(results) for name, results in rounds.items()}


@contextmanager
def _launch_cornac_server(context: BenchmarkContext, public: PublicDataset) -> Iterator[int]:
    """Yield the port of a Cornac server that has fitted BPR to `public`."""
    script = Path(__file__).parents[1] / "peers" / "cornac_server.py"
    command: list[str | Path] = [install_peer("classic", context.peers_directory), "-I", script, public.train.resolve()]
    # One request is too small to parallelize, so more threads would slow Cornac down.
    environment = os.environ | dict.fromkeys(THREAD_LIMIT_VARIABLES, "1")
    with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=context.work_directory, env=environment) as process:
        try:
            assert process.stdout is not None
            port = process.stdout.readline()
            if not port:
                raise RuntimeError(f"Cornac's server exited with status {process.wait()} before it was ready.")
            yield int(port)
        finally:
            process.kill()
