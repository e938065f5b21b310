"""Exclusive locks on directories. The lock of a killed process does not block the next one."""

import fcntl
import os
import posixpath
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import tensorflow as tf

from configs.errors import UserError
from configs.paths import is_remote_path

LEASE_SECONDS = 30.0


@contextmanager
def acquire_lock(path: str, wait: bool) -> Iterator[None]:
    """Hold the lock file `path`, and remove it on exit.

    Args:
        path: The lock file. Its directory is created if necessary.
        wait: Whether to block while another process holds the lock, instead of raising `UserError`.
    """
    directory = posixpath.dirname(path)
    try:
        tf.io.gfile.makedirs(directory)
        if not is_remote_path(path):
            open(path, "a").close()
    except (tf.errors.OpError, OSError) as error:
        message = error.strerror if isinstance(error, OSError) else error.message
        raise UserError(f"Cannot write to {directory}: {message}. Choose another directory.") from None
    hold_lock = _hold_lease if is_remote_path(path) else _hold_flock
    with hold_lock(path, wait):
        yield


def _build_contention_error(path: str) -> UserError:
    return UserError(f"Another run is using {posixpath.dirname(path)}. Wait for it to end, or use another directory.")


@contextmanager
def _hold_flock(path: str, wait: bool) -> Iterator[None]:
    while True:
        with open(path, "a") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            except BlockingIOError:
                raise _build_contention_error(path) from None
            if not os.fstat(file.fileno()).st_nlink:  # The previous holder unlinked it after we opened it.
                continue
            try:
                yield
                return
            finally:
                os.remove(path)


@contextmanager
def _hold_lease(path: str, wait: bool) -> Iterator[None]:
    """Emulate a lock on an object store: the holder keeps rewriting a token, and an unchanged token expires."""
    _acquire_lease(path, wait)
    is_released = threading.Event()

    def renew_lease() -> None:
        while not is_released.wait(LEASE_SECONDS / 6):
            with suppress(tf.errors.OpError):  # The next renewal may succeed.
                _write_token(path)

    heartbeat = threading.Thread(target=renew_lease, daemon=True)
    heartbeat.start()
    try:
        yield
    finally:
        is_released.set()
        heartbeat.join()
        tf.io.gfile.remove(path)


def _acquire_lease(path: str, wait: bool) -> None:
    own_token = None
    last_token = _read_token(path)
    last_change_time = time.monotonic()
    while last_token != own_token:
        if not last_token or time.monotonic() - last_change_time > LEASE_SECONDS:
            last_token = _write_token(path)
            own_token = last_token
        time.sleep(LEASE_SECONDS / 15)  # If two processes write concurrently, the last writer wins.
        token = _read_token(path)
        if token != last_token:
            if token and not wait:
                raise _build_contention_error(path)
            last_token = token
            last_change_time = time.monotonic()


def _read_token(path: str) -> bytes:
    with suppress(tf.errors.NotFoundError):
        return tf.io.read_file(path).numpy()
    return b""


def _write_token(path: str) -> bytes:
    token = uuid.uuid4().hex.encode()
    tf.io.write_file(path, token)
    return token
