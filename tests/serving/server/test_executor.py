"""Bounds on a request's work: executors, slices, timeouts and shutdown."""

import asyncio
import os
import shutil
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import grpc
import numpy as np
import pytest
from tensorflow_serving.apis.prediction_service_pb2_grpc import PredictionServiceStub

from serving.saved_model.servable import Servable, ThreadPool
from serving.server import executor as executor_module
from serving.server.executor import RequestExecutor, create_thread_pools
from serving.server.launcher import launch_server
from serving.server.metrics import Metrics
from serving.server.models.model_manager import ModelManager
from serving.server.models.version_manager import LoadedVersion
from serving.server.slicing import Tensors, split_rows
from tests.serving.server.helpers import (
    build_predict_request,
    get_rpc_error,
    predict,
    wait_for_states,
    wait_until_equal,
)

MAX_EXECUTOR_THREADS = min(32, (os.process_cpu_count() or 1) + 4)


@pytest.fixture
def executor() -> Iterator[RequestExecutor]:
    thread_pools = create_thread_pools()
    yield RequestExecutor(thread_pools, Metrics(None, ModelManager()))
    for thread_pool in thread_pools:
        thread_pool.shutdown()


def create_version(run_graph: Callable[[Tensors], Any], is_hearsay_export: bool = True) -> LoadedVersion:
    def run_signature(signature_name: str, inputs: Tensors, *_: object) -> Any:
        return run_graph(inputs)

    servable = SimpleNamespace(
        predict=run_signature, predict_with_timeout=run_signature, is_hearsay_export=is_hearsay_export
    )
    return LoadedVersion("shop", 1, servable)


def test_only_a_small_previously_fast_request_runs_on_the_event_loop(
    executor: RequestExecutor, monkeypatch: pytest.MonkeyPatch
) -> None:
    version = create_version(lambda _: {"on_loop": threading.current_thread() is threading.main_thread()})

    def is_run_inline(shape: int | tuple[int, int], is_fast: bool = True) -> bool:
        monkeypatch.setattr(executor_module, "MAX_INLINE_SECONDS", np.inf if is_fast else 0)
        return asyncio.run(executor.predict(version, "any", {"x": np.zeros(shape)}))["on_loop"]

    assert [is_run_inline(1), is_run_inline(1), is_run_inline(100)] == [False, True, False]
    assert [is_run_inline(1, is_fast=False), is_run_inline(1)] == [True, False]
    assert [is_run_inline(128), is_run_inline(128), is_run_inline(129), is_run_inline(129)] == [
        False,
        True,
        False,
        False,
    ]
    assert [is_run_inline((1, width)) for width in (1024, 1024, 1025)] == [False, True, False]


def test_a_small_request_does_not_queue_behind_large_ones(executor: RequestExecutor) -> None:
    released = threading.Event()
    version = create_version(lambda inputs: inputs if inputs["x"].size == 1 or released.wait() else None)

    async def send_requests() -> Tensors:
        large = asyncio.gather(*[executor.predict(version, "any", {"x": np.zeros(500)}) for _ in range(200)])
        await asyncio.sleep(0)
        try:
            return await executor.copy_with_timeout(30).predict(version, "any", {"x": np.ones(1)})
        finally:
            released.set()
            await large

    assert asyncio.run(send_requests())["x"].tolist() == [1]


@pytest.mark.parametrize(("is_hearsay_export", "expected_row_counts"), [(True, [20, 20, 5]), (False, [45])])
def test_only_a_hearsay_export_runs_in_slices(
    executor: RequestExecutor, is_hearsay_export: bool, expected_row_counts: list[int]
) -> None:
    row_counts = []
    values = np.arange(45 * 50).reshape(45, 50)
    version = create_version(lambda inputs: row_counts.append(len(inputs["x"])) or inputs, is_hearsay_export)
    outputs = asyncio.run(executor.predict(version, "any", {"x": values}))
    assert row_counts == expected_row_counts
    np.testing.assert_array_equal(outputs["x"], values)


