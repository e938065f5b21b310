"""The files in a job directory, and the digests that decide which of them a run can reuse."""

import hashlib
import json
import logging
import posixpath
import re
from typing import Any

import tensorflow as tf

from configs.errors import UserError
from configs.job import ExportConfig, JobConfig
from configs.loading import dump_config, resolve_path
from preprocessing.dataset.reader import Dataset
from preprocessing.storage.atomic_files import read_text, write_file
from trainer.job.migration import find_added_train_keys
from trainer.job.version_log import parse_version_number

logger = logging.getLogger(__name__)

CONFIG_FILE = "config.yaml"
METRICS_FILE = "metrics.json"
REPORT_FILE = "report.html"
ORIGIN_FILE = "origin.json"
LOCK_FILE = ".hearsay-lock"
CONFIG_HEADER = "# The resolved settings of this Hearsay job. Each run rewrites this file.\n"
METRICS_PREFIX = '{\n  "run": '

TRAIN_KEYS = {"seed", "epochs", "patience", "min_gain", "batch_size"}
"""The `train` settings that affect every model's checkpoints."""
PUBLICATION_KEYS = {"dir", "gate", "keep_versions", "min_retention"}
"""The `export` settings that do not affect the content of a version."""
EXPORT_REVISION = 2
"""Incremented when responses change, so that a run on unchanged input replaces an earlier release's export."""


class RunDirectory:
    """A job directory as seen by one run, which is identified by digests of its dataset and settings.

    Attributes:
        warm_start_checkpoints: The checkpoint directory that training starts from, or None.
        training_digest: Covers everything that affects the trained parameters.
        run_digest: Also covers everything that affects the report and the export.
        input_digest: Like `run_digest`, but independent of `warm_start_checkpoints`.
    """

    def __init__(self, config: JobConfig, dataset: Dataset, job_dir: str) -> None:
        self._config = config
        self._job_dir = job_dir
        self._dataset_fingerprint = dataset.manifest.fingerprint

        train_keys = TRAIN_KEYS | config.model.extra_train_keys | find_added_train_keys(config.train)
        self._from_scratch_digest = self._compute_digest("", task=True, model=True, train=train_keys)
        self.warm_start_checkpoints = self._find_warm_start_checkpoints()
        self.training_digest = self._from_scratch_digest
        if self.warm_start_checkpoints:
            source_name = posixpath.basename(self.warm_start_checkpoints)
            self.training_digest = self._compute_digest(self._from_scratch_digest + source_name)
        self.run_digest = self._compute_export_digest(self.training_digest)
        self.input_digest = self._compute_export_digest(self._from_scratch_digest)

    def prepare_subdirectory(self, parent_name: str, digest: str) -> str:
        """Return `parent_name/hearsay-<digest>`, and delete its siblings except the source of a warm start."""
        parent = posixpath.join(self._job_dir, parent_name)
        current_name = f"hearsay-{digest}"
        kept_names = {current_name, posixpath.basename(self.warm_start_checkpoints or "")}
        for entry in tf.io.gfile.listdir(parent) if tf.io.gfile.isdir(parent) else ():
            name = entry.rstrip("/")
            if re.fullmatch("hearsay-[0-9a-f]{16}", name) and name not in kept_names:
                tf.io.gfile.rmtree(posixpath.join(parent, name))
        return posixpath.join(parent, current_name)

    def write_origin(self, checkpoint_directory: str) -> None:
        """Mark `checkpoint_directory` as complete, so that a later job can warm-start from it."""
        origin = {"fresh": self._from_scratch_digest, "source": self.to_relative_path(self.warm_start_checkpoints)}
        write_file(posixpath.join(checkpoint_directory, ORIGIN_FILE), json.dumps(origin))

    def to_relative_path(self, path: str | None) -> str | None:
        """Make a path inside the job directory relative to it, so that the directory can be moved."""
        return path and path.removeprefix(self._job_dir.rstrip("/") + "/")

    def find_last_version(self, export_directory: str) -> int:
        """Return the last version number in `export_directory` that this job or its warm start source recorded.

        The version may have been deleted since. The result is 0 if there is none.
        """
        job_directories = filter(None, (self._job_dir, self._config.train.warm_start))
        versions = filter(None, (read_metrics(directory).get("export") for directory in job_directories))
        parent = export_directory.rstrip("/")
        return max((parse_version_number(path) for path in versions if posixpath.dirname(path) == parent), default=0)

    def _compute_digest(self, salt: str, **included_settings: bool | set[str]) -> str:
        text = self._dataset_fingerprint + salt + self._config.model_dump_json(include=included_settings)
        return hashlib.sha256(text.encode()).hexdigest()[:16]

    def _compute_export_digest(self, training_digest: str) -> str:
        export_keys = set(ExportConfig.model_fields) - PUBLICATION_KEYS
        salt = f"{training_digest} {EXPORT_REVISION}"
        return self._compute_digest(salt, tuning=True, evaluation=True, train={"refit"}, export=export_keys)

    def _find_warm_start_checkpoints(self) -> str | None:
        source_job = self._config.train.warm_start
        if not source_job:
            return None
        metrics = read_metrics(source_job)
        is_same_job = source_job.rstrip("/") == self._job_dir.rstrip("/")
        if not metrics and not is_same_job:
            raise UserError(
                f"train.warm_start: {source_job} holds no finished job. Name a directory that has {METRICS_FILE}."
            )
        checkpoints = resolve_path(metrics["checkpoints"], source_job) if metrics.get("checkpoints") else None
        origin_text = read_text(posixpath.join(checkpoints, ORIGIN_FILE)) if checkpoints else ""
        if not origin_text:
            logger.info("Training from scratch: %s has no parameters to start from.", source_job)
            return None
        origin = json.loads(origin_text)
        if is_same_job and origin.get("fresh") == self._from_scratch_digest:
            # This training has already finished. Reusing its source reproduces its digest, so that it is not repeated.
            return resolve_path(origin["source"], source_job) if origin["source"] else None
        return checkpoints


def check_overwritable(path: str, expected_prefix: str) -> None:
    """Raise `UserError` if `path` exists without `expected_prefix`, which marks the files that a job writes."""
    if tf.io.gfile.exists(path) and not read_text(path).startswith(expected_prefix):
        raise UserError(f"The job would overwrite {path}, which it did not write. Rename it, or use another --job-dir.")


def write_config(config: JobConfig, job_dir: str) -> str:
    """Write the resolved `config` to `job_dir`, and return the file's path."""
    path = posixpath.join(job_dir, CONFIG_FILE)
    check_overwritable(path, CONFIG_HEADER)
    write_file(path, CONFIG_HEADER + dump_config(config))
    return path


def read_metrics(job_dir: str) -> dict[str, Any]:
    """Return the content of `metrics.json`, or an empty dict if no job has finished in `job_dir`."""
    text = read_text(posixpath.join(job_dir, METRICS_FILE))
    return json.loads(text) if text.startswith(METRICS_PREFIX) else {}
