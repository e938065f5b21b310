"""Installs each peer in its own virtual environment, and runs its script there."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from uv import find_uv_bin


class Environment(NamedTuple):
    """The pinned versions of a virtual environment."""

    python_version: str
    install_arguments: tuple[str, ...]
    """One string for each `uv pip install`, in order."""


# RecBole fails on NumPy 2 and recent SciPy, and its declared dependencies have no build after Python 3.11. It is
# installed without them, because they include Ray, which is unused here.
RECBOLE_DEPENDENCIES = (
    "torch==2.16.0 numpy==1.26.4 scipy==1.11.4 pandas==2.3.3 scikit-learn==1.9.1 pyyaml==6.0.5 tqdm==4.70.2 "
    "colorlog==4.7.2 colorama==0.4.4 tensorboard==2.22.0 tabulate==0.10.0 texttable==1.7.8 psutil==7.2.2"
)
ENVIRONMENTS = {
    "recbole": Environment("3.11", (RECBOLE_DEPENDENCIES, "--no-deps recbole==1.2.1")),
    "classic": Environment(
        "3.14", ("cornac==3.4.0 implicit==0.7.3 numpy==2.6.0 scipy==1.18.1 pandas==3.1.2 flask==3.1.3",)
    ),
    "torch": Environment("3.14", ("torch==2.16.0 numpy==2.6.0",)),
    "jax": Environment("3.14", ("jax==0.12.2 jaxlib==0.12.2 numpy==2.6.0",)),
}
SHARED_ENVIRONMENTS = {"cornac": "classic"}
THREAD_LIMIT_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")


def install_peer(name: str, peers_directory: Path) -> Path:
    """Create a peer's environment unless it has the pinned versions, and return the path of its interpreter."""
    environment = ENVIRONMENTS[name]
    directory = peers_directory.resolve() / name
    python = directory / "bin" / "python"
    marker_path = directory / "installed.txt"
    pins = "\n".join([environment.python_version, *environment.install_arguments])
    if not marker_path.exists() or marker_path.read_text() != pins:
        _run_uv("venv", "--no-project", "--clear", "--python", environment.python_version, directory)
        for arguments in environment.install_arguments:
            _run_uv("pip", "install", "--python", python, *arguments.split())
        marker_path.write_text(pins)  # Written last, so that an interrupted installation is repeated.
    return python


def run_peer(name: str, request: dict[str, Any], peers_directory: Path) -> dict[str, Any]:
    """Run `<name>_peer.py` on all cores and return its result. Paths in `request` must be `Path`s or absolute."""
    python = install_peer(SHARED_ENVIRONMENTS.get(name, name), peers_directory)
    # Peers write logs and checkpoints to their working directory.
    with tempfile.TemporaryDirectory() as working_directory:
        result_path = Path(working_directory) / "result.json"
        subprocess.run(
            [python, "-I", "-Wignore::FutureWarning", Path(__file__).with_name(f"{name}_peer.py"), result_path],
            input=json.dumps(request, default=os.path.abspath).encode(),
            env={key: value for key, value in os.environ.items() if key not in THREAD_LIMIT_VARIABLES},
            cwd=working_directory,
            stdout=sys.stderr,
            check=True,
        )
        return json.loads(result_path.read_text())


def _run_uv(*arguments: str | Path) -> None:
    subprocess.run([find_uv_bin(), "--quiet", *arguments], check=True)
