"""Uvicorn's httptools protocol, with size limits on the request head and with upgrade offers ignored."""

import json
from typing import Any, override

import httptools
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

MAX_URL_BYTES = 8192
MAX_HEADER_BYTES = 65_536
LINGER_SECONDS = 2

_HEADER_DELIMITER_BYTES = len(b": \r\n")
_MAX_PENDING_BYTES = MAX_URL_BYTES + MAX_HEADER_BYTES + len(b"OPTIONS  HTTP/1.1\r\n\r\n")


class _RejectedRequestError(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status

    def encode_response(self) -> bytes:
        body = json.dumps({"error": str(self)}).encode()
        headers = b"content-type: application/json\r\ncontent-length: %d\r\nconnection: close\r\n\r\n" % len(body)
        return STATUS_LINE[self.status] + headers + body


class HttpProtocol(HttpToolsProtocol):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        # httptools buffers an unfinished header or trailer without a callback, so the input is counted too.
        self._pending_byte_count = 0
        self._is_rejected = False
        self._unsent_rejection: _RejectedRequestError | None = None

    @override
    def data_received(self, data: bytes | memoryview) -> None:
        if self._is_rejected or self.parser is None:
            return
        self._unset_keepalive_if_required()
        self._pending_byte_count += len(data)
        try:
            self._parse_data(data)
        except httptools.HttpParserError as error:
            cause = error.__context__  # httptools wraps an exception that a callback raises.
            if not isinstance(cause, _RejectedRequestError):
                cause = _RejectedRequestError(400, "Invalid HTTP request")
            self._reject_request(cause)
        else:
            if self._pending_byte_count > _MAX_PENDING_BYTES:
                self._reject_request(_create_header_error())

    @override
    def on_url(self, url: bytes) -> None:
        self.url += url
        if len(self.url) > MAX_URL_BYTES:
            raise _RejectedRequestError(414, f"The request URL exceeds the limit of {MAX_URL_BYTES} bytes")

    @override
    def on_headers_complete(self) -> None:
        self._pending_byte_count = 0
        if sum([len(name) + len(value) + _HEADER_DELIMITER_BYTES for name, value in self.headers]) > MAX_HEADER_BYTES:
            raise _create_header_error()
        if not self.parser.should_upgrade():
            super().on_headers_complete()
        elif self.parser.get_method() == b"CONNECT":  # The parser reports it as an upgrade, whatever its headers.
            raise _RejectedRequestError(400, "The CONNECT method is not supported")

    @override
    def on_body(self, body: bytes) -> None:
        self._pending_byte_count = 0
        super().on_body(body)

    @override
    def on_message_complete(self) -> None:
        self._pending_byte_count = 0
        if not self.parser.should_upgrade():
            super().on_message_complete()

    @override
    def on_response_complete(self) -> None:
        super().on_response_complete()
        if self._unsent_rejection:
            self._reject_request(self._unsent_rejection)

    def _parse_data(self, data: bytes | memoryview) -> None:
        """Parse `data`. httptools skips the body of an upgrade request, so parse that again without the header."""
        while True:
            try:
                self.parser.feed_data(data)
                return
            except httptools.HttpParserUpgrade as upgrade:
                data = self._encode_head_without_upgrade() + data[upgrade.args[0] :]
                self.parser = httptools.HttpRequestParser(self)
                self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # As in the base class.

    def _encode_head_without_upgrade(self) -> bytes:
        version = self.parser.get_http_version().encode()
        request_line = b"%b %b HTTP/%b\r\n" % (self.parser.get_method(), self.url, version)
        headers = [b"%b: %b\r\n" % (name, value) for name, value in self.headers if name != b"upgrade"]
        return b"".join([request_line, *headers, b"\r\n"])

    def _reject_request(self, error: _RejectedRequestError) -> None:
        """Discard further input, and respond once all earlier pipelined requests have their responses."""
        self._is_rejected = True
        self._unsent_rejection = error
        is_cycle_active = self.cycle is not None and not self.cycle.response_complete
        if self.transport.is_closing() or self.pipeline or (is_cycle_active and not self.cycle.more_body):
            return
        if is_cycle_active:  # The error is in this request's body or trailers.
            self.cycle.disconnected = True
            self.cycle.waiting_for_100_continue = False
            self.cycle.message_event.set()
        self._unsent_rejection = None
        self.transport.write(error.encode_response())
        # Closing a socket with unread input resets the connection, and the client could lose the response.
        self.transport.write_eof()
        self.flow.resume_reading()
        self.loop.call_later(LINGER_SECONDS, self.transport.close)


def _create_header_error() -> _RejectedRequestError:
    return _RejectedRequestError(431, f"The request headers exceed the limit of {MAX_HEADER_BYTES} bytes")
