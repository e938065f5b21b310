"""Fixtures: saved test models, and servers shared by this package's tests."""

import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import grpc
import pytest
from tensorflow_serving.apis.prediction_service_pb2_grpc import PredictionServiceStub

from serving.server.launcher import RunningServer, launch_server
from tests.serving.server.helpers import (
    ALL_VERSIONS,
    MAX_BYTES,
    MAX_ROWS,
    MAX_WIDTH,
    FakeRecommender,
    ToyModel,
    build_config_text,
    build_label,
    build_model_entry,
    build_warmup_log,
    write_warmup,
)


@pytest.fixture(scope="package")
def base_path(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """Version 9 has weight 1, and version 10, whose name sorts first as text, has weight 0.5."""
    path = tmp_path_factory.mktemp("export")
    ToyModel(1.0).save(path / "9")
    ToyModel(0.5).save(path / "010")
    write_warmup(path / "010", [build_warmup_log(user_id=["ann"])])
    (path / "11.partial").mkdir()
    return path


@pytest.fixture
def version(base_path: Path, tmp_path: Path) -> Path:
    """A copy of version 9, as version 1 of a new base path."""
    return shutil.copytree(base_path / "9", tmp_path / "export" / "1")


@pytest.fixture(scope="package")
def server(base_path: Path) -> Iterator[RunningServer]:
    limits = [f"--max_batch_rows={MAX_ROWS}", f"--max_list_width={MAX_WIDTH}", f"--max_request_bytes={MAX_BYTES}"]
    with launch_server(os.path.relpath(base_path), flags=limits) as running_server:
        yield running_server


@pytest.fixture(scope="package")
def fake_export(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """A base path that contains `FakeRecommender` as versions 1, 2 and 3."""
    path = tmp_path_factory.mktemp("fake_export")
    FakeRecommender.save(path / "1")
    for number in "23":
        shutil.copytree(path / "1", path / number)
    return path


@pytest.fixture(scope="package")
def multi_model_entries(base_path: Path, fake_export: Path) -> list[str]:
    return [
        build_model_entry("shop", base_path, f"{ALL_VERSIONS} {build_label('stable', 9)} {build_label('canary', 10)}"),
        build_model_entry(
            "store", fake_export, f"model_version_policy {{ latest {{ num_versions: 2 }} }} {build_label('old', 2)}"
        ),
    ]


@pytest.fixture(scope="package")
def multi_model_server(
    multi_model_entries: list[str], tmp_path_factory: pytest.TempPathFactory
) -> Iterator[RunningServer]:
    """A server with two models from a config file, with metrics and with reloads."""
    directory = tmp_path_factory.mktemp("multi_model")
    (directory / "models.config").write_text(build_config_text(*multi_model_entries))
    (directory / "monitoring.config").write_text('prometheus_config { enable: true path: "/metrics" }')
    flags = [
        f"--model_config_file={directory / 'models.config'}",
        f"--monitoring_config_file={directory / 'monitoring.config'}",
        "--allow_version_labels_for_unavailable_models",
        "--allow_reload_config_requests=true",
    ]
    with launch_server("ignored, since there is a config file", flags=flags) as running_server:
        yield running_server


@pytest.fixture(scope="package")
def multi_model_channel(multi_model_server: RunningServer) -> Iterator[grpc.Channel]:
    with grpc.insecure_channel(
        multi_model_server.grpc_target, options=[("grpc.enable_http_proxy", 0)]
    ) as opened_channel:
        yield opened_channel


@pytest.fixture(scope="package")
def channel(server: RunningServer) -> Iterator[grpc.Channel]:
    with grpc.insecure_channel(server.grpc_target, options=[("grpc.enable_http_proxy", 0)]) as opened_channel:
        yield opened_channel


@pytest.fixture(scope="package")
def stub(channel: grpc.Channel) -> PredictionServiceStub:
    return PredictionServiceStub(channel)
