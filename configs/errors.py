"""The expected failures of a command, and how it reports them."""

import difflib
import errno
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class UserError(Exception):
    """An error in the input files or settings. The message states its location and how to fix it."""

    code = 2


class RunError(Exception):
    """A failure that is not caused by the input files or settings, such as a lost worker.

    Attributes:
        code: The exit status of the command.
    """

    def __init__(self, message: str, code: int = 1) -> None:
        super().__init__(message)
        self.code = code


def find_closest_name(name: str, known_names: Iterable[str]) -> str | None:
    """Return the known name that is most similar to `name`, ignoring case, or None if none is similar."""
    names_by_folded = {known_name.casefold(): known_name for known_name in known_names}
    matches = difflib.get_close_matches(name.casefold(), names_by_folded, n=1)
    return names_by_folded[matches[0]] if matches else None


def suggest_name(name: str, known_names: Iterable[str]) -> str:
    """Return a sentence that suggests the closest of `known_names`, or lists them all if none is close."""
    choices = list(dict.fromkeys(known_names))
    closest_name = find_closest_name(name, choices)
    if closest_name is None:
        return f"Choose from: {', '.join(choices)}."
    return f"Did you mean '{closest_name}'?"


@contextmanager
def exit_on_user_error() -> Iterator[None]:
    """Exit with a message and no traceback on a `UserError`, a `RunError`, a full disk or an interrupt."""
    try:
        yield
    except (UserError, RunError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.code)
    except Exception as error:
        if not _is_disk_full(error):
            raise
        print("error: The disk is full. Free some space, and run the same command again to resume.", file=sys.stderr)
        sys.exit(1)
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        sys.exit(130)


def _is_disk_full(error: Exception) -> bool:
    # TensorFlow, Arrow and Beam each wrap the `OSError` in their own type, so only its text is available.
    return any(os.strerror(code) in str(error) for code in (errno.ENOSPC, errno.EDQUOT))
