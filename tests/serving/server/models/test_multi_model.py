"""A server with several models and versions: routes, reloads and metrics."""

from pathlib import Path

import grpc
import pytest
from prometheus_client.parser import text_string_to_metric_families
from tensorflow_serving.apis.model_management_pb2 import ReloadConfigRequest
from tensorflow_serving.apis.model_service_pb2_grpc import ModelServiceStub
from tensorflow_serving.apis.prediction_service_pb2_grpc import PredictionServiceStub

from serving.server.launcher import RunningServer
from tests.serving.server.helpers import (
    INVALID,
    build_label,
    build_model_config,
    build_model_entry,
    build_predict_request,
    build_url,
    get_rpc_error,
    predict,
    send_http_request,
)


def get_states(server: RunningServer, path: str) -> dict[str, str]:
    return {
        row["version"]: row["state"] for row in send_http_request(build_url(server, path))[1]["model_version_status"]
    }


def read_metrics(server: RunningServer) -> dict[tuple[str, ...], float]:
    """Return each sample's value, keyed by its unprefixed name and its label values in label name order."""
    families = text_string_to_metric_families(send_http_request(build_url(server, "/metrics"))[1].decode())
    return {
        (sample.name.removeprefix(":tensorflow:serving:"), *dict(sorted(sample.labels.items())).values()): sample.value
        for family in families
        for sample in family.samples
    }


def test_the_ready_line_lists_every_version(multi_model_server: RunningServer) -> None:
    assert multi_model_server.ready_line.startswith("Serving shop versions 9, 10; store versions 2, 3: gRPC at")


@pytest.mark.parametrize(
    ("selector", "version", "score"),
    [("", "10", 1.5), ("/versions/009", "9", 3.0), ("/labels/stable", "9", 3.0), ("/LABELS/c%61nary", "10", 1.5)],
)
def test_routes_select_the_version(
    multi_model_server: RunningServer, selector: str, version: str, score: float
) -> None:
    _, response = send_http_request(f"{multi_model_server.rest_url}{selector}:predict", {"inputs": ["ann"]})
    assert response["outputs"]["scores"] == [[score, score]]
    assert send_http_request(f"{multi_model_server.rest_url}{selector}/metadata")[1]["model_spec"]["version"] == version


def test_grpc_selects_the_version_and_reports_it(multi_model_channel: grpc.Channel) -> None:
    stub = PredictionServiceStub(multi_model_channel)
    request = build_predict_request(user_id=["ann"])
    request.model_spec.version_label = "stable"
    assert stub.Predict(request).model_spec.version.value == 9
    request.model_spec.name = "store"
    assert get_rpc_error(stub.Predict, request) == (INVALID, "Unrecognized servable version label: stable")
    request.model_spec.version.value = 2
    assert stub.Predict(request).model_spec.version.value == 2


def test_status_ignores_a_label(multi_model_server: RunningServer) -> None:
    assert get_states(multi_model_server, "/v1/models/shop/labels/stable") == {"10": "AVAILABLE", "9": "AVAILABLE"}
    assert get_states(multi_model_server, "/v1/models/shop/versions/9") == {"9": "AVAILABLE"}


def test_a_reload_is_atomic(
    multi_model_server: RunningServer,
    multi_model_channel: grpc.Channel,
    multi_model_entries: list[str],
    fake_export: Path,
    tmp_path: Path,
) -> None:
    reload = ModelServiceStub(multi_model_channel).HandleReloadConfigRequest
    extra = build_model_entry("extra", fake_export)

    def build_request(*entries: str) -> ReloadConfigRequest:
        return ReloadConfigRequest(config=build_model_config(*entries))

    assert get_rpc_error(reload, build_request(extra, extra))[0] == INVALID
    assert (
        get_rpc_error(reload, build_request(extra, build_model_entry("empty", tmp_path)))[0]
        == grpc.StatusCode.NOT_FOUND
    )
    moved = build_model_entry("store", fake_export, build_label("old", 1))
    assert get_rpc_error(reload, build_request(moved))[0] == grpc.StatusCode.FAILED_PRECONDITION
    assert send_http_request(build_url(multi_model_server, "/v1/models/extra"))[0] == 404
    assert get_states(multi_model_server, "/v1/models/store") == {"3": "AVAILABLE", "2": "AVAILABLE"}
    try:
        assert reload(build_request(multi_model_entries[0], extra)).status.error_code == 0
        assert get_states(multi_model_server, "/v1/models/extra") == {"3": "AVAILABLE"}
        assert get_states(multi_model_server, "/v1/models/store") == {"3": "END", "2": "END"}
        assert (
            send_http_request(build_url(multi_model_server, "/v1/models/store:predict"), {"inputs": ["ann"]})[0] == 404
        )
    finally:
        reload(build_request(*multi_model_entries))


def test_metrics(multi_model_server: RunningServer, multi_model_channel: grpc.Channel) -> None:
    before = read_metrics(multi_model_server)
    predict(multi_model_server, instances=["ann"])
    predict(multi_model_server, instances=[7])
    send_http_request(build_url(multi_model_server, "/v1/models/unknown:predict"), {"instances": ["ann"]})
    PredictionServiceStub(multi_model_channel).Predict(build_predict_request(user_id=["ann"]))
    after = read_metrics(multi_model_server)
    changes = {key: value - before.get(key, 0) for key, value in after.items() if value != before.get(key, 0)}
    assert {key: change for key, change in changes.items() if key[0].endswith("_count")} == {
        ("request_count", "shop", "OK"): 2,
        ("request_count", "shop", "INVALID_ARGUMENT"): 1,
        ("request_count", "", "NOT_FOUND"): 1,
        ("request_latency_count", "predict", "REST", "shop"): 1,
        ("request_latency_count", "Predict", "GRPC", "shop"): 1,
        ("runtime_latency_count", "Predict", "shop", "TF1"): 2,
    }
    bounds = sorted({float(key[3]) for key in after if key[0] == "request_latency_bucket"})
    assert bounds == pytest.approx([*(10 * 1.8**power for power in range(33)), float("inf")])
