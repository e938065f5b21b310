"""Loading and unloading the versions of one model.

Only the event loop accesses this state, so it needs no lock. File I/O runs on threads.
"""

import asyncio
import gc
import logging
import os
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import tensorflow as tf
from tensorflow.core.protobuf import error_codes_pb2
from tensorflow_serving.apis.get_model_status_pb2 import ModelVersionStatus
from tensorflow_serving.config.model_server_config_pb2 import ModelConfig

from serving.saved_model.servable import LoadError, Servable
from serving.saved_model.versions import list_version_directories

logger = logging.getLogger(__name__)

_GC_DELAY_SECONDS = 0.1  # Lets the thread that closed a servable drop its reference.

_FileStats = set[tuple[str, int, int]]


@dataclass
class LoadedVersion:
    """A version in memory. Once `is_unloading` is set, it is closed when its last request finishes."""

    model_name: str
    number: int
    servable: Servable
    running_requests: int = 0
    is_unloading: bool = False
    fast_request_keys: set[Hashable] = field(default_factory=set)
    """The request signatures and sizes whose last run was fast, which `RequestExecutor` runs inline."""


class ServedModel:
    """The loadable versions under a base path that its version policy selects. Refreshes must not overlap."""

    def __init__(self, config: ModelConfig, warm_up: bool) -> None:
        self.config = config
        self.available: dict[int, LoadedVersion] = {}
        self.statuses: dict[int, ModelVersionStatus] = {}
        self._warm_up = warm_up
        self._failed_file_stats: dict[int, _FileStats] = {}

    async def refresh_versions(self) -> None:
        """Load the versions that the policy selects, then unload the others, unless that would leave none."""
        directories = await asyncio.to_thread(list_version_directories, self.config.base_path)
        candidates, max_count = self._apply_policy(sorted(directories, reverse=True))
        selected: set[int] = set()
        for number in candidates:
            if len(selected) < max_count and (
                number in self.available or await self._try_load(number, directories[number])
            ):
                selected.add(number)
        if selected:
            for number in self.available.keys() - selected:
                self._unload_version(number)

    def unload_versions(self) -> None:
        for number in list(self.available):
            self._unload_version(number)

    @contextmanager
    def use_version(self, number: int) -> Iterator[LoadedVersion]:
        """Yield an available version, and keep it loaded during the `with` block."""
        version = self.available[number]
        version.running_requests += 1
        try:
            yield version
        finally:
            version.running_requests -= 1
            self._close_if_unused(version)

    def describe_load_failure(self) -> str:
        """Return why no version is available, as the predicate of a sentence about the base path."""
        base_path = self.config.base_path
        if self.statuses:
            cause = self.statuses[max(self.statuses)].status.error_message
            return f"contains no loadable version. Export the model again. {cause}"
        if numbers := sorted(list_version_directories(base_path)):
            return f"contains none of the versions that the policy selects. Choose from {numbers}."
        if tf.saved_model.contains_saved_model(base_path):
            return "is a SavedModel itself. Use its parent directory, and rename it to a version number, such as 1."
        cause = "contains no version" if tf.io.gfile.isdir(base_path) else "is not an existing directory"
        return f"{cause}. Use the parent of the numbered versions, such as a job's export directory."

    def _apply_policy(self, numbers: list[int]) -> tuple[list[int], int]:
        """Return the candidate versions, and the maximum number to serve."""
        policy = self.config.model_version_policy
        match policy.WhichOneof("policy_choice"):
            case "all":
                return numbers, len(numbers)
            case "specific":
                return [number for number in numbers if number in policy.specific.versions], len(numbers)
            case _:
                return numbers, policy.latest.num_versions or 1

    async def _try_load(self, number: int, directory: str) -> bool:
        """Load a version and return whether that succeeded. A failed version is retried only if its files change."""
        file_stats = await asyncio.to_thread(_read_file_stats, directory)
        if self._failed_file_stats.get(number) == file_stats:
            return False
        self._set_state(number, ModelVersionStatus.LOADING)
        try:
            servable = await asyncio.to_thread(_load_if_unchanged, directory, file_stats, self._warm_up)
        except LoadError as error:
            logger.warning("%s", error)
            self._failed_file_stats[number] = file_stats
            self._set_state(number, ModelVersionStatus.END, str(error))
            return False
        self.available[number] = LoadedVersion(self.config.name, number, servable)
        self._set_state(number, ModelVersionStatus.AVAILABLE)
        logger.info("Loaded %s version %d", self.config.name, number)
        return True

    def _unload_version(self, number: int) -> None:
        version = self.available.pop(number)
        version.is_unloading = True
        self._set_state(number, ModelVersionStatus.UNLOADING)
        self._close_if_unused(version)

    def _close_if_unused(self, version: LoadedVersion) -> None:
        if not version.is_unloading or version.running_requests:
            return
        loop = asyncio.get_running_loop()
        # On a thread, because closing waits for any kernel that a timed-out request has left running.
        close_future = loop.run_in_executor(None, version.servable.close)
        # A graph has many reference cycles, and a steady request load rarely triggers a full collection.
        close_future.add_done_callback(lambda _: loop.call_later(_GC_DELAY_SECONDS, gc.collect))
        logger.info("Unloaded %s version %d", version.model_name, version.number)
        if self.statuses[version.number].state == ModelVersionStatus.UNLOADING:  # It may have been loaded again.
            self._set_state(version.number, ModelVersionStatus.END)

    def _set_state(self, number: int, state: int, error: str = "") -> None:
        status = {"error_code": error_codes_pb2.UNKNOWN if error else error_codes_pb2.OK, "error_message": error}
        self.statuses[number] = ModelVersionStatus(version=number, state=state, status=status)


def _load_if_unchanged(directory: str, file_stats: _FileStats, warm_up: bool) -> Servable:
    servable = Servable(directory, warm_up)
    if _read_file_stats(directory) != file_stats:
        servable.close()
        raise LoadError(f"Cannot load {directory}: its files changed while it loaded")
    return servable


def _read_file_stats(directory: str) -> _FileStats:
    paths = [os.path.join(parent, name) for parent, _, names in tf.io.gfile.walk(directory) for name in names]
    return {_read_file_stat(path) for path in paths}


def _read_file_stat(path: str) -> tuple[str, int, int]:
    try:
        stat = tf.io.gfile.stat(path)
    except tf.errors.NotFoundError:  # A concurrent copy has renamed it, or it is a dangling link.
        return path, -1, -1
    return path, stat.length, stat.mtime_nsec
