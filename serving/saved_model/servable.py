"""One version of a SavedModel, loaded and run as a graph in a session, as in TensorFlow Serving."""

import enum
import math
import os
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from grpc import StatusCode
from tensorflow.core.framework.tensor_pb2 import TensorProto
from tensorflow.core.protobuf.config_pb2 import RunOptions
from tensorflow.core.protobuf.meta_graph_pb2 import SignatureDef
from tensorflow_serving.apis.predict_pb2 import PredictRequest
from tensorflow_serving.apis.prediction_log_pb2 import PredictionLog

from serving.saved_model.checksums import find_corrupt_files
from serving.saved_model.session_runner import SessionRunner
from serving.saved_model.versions import read_metadata

WARMUP_FILE = "assets.extra/tf_serving_warmup_requests"
MAX_WARMUP_RECORDS = 1000
DEFAULT_SIGNATURE = tf.saved_model.DEFAULT_SERVING_SIGNATURE_DEF_KEY

_STATUS_CODES = {code.value[0]: code for code in StatusCode}
_ON_CALLING_THREAD = RunOptions(inter_op_thread_pool=-1)
_MAX_TIMEOUT_MS = 2**31 - 1
_INTER_OP_THREAD_COUNT = 4 + (os.process_cpu_count() or 1)


class LoadError(Exception):
    """A version directory that is incomplete or corrupt, has an unsupported `format_version` or fails its warm-up."""


class RequestError(Exception):
    """A failed request, with the status code that TensorFlow Serving would return."""

    def __init__(self, message: str, code: StatusCode = StatusCode.INVALID_ARGUMENT) -> None:
        super().__init__(message)
        self.code = code


class ThreadPool(enum.IntEnum):
    """TensorFlow's inter-op thread pools for runs with a timeout. The value is the index in the session's config."""

    SMALL_REQUESTS = 0
    LARGE_REQUESTS = 1


class InputSpec(NamedTuple):
    """The dtype and shape of a signature's input, which are faster to read here than from its protobuf."""

    dtype: np.dtype
    shape: list[int] | None
    """-1 marks a dynamic dimension. None if the rank is unknown."""

    def validate_value(self, name: str, value: np.ndarray) -> np.ndarray:
        """Return `value` as an array of `dtype`, or raise `RequestError` if its type or shape is wrong."""
        try:
            array = np.asarray(value, self.dtype)
        except (ValueError, TypeError, OverflowError) as error:
            raise RequestError(f"Input '{name}' is not of expected type: {tf.as_dtype(self.dtype).name}") from error
        if self.shape is not None and (
            array.ndim != len(self.shape)
            or any(expected_size not in (-1, size) for expected_size, size in zip(self.shape, array.shape, strict=True))
        ):
            raise RequestError(f"Input '{name}' has shape {array.shape}, but the signature takes {tuple(self.shape)}")
        return array


def build_session_config() -> tf.compat.v1.ConfigProto:
    # With a `global_name`, all sessions in the process share the pool.
    pools = [{"global_name": pool.name, "num_threads": _INTER_OP_THREAD_COUNT} for pool in ThreadPool]
    return tf.compat.v1.ConfigProto(session_inter_op_thread_pool=pools)


class _SignatureFunction:
    """A signature, bound to its tensors in the session's graph."""

    def __init__(self, session: tf.compat.v1.Session, signature: SignatureDef) -> None:
        self.inputs = {
            name: InputSpec(
                np.dtype(tf.as_dtype(info.dtype).as_numpy_dtype),
                None if info.tensor_shape.unknown_rank else [dim.size for dim in info.tensor_shape.dim],
            )
            for name, info in signature.inputs.items()
        }
        fetches = sorted({info.name for info in signature.outputs.values()})
        self._output_indices = {name: fetches.index(info.name) for name, info in sorted(signature.outputs.items())}
        self._runner = SessionRunner(session, fetches)
        self._feeds = {name: self._runner.get_tensor_handle(info.name) for name, info in signature.inputs.items()}

    def __call__(self, inputs: Mapping[str, np.ndarray], options: RunOptions) -> dict[str, np.ndarray]:
        _check_input_names(self.inputs, inputs)
        feeds = {self._feeds[name]: spec.validate_value(name, inputs[name]) for name, spec in self.inputs.items()}
        try:
            values = self._runner.run(feeds, options)
        except tf.errors.OpError as error:
            raise RequestError(error.message, _STATUS_CODES[error.error_code]) from error
        return {
            name: np.asarray(values[index], object if isinstance(values[index], bytes) else None)
            for name, index in self._output_indices.items()
        }


