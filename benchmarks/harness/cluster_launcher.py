"""Starts `trainer.task` as the workers of a cluster on this machine."""

import json
import os
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager


@contextmanager
def start_workers(count: int, *arguments: object) -> Iterator[list[subprocess.Popen[str]]]:
    """Start `count` workers with the same `arguments`, and kill any that is still running on exit.

    Yields:
        The processes, chief first. The stderr of each is merged into its `stdout`.
    """
    addresses = _find_free_addresses(count)
    command = [sys.executable, "-m", "trainer.task", *map(str, arguments)]
    processes = []
    with ExitStack() as stack:
        for index in range(count):
            tf_config = json.dumps({"cluster": {"worker": addresses}, "task": {"type": "worker", "index": index}})
            environment = os.environ | {"TF_CONFIG": tf_config}
            process = subprocess.Popen(
                command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=environment
            )
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        yield processes


def _find_free_addresses(count: int) -> list[str]:
    with ExitStack() as stack:
        listeners = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [f"127.0.0.1:{listener.getsockname()[1]}" for listener in listeners]
