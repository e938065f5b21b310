"""Small SavedModels, and helpers that call a server over plain HTTP and through TensorFlow Serving's gRPC stubs."""

import json
import subprocess
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Callable
from pathlib import Path
from typing import Any

import grpc
import pytest
import tensorflow as tf
from google.protobuf import text_format
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel
from tensorflow_serving.apis.predict_pb2 import PredictRequest
from tensorflow_serving.apis.prediction_log_pb2 import PredictionLog
from tensorflow_serving.config.model_server_config_pb2 import ModelServerConfig

from serving.saved_model.servable import WARMUP_FILE
from serving.server.launcher import SERVER_COMMAND, RunningServer

MAX_ROWS = 4
MAX_WIDTH = 6000
MAX_BYTES = 20_000
IDENTITY_DTYPES = ("float16", "float32", "float64", "int8", "int32", "int64", "uint64", "bool", "string")
ALL_VERSIONS = "model_version_policy { all {} }"
INVALID = grpc.StatusCode.INVALID_ARGUMENT
IDS = tf.TensorSpec([None], tf.string)
ID_LISTS = tf.TensorSpec([None, None], tf.string)


def trace_signature(function: Callable[..., Any], **specs: tf.TensorSpec) -> Any:
    return tf.function(function, autograph=False).get_concrete_function(**specs)


class ToyModel(tf.Module):
    """Scores an item as `weight` times the bytes in its ID. Its other signatures exercise the codecs."""

    def __init__(self, weight: float) -> None:
        self.weight = tf.Variable(weight)
        self.users = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["ann", "zoë"], [0, 1]), 2)

    def recommend(self, user_id: tf.Tensor) -> dict[str, tf.Tensor]:
        user_indices = self.users.lookup(user_id)
        item_ids = tf.gather([["tea", "jam"], ["茶", "café"], ["milk", ""]], user_indices)
        source = tf.where(user_indices < 2, "model", "popular")
        return {"item_ids": item_ids, "scores": self.score_items(item_ids), "source": source}

    def rank(self, user_id: tf.Tensor, item_ids: tf.Tensor) -> dict[str, tf.Tensor]:
        tf.debugging.assert_equal(tf.size(user_id), tf.shape(item_ids)[0], "one list per user")
        return {"scores": self.score_items(item_ids), "known": item_ids != ""}

    def block_until_released(self, directory: tf.Tensor) -> dict[str, tf.Tensor]:
        """Write the file `entered`, then loop in the graph until the file `released` appears."""
        with tf.control_dependencies([tf.io.write_file(directory + "/entered", "")]):
            released = directory + "/released"
        (found,) = tf.while_loop(lambda found: found == 0, lambda _: [tf.size(tf.io.matching_files(released))], [0])
        return {"weight": self.weight * tf.cast(found, tf.float32)}

    def score_items(self, item_ids: tf.Tensor) -> tf.Tensor:
        return self.weight * tf.cast(tf.strings.length(item_ids), tf.float32)

    def save(self, directory: Path) -> None:
        def trace_identity(dtype: tf.DType, output: str = "y") -> Any:
            return trace_signature(lambda x: {output: x}, x=tf.TensorSpec(None, dtype))

        def scale(x: tf.Tensor, by: float = 2.0) -> dict[str, tf.Tensor]:
            return {"y": x * by}

        scalar = tf.TensorSpec([], tf.float32)
        signatures = {
            "serving_default": trace_signature(self.recommend, user_id=IDS),
            "rank": trace_signature(self.rank, user_id=IDS, item_ids=ID_LISTS),
            "count": trace_signature(lambda x: {"y": tf.size(x)}, x=IDS),
            "read": trace_signature(lambda path: {"y": tf.io.read_file(path)}, path=tf.TensorSpec([], tf.string)),
            "block": trace_signature(self.block_until_released, directory=tf.TensorSpec([], tf.string)),
            "binary": trace_identity(tf.string, "y_bytes"),
            "to_half": trace_signature(lambda x: {"y": tf.cast(x, tf.float16)}, x=scalar),
            "uneven": trace_signature(lambda x: {"once": x, "twice": tf.tile(x, [2])}, x=IDS),
            "none": trace_signature(lambda x: {"y": x[:0]}, x=IDS),
            "scale": trace_signature(scale, x=scalar, by=scalar),
            **{name: trace_identity(tf.as_dtype(name)) for name in IDENTITY_DTYPES},
        }
        tf.saved_model.save(self, str(directory), signatures)
        saved = SavedModel.FromString((directory / "saved_model.pb").read_bytes())
        saved.meta_graphs[0].signature_def["scale"].defaults["by"].CopyFrom(tf.make_tensor_proto(2.0))
        (directory / "saved_model.pb").write_bytes(saved.SerializeToString())


