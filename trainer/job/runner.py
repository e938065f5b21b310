"""Runs one job, from input tables to a published version."""

import dataclasses
import functools
import io
import json
import logging
import posixpath
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow.parquet as pq
import tensorflow as tf

from configs.errors import RunError
from configs.job import JobConfig
from preprocessing.columns import DataSplit
from preprocessing.dataset.manifest import describe_manifest
from preprocessing.dataset.reader import Dataset
from preprocessing.features.cache import FeatureCache
from preprocessing.pipeline.build import ensure_dataset
from preprocessing.storage.array_files import to_npz
from preprocessing.storage.atomic_files import write_file
from preprocessing.storage.locking import acquire_lock
from serving.saved_model.signatures import RecommenderModule
from trainer.analysis.models.registry import analyze_model
from trainer.evaluation.gate import GateResult, evaluate_gate
from trainer.evaluation.retention import count_input
from trainer.export.builder import build_recommender
from trainer.job.experiment import Experiment, ExperimentResult, FinalModel
from trainer.job.publication import REJECTED_EXIT_CODE, ExportDirectory
from trainer.job.run_directory import (
    CONFIG_FILE,
    CONFIG_HEADER,
    LOCK_FILE,
    METRICS_FILE,
    METRICS_PREFIX,
    REPORT_FILE,
    RunDirectory,
    check_overwritable,
    read_metrics,
    write_config,
)
from trainer.job.timing import StageTimer
from trainer.report.example_recommendations import build_example_section
from trainer.report.html import PAGE_PREFIX
from trainer.report.overview import JobReport, describe_gate
from trainer.runtime.id_hashing import hash_pairs_by_split
from trainer.selection.selector import ModelSelector, create_selector
from trainer.training.multi_worker import Cluster
from trainer.training.trainer import Trainer
from trainer.training.warm_start import WarmStart, write_pair_hashes

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class JobResult:
    """The result of `run_job`.

    Attributes:
        version_directory: The live version.
        metrics: The content of `metrics.json`.
        summary: The result tables, conclusion and output paths, as text for a command to print.
    """

    version_directory: str
    metrics: dict[str, Any]
    summary: str


class GateRejectionError(RunError):
    """The gate rejected the new model. Its report and metrics were written, and `summary` describes them."""

    def __init__(self, gate: GateResult, summary: str) -> None:
        super().__init__(describe_gate(gate), REJECTED_EXIT_CODE)
        self.summary = summary


def run_job(
    config: JobConfig, job_dir: str, beam_options: Sequence[str] = (), cluster: Cluster | None = None
) -> JobResult:
    """Preprocess, train, evaluate and publish, reusing whatever an earlier run with the same inputs completed.

    Args:
        config: The job's settings.
        job_dir: The directory for the dataset, checkpoints, report and, by default, the export.
        beam_options: Command-line flags for the Beam pipelines.
        cluster: The other workers, for multi-worker training.

    Raises:
        UserError: If the settings or the input are invalid.
        RunError: If the input is below `export.min_retention`, or if the gate rejects the new model.
    """
    export_directory = ExportDirectory(config.export, job_dir)
    for name, prefix in ((CONFIG_FILE, CONFIG_HEADER), (METRICS_FILE, METRICS_PREFIX), (REPORT_FILE, PAGE_PREFIX)):
        check_overwritable(posixpath.join(job_dir, name), prefix)

    with acquire_lock(posixpath.join(job_dir, LOCK_FILE), wait=False):
        timer = StageTimer()
        with timer.measure_stage("preprocessing"):
            dataset = ensure_dataset(config.data, job_dir, beam_options)
        logger.info("%s", "\n".join(describe_manifest(dataset.manifest)))
        selector = create_selector(config)
        selector.check_tables(dataset.manifest)

        job = _Job(config, job_dir, dataset, export_directory, timer)
        result = job.find_existing_result() or job.run_stages(selector, cluster)
        export_directory.prune_versions()
    return result


