"""Adds to Beam's Dask runner: worker validation, partitioning, failure detection and connection cleanup."""

import dataclasses
import logging
import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import apache_beam as beam
import dask.config
import distributed
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.runners.dask.dask_runner import DaskOptions
from distributed.client import ClosedClientError
from distributed.comm import CommClosedError

from configs import set_environment_defaults
from configs.errors import RunError, UserError
from configs.paths import is_remote_path

PARTITIONS_PER_THREAD = 4
CONNECT_TIMEOUT_SECONDS = 30
WORKER_TIMEOUT_SECONDS = 300.0
POLL_INTERVAL_SECONDS = 1.0


@dataclasses.dataclass(frozen=True)
class Cluster:
    """A connection to a Dask scheduler, and the number of partitions that keeps all its workers busy."""

    client: distributed.Client
    num_partitions: int

    def run_pipeline(self, pipeline: beam.Pipeline) -> None:
        """Run `pipeline` to completion, and raise a `RunError` if the workers or the scheduler are lost."""
        result: Any = pipeline.run()
        with result.client:  # Closing the client cancels the remaining tasks after a failure.
            try:
                while not all(future.done() for future in result.futures):
                    _wait_for_worker(self.client)
                    try:
                        distributed.wait(result.futures, POLL_INTERVAL_SECONDS)
                    except TimeoutError:
                        continue
                result.wait_until_finish()
            except distributed.KilledWorker as error:
                raise RunError(
                    f"Dask workers died repeatedly on one task, the last at {error.last_worker.address}. "
                    "See their logs, and give each thread 2 GB of memory or more."
                ) from None
            except distributed.CancelledError, CommClosedError, ClosedClientError:
                raise RunError("The Dask scheduler disconnected or canceled the tasks. Run again.") from None


@contextmanager
def connect_cluster(options: PipelineOptions, paths: Sequence[str]) -> Iterator[Cluster]:
    """Connect to the scheduler that `options` name, or start a local cluster.

    Args:
        options: The pipeline options. The scheduler's address and the partition count are filled in.
        paths: The paths and URLs that workers read or write. Every worker must have the local ones.
    """
    dask_options = options.view_as(DaskOptions)
    with ExitStack() as stack:
        if not (dask_options.address or dask_options.scheduler_file):
            dask_options.address = stack.enter_context(start_local_cluster()).scheduler_address
        client = stack.enter_context(_create_client(dask_options))
        _wait_for_worker(client)
        _check_workers(client, [path for path in paths if not is_remote_path(path)])
        # Workers that import only `serving` do not set the defaults themselves.
        client.run(set_environment_defaults, on_error="ignore")
        num_partitions = dask_options.npartitions or PARTITIONS_PER_THREAD * max(1, sum(client.nthreads().values()))
        if not dask_options.partition_size:  # By default, Beam puts up to 128 elements in one partition.
            dask_options.npartitions = num_partitions
        yield Cluster(client, num_partitions)


@contextmanager
def start_local_cluster(**cluster_options: Any) -> Iterator[distributed.LocalCluster]:
    """Start one worker process per core, listening only on loopback and without a dashboard."""
    logging.getLogger("distributed").setLevel(logging.WARNING)
    scheduler_options = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with (
        tempfile.TemporaryDirectory(prefix="hearsay-dask-") as directory,
        dask.config.set(temporary_directory=directory),
        distributed.LocalCluster(
            host="127.0.0.1", threads_per_worker=1, scheduler_kwargs=scheduler_options, **cluster_options
        ) as cluster,
    ):
        yield cluster


def _create_client(options: DaskOptions) -> distributed.Client:
    scheduler = {"address": options.address} if options.address else {"scheduler_file": options.scheduler_file}
    try:
        return distributed.Client(**scheduler, timeout=options.timeout or CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot reach the Dask scheduler: {error}. Check --dask_client_address.") from None


def _wait_for_worker(client: distributed.Client) -> None:
    try:
        client.wait_for_workers(1, WORKER_TIMEOUT_SECONDS)
    except TimeoutError:
        raise RunError(
            f"The Dask cluster has had no worker for {WORKER_TIMEOUT_SECONDS:g} seconds. Start some, and run again."
        ) from None


def _check_workers(client: distributed.Client, local_paths: list[str]) -> None:
    # A nested function is pickled by value, so it also runs on a worker that lacks this package.
    def find_missing_requirement(paths: list[str]) -> str | None:
        from importlib.util import find_spec

        if not (find_spec("preprocessing") and find_spec("apache_beam")):
            return "Hearsay. Install the same version on the scheduler and on every worker"
        missing_paths = [path for path in paths if not os.path.exists(path)]
        if missing_paths:
            return f"{missing_paths[0]}. Mount it there, or use a path such as gs://bucket/directory"
        return None

    for worker, missing in client.run(find_missing_requirement, local_paths, on_error="ignore").items():
        if missing:
            raise UserError(f"The Dask worker at {worker} cannot find {missing}.")
