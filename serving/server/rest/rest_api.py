"""The REST routes."""

import functools
import json
import re
import zlib
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

from google.protobuf.json_format import MessageToDict
from grpc import StatusCode
from tensorflow_serving.apis.get_model_metadata_pb2 import SignatureDefMap
from tensorflow_serving.apis.model_pb2 import ModelSpec

from serving.http_statuses import to_http_status
from serving.saved_model.servable import RequestError
from serving.saved_model.versions import MAX_VERSION
from serving.server.executor import RequestExecutor, count_bytes
from serving.server.limits import RequestLimits
from serving.server.metrics import Metrics
from serving.server.models.model_manager import ModelManager, VersionSelector
from serving.server.rest.http_server import HttpRequest, HttpResponse, HttpServer
from serving.server.rest.json_codec import decode_inputs, encode_response, parse_request

_ROUTE = re.compile(
    r"(?i:/v1/models/(?P<name>[^/:]+)(?:/versions/(?P<version>[0-9]+)|/labels/(?P<label>[^/:]+))?)"
    r"(?P<action>|/metadata|:predict|:classify|:regress)"
)


class _VersionOverflowError(Exception):
    """A version beyond int64, which TF Serving rejects with an empty body."""


@dataclass(frozen=True)
class RestApi:
    """The handler of TensorFlow Serving's predict, status and metadata routes, and of the metrics page."""

    models: ModelManager
    limits: RequestLimits
    executor: RequestExecutor
    metrics: Metrics
    timeout_ms: int

    def create_server(self) -> HttpServer:
        return HttpServer(self._handle_request, self.limits.request_bytes)

    async def _handle_request(self, request: HttpRequest) -> HttpResponse:
        if request.path == self.metrics.path:
            return HttpResponse(200, self.metrics.render_page(), "text/plain")
        if not request.path.lower().startswith("/v1/"):
            return HttpResponse(404, b"404: Not Found", "text/plain")
        try:
            return HttpResponse(200, await self._dispatch_request(request))
        except _VersionOverflowError:
            return HttpResponse(400, b"", "text/plain")
        except RequestError as error:
            return HttpResponse(to_http_status(error.code), json.dumps({"error": str(error)}).encode())

    async def _dispatch_request(self, request: HttpRequest) -> bytes:
        selector, action = _parse_route(request.method, request.path)
        match action:
            case ":predict":
                with self.metrics.measure_request(selector.name, "REST"):
                    return await self._predict_with_timeout(selector, request)
            case "":
                return json.dumps(_to_json(self.models.get_status(selector))).encode()
            case "/metadata":
                return json.dumps(self._get_metadata(selector)).encode()
            case verb:
                raise RequestError(f"{verb} is not implemented; use :predict", StatusCode.UNIMPLEMENTED)

    def _get_metadata(self, selector: VersionSelector) -> dict[str, Any]:
        with self.models.use_version(selector) as version:
            return {
                "model_spec": _to_json(ModelSpec(name=selector.name, version={"value": version.number})),
                "metadata": {"signature_def": _to_json(SignatureDefMap(signature_def=version.servable.signatures))},
            }

    async def _predict_with_timeout(self, selector: VersionSelector, request: HttpRequest) -> bytes:
        try:
            return await self._run_prediction(
                selector, request, self.executor.copy_with_timeout(self.timeout_ms / 1000)
            )
        except TimeoutError as error:
            message = f"No response within {self.timeout_ms} ms. Send fewer rows, or raise --rest_api_timeout_in_ms."
            raise RequestError(message, StatusCode.DEADLINE_EXCEEDED) from error

    async def _run_prediction(
        self, selector: VersionSelector, http_request: HttpRequest, executor: RequestExecutor
    ) -> bytes:
        body = http_request.body
        limit = self.limits.request_bytes
        if body and http_request.is_compressed:
            body = await executor.run_codec(limit, _decompress_body, body, limit)
        if body is None:
            raise self.limits.create_size_error()
        request = await executor.run_codec(len(body), parse_request, body)
        with self.models.use_version(selector) as version:
            inputs = await executor.run_codec(len(body), decode_inputs, request, version.servable, self.limits)
            outputs = await executor.predict(version, request.signature_name, inputs)
        return await executor.run_codec(count_bytes(outputs), encode_response, outputs, request.is_row_form)


def _decompress_body(body: bytes, limit: int) -> bytes | None:
    """Return the decompressed body, or None if it exceeds `limit` bytes."""
    decompressor = zlib.decompressobj(32 + zlib.MAX_WBITS)  # Accepts a gzip or a zlib header.
    try:
        decompressed = decompressor.decompress(body, limit + 1)
    except zlib.error as error:
        raise RequestError("The body does not match its Content-Encoding") from error
    if len(decompressed) > limit:
        return None
    if not decompressor.eof:
        raise RequestError("The compressed body is truncated")
    return decompressed


@functools.lru_cache(maxsize=256)
def _parse_route(method: str, path: str) -> tuple[VersionSelector, str]:
    """Return the selected version and the action, such as `:predict`. The status route's action is empty."""
    route = _ROUTE.fullmatch(path)
    if not route or method != ("POST" if route["action"].startswith(":") else "GET"):
        raise RequestError(f"Malformed request: {method} {path}")
    digits, label = route["version"], route["label"]
    # Check the length first, because `int` rejects thousands of digits.
    if digits and (len(digits) > len(str(MAX_VERSION)) or int(digits) > MAX_VERSION):
        raise _VersionOverflowError
    version = int(digits) if digits else None
    return VersionSelector(unquote(route["name"]), version, label and unquote(label)), route["action"]


def _to_json(message: Any) -> dict[str, Any]:
    return MessageToDict(message, preserving_proto_field_name=True, always_print_fields_with_no_presence=True)
