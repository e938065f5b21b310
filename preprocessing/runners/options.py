"""Validates Beam options and runs a pipeline on the runner that they select. Every pipeline starts here.

To run on all runners, a pipeline must not use tagged outputs or counters, which the Dask runner lacks. It must not use
side inputs either, for which the Dask runner recomputes all earlier transforms once per partition.
"""

import argparse
import importlib.util
import logging
import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import apache_beam as beam
from apache_beam.options.pipeline_options import (
    FlinkRunnerOptions,
    PipelineOptions,
    PortableOptions,
    SetupOptions,
    SparkRunnerOptions,
    StandardOptions,
    WorkerOptions,
)
from apache_beam.runners.portability.flink_runner import MAGIC_HOST_NAMES
from apache_beam.runners.portability.spark_runner import LOCAL_MASTER_PATTERN

from configs.errors import UserError, find_closest_name, suggest_name
from configs.paths import is_remote_path
from preprocessing.runners.option_parser import find_unknown_flags, list_option_names
from preprocessing.runners.staging import build_wheel

DASK_RUNNER = "apache_beam.runners.dask.dask_runner.DaskRunner"
DEFAULT_RUNNER = "FnApiRunner"  # Beam's own default downloads a binary when it starts.


class SharedFileSystemOptions(PipelineOptions):
    """Declares `--shared_file_system`, which allows local paths on a remote runner."""

    @classmethod
    def _add_argparse_args(cls, parser: argparse.ArgumentParser) -> None:
        parser.add_argument("--shared_file_system", action="store_true", help="Workers mount this machine's paths.")


def build_pipeline_options(flags: Sequence[str], paths: Sequence[str] = ()) -> PipelineOptions:
    """Parse and validate Beam options.

    Args:
        flags: Beam's command-line arguments.
        paths: The paths and URLs that workers read or write.

    Raises:
        UserError: If the runner or a flag is unknown, or remote workers cannot access one of `paths`.
    """
    options = PipelineOptions(list(flags))
    standard = options.view_as(StandardOptions)
    standard.runner = _resolve_runner(standard.runner or DEFAULT_RUNNER)
    if flags and (standard.runner == DASK_RUNNER or _get_runner_name(options) in StandardOptions.LOCAL_RUNNERS):
        _reject_unknown_flags(flags)  # Other runners accept options that only their service declares.
    local_paths = [path for path in paths if not is_remote_path(path)]
    if local_paths and _has_remote_workers(options) and not options.view_as(SharedFileSystemOptions).shared_file_system:
        raise UserError(
            f"{local_paths[0]} is on this machine, where the workers of {_get_runner_name(options)} cannot access it. "
            "Use a path such as gs://bucket/directory or, if every worker mounts it, add --shared_file_system."
        )
    return options


def stage_package(options: PipelineOptions, paths: Sequence[str], staging_directory: str) -> None:
    """Add a wheel of the running code to `options`, unless workers are local or their environment is configured."""
    setup = options.view_as(SetupOptions)
    portable = options.view_as(PortableOptions)
    has_custom_environment = (
        setup.setup_file
        or setup.extra_packages
        or options.view_as(WorkerOptions).sdk_container_image
        or portable.environment_config
        or portable.environment_options
    )
    if _has_remote_workers(options) and not has_custom_environment:
        extra = "gcp" if any(path.startswith("gs://") for path in paths) else ""
        setup.extra_packages = [build_wheel(staging_directory, extra)]


@contextmanager
def open_pipeline(items: Sequence[Any], flags: Sequence[str], paths: Sequence[str]) -> Iterator[beam.PCollection]:
    """Yield a `PCollection` to apply transforms to, and run the pipeline to completion when the block exits.

    Args:
        items: The elements of the collection, none of which may be None.
        flags: Beam's command-line arguments.
        paths: The paths and URLs that workers read or write.
    """
    options = build_pipeline_options(flags, paths)
    is_dask = options.view_as(StandardOptions).runner == DASK_RUNNER
    open_runner_pipeline = _open_dask_pipeline if is_dask else _open_standard_pipeline
    with open_runner_pipeline(items, options, paths) as collection:
        yield collection


