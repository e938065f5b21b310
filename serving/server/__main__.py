"""The `python -m serving.server` command."""

import logging

from configs.command_line import silence_imports
from configs.errors import exit_on_user_error
from serving.server.flags import parse_flags
from serving.server.shutdown import ShutdownHandler, exit_process


def main() -> None:
    shutdown = ShutdownHandler()
    shutdown.start()
    with exit_on_user_error():
        flags = parse_flags()
        with silence_imports():  # After parsing, so that `--help` need not wait for TensorFlow.
            from serving.server.lifecycle import run_server

        logging.basicConfig(format="%(asctime)s %(message)s")
        logging.getLogger("serving.server").setLevel(logging.INFO)
        run_server(flags, shutdown, on_ready=lambda ready_line: print(ready_line, flush=True))
    exit_process()


if __name__ == "__main__":
    main()
