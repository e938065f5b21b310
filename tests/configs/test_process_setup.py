"""The environment variables and stdout encoding of a new process that imports a package or runs a command."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from configs import ENVIRONMENT_DEFAULTS
from preprocessing.runners import dask_cluster
from preprocessing.runners.options import build_pipeline_options

PRINT_CHANGED_VARIABLES = """
import json, os, sys
before = dict(os.environ)
exec(sys.argv[1])
print(json.dumps({name: os.getenv(name) for name, _ in before.items() ^ os.environ.items()}))
"""
LOG_TO_CONSOLE = """
import logging
from trainer.runtime.console import configure_console
configure_console()
logging.getLogger("trainer").info("café")
"""
START_COMMAND = "from configs.command_line import silence_imports\nwith silence_imports(): pass"


def run_python(*arguments: str | Path, **variables: str) -> subprocess.CompletedProcess[str]:
    """Run Python without the environment defaults that the test process has set."""
    environment = {name: value for name, value in os.environ.items() if name not in ENVIRONMENT_DEFAULTS} | variables
    return subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)


def get_changed_variables(statement: str, **variables: str) -> dict[str, str | None]:
    result = run_python("-c", PRINT_CHANGED_VARIABLES, statement, **variables)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@pytest.fixture
def job_arguments(tmp_path: Path) -> list[str | Path]:
    rows = "".join(f"user{index % 12},item{index % 11}\n" for index in range(60))
    (tmp_path / "orders.csv").write_text(f"用户,item\n{rows}", encoding="utf-8")
    (tmp_path / "config.yaml").write_text("data: {interactions: {path: orders.csv, user: 用户}}", encoding="utf-8")
    return ["--config", tmp_path / "config.yaml", "--job-dir", tmp_path / "job"]


@pytest.mark.parametrize("variables", [{}, {"TF_USE_LEGACY_KERAS": "0"}])
def test_importing_the_client_changes_no_variable(variables: dict[str, str]) -> None:
    statement = "import serving.client, serving.calls; assert 'tensorflow' not in sys.modules"
    assert get_changed_variables(statement, **variables) == {}


@pytest.mark.parametrize("statement", ["import preprocessing", "import trainer", START_COMMAND])
def test_defaults_apply_only_to_unset_variables(statement: str) -> None:
    """A remote Beam worker inherits no variable, so importing the package has to select Keras 2."""
    assert get_changed_variables(statement)["TF_USE_LEGACY_KERAS"] == "1"
    changed_variables = get_changed_variables(statement, TF_USE_LEGACY_KERAS="0", TF_CPP_MIN_LOG_LEVEL="0")
    assert changed_variables == {"GRPC_VERBOSITY": "NONE", "NVIDIA_TF32_OVERRIDE": "0", "TF_ENABLE_ONEDNN_OPTS": "1"}


def test_dask_workers_receive_the_defaults(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.delenv("NVIDIA_TF32_OVERRIDE")
    with dask_cluster.start_local_cluster(n_workers=1) as workers:
        options = build_pipeline_options(["--runner=DaskRunner", f"--dask_client_address={workers.scheduler_address}"])
        with dask_cluster.connect_cluster(options, []) as cluster:
            assert list(cluster.client.run(os.getenv, "NVIDIA_TF32_OVERRIDE").values()) == ["0"]


def test_a_command_that_needs_keras_2_rejects_a_conflicting_variable(job_arguments: list[str | Path]) -> None:
    result = run_python("-m", "trainer.task", *job_arguments, TF_USE_LEGACY_KERAS="0")
    assert result.returncode == 2
    assert result.stderr.startswith("error: TF_USE_LEGACY_KERAS is '0'")
    assert result.stderr.endswith("Unset it, or set it to 1.\n")


def test_a_column_name_that_stdout_cannot_encode_is_escaped(job_arguments: list[str | Path]) -> None:
    result = run_python("-m", "preprocessing.task", *job_arguments, PYTHONIOENCODING="cp1252")
    assert result.returncode == 0, result.stderr
    assert r"\u7528\u6237" in result.stdout


def test_the_trainer_console_escapes_what_stdout_cannot_encode() -> None:
    script = f"{START_COMMAND}\n{LOG_TO_CONSOLE}"
    result = run_python("-c", script, PYTHONIOENCODING="ascii")
    assert result.returncode == 0, result.stderr
    assert r"caf\xe9" in result.stdout