class FakeRecommender(tf.Module):
    """Has an export's signatures, vocabulary file and variables. It recommends tea, jam and 茶 to every user."""

    def __init__(self, vocabulary: Path) -> None:
        index = tf.lookup.TextFileIndex
        lines = tf.lookup.TextFileInitializer(str(vocabulary), tf.string, index.WHOLE_LINE, tf.int64, index.LINE_NUMBER)
        self.users = tf.lookup.StaticHashTable(lines, -1)
        self.scores = tf.Variable(tf.range(3.0, -1000.0, -1.0))  # Long, so that it fills most of the variables file.

    @classmethod
    def save(cls, directory: Path) -> None:
        with tempfile.TemporaryDirectory() as temporary_directory:
            Path(temporary_directory, "users.txt").write_text("ann\nbob\ncat\ndan\n")
            model = cls(Path(temporary_directory, "users.txt"))
            lists = dict.fromkeys(("recent_items", "follows", "exclude", "categories"), ID_LISTS)
            signatures = {
                "serving_default": trace_signature(model.top_items, user_id=IDS),
                "recommend": trace_signature(model.recommend, user_id=IDS, k=tf.TensorSpec([None], tf.int32), **lists),
                "rank": trace_signature(model.rank, user_id=IDS, item_ids=ID_LISTS),
                "similar_items": trace_signature(model.similar_items, item_id=IDS),
                "explain": trace_signature(model.explain, user_id=IDS, item_id=IDS),
            }
            tf.saved_model.save(model, str(directory), signatures)

    def top_items(self, user_id: tf.Tensor) -> dict[str, tf.Tensor]:
        source = tf.where(self.users.lookup(user_id) >= 0, "model", "popular")
        return self._get_first_items(tf.fill(tf.shape(user_id), 3)) | {"source": source}

    def recommend(self, user_id: tf.Tensor, k: tf.Tensor, **lists: tf.Tensor) -> dict[str, tf.Tensor]:
        """Return the first `k` items, with the received list inputs serialized in `source`."""
        tf.debugging.assert_less_equal(k, 4, "k is over max_k")
        joined = [name + "=" + tf.strings.reduce_join(lists[name], 1, separator=",") for name in sorted(lists)]
        return self._get_first_items(k) | {"source": tf.strings.join([user_id, *joined], " ")}

    def rank(self, user_id: tf.Tensor, item_ids: tf.Tensor) -> dict[str, tf.Tensor]:
        return {"scores": tf.cast(tf.strings.length(item_ids), tf.float32), "known": item_ids == "tea"}

    def similar_items(self, item_id: tf.Tensor) -> dict[str, tf.Tensor]:
        return self._get_first_items(tf.where(item_id == "milk", 2, 0))

    def explain(self, user_id: tf.Tensor, item_id: tf.Tensor) -> dict[str, tf.Tensor]:
        rows = [tf.size(user_id), 1]
        kinds = tf.tile([["friend", "item", ""]], rows)
        weights = tf.tile([[0.75, 0.25, 0.0]], rows)
        return {"kinds": kinds, "subjects": tf.stack([user_id, item_id, tf.zeros_like(item_id)], 1), "weights": weights}

    def _get_first_items(self, k: tf.Tensor) -> dict[str, tf.Tensor]:
        mask = tf.sequence_mask(k, 4)
        return {
            "item_ids": tf.where(mask, ["tea", "jam", "茶", ""], ""),
            "scores": tf.where(mask, self.scores[:4], 0),
        }


def build_model_entry(name: str, base_path: object, extra_fields: str = "") -> str:
    return f'config {{ name: "{name}" base_path: "{base_path}" model_platform: "tensorflow" {extra_fields} }}'


def build_config_text(*entries: str) -> str:
    return f"model_config_list {{ {' '.join(entries)} }}"


def build_model_config(*entries: str) -> ModelServerConfig:
    return text_format.Parse(build_config_text(*entries), ModelServerConfig())


def build_label(name: str, version: int) -> str:
    return f'version_labels {{ key: "{name}" value: {version} }}'


def build_url(server: RunningServer, path: str) -> str:
    return server.rest_url.replace("/v1/models/shop", path)


def build_predict_request(signature: str = "", name: str = "shop", **inputs: Any) -> PredictRequest:
    tensors = {key: tf.make_tensor_proto(value) for key, value in inputs.items()}
    return PredictRequest(model_spec={"name": name, "signature_name": signature}, inputs=tensors)


def write_warmup(directory: Path, logs: list[PredictionLog]) -> None:
    (directory / WARMUP_FILE).parent.mkdir(exist_ok=True)
    with tf.io.TFRecordWriter(str(directory / WARMUP_FILE)) as writer:
        for log in logs:
            writer.write(log.SerializeToString())


def build_warmup_log(**inputs: Any) -> PredictionLog:
    return PredictionLog(predict_log={"request": build_predict_request(name="any", **inputs)})


def send_http_request(url: str, body: Any = None, headers: dict[str, str] | None = None) -> tuple[int, Any]:
    """Send a GET, or a POST of `body`. Return the status and the response body, parsed if it is JSON."""
    data = body if body is None or isinstance(body, bytes) else json.dumps(body, ensure_ascii=False).encode()
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        response = opener.open(urllib.request.Request(url, data, headers or {}), timeout=60)
    except urllib.error.HTTPError as error:
        response = error
    with response:
        is_json = response.headers.get_content_type() == "application/json"
        return response.status, json.load(response) if is_json else response.read()


def predict(server: RunningServer, signature: str = "", **body: Any) -> tuple[int, Any]:
    return send_http_request(f"{server.rest_url}:predict", {"signature_name": signature, **body})


def get_rpc_error(call: Callable[..., Any], request: Any, **options: Any) -> tuple[grpc.StatusCode, str]:
    with pytest.raises(grpc.RpcError) as error_info:
        call(request, **options)
    return error_info.value.code(), error_info.value.details()


def wait_until_equal(get_value: Callable[[], object], expected: object) -> None:
    for _ in range(1200):
        if get_value() == expected:
            return
        time.sleep(0.05)
    assert get_value() == expected


def wait_for_states(server: RunningServer, expected: dict[str, str]) -> None:
    wait_until_equal(
        lambda: {row["version"]: row["state"] for row in send_http_request(server.rest_url)[1]["model_version_status"]},
        expected,
    )


def run_server_command(*flags: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run([*SERVER_COMMAND, *flags], capture_output=True, text=True, timeout=120)
