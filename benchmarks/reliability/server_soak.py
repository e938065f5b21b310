"""A soak test of the embedded server: version swaps, corrupt versions and memory growth."""

import itertools
import json
import os
import shutil
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.harness.context import BenchmarkContext, Result
from benchmarks.harness.load_generator import (
    PREDICT_PATH,
    TIMEOUT_SECONDS,
    Request,
    build_predict_request,
    get_rest_port,
    send_requests,
)
from benchmarks.performance.server_load import train_bpr
from serving.client import GrpcClient, RestClient, ServingError
from serving.saved_model.checksums import CHECKSUMS_FILE
from serving.server.launcher import RunningServer, launch_server

SWAP_COUNT = 10
MEMORY_STAGES = 10
REQUESTS_PER_STAGE = 10_000
CLIENT_COUNT = 4
MALFORMED_BODIES = (
    '{"instances": [',
    '{"instances": [7]}',
    '{"instances": [["1"], "2"]}',
    '{"signature_name": "absent", "instances": ["1"]}',
    '{"signature_name": "rank", "inputs": {"user_id": ["1", "2"], "item_ids": [["1"]]}}',
    json.dumps({"instances": ["1"] * 2000}),
)
VARIABLES_FILE = "variables/variables.data-00000-of-00001"

CORRUPTIONS: dict[str, Callable[[Path], None]] = {
    "no graph": lambda version: (version / "saved_model.pb").unlink(),
    "truncated graph": lambda version: _truncate_file(version / "saved_model.pb"),
    "no variables": lambda version: shutil.rmtree(version / "variables"),
    "no variables index": lambda version: (version / "variables/variables.index").unlink(),
    "truncated variables": lambda version: _truncate_file(version / VARIABLES_FILE),
    "flipped bit in variables": lambda version: _flip_bit(version / VARIABLES_FILE),
    "no vocabulary": lambda version: _find_vocabulary_file(version).unlink(),
}
CORRUPTIONS_THAT_NEED_CHECKSUMS: dict[str, Callable[[Path], None]] = {
    "truncated vocabulary": lambda version: _truncate_file(_find_vocabulary_file(version)),
    "flipped bit in vocabulary": lambda version: _flip_bit(_find_vocabulary_file(version)),
    "flipped bit in graph": lambda version: _flip_bit(version / "saved_model.pb"),
}


def run_soak_test(context: BenchmarkContext) -> Iterator[Result]:
    """Swap versions under load, and then measure memory growth, on one server process."""
    _, user_ids, version_directory = train_bpr(context)
    base_path = context.work_directory / "served"
    shutil.copytree(version_directory, base_path / "1")
    with launch_server(base_path) as server:
        yield _swap_versions_under_load(server, user_ids, version_directory, base_path)
        yield _measure_memory_growth(server, user_ids)


