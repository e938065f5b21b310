"""Loading versions, and starting and stopping the command."""

import os
import shutil
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import pytest
from tensorflow_serving.apis.prediction_log_pb2 import PredictionLog

from benchmarks.reliability.server_soak import CORRUPTIONS, CORRUPTIONS_THAT_NEED_CHECKSUMS
from serving.saved_model.checksums import write_checksums
from serving.saved_model.servable import WARMUP_FILE, LoadError, Servable
from serving.saved_model.versions import list_version_directories
from serving.server.launcher import SERVER_COMMAND, RunningServer, find_free_ports, launch_server
from tests.serving.server.helpers import (
    build_config_text,
    build_model_entry,
    build_warmup_log,
    predict,
    run_server_command,
    send_http_request,
    wait_for_states,
    wait_until_equal,
    write_warmup,
)


def is_listening(server: RunningServer) -> bool:
    with socket.socket() as connection:
        return connection.connect_ex(("127.0.0.1", urlsplit(server.rest_url).port)) == 0


class TestLoading:
    def test_version_numbers(self, base_path: Path) -> None:
        assert sorted(list_version_directories(str(base_path))) == [9, 10]
        assert list_version_directories(str(base_path / "absent")) == {}

    @pytest.mark.parametrize(
        ("logs", "message"),
        [
            ([build_warmup_log(user_id=["ann"]), build_warmup_log(user=["ann"])], "warm-up request 2 failed"),
            ([build_warmup_log(user_id=["ann"])] * 1001, "more than 1000 records"),
            ([PredictionLog(session_run_log={})], "not a predict_log"),
        ],
    )
    def test_an_invalid_warmup_fails_the_load(self, version: Path, logs: list[PredictionLog], message: str) -> None:
        write_warmup(version, logs)
        with pytest.raises(LoadError, match=message):
            Servable(str(version))

    @pytest.mark.parametrize("file", ["saved_model.pb", "variables/variables.data-00000-of-00001", WARMUP_FILE])
    def test_a_truncated_file_fails_the_load(self, version: Path, file: str) -> None:
        write_warmup(version, [build_warmup_log(user_id=["ann"])])
        os.truncate(version / file, 20)
        with pytest.raises(LoadError, match="Cannot load"):
            Servable(str(version))

    @pytest.mark.parametrize("corruption", [*CORRUPTIONS, *CORRUPTIONS_THAT_NEED_CHECKSUMS])
    def test_a_corrupt_version_fails_the_load(self, fake_export: Path, tmp_path: Path, corruption: str) -> None:
        version = shutil.copytree(fake_export / "1", tmp_path / "1")
        if corruption in CORRUPTIONS_THAT_NEED_CHECKSUMS:
            write_checksums(str(version))
        (CORRUPTIONS | CORRUPTIONS_THAT_NEED_CHECKSUMS)[corruption](version)
        with pytest.raises(
            LoadError, match="checksums" if corruption in CORRUPTIONS_THAT_NEED_CHECKSUMS else "Cannot load"
        ):
            Servable(str(version))

    def test_a_version_that_matches_its_checksums_loads(self, fake_export: Path, tmp_path: Path) -> None:
        version = shutil.copytree(fake_export / "1", tmp_path / "1")
        write_checksums(str(version))
        response = Servable(str(version)).predict("serving_default", {"user_id": np.array(["dan", "eve"])})
        assert response["source"].tolist() == [b"model", b"popular"]