@contextmanager
def _open_dask_pipeline(
    items: Sequence[Any], options: PipelineOptions, paths: Sequence[str]
) -> Iterator[beam.PCollection]:
    from preprocessing.runners.dask_cluster import connect_cluster  # Dask is an optional dependency.

    with connect_cluster(options, paths) as cluster:
        pipeline = _create_pipeline(options)
        # Dask keeps the partition count of the first transform, and creates at most one partition per element.
        padding = [None] * (cluster.num_partitions - len(items))
        yield (
            pipeline
            | beam.Create([*items, *padding]).with_output_types(Any)
            | beam.Filter(lambda item: item is not None)
        )
        with _silence_runner_logs():
            cluster.run_pipeline(pipeline)


@contextmanager
def _open_standard_pipeline(
    items: Sequence[Any], options: PipelineOptions, paths: Sequence[str]
) -> Iterator[beam.PCollection]:
    with tempfile.TemporaryDirectory(prefix="hearsay-staging-") as staging_directory:
        stage_package(options, paths, staging_directory)
        options.view_as(StandardOptions).no_wait_until_finish = False  # Callers read the output after the block.
        with _silence_runner_logs(), _create_pipeline(options) as pipeline:
            yield pipeline | beam.Create(items)


def _resolve_runner(runner: str) -> str:
    """Return the class name or import path of `runner`, which may be abbreviated, as in `dask`."""
    names = {name.removesuffix("Runner").lower(): name for name in [*StandardOptions.KNOWN_RUNNER_NAMES, "DaskRunner"]}
    name = names.get(runner.rpartition(".")[2].lower().removesuffix("runner"))
    if name == "DaskRunner":
        if not importlib.util.find_spec("distributed"):
            raise UserError("DaskRunner requires Dask. In Hearsay's directory, run: pip install '.[dask]'")
        importlib.import_module(DASK_RUNNER.rpartition(".")[0])  # The import declares the runner's options.
        return DASK_RUNNER
    if "." in runner:
        return runner
    if name is None:
        raise UserError(f"Beam has no --runner={runner}. {suggest_name(runner, names.values())}")
    return name


def _get_runner_name(options: PipelineOptions) -> str:
    return options.view_as(StandardOptions).runner.rpartition(".")[2]


def _has_remote_workers(options: PipelineOptions) -> bool:
    """Return whether Beam starts workers on other machines. Dask workers already run, and are checked directly."""
    name = _get_runner_name(options)
    environment = options.view_as(PortableOptions).environment_type
    if name in (*StandardOptions.LOCAL_RUNNERS, "DaskRunner") or environment == "LOOPBACK":
        return False
    if name == "FlinkRunner" and not environment:
        return options.view_as(FlinkRunnerOptions).flink_master not in MAGIC_HOST_NAMES
    if name == "SparkRunner" and not environment:
        return not re.match(LOCAL_MASTER_PATTERN, options.view_as(SparkRunnerOptions).spark_master_url)
    return True


def _reject_unknown_flags(flags: Sequence[str]) -> None:
    unknown_flags = find_unknown_flags(flags)
    if not unknown_flags:
        return
    name = unknown_flags[0].partition("=")[0]
    if closest_name := find_closest_name(name, list_option_names()):
        hint = f"Did you mean '{closest_name}'?"
    else:
        hint = "A setting is written without dashes, as in train.epochs=10."
    raise UserError(f"{name} is not an option of this command or of Beam. {hint}")


def _create_pipeline(options: PipelineOptions) -> beam.Pipeline:
    if "Dataflow" in _get_runner_name(options) and not importlib.util.find_spec("google.auth"):
        raise UserError("DataflowRunner requires Google's libraries. In Hearsay's directory, run: pip install '.[gcp]'")
    try:
        return beam.Pipeline(options=options)
    except (ValueError, ImportError) as error:
        raise UserError(f"Invalid Beam options. {error}") from None


@contextmanager
def _silence_runner_logs() -> Iterator[None]:
    """Hide the traceback that a local runner logs for each failed transform. The exception still propagates."""
    runner_logger = logging.getLogger("apache_beam.runners")
    previous_level = runner_logger.level
    runner_logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        runner_logger.setLevel(previous_level)
