"""Predict requests and responses in TensorFlow Serving's JSON, in row form and in columnar form."""

import base64
import json
import math
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import orjson
import tensorflow as tf
from grpc import StatusCode

from serving.saved_model.servable import DEFAULT_SIGNATURE, RequestError, Servable
from serving.server.limits import RequestLimits

_INTEGER_DTYPES = ("int8", "int16", "int32", "int64", "uint8", "uint32", "uint64")
_STRING = np.dtype(object)
# The dtypes that JSON can represent, and the Python types accepted for each.
_JSON_TYPES: dict[np.dtype, set[type]] = {
    **{np.dtype(name): {int} for name in _INTEGER_DTYPES},
    np.dtype("float32"): {int, float},
    np.dtype("float64"): {int, float},
    np.dtype("bool"): {bool},
    _STRING: {str, dict},
}

# orjson is used only for encoding: its parser rejects NaN and trailing text, which TF Serving accepts.
_DECODER = json.JSONDecoder()


@dataclass(frozen=True)
class JsonRequest:
    """A parsed body. `values` is the value of `instances` (row form) or of `inputs` (columnar form)."""

    signature_name: str
    is_row_form: bool
    values: Any


def parse_request(body: bytes) -> JsonRequest:
    """Parse the body of a predict request, or raise `RequestError`."""
    try:
        document, _ = _DECODER.raw_decode(body.decode().lstrip())  # TF Serving ignores any text after the object.
    except (ValueError, RecursionError) as error:
        raise RequestError(f"JSON Parse error: {error}") from error
    if not isinstance(document, dict):
        raise RequestError("The JSON body is not of expected type: object")
    signature_name = document.get("signature_name", "")
    if not isinstance(signature_name, str):
        raise RequestError("'signature_name' is not of expected type: string")
    is_row_form = "instances" in document
    if is_row_form == ("inputs" in document):
        raise RequestError("The body must contain exactly one of 'instances' and 'inputs'")
    values = document["instances" if is_row_form else "inputs"]
    if is_row_form and not (isinstance(values, list) and values):
        raise RequestError("'instances' is not of expected type: non-empty list")
    return JsonRequest(signature_name or DEFAULT_SIGNATURE, is_row_form, values)


def decode_inputs(request: JsonRequest, servable: Servable, limits: RequestLimits) -> dict[str, np.ndarray]:
    """Return the request's tensors, with dtypes from the signature and shapes from the JSON."""
    if request.signature_name not in servable.signatures:
        raise RequestError(f'Serving signature name: "{request.signature_name}" not found in signature def')
    expected = servable.get_input_specs(request.signature_name)
    names = set(expected)
    if request.is_row_form:
        limits.check_shape("instances", [len(request.values)])
        columns = _transpose_rows(request.values, names)
    else:
        columns = _select_columns(request.values, names)
    arrays = {}
    for name, column in columns.items():
        limits.check_shape(name, _infer_shape(column))
        dtype = expected[name].dtype
        if dtype not in _JSON_TYPES:
            code = StatusCode.INVALID_ARGUMENT if request.is_row_form else StatusCode.UNIMPLEMENTED
            raise RequestError(f"Input '{name}' is {dtype.name}, which JSON cannot carry; use gRPC", code)
        arrays[name] = _decode_tensor(name, column, dtype)
    return arrays


def encode_response(outputs: Mapping[str, np.ndarray], is_row_form: bool) -> bytes:
    """Encode `outputs` under `predictions` (row form) or `outputs` (columnar form)."""
    first_dimensions = {array.shape[:1] for array in outputs.values()}
    if is_row_form and (len(first_dimensions) > 1 or () in first_dimensions):
        raise RequestError("The outputs do not share a first dimension, so they have no row form; send 'inputs'")
    columns = {name: _to_serializable(name, array) for name, array in outputs.items()}
    response = _dump_json(columns, is_row_form)
    if b"null" not in response:  # orjson writes null for NaN and infinity, so this is a fast finiteness check.
        return response
    float_columns = {name: _encode_non_finite(array) for name, array in outputs.items() if array.dtype.kind == "f"}
    return _dump_json(columns | float_columns, is_row_form)


