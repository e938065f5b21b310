"""The gRPC services, `PredictionService` and `ModelService`."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass

import grpc
import numpy as np
from tensorflow_serving.apis import model_service_pb2_grpc, prediction_service_pb2_grpc
from tensorflow_serving.apis.get_model_metadata_pb2 import (
    GetModelMetadataRequest,
    GetModelMetadataResponse,
    SignatureDefMap,
)
from tensorflow_serving.apis.get_model_status_pb2 import GetModelStatusRequest, GetModelStatusResponse
from tensorflow_serving.apis.model_management_pb2 import ReloadConfigRequest, ReloadConfigResponse
from tensorflow_serving.apis.model_pb2 import ModelSpec
from tensorflow_serving.apis.predict_pb2 import PredictRequest, PredictResponse

from serving.saved_model.servable import DEFAULT_SIGNATURE, RequestError, filter_outputs
from serving.server.executor import RequestExecutor, count_bytes
from serving.server.limits import RequestLimits
from serving.server.metrics import Metrics
from serving.server.models.model_manager import ModelManager, VersionSelector
from serving.server.models.version_manager import LoadedVersion
from serving.server.rpc.proto_codec import validate_input_size, write_tensor

_MAX_ERROR_BYTES = 1024  # Errors are sent in headers, and clients drop large headers.


@dataclass(frozen=True)
class GrpcApi(prediction_service_pb2_grpc.PredictionServiceServicer, model_service_pb2_grpc.ModelServiceServicer):
    """The servicer of both services. TensorFlow Serving's stubs dictate the capitalized method names."""

    models: ModelManager
    limits: RequestLimits
    executor: RequestExecutor
    metrics: Metrics
    allow_reloads: bool
    default_timeout_ms: int

    def create_server(self) -> grpc.aio.Server:
        # With SO_REUSEPORT, gRPC's default, two servers on one port would each get some of the requests.
        options = [("grpc.so_reuseport", 0), ("grpc.max_receive_message_length", self.limits.request_bytes)]
        server = grpc.aio.server(options=options)
        prediction_service_pb2_grpc.add_PredictionServiceServicer_to_server(self, server)
        model_service_pb2_grpc.add_ModelServiceServicer_to_server(self, server)
        return server

    async def Predict(self, request: PredictRequest, context: grpc.aio.ServicerContext) -> PredictResponse:
        async with _abort_on_request_error(context):
            with self.metrics.measure_request(request.model_spec.name, "GRPC"):
                return await self._predict_with_timeout(request, context.time_remaining())

    async def GetModelStatus(
        self, request: GetModelStatusRequest, context: grpc.aio.ServicerContext
    ) -> GetModelStatusResponse:
        async with _abort_on_request_error(context):
            return self.models.get_status(_parse_selector(request.model_spec))

    async def GetModelMetadata(
        self, request: GetModelMetadataRequest, context: grpc.aio.ServicerContext
    ) -> GetModelMetadataResponse:
        async with _abort_on_request_error(context):
            if set(request.metadata_field) != {"signature_def"}:
                raise RequestError(f"metadata_field must be ['signature_def']; got {list(request.metadata_field)}")
            with self.models.use_version(_parse_selector(request.model_spec)) as version:
                response = GetModelMetadataResponse()
                _set_model_spec(version, response.model_spec)
                response.metadata["signature_def"].Pack(SignatureDefMap(signature_def=version.servable.signatures))
                return response

    async def HandleReloadConfigRequest(
        self, request: ReloadConfigRequest, context: grpc.aio.ServicerContext
    ) -> ReloadConfigResponse:
        async with _abort_on_request_error(context):
            # Callers are not authenticated, and a graph that one of them loads can read and write this user's files.
            if not self.allow_reloads:
                raise RequestError(
                    "Config reloads over gRPC are disabled. Start the server with --allow_reload_config_requests, "
                    "or let it poll a file with --model_config_file_poll_wait_seconds.",
                    grpc.StatusCode.PERMISSION_DENIED,
                )
            # Shielded, so that the caller's deadline cannot leave the config partially applied.
            await asyncio.shield(self.models.apply_config(request.config))
            return ReloadConfigResponse(status={})

    async def _abort_unimplemented(self, request: object, context: grpc.aio.ServicerContext) -> None:
        await context.abort(grpc.StatusCode.UNIMPLEMENTED, "This method is not implemented; use Predict")

    # The inherited methods raise, which would reach the client as UNKNOWN.
    Classify = Regress = MultiInference = _abort_unimplemented

    async def _predict_with_timeout(self, request: PredictRequest, timeout_seconds: float | None) -> PredictResponse:
        """Run a prediction. `timeout_seconds` is None if the caller has set no deadline."""
        if timeout_seconds is None:
            timeout_seconds = self.default_timeout_ms / 1000
        try:
            return await self._run_prediction(request, self.executor.copy_with_timeout(timeout_seconds))
        except TimeoutError as error:
            raise RequestError(
                f"No response within {timeout_seconds * 1000:.0f} ms. Send fewer rows, or set a later deadline. "
                "--grpc_default_timeout_in_ms applies to a call without one.",
                grpc.StatusCode.DEADLINE_EXCEEDED,
            ) from error

    async def _run_prediction(self, request: PredictRequest, executor: RequestExecutor) -> PredictResponse:
        signature_name = request.model_spec.signature_name or DEFAULT_SIGNATURE
        with self.models.use_version(_parse_selector(request.model_spec)) as version:
            size = max(validate_input_size(request.inputs, self.limits), request.ByteSize())
            inputs = await executor.run_codec(size, version.servable.decode_request, request)
            outputs = filter_outputs(request, await executor.predict(version, signature_name, inputs))
        return await executor.run_codec(count_bytes(outputs), _build_predict_response, version, signature_name, outputs)


def _parse_selector(spec: ModelSpec) -> VersionSelector:
    version = spec.version.value if spec.HasField("version") else None
    return VersionSelector(spec.name, version, spec.version_label if spec.HasField("version_label") else None)


def _set_model_spec(version: LoadedVersion, spec: ModelSpec) -> None:
    spec.name = version.model_name
    spec.version.value = version.number


def _build_predict_response(
    version: LoadedVersion, signature_name: str, outputs: Mapping[str, np.ndarray]
) -> PredictResponse:
    response = PredictResponse()
    _set_model_spec(version, response.model_spec)
    response.model_spec.signature_name = signature_name
    for name, array in outputs.items():
        write_tensor(array, response.outputs[name])
    return response


@asynccontextmanager
async def _abort_on_request_error(context: grpc.aio.ServicerContext) -> AsyncIterator[None]:
    try:
        yield
    except RequestError as error:
        message = str(error).encode()
        if len(message) > _MAX_ERROR_BYTES:
            message = message[:_MAX_ERROR_BYTES] + b"...TRUNCATED"
        await context.abort(error.code, message.decode(errors="ignore"))
