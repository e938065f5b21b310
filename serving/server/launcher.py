"""Launching the server in a subprocess, for the demo, the benchmarks and the tests."""

import os
import socket
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

SERVER_COMMAND = [sys.executable, "-m", "serving.server"]


@dataclass(frozen=True)
class RunningServer:
    """The addresses and process of a launched server."""

    rest_url: str
    grpc_target: str
    ready_line: str
    process: subprocess.Popen[str]


def find_free_ports() -> tuple[int, int]:
    """Return two distinct unused loopback ports."""
    with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
        return first.getsockname()[1], second.getsockname()[1]


@contextmanager
def launch_server(
    base_path: str | os.PathLike[str], name: str = "shop", flags: Sequence[str] = ()
) -> Iterator[RunningServer]:
    """Serve `base_path` on free loopback ports. Yield once a version is AVAILABLE, and kill the server on exit."""
    grpc_port, rest_port = find_free_ports()
    model_flags = [f"--model_name={name}", f"--model_base_path={base_path}"]
    command = [*SERVER_COMMAND, *model_flags, f"--port={grpc_port}", f"--rest_api_port={rest_port}", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout is not None
            ready_line = process.stdout.readline()
            if not ready_line:
                raise RuntimeError(f"The server exited with status {process.wait()} before it was ready.")
            rest_url = f"http://127.0.0.1:{rest_port}/v1/models/{name}"
            yield RunningServer(rest_url, f"127.0.0.1:{grpc_port}", ready_line.strip(), process)
        finally:
            process.kill()
