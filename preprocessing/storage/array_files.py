"""Versioned `.npz` files of named arrays."""

import io
import zipfile
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from configs.errors import UserError

ARRAYS_VERSION = 2


def to_npz(arrays: Mapping[str, Any]) -> bytes:
    """Serialize `arrays` together with the format version."""
    buffer = io.BytesIO()
    np.savez(buffer, format_version=ARRAYS_VERSION, **arrays)
    return buffer.getvalue()


def read_arrays(path: str) -> dict[str, np.ndarray]:
    """Read the arrays that `to_npz` serialized.

    Raises:
        UserError: If the file is missing, corrupt, or has a newer format version.
    """
    try:
        arrays = dict(np.load(io.BytesIO(tf.io.read_file(path).numpy())))
    except tf.errors.NotFoundError, zipfile.BadZipFile, ValueError, EOFError:
        raise UserError(f"{path} is missing or corrupt. Run once without train.warm_start and export.gate.") from None
    version = arrays.pop("format_version")
    if version > ARRAYS_VERSION:
        raise UserError(f"{path} has format version {version}, from a later release. Upgrade Hearsay to open it.")
    return arrays
