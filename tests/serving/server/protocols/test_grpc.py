"""The server's gRPC services."""

from pathlib import Path
from typing import Any

import grpc
import numpy as np
import pytest
import tensorflow as tf
from tensorflow_serving.apis.classification_pb2 import ClassificationRequest
from tensorflow_serving.apis.get_model_metadata_pb2 import GetModelMetadataRequest, SignatureDefMap
from tensorflow_serving.apis.get_model_status_pb2 import GetModelStatusRequest, ModelVersionStatus
from tensorflow_serving.apis.inference_pb2 import MultiInferenceRequest
from tensorflow_serving.apis.model_management_pb2 import ReloadConfigRequest
from tensorflow_serving.apis.model_service_pb2_grpc import ModelServiceStub
from tensorflow_serving.apis.predict_pb2 import PredictRequest
from tensorflow_serving.apis.prediction_service_pb2_grpc import PredictionServiceStub
from tensorflow_serving.apis.regression_pb2 import RegressionRequest

from tests.serving.server.helpers import (
    INVALID,
    MAX_BYTES,
    MAX_ROWS,
    MAX_WIDTH,
    build_model_config,
    build_predict_request,
    get_rpc_error,
)


class TestGrpc:
    def test_predict_fills_typed_fields_and_model_spec(self, stub: PredictionServiceStub) -> None:
        response = stub.Predict(build_predict_request(user_id=["zoë", "ann"]))
        spec, outputs = response.model_spec, response.outputs
        assert (spec.name, spec.signature_name, spec.version.value) == ("shop", "serving_default", 10)
        assert outputs["scores"].float_val == [1.5, 2.5, 1.5, 1.5]
        assert outputs["source"].string_val == [b"model", b"model"]
        assert tf.make_ndarray(outputs["item_ids"]).tolist() == [["茶".encode(), "café".encode()], [b"tea", b"jam"]]

    def test_output_filter(self, stub: PredictionServiceStub) -> None:
        request = build_predict_request("rank", user_id=["ann"], item_ids=[["a", ""]])
        request.output_filter.append("known")
        assert {name: tensor.bool_val for name, tensor in stub.Predict(request).outputs.items()} == {
            "known": [True, False]
        }

    @pytest.mark.parametrize(
        "value",
        [np.array([[2**40], [-1]]), np.array([0.5, 3], "float16"), np.array(0.1, "float32"), np.zeros((0, 2), "bool")],
    )
    def test_tensors_round_trip_unchanged(self, stub: PredictionServiceStub, value: np.ndarray) -> None:
        echoed = stub.Predict(build_predict_request(value.dtype.name, x=value)).outputs["y"]
        assert not echoed.tensor_content
        np.testing.assert_array_equal(tf.make_ndarray(echoed), value, strict=True)

    @pytest.mark.parametrize(
        ("sent", "code", "message"),
        [
            (PredictRequest(), INVALID, "ModelSpec"),
            (build_predict_request(name="other"), grpc.StatusCode.NOT_FOUND, "Latest(other)"),
            (build_predict_request(name="é" * 2000), grpc.StatusCode.NOT_FOUND, "é...TRUNCATED"),
            (PredictRequest(model_spec={"name": "shop", "version_label": "a"}), INVALID, "version label"),
            (build_predict_request("absent"), grpc.StatusCode.FAILED_PRECONDITION, "Serving signature key"),
            (build_predict_request("rank", user_id=["ann"]), INVALID, "input size does not match signature"),
            (build_predict_request(user=["ann"]), INVALID, "input tensor alias not found"),
            (build_predict_request(user_id=["ann"], k=[1]), INVALID, "input size does not match signature"),
            (build_predict_request(name=""), INVALID, "ModelSpec"),
            (
                PredictRequest(model_spec={"name": "shop", "version": {}}),
                grpc.StatusCode.NOT_FOUND,
                "Specific(shop, 0)",
            ),
            (build_predict_request(user_id=[["ann"]]), INVALID, "has shape (1, 1)"),
            (build_predict_request(user_id=[7]), INVALID, "is not of expected type: string"),
            (build_predict_request(user_id=["ann"] * (MAX_ROWS + 1)), INVALID, "--max_batch_rows"),
            (build_predict_request("rank", user_id=["a", "b"], item_ids=[["a"]]), INVALID, "one list per user"),
        ],
    )
    def test_errors(self, stub: PredictionServiceStub, sent: Any, code: grpc.StatusCode, message: str) -> None:
        received_code, details = get_rpc_error(stub.Predict, sent)
        assert received_code == code
        assert message in details

    @pytest.mark.parametrize("names", [["absent"], ["scores", "scores"]])
    def test_an_invalid_output_filter_is_rejected(self, stub: PredictionServiceStub, names: list[str]) -> None:
        request = build_predict_request(user_id=["ann"])
        request.output_filter.extend(names)
        assert get_rpc_error(stub.Predict, request)[0] == INVALID

    @pytest.mark.parametrize(
        ("shape", "fields", "code"),
        [
            ([-1], {"string_val": [b"a"]}, INVALID),
            ([1], {"string_val": [b"a", b"b"]}, INVALID),
            ([1], {"tensor_content": b"12345678"}, INVALID),
            ([1, MAX_WIDTH + 1], {}, INVALID),
            ([MAX_ROWS, MAX_WIDTH], {}, grpc.StatusCode.RESOURCE_EXHAUSTED),
            ([1, 100], {"string_val": [b"a" * 1000]}, grpc.StatusCode.RESOURCE_EXHAUSTED),
        ],
    )
    def test_an_inconsistent_or_oversized_shape_is_rejected(
        self, stub: PredictionServiceStub, shape: list[int], fields: dict[str, Any], code: grpc.StatusCode
    ) -> None:
        tensor = {"dtype": "DT_STRING", "tensor_shape": {"dim": [{"size": size} for size in shape]}, **fields}
        request = PredictRequest(model_spec={"name": "shop", "signature_name": "string"}, inputs={"x": tensor})
        assert get_rpc_error(stub.Predict, request)[0] == code

    @pytest.mark.parametrize("compression", [grpc.Compression.NoCompression, grpc.Compression.Gzip])
    def test_an_oversized_message_is_rejected(self, stub: PredictionServiceStub, compression: grpc.Compression) -> None:
        request = build_predict_request(user_id=["a" * MAX_BYTES])
        assert get_rpc_error(stub.Predict, request, compression=compression)[0] == grpc.StatusCode.RESOURCE_EXHAUSTED

    def test_status(self, channel: grpc.Channel) -> None:
        get_status = ModelServiceStub(channel).GetModelStatus
        (status,) = get_status(GetModelStatusRequest(model_spec={"name": "shop"})).model_version_status
        assert (status.version, status.state) == (10, ModelVersionStatus.AVAILABLE)
        assert (
            get_rpc_error(get_status, GetModelStatusRequest(model_spec={"name": "other"}))[0]
            == grpc.StatusCode.NOT_FOUND
        )

    def test_metadata(self, stub: PredictionServiceStub) -> None:
        request = GetModelMetadataRequest(model_spec={"name": "shop"})
        assert get_rpc_error(stub.GetModelMetadata, request)[0] == INVALID
        request.metadata_field.extend(["signature_def", "other"])
        assert get_rpc_error(stub.GetModelMetadata, request)[0] == INVALID
        request.metadata_field.pop()
        response, signatures = stub.GetModelMetadata(request), SignatureDefMap()
        assert response.model_spec.version.value == 10
        assert response.metadata["signature_def"].Unpack(signatures)
        assert set(signatures.signature_def["rank"].inputs) == {"user_id", "item_ids"}

    def test_an_input_may_be_in_a_typed_field_or_in_tensor_content(self, stub: PredictionServiceStub) -> None:
        for values in ({"int64_val": [5, -6]}, {"tensor_content": np.array([5, -6], "<i8").tobytes()}):
            tensor = {"dtype": "DT_INT64", "tensor_shape": {"dim": [{"size": 2}]}, **values}
            request = PredictRequest(model_spec={"name": "shop", "signature_name": "int64"}, inputs={"x": tensor})
            assert stub.Predict(request).outputs["y"].int64_val == [5, -6]

    def test_an_omitted_input_takes_the_signatures_default(self, stub: PredictionServiceStub) -> None:
        assert stub.Predict(build_predict_request("scale", x=4.0)).outputs["y"].float_val == [8.0]
        assert stub.Predict(build_predict_request("scale", x=4.0, by=3.0)).outputs["y"].float_val == [12.0]

    def test_the_client_deadline_cancels_the_call(self, stub: PredictionServiceStub, tmp_path: Path) -> None:
        try:
            code, _ = get_rpc_error(stub.Predict, build_predict_request("block", directory=str(tmp_path)), timeout=0.05)
        finally:
            (tmp_path / "released").touch()
        assert code == grpc.StatusCode.DEADLINE_EXCEEDED
        assert stub.Predict(build_predict_request(user_id=["ann"])).outputs["source"].string_val == [b"model"]

    def test_unsupported_methods_return_unimplemented(self, stub: PredictionServiceStub) -> None:
        assert get_rpc_error(stub.Classify, ClassificationRequest())[0] == grpc.StatusCode.UNIMPLEMENTED
        assert get_rpc_error(stub.Regress, RegressionRequest())[0] == grpc.StatusCode.UNIMPLEMENTED
        assert get_rpc_error(stub.MultiInference, MultiInferenceRequest())[0] == grpc.StatusCode.UNIMPLEMENTED

    def test_reloads_are_rejected_by_default(self, channel: grpc.Channel, stub: PredictionServiceStub) -> None:
        reload = ModelServiceStub(channel).HandleReloadConfigRequest
        code, message = get_rpc_error(reload, ReloadConfigRequest(config=build_model_config()))
        assert code == grpc.StatusCode.PERMISSION_DENIED
        assert "--allow_reload_config_requests" in message
        assert stub.Predict(build_predict_request(user_id=["ann"])).model_spec.version.value == 10
