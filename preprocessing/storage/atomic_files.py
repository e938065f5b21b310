"""Atomic writes of files and directories, on local disks and object stores."""

import posixpath
import uuid
from collections.abc import Collection, Iterator
from contextlib import contextmanager

import tensorflow as tf

from configs.paths import is_remote_path

TEMPORARY_SUFFIX = ".hearsay-draft"
"""Unchanged between releases, so that a run overwrites the temporary file of a killed run of any release."""


def read_text(path: str) -> str:
    """Return the text of the file at `path`, or an empty string if it does not exist."""
    return tf.io.read_file(path).numpy().decode(errors="replace") if tf.io.gfile.exists(path) else ""


@contextmanager
def replace_atomically(path: str, temporary_path: str) -> Iterator[str]:
    """Yield `temporary_path` for writing, and rename it to `path` if the block succeeds."""
    yield temporary_path
    # If a cleanup has removed the temporary file, fail before `makedirs` recreates its directory.
    tf.io.gfile.stat(temporary_path)
    _move_file(temporary_path, path)


def write_file(path: str, content: str | bytes, *, concurrent: bool = False) -> None:
    """Write a file atomically.

    Args:
        path: The file to create or replace.
        content: Its new content.
        concurrent: Whether several processes may write `path` at once, as when a Beam runner retries a step. Each then
            uses a unique, hidden temporary file. Otherwise the temporary name is fixed, so crashes leave at most one.
    """
    directory, name = posixpath.split(path)
    temporary_name = f".{name}.{uuid.uuid4().hex}" if concurrent else name + TEMPORARY_SUFFIX
    with replace_atomically(path, posixpath.join(directory, temporary_name)) as temporary_path:
        tf.io.write_file(temporary_path, content)


def publish_directory(source: str, target: str, *, first: Collection[str] = (), last: Collection[str] = ()) -> None:
    """Move the directory `source` to `target`.

    A local move is one atomic rename. An object store moves one file at a time, so readers must rely on the order.

    Args:
        source: A complete directory, on the same file system as `target`.
        target: The new path. If it is local, it must not exist.
        first: Relative paths of the files to move before all others.
        last: Relative paths of the files to move after all others.
    """
    if not is_remote_path(target):
        tf.io.gfile.rename(source, target)
        return
    names = [
        posixpath.join(directory, name).removeprefix(source).lstrip("/")
        for directory, _, file_names in tf.io.gfile.walk(source)
        for name in file_names
    ]
    for name in sorted(names, key=lambda name: (name not in first, name in last, name)):
        _move_file(posixpath.join(source, name), posixpath.join(target, name))


def _move_file(source: str, target: str) -> None:
    if posixpath.dirname(target) != posixpath.dirname(source):
        tf.io.gfile.makedirs(posixpath.dirname(target))
    tf.io.gfile.rename(source, target, overwrite=True)
