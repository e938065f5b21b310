"""Size validation of input `TensorProto`s, and encoding of output ones."""

import math
from collections.abc import Mapping

import numpy as np
import tensorflow as tf
from tensorflow.core.framework.tensor_pb2 import TensorProto

from serving.saved_model.servable import RequestError
from serving.server.limits import RequestLimits

_TYPED_FIELDS = {
    tf.float32: "float_val",
    tf.float64: "double_val",
    tf.string: "string_val",
    tf.bool: "bool_val",
    tf.int64: "int64_val",
    tf.uint32: "uint32_val",
    tf.uint64: "uint64_val",
    **dict.fromkeys((tf.int8, tf.int16, tf.int32, tf.uint8, tf.uint16), "int_val"),
    **dict.fromkeys((tf.float16, tf.bfloat16), "half_val"),
}


def validate_input_size(inputs: Mapping[str, TensorProto], limits: RequestLimits) -> int:
    """Check `inputs` against `limits`, and return a lower bound on their decoded size in bytes.

    Decoding repeats a tensor's last value to fill its shape, so a small message can expand to a large array.
    """
    expanded_bytes = 0
    for name, tensor in inputs.items():
        shape = [dim.size for dim in tensor.tensor_shape.dim]
        if min(shape, default=0) < 0:
            raise RequestError(f"Input '{name}' has a negative dimension: {shape}")
        limits.check_shape(name, shape)
        size = math.prod(shape)
        expanded_bytes += size  # Each value takes at least one byte.
        if strings := tensor.string_val:
            expanded_bytes += max(size - len(strings), 0) * len(strings[-1])
    if expanded_bytes > limits.request_bytes:
        raise limits.create_size_error()
    return expanded_bytes


def write_tensor(array: np.ndarray, tensor: TensorProto) -> None:
    """Fill the typed field, which TF Serving's clients read; `tf.make_tensor_proto` would fill `tensor_content`."""
    dtype = tf.as_dtype(array.dtype)
    if dtype not in _TYPED_FIELDS:
        tensor.CopyFrom(tf.make_tensor_proto(array))
        return
    field = _TYPED_FIELDS[dtype]
    tensor.dtype = dtype.as_datatype_enum
    for size in array.shape:
        tensor.tensor_shape.dim.add(size=size)
    values = array.view(np.uint16) if field == "half_val" else array  # That field holds bit patterns.
    getattr(tensor, field).extend(values.ravel().tolist())
