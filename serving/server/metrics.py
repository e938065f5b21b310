"""Prometheus metrics, under TensorFlow Serving's names."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from grpc import StatusCode
from prometheus_client import CollectorRegistry, Gauge, Histogram, disable_created_metrics, generate_latest

from serving.saved_model.servable import RequestError
from serving.server.models.model_manager import ModelManager

_PREFIX = ":tensorflow:serving:"
_MICROSECOND_BOUNDS = [10 * 1.8**power for power in range(33)]
_API_NAMES = {"REST": "predict", "GRPC": "Predict"}


class Metrics:
    """Request metrics, served at `path` on the REST port. If `path` is None, nothing is recorded."""

    def __init__(self, path: str | None, models: ModelManager) -> None:
        self.path = path
        self._models = models
        self._registry = CollectorRegistry()
        disable_created_metrics()
        # A gauge, because the library adds `_total` to a counter's name, where dashboards would not find it.
        self._request_count = Gauge(
            f"{_PREFIX}request_count", "Predict requests.", ["model_name", "status"], registry=self._registry
        )
        self._latency = self._create_histogram(
            "request_latency", "Microseconds for a successful request.", "entrypoint"
        )
        self._runtime = self._create_histogram("runtime_latency", "Microseconds in the graph.", "runtime")

    def render_page(self) -> bytes:
        return generate_latest(self._registry)

    def measure_request(self, model_name: str, entrypoint: str) -> AbstractContextManager[None]:
        """Count and time the `with` block as one predict request."""
        return self._record_request(model_name, entrypoint) if self.path else nullcontext()

    def record_run(self, model_name: str, seconds: float) -> None:
        if self.path:
            self._runtime.labels(model_name, "Predict", "TF1").observe(seconds * 1e6)

    @contextmanager
    def _record_request(self, model_name: str, entrypoint: str) -> Iterator[None]:
        # Unknown model names share one series, which bounds the label cardinality.
        name = model_name if model_name in self._models.served else ""
        code = StatusCode.INTERNAL
        start_time = time.perf_counter()
        try:
            yield
            code = StatusCode.OK
            microseconds = (time.perf_counter() - start_time) * 1e6
            self._latency.labels(name, _API_NAMES[entrypoint], entrypoint).observe(microseconds)
        except RequestError as error:
            code = error.code
            raise
        except asyncio.CancelledError:
            code = StatusCode.CANCELLED
            raise
        finally:
            self._request_count.labels(name, code.name).inc()

    def _create_histogram(self, name: str, description: str, last_label: str) -> Histogram:
        labels = ["model_name", "API", last_label]
        return Histogram(_PREFIX + name, description, labels, buckets=_MICROSECOND_BOUNDS, registry=self._registry)
