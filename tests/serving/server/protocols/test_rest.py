"""The server's REST routes."""

import gzip
import math
import socket
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import pytest
from grpc import StatusCode

from serving.http_statuses import to_http_status
from serving.server.launcher import RunningServer
from tests.serving.server.helpers import MAX_BYTES, MAX_ROWS, MAX_WIDTH, build_url, predict, send_http_request


class TestRest:
    @pytest.mark.parametrize(
        "instances",
        [["zoë", "bob"], [{"user_id": "zoë"}, {"user_id": "bob"}], [{"b64": "em/Dqw=="}, "bob"]],
    )
    def test_row_form_returns_an_object_per_row(self, server: RunningServer, instances: list[Any]) -> None:
        rows = [
            {"item_ids": ["茶", "café"], "scores": [1.5, 2.5], "source": "model"},
            {"item_ids": ["milk", ""], "scores": [2.0, 0.0], "source": "popular"},
        ]
        assert predict(server, instances=instances) == (200, {"predictions": rows})

    def test_columnar_form_returns_tensors_and_ignores_unknown_inputs(self, server: RunningServer) -> None:
        inputs = {"user_id": ["ann", "zoë"], "item_ids": [["a", ""], ["é", "abc"]], "unknown": 1}
        outputs = {"scores": [[0.5, 0.0], [1.0, 1.5]], "known": [[True, False], [True, True]]}
        assert predict(server, "rank", inputs=inputs) == (200, {"outputs": outputs})

    def test_an_empty_list_is_a_dimension_of_length_zero(self, server: RunningServer) -> None:
        response = predict(server, "rank", instances=[{"user_id": "ann", "item_ids": []}])
        assert response == (200, {"predictions": [{"scores": [], "known": []}]})

    @pytest.mark.parametrize(
        ("signature", "sent", "received"),
        [
            ("float32", [0.1, 3, 1e39, -math.inf], [0.1, 3.0, math.inf, -math.inf]),
            ("float32", math.nan, math.nan),
            ("int64", [[2**63 - 1], [-1]], [[2**63 - 1], [-1]]),
            ("float32", [[1e20, 16777217], [1e-7, -0.0]], [[1e20, 16777216.0], [1e-7, -0.0]]),
            ("float32", 0.1, 0.1),
            ("float64", [0.1 + 0.2, 2], [0.1 + 0.2, 2.0]),
            ("int8", [-128, 127], [-128, 127]),
            ("uint64", 2**64 - 1, 2**64 - 1),
            ("bool", True, True),
            ("string", "007\0", "007\0"),
            ("binary", [{"b64": "/wA="}, "a"], [{"b64": "/wA="}, {"b64": "YQ=="}]),
            ("binary", {"b64": "/wA="}, {"b64": "/wA="}),
        ],
    )
    def test_a_single_tensor_needs_no_name(
        self, server: RunningServer, signature: str, sent: Any, received: Any
    ) -> None:
        # As text, since 3 equals 3.0 and NaN does not equal itself.
        assert repr(predict(server, signature, inputs=sent)) == repr((200, {"outputs": received}))

    @pytest.mark.parametrize(
        ("body", "message"),
        [
            (b"", "JSON Parse error"),
            (b'{"instances": ["\xff"]}', "JSON Parse error"),
            (b"[" * 10_000, "JSON Parse error"),
            (b'{"instances": ' + b"[" * 100 + b"]" * 100 + b"}", "differ in length or depth"),
            (b'{"instances": ["\\ud800"]}', "is not of expected type: string"),
            (["ann"], "is not of expected type: object"),
            ({}, "exactly one of"),
            ({"instances": ["ann"], "inputs": ["ann"]}, "exactly one of"),
            ({"instances": []}, "non-empty list"),
            ({"instances": [7]}, "is not of expected type: string"),
            ({"instances": [None]}, "is not of expected type: string"),
            ({"instances": [{"b64": "?"}]}, "is not of expected type: string"),
            ({"instances": ["ann", {"user_id": "ann"}]}, "is not of expected type: string"),
            ({"instances": [{"user_id": "ann"}, "ann"]}, "instances[1]"),
            ({"instances": [{"user_id": "ann", "k": 1}]}, "exactly the keys ['user_id']"),
            ({"instances": [["ann"]]}, "shape (1, 1)"),
            ({"instances": ["ann"] * (MAX_ROWS + 1)}, "--max_batch_rows"),
            ({"inputs": ["ann"] * (MAX_ROWS + 1)}, "--max_batch_rows"),
            ({"signature_name": 1, "inputs": []}, "is not of expected type: string"),
            ({"signature_name": "absent", "inputs": []}, "not found in signature def"),
            ({"signature_name": "__saved_model_init_op", "inputs": {}}, "Serving signature key"),
            ({"signature_name": "rank", "inputs": {"user_id": ["ann"]}}, "['item_ids']"),
            ({"signature_name": "rank", "inputs": ["ann"]}, "is not of expected type: object"),
            ({"signature_name": "int64", "inputs": [[1], [1, 2]]}, "differ in length"),
            ({"signature_name": "int64", "inputs": [1.0]}, "is not of expected type: int64"),
            ({"signature_name": "int64", "inputs": [True]}, "is not of expected type: int64"),
            ({"signature_name": "int64", "inputs": [2**63]}, "is not of expected type: int64"),
            ({"signature_name": "int64", "inputs": ["1"]}, "is not of expected type: int64"),
            ({"signature_name": "int32", "inputs": [2**31]}, "is not of expected type: int32"),
            ({"signature_name": "int8", "inputs": [128]}, "is not of expected type: int8"),
            ({"signature_name": "uint64", "inputs": [-1]}, "is not of expected type: uint64"),
            ({"signature_name": "int64", "instances": [[1], [1, 2]]}, "differ in length"),
            ({"signature_name": "int64", "instances": [[[1], [1, 2]]]}, "differ in length"),
            ({"signature_name": "float32", "inputs": [None]}, "is not of expected type: float32"),
            ({"signature_name": "rank", "instances": [{"user_id": "ann"}]}, "exactly the keys"),
            ({"signature_name": "scale", "inputs": {"x": 1}}, "Missing named inputs in 'inputs': ['by']"),
            ({"signature_name": "string", "inputs": [{"b64": "YQ==", "x": 1}]}, "is not of expected type: string"),
            ({"signature_name": "to_half", "inputs": 1}, "Output 'y' is float16"),
            ({"signature_name": "uneven", "instances": ["a"]}, "no row form"),
            ({"signature_name": "int64", "instances": [[0] * (MAX_WIDTH + 1)]}, "--max_list_width"),
            ({"signature_name": "float32", "inputs": ["1"]}, "is not of expected type: float32"),
            ({"signature_name": "bool", "inputs": [1]}, "is not of expected type: bool"),
            ({"signature_name": "float16", "instances": [1]}, "JSON cannot carry"),
            ({"signature_name": "string", "inputs": {"b64": "/wA="}}, "not UTF-8"),
            ({"signature_name": "count", "instances": ["a"]}, "no row form"),
        ],
        ids=lambda value: ascii(value)[:60],
    )
    def test_an_invalid_body_returns_400(self, server: RunningServer, body: Any, message: str) -> None:
        status, response = send_http_request(f"{server.rest_url}:predict", body)
        assert status == 400
        assert message in response["error"]

    def test_a_graph_error_keeps_its_code_and_has_no_stack_trace(self, server: RunningServer, tmp_path: Path) -> None:
        status, response = predict(server, "rank", inputs={"user_id": [], "item_ids": [["a"]]})
        assert status == 400
        assert "one list per user" in response["error"]
        assert ".py" not in response["error"]
        assert predict(server, "read", inputs=str(tmp_path / "absent"))[0] == 404

    @pytest.mark.parametrize(
        ("path", "body", "status", "message"),
        [
            ("/v1/models/other:predict", {"inputs": []}, 404, "Servable not found for request: Latest(other)"),
            ("/v1/models/other:predict", b"{", 400, "JSON Parse error"),
            ("/v1/models/shop/versions/9:predict", {"inputs": []}, 404, "Specific(shop, 9)"),
            ("/v1/models/shop/labels/stable:predict", {"inputs": []}, 400, "Unrecognized servable version label"),
            ("/v1/models/shop/versions/9/metadata", None, 404, "Specific(shop, 9)"),
            ("/v1/models/other", None, 404, "Could not find any versions"),
            ("/v1/models/shop/versions/0", None, 404, "Could not find version 0"),
            ("/v1/models", None, 400, "Malformed request: GET /v1/models"),
            ("/v1/models/shop:predict", None, 400, "Malformed request: GET /v1/models/shop:predict"),
            ("/v1/models/shop/versions/10/labels/a", None, 400, "Malformed request: GET"),
            ("/v1/models/shop/versions/ten", None, 400, "Malformed request: GET"),
            ("/v1/models/shop/METADATA", None, 400, "Malformed request: GET"),
            ("/v1/models/shop/metadata", {}, 400, "Malformed request: POST"),
            ("/v1/models/SHOP", None, 404, "Could not find any versions"),
            ("/v1/models/shop:regress", {}, 501, "not implemented"),
            ("/v1/models/shop", {}, 400, "Malformed request: POST"),
            ("/v1/models/shop:PREDICT", {}, 400, "Malformed request: POST"),
            ("/v1/models/shop:classify", {}, 501, "not implemented"),
            ("/v1/models/shop:predict", {"signature_name": "float16", "inputs": [1]}, 501, "JSON cannot carry"),
        ],
    )
    def test_route_errors(self, server: RunningServer, path: str, body: Any, status: int, message: str) -> None:
        received_status, response = send_http_request(build_url(server, path), body)
        assert received_status == status
        assert message in response["error"]

    def test_errors_that_are_not_json(self, server: RunningServer) -> None:
        assert send_http_request(f"{server.rest_url}/versions/{2**63}") == (400, b"")
        assert send_http_request(server.rest_url.replace("/v1/", "/v2/")) == (404, b"404: Not Found")
        # Metrics are disabled by default.
        assert send_http_request(build_url(server, "/monitoring/prometheus/metrics"))[0] == 404

    def test_codes_map_to_http_statuses(self) -> None:
        code_names = {
            400: "INVALID_ARGUMENT FAILED_PRECONDITION OUT_OF_RANGE",
            401: "UNAUTHENTICATED",
            403: "PERMISSION_DENIED",
            404: "NOT_FOUND",
            409: "ALREADY_EXISTS ABORTED",
            429: "RESOURCE_EXHAUSTED",
            499: "CANCELLED",
            500: "UNKNOWN INTERNAL DATA_LOSS",
            501: "UNIMPLEMENTED",
            503: "UNAVAILABLE",
            504: "DEADLINE_EXCEEDED",
        }
        for status, names in code_names.items():
            assert {to_http_status(StatusCode[name]) for name in names.split()} == {status}

    def test_the_content_type_and_other_keys_are_ignored(self, server: RunningServer) -> None:
        body = {"signature_name": "count", "inputs": ["a"], "output_filter": ["absent"]}
        assert send_http_request(f"{server.rest_url}:predict", body, {"Content-Type": "image/png"}) == (
            200,
            {"outputs": 1},
        )

    def test_row_form_omits_a_single_output_name_and_may_have_no_rows(self, server: RunningServer) -> None:
        assert predict(server, "float32", instances=[[0.5], [2]]) == (200, {"predictions": [[0.5], [2.0]]})
        assert predict(server, "none", instances=["a"]) == (200, {"predictions": []})

    def test_lists_at_the_width_limit_are_accepted(self, server: RunningServer) -> None:
        assert predict(server, "int64", inputs=[[7] * MAX_WIDTH]) == (200, {"outputs": [[7] * MAX_WIDTH]})

    @pytest.mark.parametrize(("length", "status"), [(2, b"100"), (MAX_BYTES + 1, b"429")])
    def test_expect_100_continue_checks_the_content_length(
        self, server: RunningServer, length: int, status: bytes
    ) -> None:
        url = urlsplit(server.rest_url)
        head = (
            f"POST {url.path}:predict HTTP/1.1\r\nHost: x\r\nExpect: 100-continue\r\nContent-Length: {length}\r\n\r\n"
        )
        with socket.create_connection((url.hostname, url.port), timeout=60) as connection:
            connection.sendall(head.encode())
            assert connection.recv(100).split()[1] == status

    @pytest.mark.parametrize(
        "path", ["/v1/models/shop", "/V1/Models/sh%6Fp", "/v1/models/shop/versions/10", "/v1/models/shop/labels/any"]
    )
    def test_status(self, server: RunningServer, path: str) -> None:
        available = {"version": "10", "state": "AVAILABLE", "status": {"error_code": "OK", "error_message": ""}}
        assert send_http_request(build_url(server, path)) == (200, {"model_version_status": [available]})

    def test_metadata(self, server: RunningServer) -> None:
        _, response = send_http_request(f"{server.rest_url}/metadata")
        assert response["model_spec"] == {"name": "shop", "signature_name": "", "version": "10"}
        signatures = response["metadata"]["signature_def"]["signature_def"]
        assert "__saved_model_init_op" in signatures
        assert signatures["serving_default"]["inputs"]["user_id"] == {
            "dtype": "DT_STRING",
            "name": "serving_default_user_id:0",
            "tensor_shape": {"dim": [{"size": "-1", "name": ""}], "unknown_rank": False},
        }

    def test_the_size_limit_applies_after_decompression(self, server: RunningServer) -> None:
        url = f"{server.rest_url}/versions/10:predict"
        compressed = {"Content-Encoding": "gzip"}
        max_size_body = b' {"signature_name": "count", "inputs": ["a", "b", "c", "d"]} ignored'.ljust(MAX_BYTES)
        assert (
            send_http_request(url, max_size_body)
            == send_http_request(url, gzip.compress(max_size_body), compressed)
            == (200, {"outputs": MAX_ROWS})
        )
        for status, response in (
            send_http_request(url, max_size_body + b" "),
            send_http_request(url, gzip.compress(max_size_body * 100), compressed),
        ):
            assert status == 429
            assert "--max_request_bytes" in response["error"]
        assert send_http_request(url, b"this is not gzip", compressed)[0] == 400