class Servable:
    """A loaded version. Prediction is thread-safe, and raises `RequestError` on failure.

    Args:
        directory: The version directory.
        warm_up: Whether to replay the requests in `WARMUP_FILE`.

    Raises:
        LoadError: The version cannot be loaded, or a warm-up request fails.
    """

    def __init__(self, directory: str, warm_up: bool = True) -> None:
        self._session = tf.compat.v1.Session(graph=tf.Graph(), config=build_session_config())
        try:
            # First, because a newer format may change any other file.
            self.is_hearsay_export = read_metadata(directory) is not None
            self.signatures: dict[str, SignatureDef] = self._load_signatures(directory)
            self._functions = {
                name: _SignatureFunction(self._session, signature)
                for name, signature in self.signatures.items()
                if _is_callable(signature)
            }
            if warm_up:
                self._replay_warmup(os.path.join(directory, WARMUP_FILE))
        except Exception as error:  # The loader reports corrupt files with many unrelated exception types.
            self.close()
            cause = _get_runtime_message(error) if isinstance(error, tf.errors.OpError) else error
            raise LoadError(f"Cannot load {directory}: {cause}") from error

    def get_input_specs(self, signature_name: str) -> Mapping[str, InputSpec]:
        return self._get_function(signature_name).inputs

    def predict(self, signature_name: str, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Run a signature. String inputs may be `str` or `bytes`; string outputs are `bytes` in object arrays."""
        return self._get_function(signature_name)(inputs, _ON_CALLING_THREAD)

    def predict_with_timeout(
        self, signature_name: str, inputs: Mapping[str, np.ndarray], timeout_seconds: float, pool: ThreadPool
    ) -> dict[str, np.ndarray]:
        """Run a signature like `predict`, but cancel the run and raise `TimeoutError` after `timeout_seconds`.

        The graph runs on `pool`, because TensorFlow does not enforce a timeout on the calling thread. Cancellation
        stops a loop at its next iteration; it does not interrupt a kernel.
        """
        if timeout_seconds <= 0:  # A `timeout_in_ms` of 0 disables the timeout.
            raise TimeoutError(f"The deadline passed before signature '{signature_name}' started")
        timeout_ms = math.ceil(min(timeout_seconds * 1000, _MAX_TIMEOUT_MS))
        try:
            return self._get_function(signature_name)(
                inputs, RunOptions(timeout_in_ms=timeout_ms, inter_op_thread_pool=pool)
            )
        except RequestError as error:
            if error.code != StatusCode.DEADLINE_EXCEEDED:
                raise
            raise TimeoutError(f"Signature '{signature_name}' did not finish in {timeout_ms} ms") from error

    def decode_request(self, request: PredictRequest) -> dict[str, np.ndarray]:
        """Validate a `PredictRequest` and return its inputs, including the signature's defaults."""
        signature_name = request.model_spec.signature_name or DEFAULT_SIGNATURE
        expected = self.get_input_specs(signature_name)
        signature = self.signatures[signature_name]
        tensors = {**signature.defaults, **request.inputs}
        _check_input_names(expected, tensors)
        _check_output_filter(signature, list(request.output_filter))
        return {name: _decode_tensor(name, tensor, signature.inputs[name].dtype) for name, tensor in tensors.items()}

    def close(self) -> None:
        """Cancel the session's runs and wait for them. The memory is freed with the last reference to this object."""
        self._session.close()

    def _load_signatures(self, directory: str) -> dict[str, SignatureDef]:
        if not tf.saved_model.contains_saved_model(directory):
            raise LoadError("it contains no saved_model.pb")
        if corrupt_files := find_corrupt_files(directory):
            raise LoadError(f"these files are missing or do not match their checksums: {', '.join(corrupt_files)}")
        # Unlike the C++ loader, this one fails when the graph has variables and their files are missing.
        with self._session.graph.as_default():
            meta_graph = tf.compat.v1.saved_model.load(self._session, [tf.saved_model.SERVING], directory)
        # Copy the signatures, because a submessage keeps its parent message in memory.
        return {
            name: SignatureDef.FromString(signature.SerializeToString())
            for name, signature in meta_graph.signature_def.items()
        }

    def _get_function(self, name: str) -> _SignatureFunction:
        if name not in self._functions:
            raise RequestError(
                f'Serving signature key "{name}" not found among those with dense tensors: {sorted(self._functions)}',
                StatusCode.FAILED_PRECONDITION,
            )
        return self._functions[name]

    def _replay_warmup(self, path: str) -> None:
        if not tf.io.gfile.exists(path):
            return
        records = list(tf.data.TFRecordDataset(path).take(MAX_WARMUP_RECORDS + 1).as_numpy_iterator())
        if len(records) > MAX_WARMUP_RECORDS:
            raise LoadError(f"{WARMUP_FILE} contains more than {MAX_WARMUP_RECORDS} records")
        for record_number, log in enumerate(map(PredictionLog.FromString, records), start=1):
            if not log.HasField("predict_log"):
                raise LoadError(f"warm-up record {record_number} is not a predict_log")
            try:
                request = log.predict_log.request
                self.predict(request.model_spec.signature_name or DEFAULT_SIGNATURE, self.decode_request(request))
            except RequestError as error:
                raise LoadError(f"warm-up request {record_number} failed: {error}") from error


def filter_outputs(request: PredictRequest, outputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Return the outputs in the request's `output_filter`, or all outputs if it is empty."""
    return {name: outputs[name] for name in request.output_filter or outputs}


def _is_callable(signature: SignatureDef) -> bool:
    """Return False for the init op, which names an operation, and for sparse and ragged tensors, which have no name."""
    return all(":" in info.name for info in (*signature.inputs.values(), *signature.outputs.values()))


def _get_runtime_message(error: tf.errors.OpError) -> str:
    """Return the C++ runtime's message, without the Python stack trace that the session adds when it re-raises."""
    while isinstance(error.__context__, tf.errors.OpError):
        error = error.__context__
    return error.message


def _check_input_names(expected: Mapping[str, InputSpec], inputs: Mapping[str, object]) -> None:
    if inputs.keys() == expected.keys():
        return
    is_same_size = len(inputs) == len(expected)
    message = "input tensor alias not found in signature" if is_same_size else "input size does not match signature"
    raise RequestError(f"{message}: got {sorted(inputs)}, expected {sorted(expected)}")


def _check_output_filter(signature: SignatureDef, names: list[str]) -> None:
    if unknown_names := set(names).difference(signature.outputs):
        raise RequestError(
            f"output tensor alias not found in signature: got {sorted(unknown_names)}, "
            f"expected {sorted(signature.outputs)}"
        )
    if len(set(names)) < len(names):
        raise RequestError(f"duplicate output tensor alias: {names}")


def _decode_tensor(name: str, tensor: TensorProto, dtype: int) -> np.ndarray:
    if tensor.dtype != dtype:
        raise RequestError(f"Input '{name}' is not of expected type: {tf.as_dtype(dtype).name}")
    try:
        return tf.make_ndarray(tensor)
    except (ValueError, TypeError, OverflowError) as error:
        raise RequestError(f"The values of input '{name}' do not fit its shape and type: {error}") from error