class _Job:
    """The stages that follow preprocessing."""

    def __init__(
        self, config: JobConfig, job_dir: str, dataset: Dataset, export_directory: ExportDirectory, timer: StageTimer
    ) -> None:
        self._config = config
        self._job_dir = job_dir
        self._dataset = dataset
        self._export_directory = export_directory
        self._timer = timer
        self._report_path = posixpath.join(job_dir, REPORT_FILE)
        self._metrics_path = posixpath.join(job_dir, METRICS_FILE)
        self._run = RunDirectory(config, dataset, job_dir)
        self._live_version = export_directory.find_live_version()
        # Set if an earlier run published this model, even if it was killed before it wrote the report.
        self._published_version = export_directory.find_published_version(self._run)

    @functools.cached_property
    def _input_counts(self) -> dict[str, int]:
        return count_input(self._dataset)

    def find_existing_result(self) -> JobResult | None:
        """Return the live version if this run has already completed, or if its version was rolled back."""
        if not self._live_version:
            return None
        metrics = read_metrics(self._job_dir)
        if self._published_version:
            if metrics.get("run") != self._run.run_digest or not tf.io.gfile.exists(self._report_path):
                return None
            summary = f"Nothing has changed since {self._live_version} was published."
        elif number := self._export_directory.find_rolled_back_number(self._run, self._live_version):
            summary = (
                f"Version {number} had this input and these settings, and was deleted, so {self._live_version} stays "
                "live. To publish again, change the input or a setting such as train.seed."
            )
        else:
            return None
        return JobResult(self._live_version, metrics, summary)

    def run_stages(self, selector: ModelSelector, cluster: Cluster | None) -> JobResult:
        """Train, gate, publish and report."""
        if self._live_version and not self._published_version:
            self._export_directory.check_retention(self._live_version, self._dataset, self._input_counts)
        write_config(self._config, self._job_dir)
        trainer = self._create_trainer(cluster)
        if trainer.warm_start:
            self._dataset = trainer.warm_start.dataset
        experiment = Experiment(self._config, self._dataset, selector, trainer, self._timer).run_stages()
        gate = self._evaluate_gate(experiment.model)
        rejection = gate if gate and not gate.passed else None

        with self._timer.measure_stage("export"):
            module, search = self._build_module(experiment)
            version = None if rejection else self._publish_module(module, search, experiment.model, trainer)
        with self._timer.measure_stage("report"):
            report = self._write_report(experiment, gate, module)
        # After a rejection, the next warm start must begin from the live version's parameters again.
        checkpoints = self._run.warm_start_checkpoints if rejection else trainer.checkpoint_directory
        self._write_metrics(report, version, checkpoints, search)

        paths = [f"report: {self._report_path}", f"metrics: {self._metrics_path}"]
        if rejection:
            raise GateRejectionError(rejection, report.format_summary(paths))
        assert version is not None
        return JobResult(version, read_metrics(self._job_dir), report.format_summary([*paths, f"export: {version}"]))

    def _create_trainer(self, cluster: Cluster | None) -> Trainer:
        checkpoint_directory = self._run.prepare_subdirectory("checkpoints", self._run.training_digest)
        tensorboard_directory = self._run.prepare_subdirectory("tensorboard", self._run.training_digest)
        warm_start = None
        if self._run.warm_start_checkpoints:
            with self._timer.measure_stage("training"):
                warm_start = WarmStart.from_checkpoints(self._run.warm_start_checkpoints, self._dataset)
        return Trainer(
            self._config.train,
            checkpoint_directory,
            tensorboard_directory,
            feature_cache=FeatureCache.from_dataset(self._dataset),
            cluster=cluster,
            warm_start=warm_start,
            min_accounts=self._config.export.min_accounts,
        )

    def _evaluate_gate(self, model: FinalModel) -> GateResult | None:
        if self._published_version or not self._config.export.gate:
            return None
        live_version = self._export_directory.find_live_version()  # Another job may have published during training.
        if not live_version:
            return None
        with self._timer.measure_stage("gate"):
            return evaluate_gate(live_version, self._dataset, model.data, model.fit_without_test_rows)

    def _build_module(self, experiment: ExperimentResult) -> tuple[RecommenderModule, dict[str, Any]]:
        """Return the module to save, and the description of its top-k search."""
        model = experiment.model
        members = experiment.selection.member_settings
        return build_recommender(model.ranker, members, self._dataset, model.data, self._config.export)

    def _publish_module(
        self, module: RecommenderModule, search: dict[str, Any], model: FinalModel, trainer: Trainer
    ) -> str:
        version = self._published_version
        if not version:
            seen_pairs = self._record_training_pairs(trainer.checkpoint_directory, model.last_seen_split)
            self._run.write_origin(trainer.checkpoint_directory)
            metadata = {
                "model": self._config.model.name,
                "run": self._run.run_digest,
                "search": search,
                "counts": self._input_counts,
            }
            example_user_id = self._dataset.read_ids("user")[np.argmax(model.ranker.is_known)]
            version = self._export_directory.publish_module(module, self._run, example_user_id, metadata, seen_pairs)
        self._export_directory.record_version(version, self._run)
        return version

    def _record_training_pairs(self, checkpoint_directory: str, last_seen_split: DataSplit) -> bytes:
        """Store each split's (user, item) hashes for a later warm start, and serialize the seen ones for the gate."""
        pair_hashes = hash_pairs_by_split(self._dataset)
        write_pair_hashes(pair_hashes, checkpoint_directory)
        return to_npz({split.label: pair_hashes[split.label] for split in DataSplit if split <= last_seen_split})

    def _write_report(
        self, experiment: ExperimentResult, gate: GateResult | None, module: RecommenderModule
    ) -> JobReport:
        model = experiment.model
        analyses = list(experiment.analyses)
        if not experiment.selection.is_ensemble:
            model_analysis = analyze_model(experiment.selection.members[0].settings, model.data, model.ranker.scorer)
            if model_analysis is not None:
                analyses.append(model_analysis)
        report = JobReport(
            model_name=self._config.model.name,
            manifest=self._dataset.manifest,
            metrics=experiment.metrics,
            selection=experiment.selection,
            analyses=analyses,
            gate=gate,
            shows_user_ids=self._config.export.name_people,
        )
        self._write_analysis_files(report)
        examples = build_example_section(module, self._dataset, model.data, model.ranker)
        write_file(self._report_path, report.render_html(examples))
        return report

    def _write_analysis_files(self, report: JobReport) -> None:
        directory = self._run.prepare_subdirectory("findings", self._run.run_digest)
        for section in report.analysis_sections:
            for name, table in section.files.items():
                content = io.BytesIO()
                pq.write_table(table, content)
                path = posixpath.join(directory, f"{name}.parquet")
                write_file(path, content.getvalue())
                logger.info("%s: %s", name, path)

    def _write_metrics(
        self, report: JobReport, version: str | None, checkpoint_directory: str | None, search: dict[str, Any]
    ) -> None:
        metrics = {
            "run": self._run.run_digest,
            "model": report.model_name,
            "export": version,
            "checkpoints": self._run.to_relative_path(checkpoint_directory),
            "gate": report.gate.to_json() if report.gate else None,
            "search": search,
            "timing": self._timer.seconds,
            **report.metrics.to_json(),
            "findings": {name: table for section in report.analysis_sections for name, table in section.tables.items()},
        }
        write_file(self._metrics_path, json.dumps(metrics, indent=2) + "\n")
