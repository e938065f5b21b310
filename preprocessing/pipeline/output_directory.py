"""Replaces a dataset's directory atomically, one build at a time, and never deletes a user's file."""

import os
import posixpath
import re
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress

import tensorflow as tf

from configs.errors import UserError
from configs.paths import is_remote_path
from preprocessing.dataset.manifest import FEATURE_CACHE_DIRECTORY, MANIFEST_FILE, read_manifest
from preprocessing.storage.atomic_files import publish_directory
from preprocessing.storage.locking import acquire_lock
from preprocessing.storage.scratch_files import Workspace

WORKSPACE_SUFFIX_PATTERN = "[0-9a-f]{32}"
CACHE_ENTRY_PATTERN = re.compile(rf"{FEATURE_CACHE_DIRECTORY}/[\w-]+-[0-9a-f]{{16}}\b")


class OutputDirectory:
    """A dataset's directory. The lock file and the workspaces of its builds are hidden siblings of it."""

    def __init__(self, directory: str) -> None:
        self._is_local = not is_remote_path(directory)
        # Resolve symlinks: a rename would move only the link, and a recursive delete would empty its target.
        self._directory = os.path.realpath(directory) if self._is_local else directory
        self._parent, name = posixpath.split(self._directory)
        self._prefix = f".{name}-building-"

    def acquire_lock(self) -> AbstractContextManager[None]:
        """Hold the build lock, waiting for any other job that shares the dataset."""
        return acquire_lock(posixpath.join(self._parent, f"{self._prefix}lock"), wait=True)

    def has_build_files(self) -> bool:
        """Return whether a running or killed build has a lock or workspace here that this process could remove."""
        is_writable = not self._is_local or os.access(self._parent, os.W_OK)
        return is_writable and bool(self._list_siblings(f"lock|{WORKSPACE_SUFFIX_PATTERN}"))

    def remove_workspaces(self) -> None:
        """Delete the workspaces of all builds. The caller must hold the lock."""
        for path in self._list_siblings(WORKSPACE_SUFFIX_PATTERN):
            with suppress(tf.errors.OpError):  # A worker may still be writing, so retry once.
                tf.io.gfile.rmtree(path)
            if tf.io.gfile.exists(path):
                tf.io.gfile.rmtree(path)

    @contextmanager
    def replace_dataset(self) -> Iterator[Workspace]:
        """Yield a workspace whose output replaces the dataset on success. The caller must hold the lock."""
        self._check_no_foreign_files()
        scratch_directory = posixpath.join(self._parent, self._prefix + uuid.uuid4().hex)
        workspace = Workspace(scratch_directory, posixpath.join(scratch_directory, "dataset"))
        try:
            tf.io.gfile.makedirs(scratch_directory)
            yield workspace
            self._check_no_foreign_files()
            self._publish_dataset(workspace)
        except Exception as error:
            raise workspace.read_user_error() or error from None
        finally:
            self.remove_workspaces()

    def _publish_dataset(self, workspace: Workspace) -> None:
        manifest = read_manifest(workspace.output_directory)
        if manifest is None or not manifest.is_complete(workspace.output_directory):
            raise UserError("The Beam pipeline ended without writing the dataset. Check its options and its logs.")
        if not self._is_local:
            # An object store moves one file at a time. A manifest exists throughout: it identifies the files as ours,
            # and readers reject the dataset while a listed file is missing.
            for name in sorted(self._list_files() - {MANIFEST_FILE}, reverse=True):
                tf.io.gfile.remove(posixpath.join(self._directory, name))
        elif tf.io.gfile.exists(self._directory):
            tf.io.gfile.rename(self._directory, posixpath.join(workspace.scratch_directory, "replaced"))
        publish_directory(workspace.output_directory, self._directory, first=[MANIFEST_FILE])

    def _check_no_foreign_files(self) -> None:
        """Raise `UserError` if replacing the directory would delete a file that does not belong to the dataset."""
        manifest = read_manifest(self._directory)
        names = self._list_files()
        if manifest:
            names = {name for name in names if not CACHE_ENTRY_PATTERN.match(name)} - {MANIFEST_FILE, *manifest.files}
        if names:
            raise UserError(
                f"{self._directory} contains '{min(names)}', which does not belong to a Hearsay dataset. "
                "Move it, or set `data.dataset` to another directory."
            )

    def _list_files(self, relative_path: str = "") -> set[str]:
        """List files recursively, relative to the dataset's directory. A symlink counts as a file."""
        path = posixpath.join(self._directory, relative_path).rstrip("/")
        if tf.io.gfile.isdir(path) and not os.path.islink(path):
            children = (posixpath.join(relative_path, name.rstrip("/")) for name in tf.io.gfile.listdir(path))
            return set().union(*map(self._list_files, children))
        if relative_path:
            return {relative_path}
        return {posixpath.basename(path)} if tf.io.gfile.exists(path) else set()

    def _list_siblings(self, suffix_pattern: str) -> list[str]:
        pattern = re.compile(f"{re.escape(self._prefix)}({suffix_pattern})/?")
        names = filter(pattern.fullmatch, tf.io.gfile.listdir(self._parent))
        return [posixpath.join(self._parent, name.rstrip("/")) for name in names]
