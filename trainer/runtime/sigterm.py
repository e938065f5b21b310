"""Handling of SIGTERM, which a scheduler sends before it preempts a job."""

import logging
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn

logger = logging.getLogger(__name__)

EXIT_STATUS = 128 + signal.SIGTERM


def exit_on_sigterm() -> NoReturn:
    """Exit with the conventional status for SIGTERM, and log how to resume."""
    logger.warning("Stopped by SIGTERM. Run the same command again to resume.")
    sys.exit(EXIT_STATUS)


@contextmanager
def handle_sigterm(handler: Callable[[], None]) -> Iterator[None]:
    """Call `handler` on SIGTERM within this context. Outside the main thread, which owns signals, do nothing."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous_handler = signal.signal(signal.SIGTERM, lambda *_: handler())
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
