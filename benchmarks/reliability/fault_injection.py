"""Jobs that are killed, run out of disk space or lose a worker, compared with uninterrupted jobs."""

import math
import shutil
import subprocess
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from benchmarks.harness.cluster_launcher import start_workers
from benchmarks.harness.context import BenchmarkContext, Result
from benchmarks.harness.jobs import open_dataset, read_metrics
from preprocessing.synthetic_data import generate_shop
from serving.saved_model.servable import Servable
from serving.saved_model.versions import list_version_directories

KILL_COUNT = 20
PHASES = ("preprocessing", "training", "export")
PHASE_BOUNDARIES = (".dataset-building-[0-9a-f]*", "checkpoints", "export/.draft-*", "export/1")
"""Glob patterns in the job directory. Pattern i appears when phase i starts, and pattern i + 1 when it ends."""
MID_TRAINING_CHECKPOINT = "checkpoints/*/*/ckpt-[3-9].index"
SELECTION_RECORDS = "checkpoints/*/chosen-*.json"
REUSED_SELECTION_MESSAGE = "reusing the hyperparameters"
RESUMED_FIT_MESSAGE = "resuming"
DISK_FRACTIONS = (0.02, 0.4, 0.9)


def inject_kills(context: BenchmarkContext) -> Iterator[Result]:
    """Kill and rerun jobs. The kills are spread over models and phases, at uniformly random times within a phase."""
    rng = np.random.default_rng(0)
    config_path = _write_shop(context)
    model_count = len(context.model_names)
    for model_index, model_name in enumerate(context.model_names):
        job_directory = context.work_directory / model_name
        arguments = _build_arguments(config_path, job_directory, model_name)
        with start_workers(1, *arguments) as (process,):
            boundary_times = [_wait_for_path(job_directory, pattern, process) for pattern in PHASE_BOUNDARIES]
            _wait_for_success(process)
        expected_metrics = read_metrics(job_directory)["test"]
        for kill_index in range(model_index, KILL_COUNT, model_count):
            shutil.rmtree(job_directory)
            phase_index = (kill_index // model_count + model_index + 1) % len(PHASES)
            delay = rng.uniform(0, boundary_times[phase_index + 1] - boundary_times[phase_index])
            with start_workers(1, *arguments) as (process,):
                _wait_for_path(job_directory, PHASE_BOUNDARIES[phase_index], process)
                _wait_for_path(job_directory, PHASE_BOUNDARIES[phase_index + 1], process, timeout=delay)
                was_running = process.poll() is None
            yield {
                "model": model_name,
                "phase": PHASES[phase_index],
                "after_seconds": round(delay, 2),
                "was_running": was_running,
                **_rerun_job(1, arguments, job_directory, expected_metrics),
            }


def inject_full_disk(context: BenchmarkContext) -> Iterator[Result]:
    """Run jobs on a tmpfs that is too small, then enlarge it. Run under `unshare --user --map-root-user --mount`."""
    config_path = _write_shop(context)
    mount_point = context.work_directory / "disk"
    mount_point.mkdir()
    job_directory = mount_point / "job"
    for model_name in context.model_names:
        reference_directory = context.work_directory / model_name
        _run_workers(1, _build_arguments(config_path, reference_directory, model_name))
        expected_metrics = read_metrics(reference_directory)["test"]
        required_bytes = sum(path.stat().st_size for path in reference_directory.rglob("*"))
        arguments = _build_arguments(config_path, job_directory, model_name)
        for fraction in DISK_FRACTIONS:
            size_option = f"size={int(fraction * required_bytes)}"
            subprocess.run(["mount", "-t", "tmpfs", "-o", size_option, "tmpfs", mount_point], check=True)
            try:
                with start_workers(1, *arguments) as (process,):
                    result = {"model": model_name, "disk_share": fraction} | _wait_for_exit(process)
                subprocess.run(["mount", "-o", f"remount,size={10 * required_bytes}", mount_point], check=True)
                yield result | _rerun_job(1, arguments, job_directory, expected_metrics)
            finally:
                subprocess.run(["umount", mount_point], check=True)


def inject_worker_loss(context: BenchmarkContext) -> Iterator[Result]:
    """Compare one process at two seeds, two workers, and two workers of which one is killed during training."""
    config_path = _write_shop(context)
    for model_index, model_name in enumerate(context.model_names):
        job_directory = context.work_directory / model_name
        arguments = _build_arguments(config_path, job_directory, model_name)
        test_metrics = {}
        for label, worker_count, seed in (("one", 1, 0), ("one, another seed", 1, 1), ("two", 2, 0)):
            _run_workers(worker_count, [*arguments, f"train.seed={seed}"])
            test_metrics[label] = read_metrics(job_directory)["test"]
            shutil.rmtree(job_directory)
        killed_index = model_index % 2
        with start_workers(2, *arguments) as processes:
            _wait_for_path(job_directory, MID_TRAINING_CHECKPOINT, processes[0])
            processes.pop(killed_index).kill()
            kill_time = time.monotonic()
            exit_status = _wait_for_exit(processes[0])
        yield {
            "model": model_name,
            "ndcg@20": {label: round(metrics["ndcg@20"], 5) for label, metrics in test_metrics.items()},
            **exit_status,
            "killed": ("chief", "worker")[killed_index],
            "seconds_to_end": round(time.monotonic() - kill_time, 1),
            **_rerun_job(2, arguments, job_directory, test_metrics["two"]),
        }


def _write_shop(context: BenchmarkContext) -> Path:
    return generate_shop(0, 1000, 600, purchases_per_user=12).write(context.work_directory / "shop")


def _build_arguments(config_path: Path, job_directory: Path, model_name: str) -> list[str]:
    arguments = ["--config", str(config_path), "--job-dir", str(job_directory), f"model.name={model_name}"]
    arguments += ["train.epochs=8", "train.checkpoint_seconds=0.1", "data.split.kind=random"]
    if model_name == "auto":
        arguments.append("model.audit=false")
    return arguments


def _wait_for_path(job_directory: Path, pattern: str, process: subprocess.Popen, timeout: float = math.inf) -> float:
    """Wait until a path matches `pattern` or `timeout` seconds pass, and return the monotonic time."""
    deadline = time.monotonic() + timeout
    while not any(job_directory.glob(pattern)) and time.monotonic() < deadline:
        if process.poll() is not None:
            raise RuntimeError(f"The job exited before {pattern} appeared: {process.communicate()[0]}")
        time.sleep(0.005)
    return time.monotonic()


def _wait_for_exit(process: subprocess.Popen) -> Result:
    output = process.communicate()[0]
    return {"status": process.returncode, "traceback": "Traceback" in output, "last_line": output.splitlines()[-1]}


def _wait_for_success(process: subprocess.Popen) -> list[str]:
    """Return the output lines of `process`, or raise an error if it fails."""
    output = process.communicate()[0]
    if process.returncode:
        raise RuntimeError(output)
    return output.splitlines()


def _run_workers(worker_count: int, arguments: Sequence[str]) -> list[str]:
    """Run a job to completion, and return the chief's output lines."""
    with start_workers(worker_count, *arguments) as processes:
        return _wait_for_success(processes[0])


def _rerun_job(worker_count: int, arguments: Sequence[str], job_directory: Path, expected_metrics: Result) -> Result:
    """Check that whatever the interrupted job published can be loaded, and then run the job again."""
    if (job_directory / "dataset").exists():
        open_dataset(job_directory)
    for version_directory in list_version_directories(str(job_directory / "export")).values():
        Servable(version_directory).close()
    finished_member_count = len(list(job_directory.glob(SELECTION_RECORDS)))
    output_lines = _run_workers(worker_count, arguments)
    metrics = read_metrics(job_directory)["test"]
    return {
        "largest_difference": max(abs(metrics[key] - expected) for key, expected in expected_metrics.items()),
        "finished_members": finished_member_count,
        "kept": sum(REUSED_SELECTION_MESSAGE in line for line in output_lines),
        "resumed_fits": sum(RESUMED_FIT_MESSAGE in line for line in output_lines),
        "left_in_export": sorted(path.name for path in (job_directory / "export").iterdir()),
    }
