"""A job's access to the export directory: the checks before publication, publication itself, and pruning."""

import logging
import posixpath
from contextlib import AbstractContextManager
from typing import Any

from configs.errors import RunError
from configs.job import ExportConfig
from preprocessing.dataset.reader import Dataset
from preprocessing.storage.locking import acquire_lock
from serving.saved_model.publisher import check_writable, prune_versions, publish_version
from serving.saved_model.signatures import RecommenderModule
from serving.saved_model.versions import find_live_version, read_metadata
from trainer.evaluation.gate import SEEN_PAIRS_FILE
from trainer.evaluation.retention import find_retention_violations
from trainer.job.run_directory import LOCK_FILE, RunDirectory
from trainer.job.version_log import VersionLog, parse_version_number

logger = logging.getLogger(__name__)

REJECTED_EXIT_CODE = 3


class ExportDirectory:
    """The directory of numbered versions, which several jobs may use at once."""

    def __init__(self, config: ExportConfig, job_dir: str) -> None:
        """Raise `UserError` if the directory is not writable, so that a job fails before it trains."""
        self._config = config
        self._path = config.dir or posixpath.join(job_dir, "export")
        self._version_log = VersionLog(config.dir or job_dir)
        check_writable(self._path)

    def find_live_version(self) -> str | None:
        """Return the directory of the version that a server would load."""
        return find_live_version(self._path)

    def find_published_version(self, run: RunDirectory) -> str | None:
        """Return the live version if `run` published it."""
        version = self.find_live_version()
        if version and (read_metadata(version) or {}).get("run") == run.run_digest:
            return version
        return None

    def find_rolled_back_number(self, run: RunDirectory, live_version: str) -> int | None:
        """Return the number of a deleted version, newer than `live_version`, with the input and settings of `run`."""
        number = self._version_log.find_last_version(run.input_digest)
        return number if number > parse_version_number(live_version) else None

    def check_retention(self, live_version: str, dataset: Dataset, counts: dict[str, int]) -> None:
        """Raise `RunError` if `dataset` retains less than `export.min_retention` of the live version's input."""
        min_retention = self._config.min_retention
        if violations := find_retention_violations(live_version, dataset, counts, min_retention):
            raise RunError(
                f"Compared with {live_version}, the input has only {', '.join(violations)}, which is below "
                f"export.min_retention={min_retention:g}. Nothing was trained or published. Check that the input is "
                "complete. If the loss is intended, run once with export.min_retention=0.",
                REJECTED_EXIT_CODE,
            )

    def publish_module(
        self,
        module: RecommenderModule,
        run: RunDirectory,
        example_user_id: str,
        metadata: dict[str, Any],
        seen_pairs: bytes,
    ) -> str:
        """Publish `module` under a version number that was never used, and return its directory.

        Args:
            module: The recommender to save.
            run: The run that trained it.
            example_user_id: A known user, for the warm-up requests.
            metadata: Stored with the version.
            seen_pairs: The content of `SEEN_PAIRS_FILE`, which the next job's gate reads.
        """
        with self._acquire_lock():
            last_number = max(run.find_last_version(self._path), self._version_log.find_last_version())
            assets = {SEEN_PAIRS_FILE: seen_pairs}
            return publish_version(module, self._path, example_user_id, metadata, assets, last_number)

    def record_version(self, version_directory: str, run: RunDirectory) -> None:
        """Add a version to the log, so that deleting it later counts as a rollback."""
        with self._acquire_lock():
            self._version_log.add_version(version_directory, run.input_digest)

    def prune_versions(self) -> None:
        """Delete the oldest versions beyond `export.keep_versions`, if that is set."""
        if self._config.keep_versions:
            with self._acquire_lock():
                for path in prune_versions(self._path, self._config.keep_versions):
                    logger.info("deleted: %s", path)

    def _acquire_lock(self) -> AbstractContextManager[None]:
        return acquire_lock(posixpath.join(self._path, LOCK_FILE), wait=True)