class TestCommand:
    def test_hot_swap_rollback_and_graceful_shutdown(self, base_path: Path, version: Path, tmp_path: Path) -> None:
        newer = version.parent / "2"
        with launch_server(version.parent, flags=["--file_system_poll_wait_seconds=0.05"]) as server:

            def get_scores() -> list[float]:
                return predict(server, instances=["ann"])[1]["predictions"][0]["scores"]

            shutil.copytree(base_path / "010", tmp_path / "partial", ignore=shutil.ignore_patterns("variables.index"))
            (tmp_path / "partial").rename(newer)
            wait_for_states(server, {"2": "END", "1": "AVAILABLE"})
            (failed,) = send_http_request(f"{server.rest_url}/versions/2")[1]["model_version_status"]
            assert "variables" in failed["status"]["error_message"]
            assert get_scores() == [3.0, 3.0]

            # A request that is still running keeps its version open, and blocks no other request.
            with ThreadPoolExecutor() as client:
                blocked_request = client.submit(predict, server, "block", inputs=str(tmp_path))
                try:
                    wait_until_equal((tmp_path / "entered").exists, True)
                    shutil.copy(base_path / "010/variables/variables.index", newer / "variables")
                    wait_for_states(server, {"2": "AVAILABLE", "1": "UNLOADING"})
                    assert get_scores() == [1.5, 1.5]
                finally:
                    (tmp_path / "released").touch()
                assert blocked_request.result() == (200, {"outputs": 1.0})
            wait_for_states(server, {"2": "AVAILABLE", "1": "END"})

            newer.rename(tmp_path / "withdrawn")
            wait_for_states(server, {"2": "END", "1": "AVAILABLE"})
            assert get_scores() == [3.0, 3.0]

            # SIGTERM closes the ports, but lets a running request finish.
            last = tmp_path / "last"
            last.mkdir()
            with ThreadPoolExecutor() as client:
                blocked_request = client.submit(predict, server, "block", inputs=str(last))
                try:
                    wait_until_equal((last / "entered").exists, True)
                    server.process.send_signal(signal.SIGTERM)
                    wait_until_equal(lambda: is_listening(server), False)
                finally:
                    (last / "released").touch()
                assert blocked_request.result() == (200, {"outputs": 1.0})
            assert server.process.wait(timeout=60) == 0

    def test_disabled_warmup_and_a_non_terminating_graph(self, version: Path, tmp_path: Path) -> None:
        write_warmup(version, [build_warmup_log(no_such_input=["ann"])])
        with launch_server(
            version.parent, flags=["--enable_model_warmup=false", "--rest_api_timeout_in_ms=500"]
        ) as server:
            status, response = predict(server, "block", inputs=str(tmp_path))
            assert status == 504
            assert "--rest_api_timeout_in_ms" in response["error"]
            wait_until_equal((tmp_path / "entered").exists, True)
            server.process.send_signal(signal.SIGINT)
            assert server.process.wait(timeout=60) == 0

    def test_an_invalid_config_exits_with_2(self, tmp_path: Path) -> None:
        (tmp_path / "models.config").write_text(build_config_text(build_model_entry("shop", "relative")))
        result = run_server_command(
            f"--model_config_file={tmp_path / 'models.config'}", f"--port={find_free_ports()[0]}"
        )
        assert result.returncode == 2
        assert "models.config: Model 'shop' has base_path 'relative'. Use an absolute path" in result.stderr
        assert "Traceback" not in result.stderr

    def test_the_ready_line_has_loopback_addresses(self, server: RunningServer) -> None:
        assert server.ready_line == f"Serving shop version 10: gRPC at {server.grpc_target}, REST at {server.rest_url}"

    @pytest.mark.parametrize("busy_flag", ["--port", "--rest_api_port"])
    def test_a_port_in_use_exits_with_2(self, fake_export: Path, busy_flag: str) -> None:
        with socket.create_server(("127.0.0.1", 0), reuse_port=True) as busy:
            ports = {"--port": find_free_ports()[0], busy_flag: busy.getsockname()[1]}
            result = run_server_command(
                f"--model_base_path={fake_export}", *(f"{flag}={port}" for flag, port in ports.items())
            )
        assert result.returncode == 2
        assert f"Choose another {busy_flag}" in result.stderr
        assert "Traceback" not in result.stderr

    @pytest.mark.parametrize(
        ("flag", "message"),
        [
            ("--port=0", "disables both APIs"),
            ("--rest_api_port=8500", "Use different ports"),
            ("--port=70000", "from 0 to 65535"),
            ("--model_base_path=", "No model to serve"),
            ("--enable_model_warmup=perhaps", "true or false"),
            ("--model_config_file_poll_wait_seconds=1", "requires --model_config_file"),
            ("--ssl_config_file=ssl.config", "Unsupported flags: --ssl_config_file"),
            ("--model_name=a/b", "--model_name"),
        ],
    )
    def test_an_invalid_flag_exits_with_2(self, tmp_path: Path, flag: str, message: str) -> None:
        result = run_server_command(f"--model_base_path={tmp_path}", flag)
        assert result.returncode == 2
        assert message in result.stderr

    def test_help_does_not_import_tensorflow(self) -> None:
        command = [sys.executable, "-X", "importtime", *SERVER_COMMAND[1:], "--help"]
        result = subprocess.run(command, capture_output=True, text=True, check=True)
        assert "--model_base_path" in result.stdout
        assert "tensorflow" not in result.stderr
