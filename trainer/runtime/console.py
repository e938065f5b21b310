"""Console output of the commands: log records and progress bars."""

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich import progress
from rich.console import Console

PACKAGES = ("configs", "preprocessing", "serving", "trainer")


class _ConsoleHandler(logging.Handler):
    """Writes INFO records to stdout, and warnings and errors to stderr."""

    def emit(self, record: logging.LogRecord) -> None:
        # Looked up for each record, because an active progress bar replaces both streams.
        stream = sys.stdout if record.levelno < logging.WARNING else sys.stderr
        try:
            print(self.format(record), file=stream, flush=True)
        except OSError:
            self.handleError(record)


def configure_console() -> None:
    """Show the log records of `PACKAGES` as plain lines, and enable progress bars. Only commands call this."""
    if _is_console_configured():
        return
    handler = _ConsoleHandler()
    for package in PACKAGES:
        logger = logging.getLogger(package)
        logger.setLevel(logging.INFO)
        logger.addHandler(handler)
        logger.propagate = False  # Beam adds a root handler, which would repeat each record on stderr.


@contextmanager
def show_progress_bar(title: str, epoch_count: int) -> Iterator[Callable[[float, str], None]]:
    """Show a progress bar if `configure_console` was called and stdout is a terminal.

    Yields:
        A function that takes the number of completed epochs, which may be fractional, and a status text.
    """
    # Log lines are redirected above the bar. They include IDs and paths, which must not be parsed as markup.
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    is_enabled = _is_console_configured() and console.is_terminal
    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
        progress.TextColumn("{task.fields[status]}"),
    )
    with progress.Progress(*columns, console=console, transient=True, disable=not is_enabled) as bar:
        task = bar.add_task(title, total=epoch_count, status="")
        yield lambda completed, status: bar.update(task, completed=completed, status=status)


def _is_console_configured() -> bool:
    return any(isinstance(handler, _ConsoleHandler) for handler in logging.getLogger("trainer").handlers)
