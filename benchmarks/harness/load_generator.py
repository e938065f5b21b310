"""A closed-loop load generator for REST servers on loopback."""

import dataclasses
import itertools
import json
import re
import selectors
import socket
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple
from urllib.parse import urlsplit

import numpy as np

from benchmarks.harness.context import Result
from serving.server.launcher import RunningServer

TIMEOUT_SECONDS = 60
PREDICT_PATH = "/v1/models/shop:predict"


class Request(NamedTuple):
    """An HTTP request and the status code that it should get."""

    method: str
    path: str
    body: str = ""
    expected_status: int = 200

    def to_bytes(self, keep_alive: bool) -> bytes:
        connection = "keep-alive" if keep_alive else "close"
        body = self.body.encode()
        headers = f"Host: 127.0.0.1\r\nConnection: {connection}\r\nContent-Length: {len(body)}"
        return f"{self.method} {self.path} HTTP/1.1\r\n{headers}\r\n\r\n".encode() + body


@dataclasses.dataclass
class LoadResult:
    """The measurements of `send_requests`. A request fails if its connection breaks or its status is unexpected."""

    latencies: list[float] = dataclasses.field(default_factory=list)
    failure_count: int = 0
    connection_count: int = 0
    seconds: float = 0.0
    last_body: bytes = b""


def send_requests(port: int, requests: Iterable[Request], *, client_count: int, keep_alive: bool) -> LoadResult:
    """Send `requests` from concurrent clients, each of which waits for a response before its next request.

    Latency includes connecting. The clients are raw sockets on one thread, because an HTTP library would take more time
    than the servers do.
    """
    result = LoadResult()
    pending = iter(requests)
    selector = selectors.DefaultSelector()

    def send_next_request(connection: socket.socket | None) -> None:
        if request := next(pending, None):
            message = request.to_bytes(keep_alive)
            send_time = time.perf_counter()
            if not connection:
                connection = socket.socket()
                connection.connect(("127.0.0.1", port))
                result.connection_count += 1
            connection.sendall(message)
            selector.register(connection, selectors.EVENT_READ, (connection, request, send_time, bytearray()))
        elif connection:
            connection.close()

    start_time = time.perf_counter()
    for _ in range(client_count):
        send_next_request(None)
    while selector.get_map():
        ready = selector.select(TIMEOUT_SECONDS)
        if not ready:
            raise TimeoutError(f"No response from port {port} in {TIMEOUT_SECONDS} s.")
        for connection, request, send_time, buffer in (key.data for key, _ in ready):
            is_open = _receive_chunk(connection, buffer)
            head, _, body = bytes(buffer).partition(b"\r\n\r\n")
            content_length = re.search(rb"content-length: (\d+)", head.lower())
            if is_open and not (content_length and len(body) >= int(content_length[1])):
                continue
            result.latencies.append(time.perf_counter() - send_time)
            if not is_open or int(head[9:12]) != request.expected_status:
                result.failure_count += 1
            result.last_body = body
            selector.unregister(connection)
            is_reusable = is_open and keep_alive and b"connection: close" not in head.lower()
            if not is_reusable:
                connection.close()
            send_next_request(connection if is_reusable else None)
    result.seconds = time.perf_counter() - start_time
    selector.close()
    return result


def build_predict_request(user_id: str) -> Request:
    """Return a request for the top-k recommendations of one user."""
    return Request("POST", PREDICT_PATH, json.dumps({"instances": [user_id]}))


def repeat_requests(requests: Iterable[Request], count: int) -> Iterator[Request]:
    """Cycle through `requests` until `count` have been yielded."""
    return itertools.islice(itertools.cycle(requests), count)


def get_rest_port(server: RunningServer) -> int:
    return urlsplit(server.rest_url).port or 80


def summarize_rounds(rounds: Sequence[LoadResult]) -> Result:
    """Return the median throughput and latency percentiles over `rounds`, and the total of their failures."""
    throughput = np.median([len(result.latencies) / result.seconds for result in rounds])
    p50, p99 = np.median([1000 * np.percentile(result.latencies, [50, 99]) for result in rounds], axis=0).tolist()
    return {
        "requests_per_second": round(throughput),
        "p50_ms": round(p50, 3),
        "p99_ms": round(p99, 3),
        "failed": sum(result.failure_count for result in rounds),
        "reused_connections": all(result.connection_count < len(result.latencies) for result in rounds),
    }


def _receive_chunk(connection: socket.socket, buffer: bytearray) -> bool:
    """Append the available bytes to `buffer`. Return False if the server has closed the connection."""
    try:
        chunk = connection.recv(65536)
    except ConnectionError:
        return False
    buffer.extend(chunk)
    return bool(chunk)
