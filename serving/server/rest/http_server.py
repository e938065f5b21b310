"""A bare ASGI application on Uvicorn. A web framework's overhead per request would exceed a small prediction's cost."""

import asyncio
import contextlib
import socket
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, NamedTuple

import uvicorn

from serving.server.rest.http_protocol import HttpProtocol

IDLE_TIMEOUT_SECONDS = 600


class HttpRequest(NamedTuple):
    method: str
    path: str
    body: bytes | None
    """None if it exceeds `max_body_bytes`."""
    is_compressed: bool


class HttpResponse(NamedTuple):
    status: int
    body: bytes = b""
    content_type: str = "application/json"


class _Uvicorn(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # `ShutdownHandler` receives the signals, and stops both REST and gRPC.


class HttpServer:
    """Reads each request, and sends the response that `handler` returns for it."""

    def __init__(self, handler: Callable[[HttpRequest], Awaitable[HttpResponse]], max_body_bytes: int) -> None:
        self._handler = handler
        self._max_body_bytes = max_body_bytes
        config = uvicorn.Config(
            self._handle_asgi_request,
            interface="asgi3",
            http=HttpProtocol,
            ws="none",
            lifespan="off",
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=IDLE_TIMEOUT_SECONDS,
            log_config=None,
            log_level="error",
            access_log=False,
        )
        self._server = _Uvicorn(config)

    async def start(self, host: str, port: int) -> None:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        self._serve_task = asyncio.create_task(self._server.serve([listener]))

    async def stop(self, grace_seconds: int) -> None:
        """Stop accepting requests, and wait up to `grace_seconds` for those in progress."""
        self._server.config.timeout_graceful_shutdown = grace_seconds
        self._server.should_exit = True
        await self._serve_task

    async def _handle_asgi_request(self, scope: dict[str, Any], receive: Callable, send: Callable) -> None:
        headers = dict(scope["headers"])
        body = bytearray()
        has_more = True
        is_within_limit = int(headers.get(b"content-length", 0)) <= self._max_body_bytes
        while is_within_limit and has_more:
            message = await receive()
            if message["type"] == "http.disconnect":
                return
            body += message["body"]
            is_within_limit = len(body) <= self._max_body_bytes
            has_more = message["more_body"]
        is_compressed = headers.get(b"content-encoding", b"").lower() in (b"gzip", b"deflate")
        request_body = bytes(body) if is_within_limit else None
        request = HttpRequest(scope["method"], scope["raw_path"].decode(), request_body, is_compressed)
        response = await self._handler(request)
        response_headers = [
            (b"content-type", response.content_type.encode()),
            (b"content-length", b"%d" % len(response.body)),
        ]
        await send({"type": "http.response.start", "status": response.status, "headers": response_headers})
        await send({"type": "http.response.body", "body": response.body})