def _swap_versions_under_load(
    server: RunningServer, user_ids: list[str], version_directory: Path, base_path: Path
) -> Result:
    """Publish corrupt and valid versions in turn, while several REST clients and one gRPC client send requests."""
    corruptions = dict(CORRUPTIONS)
    if (version_directory / CHECKSUMS_FILE).exists():
        corruptions |= CORRUPTIONS_THAT_NEED_CHECKSUMS
    stop_event = threading.Event()
    version_numbers = itertools.count(2)
    predict_requests = [build_predict_request(user_id) for user_id in user_ids]
    requests = itertools.takewhile(lambda _: not stop_event.is_set(), itertools.cycle(predict_requests))
    corrupt_states = []
    valid_states = []
    resident_mb = []
    with ThreadPoolExecutor() as pool, RestClient(server.rest_url) as client:

        def publish_copy(corrupt: Callable[[Path], None] | None = None) -> str:
            version_number = next(version_numbers)
            temporary_directory = shutil.copytree(version_directory, base_path / "temporary")
            if corrupt:
                corrupt(temporary_directory)
            temporary_directory.rename(base_path / str(version_number))
            return _wait_for_final_state(client, version_number)

        port = get_rest_port(server)
        rest_future = pool.submit(send_requests, port, requests, client_count=CLIENT_COUNT, keep_alive=True)
        grpc_future = pool.submit(_send_grpc_requests, server, user_ids[0], stop_event)
        try:
            for corruption in itertools.islice(itertools.cycle(corruptions.values()), SWAP_COUNT):
                corrupt_states.append(publish_copy(corruption))
                valid_states.append(publish_copy())
                resident_mb.append(_read_resident_mb(server))
        finally:
            stop_event.set()
        rest_result = rest_future.result()
        grpc_successes = grpc_future.result()
    return {
        "swaps": valid_states.count("AVAILABLE"),
        "damaged_versions_offered": len(corrupt_states),
        "damaged_versions_served": corrupt_states.count("AVAILABLE"),
        "damages": list(corruptions),
        "rest_requests": len(rest_result.latencies),
        "rest_failed": rest_result.failure_count,
        "rest_slowest_ms": round(max(rest_result.latencies) * 1000, 1),
        "grpc_requests": len(grpc_successes),
        "grpc_failed_or_changed": grpc_successes.count(False),
        "resident_mb_after_each_swap": resident_mb,
    }


def _send_grpc_requests(server: RunningServer, user_id: str, stop_event: threading.Event) -> list[bool]:
    """Return whether each response equals the first, as it must: every valid version is a copy of version 1."""
    successes = []
    with GrpcClient(server.grpc_target, "shop") as client:
        expected = client.top_items([user_id])
        while not stop_event.is_set():
            try:
                successes.append(client.top_items([user_id]) == expected)
            except ServingError:
                successes.append(False)
    return successes


def _wait_for_final_state(client: RestClient, version_number: int) -> str:
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while time.monotonic() <= deadline:
        state = client.version_states().get(version_number, "")
        if state in ("AVAILABLE", "END"):
            return state
        time.sleep(0.05)
    raise TimeoutError(f"Version {version_number} has neither loaded nor failed in {TIMEOUT_SECONDS} s.")


def _measure_memory_growth(server: RunningServer, user_ids: list[str]) -> Result:
    """Send requests of which 10% are malformed and 10% have a unique unknown user ID."""
    valid_requests = itertools.cycle(map(build_predict_request, user_ids))
    malformed_bodies = itertools.cycle(MALFORMED_BODIES)

    def build_request(index: int) -> Request:
        if index % 10 == 0:
            return Request("POST", PREDICT_PATH, next(malformed_bodies), expected_status=400)
        if index % 10 == 1:
            return build_predict_request(f"unknown {index}")
        return next(valid_requests)

    port = get_rest_port(server)
    requests = map(build_request, itertools.count())
    resident_mb = [_read_resident_mb(server)]
    results = []
    for stage in range(MEMORY_STAGES):
        stage_requests = itertools.islice(requests, REQUESTS_PER_STAGE)
        results.append(send_requests(port, stage_requests, client_count=CLIENT_COUNT, keep_alive=stage % 2 == 0))
        resident_mb.append(_read_resident_mb(server))
    return {
        "requests": sum(len(result.latencies) for result in results),
        "unexpected_answers": sum(result.failure_count for result in results),
        f"resident_mb_every_{REQUESTS_PER_STAGE}": resident_mb,
        "growth_mb": round(resident_mb[-1] - resident_mb[0], 1),
    }


def _read_resident_mb(server: RunningServer) -> float:
    page_count = int(Path(f"/proc/{server.process.pid}/statm").read_text().split()[1])
    return round(page_count * os.sysconf("SC_PAGE_SIZE") / 1e6, 1)


def _truncate_file(path: Path) -> None:
    os.truncate(path, path.stat().st_size // 2)


def _flip_bit(path: Path) -> None:
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def _find_vocabulary_file(version_directory: Path) -> Path:
    return min((version_directory / "assets").iterdir())
