"""An export loads in TF Serving only if the server defines its ops as the exporting TensorFlow does."""

from pathlib import Path

import yaml
from google.protobuf import text_format
from tensorflow.core.framework.op_def_pb2 import OpDef
from tensorflow.python.framework import op_def_registry

from serving.saved_model.op_allowlist import ALLOWED_OPS
from tests.support.op_definitions import RECORDED_PATH, SERVING_VERSION


def test_allowed_ops_have_the_definitions_recorded_for_tf_serving() -> None:
    definitions = [text_format.Parse(line, OpDef()) for line in RECORDED_PATH.read_text().splitlines()]
    expected = {definition.name: definition for definition in definitions}
    assert expected.keys() == ALLOWED_OPS, "ALLOWED_OPS changed. Run the command in tests/support/op_definitions.py."
    assert {op_name: op_def_registry.get(op_name) for op_name in ALLOWED_OPS} == expected


def test_the_deployed_image_has_the_recorded_version() -> None:
    compose = yaml.safe_load((Path(__file__).parents[2] / "deploy" / "compose.yaml").read_text())
    assert compose["services"]["serving"]["image"].startswith(f"tensorflow/serving:{SERVING_VERSION}.")
