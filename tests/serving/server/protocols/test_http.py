"""HTTP parsing on the REST port, tested over raw sockets."""

import gzip
import re
import shutil
import socket
import subprocess
from urllib.parse import urlsplit

import pytest

from serving.server.launcher import RunningServer
from tests.serving.server.helpers import MAX_BYTES

BODY = b'{"signature_name": "count", "inputs": ["a", "b"]}'
POST = b"POST /v1/models/shop:predict HTTP/1.1\r\nHost: shop\r\n"
UPGRADE = b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAMAAABk\r\n"
STATUS = b"GET /v1/models/shop?ignored=1 HTTP/1.1\r\nHost: shop\r\nConnection: close\r\n\r\n"


def build_post(body: bytes, headers: bytes = b"") -> bytes:
    return POST + headers + b"Content-Length: %d\r\n\r\n" % len(body) + body


def create_padding_header(total_header_bytes: int) -> bytes:
    """Return a header that pads the headers of `build_post(BODY)` to `total_header_bytes`."""
    other_bytes = len(b"Host: shop\r\nContent-Length: %d\r\nX: \r\n" % len(BODY))
    return b"X: " + b"a" * (total_header_bytes - other_bytes) + b"\r\n"


def create_status_request(url_bytes: int) -> bytes:
    return b"GET %b HTTP/1.1\r\nHost: shop\r\n\r\n" % b"/v1/models/shop?".ljust(url_bytes, b"a")


def build_chunked_post(*chunks: bytes, headers: bytes = b"") -> bytes:
    framed = b"".join(b"%x\r\n%b\r\n" % (len(chunk), chunk) for chunk in (*chunks, b""))
    return POST + headers + b"Transfer-Encoding: chunked\r\n\r\n" + framed


def send_raw_bytes(server: RunningServer, *chunks: bytes) -> bytes:
    """Send each chunk, and read until the server closes the connection."""
    with socket.create_connection(("127.0.0.1", urlsplit(server.rest_url).port), timeout=60) as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        for chunk in chunks:
            connection.sendall(chunk)
        return b"".join(iter(lambda: connection.recv(65536), b""))


CASES = {
    "pipelined": (build_post(BODY) + build_post(b"{") + STATUS, [200, 400, 200]),
    "chunked": (build_chunked_post(BODY[:9], BODY[9:]) + STATUS, [200, 200]),
    "truncated gzip": (build_post(gzip.compress(BODY)[:-5], b"Content-Encoding: gzip\r\n") + STATUS, [400, 200]),
    "large": (build_post(b" " * 100 * MAX_BYTES) + STATUS, [429, 200]),
    "large in chunks": (build_chunked_post(*[b" " * 1000] * 100) + STATUS, [429, 200]),
    "not HTTP": (b"hello\r\n\r\n", [400]),
    "not HTTP after a request": (build_post(BODY) + b"hello\r\n\r\n", [200, 400]),
    "headers at the limit": (build_post(BODY, create_padding_header(65_536)) * 5 + STATUS, [200] * 6),
    "headers over the limit": (build_post(BODY, create_padding_header(65_537)) + STATUS, [431]),
    "many headers": (build_post(BODY, b"X: a\r\n" * 20_000) + STATUS, [431]),
    "unterminated header": (POST + b"X: " + b"a" * 5_000_000, [431]),
    "unterminated trailer": (build_chunked_post(BODY)[:-2] + b"X: " + b"a" * 5_000_000, [431]),
    "large headers after requests": (
        build_post(BODY) * 2 + build_post(BODY, create_padding_header(70_000)),
        [200, 200, 431],
    ),
    "URL at the limit": (create_status_request(8192) + STATUS, [200, 200]),
    "URL over the limit": (create_status_request(8193) + STATUS, [414]),
    "unterminated URL": (b"GET /" + b"a" * 5_000_000, [414]),
    "upgrade": (build_post(BODY, UPGRADE) * 2 + STATUS, [200, 200, 200]),
    "upgrade in chunks": (build_chunked_post(BODY[:9], BODY[9:], headers=UPGRADE) + STATUS, [200, 200]),
    "upgrade without a body": (STATUS.replace(b"Connection: close\r\n", UPGRADE) + STATUS, [200, 200]),
    "upgrade and close": (build_post(BODY, UPGRADE + b"Connection: close\r\n") + STATUS, [200]),
    "CONNECT": (b"CONNECT /v1/models/shop HTTP/1.1\r\nHost: shop\r\n\r\n", [400]),
}


@pytest.mark.parametrize("case", CASES)
def test_response_statuses_on_one_connection(server: RunningServer, case: str) -> None:
    sent, statuses = CASES[case]
    assert list(map(int, re.findall(rb"HTTP/1.1 (\d+)", send_raw_bytes(server, sent)))) == statuses


@pytest.mark.parametrize("headers", [b"", UPGRADE], ids=["plain", "upgrade"])
def test_a_request_may_arrive_byte_by_byte(server: RunningServer, headers: bytes) -> None:
    assert send_raw_bytes(
        server, *(bytes([byte]) for byte in build_post(BODY, headers + b"Connection: close\r\n"))
    ).endswith(b'\r\n\r\n{"outputs":2}')


@pytest.mark.skipif(not shutil.which("curl"), reason="curl is not installed")
def test_curl_with_http2_keeps_the_body(server: RunningServer) -> None:
    command = ["curl", "--silent", "--noproxy", "*", "--http2", "--data", BODY.decode(), f"{server.rest_url}:predict"]
    assert subprocess.run(command, capture_output=True, check=True, timeout=60).stdout == b'{"outputs":2}'


def test_a_head_response_has_no_body(server: RunningServer) -> None:
    assert send_raw_bytes(server, STATUS.replace(b"GET", b"HEAD")).endswith(b"\r\n\r\n")
