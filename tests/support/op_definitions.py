"""Records the definitions of the allowed ops in the TensorFlow release that TF Serving is built from.

After changing `ALLOWED_OPS`, run this from the repository root:

    uv run --no-project --python 3.11 --with 'tensorflow==2.21.*' python -m tests.support.op_definitions
"""

import sys
from pathlib import Path

import tensorflow as tf
from google.protobuf import text_format
from tensorflow.python.framework import op_def_registry

from serving.saved_model.op_allowlist import ALLOWED_OPS

SERVING_VERSION = "2.21"
RECORDED_PATH = Path(__file__).parents[1] / "released" / f"tensorflow-{SERVING_VERSION}-ops.txt"


def format_op_definition(op_name: str) -> str:
    """Return the installed TensorFlow's `OpDef` as a one-line text proto: arguments, attributes and their defaults."""
    definition = op_def_registry.get(op_name)
    if definition is None:
        raise ValueError(f"ALLOWED_OPS contains {op_name!r}, which TensorFlow {tf.__version__} does not define.")
    return text_format.MessageToString(definition, as_one_line=True, use_short_repeated_primitives=True)


def record_op_definitions() -> None:
    if not tf.__version__.startswith(f"{SERVING_VERSION}."):
        sys.exit(f"Recording requires TensorFlow {SERVING_VERSION}; got {tf.__version__}.")
    RECORDED_PATH.write_text("".join(f"{format_op_definition(op_name)}\n" for op_name in sorted(ALLOWED_OPS)))


if __name__ == "__main__":
    record_op_definitions()
