"""Exiting within 10 s of SIGTERM or SIGINT, even while the event loop is blocked or a kernel is running."""

import os
import signal
import threading
import time
from collections.abc import Callable
from typing import NoReturn

GRACE_SECONDS = 8
"""How long requests in progress have to finish."""
FORCED_EXIT_SECONDS = 9
"""Leaves the operating system 1 s to release the memory before the SIGKILL of `docker stop`."""

_SIGNALS = (signal.SIGTERM, signal.SIGINT)


class ShutdownHandler:
    """Receives the signals on its own thread, since a Python signal handler waits for the main thread's C call."""

    def __init__(self) -> None:
        self._stop_callback: Callable[[], object] = exit_process

    def start(self) -> None:
        """Start the signal thread. Call this before any other thread starts, so that all inherit the signal mask."""
        signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
        threading.Thread(target=self._handle_signal, name="shutdown", daemon=True).start()

    def set_stop_callback(self, stop_callback: Callable[[], object]) -> None:
        """Set the thread-safe function that starts a graceful shutdown. Without one, a signal exits immediately."""
        self._stop_callback = stop_callback

    def _handle_signal(self) -> None:
        signal.sigwait(_SIGNALS)
        self._stop_callback()
        time.sleep(FORCED_EXIT_SECONDS)
        exit_process()


def exit_process() -> NoReturn:
    """Exit with status 0. `sys.exit` would join the worker threads, which a kernel can block indefinitely."""
    os._exit(0)  # No output is lost: the ready line and log records are flushed as they are written.