def _dump_json(columns: Mapping[str, Any], is_row_form: bool) -> bytes:
    if len(columns) == 1:
        (response,) = columns.values()
    elif is_row_form:
        response = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    else:
        response = columns
    try:
        document = {"predictions" if is_row_form else "outputs": response}
        return orjson.dumps(document, default=bytes.decode, option=orjson.OPT_SERIALIZE_NUMPY)
    except orjson.JSONEncodeError as error:
        raise RequestError("A string output is not UTF-8; use gRPC, or end the output's name in '_bytes'") from error


def _is_base64(value: Any) -> bool:
    return isinstance(value, dict) and len(value) == 1 and isinstance(value.get("b64"), str)


def _has_named_inputs(value: Any) -> bool:
    return isinstance(value, dict) and not _is_base64(value)


def _transpose_rows(rows: list[Any], names: set[str]) -> dict[str, Any]:
    if len(names) == 1 and not _has_named_inputs(rows[0]):
        return dict.fromkeys(names, rows)
    for index, row in enumerate(rows):
        if not isinstance(row, dict) or row.keys() != names:
            raise RequestError(
                f"instances[{index}] must have exactly the keys {sorted(names)}; got {reprlib.repr(row)}"
            )
    return {name: [row[name] for row in rows] for name in names}


def _select_columns(inputs: Any, names: set[str]) -> dict[str, Any]:
    if len(names) == 1 and not _has_named_inputs(inputs):
        return dict.fromkeys(names, inputs)
    if not isinstance(inputs, dict):
        raise RequestError(f"'inputs' is not of expected type: object with the keys {sorted(names)}")
    if missing := names.difference(inputs):
        raise RequestError(f"Missing named inputs in 'inputs': {sorted(missing)}")
    return {name: inputs[name] for name in names}


def _infer_shape(nested: Any) -> list[int]:
    """Return the shape of `nested` from its first elements alone, assuming that it is not ragged."""
    lengths = []
    while isinstance(nested, list) and nested:
        lengths.append(len(nested))
        nested = nested[0]
    return lengths


def _decode_tensor(name: str, nested: Any, dtype: np.dtype) -> np.ndarray:
    # An object array infers the shape without coercing values; ragged lists remain as its elements.
    shaped = np.array(nested, dtype=object)
    values = shaped.ravel().tolist()
    types = set(map(type, values))
    if list in types:
        raise RequestError(f"The lists in input '{name}' differ in length or depth; pad them to one shape")
    try:
        if not types <= _JSON_TYPES[dtype]:
            invalid_value = next(value for value in values if type(value) not in _JSON_TYPES[dtype])
            raise ValueError(f"got {reprlib.repr(invalid_value)}")
        if dtype == _STRING:
            strings = list(map(_decode_string if dict in types else str.encode, values))
            return np.array(strings, dtype).reshape(shaped.shape)
        with np.errstate(over="ignore"):  # A number beyond float32 becomes infinite.
            return np.array(values, dtype).reshape(shaped.shape)
    except (ValueError, OverflowError) as error:
        type_name = tf.as_dtype(dtype).name
        raise RequestError(f"A value of input '{name}' is not of expected type: {type_name} ({error})") from error


def _decode_string(value: Any) -> bytes:
    if isinstance(value, str):
        return value.encode()
    if not _is_base64(value):
        raise ValueError(f"got {reprlib.repr(value)}")
    return base64.b64decode(value["b64"], validate=True)


def _to_serializable(name: str, array: np.ndarray) -> Any:
    """Convert `array` to a value that orjson can serialize."""
    if array.dtype not in _JSON_TYPES:
        raise RequestError(f"Output '{name}' is {array.dtype.name}, which JSON cannot carry; use gRPC")
    if array.dtype == _STRING and name.endswith("_bytes"):
        return _reshape_list([{"b64": base64.b64encode(value)} for value in array.flat], array.shape)
    # Floats stay in NumPy's types, so that a float32 0.1 is written as 0.1 and not as 0.10000000149011612.
    return array[()] if array.dtype.kind == "f" else array.tolist()


def _encode_non_finite(array: np.ndarray) -> Any:
    """Return nested lists of floats, with TF Serving's unquoted tokens for NaN and infinity."""
    tokens = [value if math.isfinite(value) else orjson.Fragment(json.dumps(float(value))) for value in array.flat]
    return _reshape_list(tokens, array.shape)


def _reshape_list(values: list[Any], shape: tuple[int, ...]) -> Any:
    return np.array(values, dtype=object).reshape(shape).tolist()