@pytest.mark.parametrize(
    ("inputs", "expected_row_counts"),
    [
        ({"x": np.full((3, 2000), b"tea", object)}, [1, 1, 1]),
        ({"x": np.full((3, 2000), b"", object)}, [3]),
        ({"x": np.full(1500, b"", object)}, [1024, 476]),
        ({"x": np.zeros((3, 2000)), "y": np.zeros(2)}, []),
        ({"x": np.zeros((3, 2000)), "y": np.zeros(())}, []),
    ],
    ids=["wide rows", "padding", "empty IDs", "unequal row counts", "scalar"],
)
def test_slice_row_counts(inputs: Tensors, expected_row_counts: list[int]) -> None:
    assert list(map(len, split_rows(inputs))) == expected_row_counts


@pytest.mark.parametrize("timeout_seconds", [0.05, 0, -1])
def test_a_timeout_cancels_the_graph_run(version: Path, tmp_path: Path, timeout_seconds: float) -> None:
    servable = Servable(str(version))
    inputs = {"directory": np.array(str(tmp_path), object)}
    with ThreadPoolExecutor() as pool:
        run = pool.submit(servable.predict_with_timeout, "block", inputs, timeout_seconds, ThreadPool.SMALL_REQUESTS)
        try:
            assert isinstance(run.exception(timeout=30), TimeoutError)
        finally:
            (tmp_path / "released").touch()


def test_timeouts_free_the_threads_and_sigterm_ends_a_blocked_kernel(version: Path, tmp_path: Path) -> None:
    flags = ["--rest_api_timeout_in_ms=300", "--grpc_default_timeout_in_ms=300"]
    with (
        launch_server(version.parent, flags=flags) as server,
        grpc.insecure_channel(server.grpc_target, options=[("grpc.enable_http_proxy", 0)]) as channel,
        ThreadPoolExecutor(MAX_EXECUTOR_THREADS) as client,
    ):
        stub = PredictionServiceStub(channel)
        request = build_predict_request("block", directory=str(tmp_path))
        cases = [
            (lambda: predict(server, "block", inputs=str(tmp_path))[0], 504),
            (lambda: get_rpc_error(stub.Predict, request, timeout=0.3)[0], grpc.StatusCode.DEADLINE_EXCEEDED),
            (lambda: get_rpc_error(stub.Predict, request)[0], grpc.StatusCode.DEADLINE_EXCEEDED),
        ]
        for case_index, (send_request, expected_status) in enumerate(cases):
            calls = [client.submit(send_request) for _ in range(MAX_EXECUTOR_THREADS)]
            assert {call.result(timeout=60) for call in calls} == {expected_status}
            # A new size of request always needs a thread.
            values = ["a"] * 2**case_index
            wait_until_equal(
                lambda values=values: predict(server, "count", inputs=values), (200, {"outputs": len(values)})
            )

        # Opening a FIFO without a writer blocks in a kernel, which no timeout can interrupt.
        os.mkfifo(tmp_path / "fifo")
        assert predict(server, "read", inputs=str(tmp_path / "fifo"))[0] == 504
        shutil.copytree(version, tmp_path / "2").rename(version.parent / "2")
        wait_for_states(server, {"2": "AVAILABLE", "1": "END"})  # Unloading version 1 does not block the event loop.
        server.process.terminate()
        assert server.process.wait(timeout=30) == 0


def test_sigterm_ends_a_server_whose_event_loop_is_blocked(version: Path, tmp_path: Path) -> None:
    (tmp_path / "released").touch()
    with ThreadPoolExecutor() as client, launch_server(version.parent) as server:
        for _ in range(20):  # Marks this request size as fast, so that the next one runs on the event loop.
            assert predict(server, "block", inputs=str(tmp_path))[0] == 200
        (tmp_path / "released").unlink()
        (tmp_path / "entered").unlink()
        client.submit(predict, server, "block", inputs=str(tmp_path))
        wait_until_equal((tmp_path / "entered").exists, True)
        server.process.terminate()
        assert server.process.wait(timeout=25) == 0
