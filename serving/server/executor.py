"""Scheduling of request work on the event loop and on thread pools.

A round trip to a thread costs more than a small prediction. Work that is known to be fast therefore runs inline on the
event loop, and all other work on a thread, where it blocks no other request. Large predictions have a separate pool, so
that small ones never queue behind them.
"""

import asyncio
import functools
import math
import os
import time
from collections.abc import Callable, Hashable
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Any, NamedTuple

from serving.saved_model.servable import ThreadPool
from serving.server.metrics import Metrics
from serving.server.models.version_manager import LoadedVersion
from serving.server.slicing import MAX_SLICE_VALUES, Tensors, merge_rows, select_rows, split_rows

MAX_INLINE_BYTES = 16_384
MAX_INLINE_SECONDS = 0.002
MAX_SMALL_VALUES = 128
"""The maximum number of input values in a small request. Only small requests may run inline."""
MAX_SINGLE_ROW_VALUES = 1024
"""The corresponding limit for a request with one row, such as one user's candidates to rank."""


class ThreadPools(NamedTuple):
    codecs: Executor
    small_requests: Executor
    large_requests: Executor


def create_thread_pools() -> ThreadPools:
    return ThreadPools(
        ThreadPoolExecutor(thread_name_prefix="codec"),
        ThreadPoolExecutor(thread_name_prefix="predict-small"),
        ThreadPoolExecutor(os.process_cpu_count(), thread_name_prefix="predict-large"),
    )


class RequestExecutor:
    """Runs the decoding, prediction and encoding of requests. `deadline` is a `time.monotonic` value."""

    def __init__(self, thread_pools: ThreadPools, metrics: Metrics, deadline: float = math.inf) -> None:
        self._thread_pools = thread_pools
        self._metrics = metrics
        self._deadline = deadline

    def copy_with_timeout(self, seconds: float) -> RequestExecutor:
        """Return an executor that raises `TimeoutError` if work on a thread is unfinished `seconds` from now."""
        return RequestExecutor(self._thread_pools, self._metrics, time.monotonic() + seconds)

    async def run_codec[Result](self, size_bytes: int, function: Callable[..., Result], *arguments: Any) -> Result:
        """Run a decoding or encoding step: inline if its data is small, and otherwise on a thread."""
        if size_bytes <= MAX_INLINE_BYTES:
            return function(*arguments)
        return await self._run_on_thread(self._thread_pools.codecs, function, *arguments)

    async def predict(self, version: LoadedVersion, signature_name: str, inputs: Tensors) -> Tensors:
        """Run a signature of `version`, and record its run time."""
        value_count = sum([array.size for array in inputs.values()])
        row_count = max([len(array) for array in inputs.values() if array.ndim], default=0)
        if value_count <= (MAX_SMALL_VALUES if row_count > 1 else MAX_SINGLE_ROW_VALUES):
            request_key = (signature_name, row_count.bit_length(), value_count.bit_length())
            outputs, seconds = await self._predict_small(version, signature_name, inputs, request_key)
        else:
            outputs, seconds = await self._predict_large(version, signature_name, inputs, value_count)
        self._metrics.record_run(version.model_name, seconds)
        return outputs

    async def _predict_small(
        self, version: LoadedVersion, signature_name: str, inputs: Tensors, request_key: Hashable
    ) -> tuple[Tensors, float]:
        """Run inline if the last request with this `request_key` (signature and approximate size) was fast."""
        outputs: Tensors
        if request_key in version.fast_request_keys:
            version.fast_request_keys.discard(request_key)  # Added again only if this run succeeds and is fast.
            outputs, seconds = _call_with_timer(version.servable.predict, signature_name, inputs)
        else:
            run_graph = functools.partial(self._run_graph, version, signature_name, ThreadPool.SMALL_REQUESTS)
            outputs, seconds = await self._run_on_thread(self._thread_pools.small_requests, run_graph, inputs)
        if seconds < MAX_INLINE_SECONDS:
            version.fast_request_keys.add(request_key)
        return outputs, seconds

    async def _predict_large(
        self, version: LoadedVersion, signature_name: str, inputs: Tensors, value_count: int
    ) -> tuple[Tensors, float]:
        """Queue one slice at a time, so that requests interleave and a timeout or cancellation skips the rest."""
        run_graph = functools.partial(self._run_graph, version, signature_name, ThreadPool.LARGE_REQUESTS)
        slices = []
        if value_count > MAX_SLICE_VALUES and version.servable.is_hearsay_export:
            slices = await self.run_codec(count_bytes(inputs), split_rows, inputs)
        if len(slices) <= 1:
            return await self._run_on_thread(self._thread_pools.large_requests, run_graph, inputs)
        slice_outputs = []
        total_seconds = 0.0
        for row_indices in slices:
            rows = await self.run_codec(count_bytes(inputs) // len(slices), select_rows, inputs, row_indices)
            outputs, seconds = await self._run_on_thread(self._thread_pools.large_requests, run_graph, rows)
            slice_outputs.append(outputs)
            total_seconds += seconds
        output_bytes = sum(map(count_bytes, slice_outputs))
        return await self.run_codec(output_bytes, merge_rows, slices, slice_outputs), total_seconds

    def _run_graph(
        self, version: LoadedVersion, signature_name: str, pool: ThreadPool, inputs: Tensors
    ) -> tuple[Tensors, float]:
        timeout_seconds = self._deadline - time.monotonic()  # Computed on the worker, after the wait in its queue.
        return _call_with_timer(version.servable.predict_with_timeout, signature_name, inputs, timeout_seconds, pool)

    async def _run_on_thread[Result](
        self, thread_pool: Executor, function: Callable[..., Result], *arguments: Any
    ) -> Result:
        async with asyncio.timeout(self._deadline - time.monotonic()):
            return await asyncio.get_running_loop().run_in_executor(thread_pool, function, *arguments)


def count_bytes(tensors: Tensors) -> int:
    """Return the total size of `tensors`, counting each string as one pointer."""
    return sum([array.nbytes for array in tensors.values()])


def _call_with_timer[Result](function: Callable[..., Result], *arguments: Any) -> tuple[Result, float]:
    """Return the result of `function`, and its duration in seconds."""
    start_time = time.perf_counter()
    result = function(*arguments)
    return result, time.perf_counter() - start_time
