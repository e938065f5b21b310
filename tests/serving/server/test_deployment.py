"""The files in `deploy/`, as far as they can be checked without Docker, Kubernetes or the real server."""

import re
import shutil
import subprocess
from pathlib import Path
from urllib.parse import urlsplit

import yaml
from google.protobuf import text_format
from google.protobuf.wrappers_pb2 import Int64Value
from tensorflow_serving.config.model_server_config_pb2 import ModelServerConfig

from serving.server.launcher import launch_server
from tests.serving.server.helpers import (
    build_config_text,
    build_model_entry,
    build_url,
    predict,
    send_http_request,
    wait_for_states,
    wait_until_equal,
)

DEPLOY = Path(__file__).parents[3] / "deploy"
COMPOSE = yaml.safe_load((DEPLOY / "compose.yaml").read_text())["services"]["serving"]
DEPLOYMENT, SERVICE = yaml.safe_load_all((DEPLOY / "kubernetes.yaml").read_text())
POD = DEPLOYMENT["spec"]["template"]
(CONTAINER,) = POD["spec"]["containers"]
FLAGS = dict(flag.split("=") for flag in COMPOSE["command"])
(MODEL,) = text_format.Parse((DEPLOY / "models.config").read_text(), ModelServerConfig()).model_config_list.config


def test_compose_and_kubernetes_run_the_same_command_and_image() -> None:
    assert COMPOSE["entrypoint"] + COMPOSE["command"] == CONTAINER["command"] + CONTAINER["args"]
    assert COMPOSE["image"] == CONTAINER["image"]
    name, tag = COMPOSE["image"].split(":")
    assert name == "tensorflow/serving"
    assert tuple(map(int, tag.split("."))) >= (2, 21)


def test_ports_agree_and_compose_publishes_on_loopback() -> None:
    ports = {"grpc": int(FLAGS["--port"]), "rest": int(FLAGS["--rest_api_port"])}
    assert COMPOSE["ports"] == [f"127.0.0.1:{port}:{port}" for port in ports.values()]
    assert {port["name"]: port["containerPort"] for port in CONTAINER["ports"]} == ports
    assert {port["targetPort"]: port["port"] for port in SERVICE["spec"]["ports"]} == ports
    assert POD["metadata"]["annotations"]["prometheus.io/port"] == FLAGS["--rest_api_port"]
    assert SERVICE["spec"]["selector"] == DEPLOYMENT["spec"]["selector"]["matchLabels"] == POD["metadata"]["labels"]


def test_every_path_is_mounted() -> None:
    assert [volume["target"] for volume in COMPOSE["volumes"]] == [MODEL.base_path, "/config"]
    mounts = {mount["name"]: mount["mountPath"] for mount in CONTAINER["volumeMounts"]}
    assert mounts == {"export": MODEL.base_path, "config": "/config"}
    (config_map,) = yaml.safe_load((DEPLOY / "kustomization.yaml").read_text())["configMapGenerator"]
    volumes = {volume["name"]: volume for volume in POD["spec"]["volumes"]}
    assert volumes.keys() == mounts.keys()
    assert volumes["config"]["configMap"]["name"] == config_map["name"]
    named = {value for flag, value in FLAGS.items() if flag.endswith("_file")}
    assert named == {f"/config/{name}" for name in config_map["files"]}
    assert set(config_map["files"]) == {path.name for path in DEPLOY.glob("*.config")}


def test_the_batching_config_sets_only_sizes() -> None:
    """`tensorflow-serving-api` lacks `BatchingParameters`, so each line is parsed as the wrapper that its field is."""
    lines = [line for line in (DEPLOY / "batching.config").read_text().splitlines() if not line.startswith("#")]
    fields = dict(re.fullmatch(r"(\w+) \{(.*)\}", line).groups() for line in lines)
    assert fields.keys() == {"max_batch_size", "batch_timeout_micros", "max_enqueued_batches", "num_batch_threads"}
    assert all(text_format.Parse(text, Int64Value()).value > 0 for text in fields.values())


def test_the_embedded_server_runs_from_the_same_files(fake_export: Path, tmp_path: Path) -> None:
    config = shutil.copytree(DEPLOY, tmp_path / "config") / "models.config"
    config.write_text(config.read_text().replace(MODEL.base_path, str(fake_export)))
    changed = FLAGS | {"--model_config_file_poll_wait_seconds": "0.05"}
    flags = [f"{flag}={value}".replace("=/config", f"={config.parent}") for flag, value in changed.items()]
    with launch_server("", flags=[flag for flag in flags if "port=" not in flag]) as server:

        def is_ready() -> bool:
            port = str(urlsplit(server.rest_url).port)
            probe = [
                word.replace(FLAGS["--rest_api_port"], port) for word in CONTAINER["readinessProbe"]["exec"]["command"]
            ]
            return subprocess.run(probe, timeout=60).returncode == 0

        assert predict(server, instances=["ann"])[1]["predictions"][0]["source"] == "model"
        _, metrics = send_http_request(build_url(server, POD["metadata"]["annotations"]["prometheus.io/path"]))
        assert b':tensorflow:serving:request_count{model_name="shop",status="OK"} 1' in metrics
        assert is_ready()

        # The file is polled. Without the model, status is still 200, so the probe must read the body.
        config.write_text(build_config_text(build_model_entry("other", fake_export)))
        wait_for_states(server, {"3": "END"})
        assert not is_ready()
        config.write_text(build_config_text(build_model_entry("shop", fake_export)))
        wait_until_equal(is_ready, True)
