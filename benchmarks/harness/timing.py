"""Measures the time and memory of a command."""

import json
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.harness.context import Result

# A child's peak RSS starts at its parent's RSS, so a small intermediate process starts the command.
MEASUREMENT_SCRIPT = """
import resource, subprocess, sys
exit_code = subprocess.run(sys.argv[1:], stdout=sys.stderr).returncode
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print([exit_code, usage.ru_utime + usage.ru_stime, usage.ru_maxrss])
"""


def measure_command(module: str, *arguments: object, expected_exit_code: int = 0) -> Result:
    """Return the wall time, CPU time and peak memory of `python -m module`, including startup."""
    command = [sys.executable, "-m", module, *map(str, arguments)]
    start_time = time.perf_counter()
    output = subprocess.check_output([sys.executable, "-S", "-c", MEASUREMENT_SCRIPT, *command])
    exit_code, cpu_seconds, peak_kib = json.loads(output)
    if exit_code != expected_exit_code:
        raise subprocess.CalledProcessError(exit_code, command)
    return {
        "seconds": round(time.perf_counter() - start_time, 2),
        "cpu_seconds": round(cpu_seconds, 2),
        "peak_gb": round(peak_kib * 1024 / 1e9, 2),
    }


def measure_training(config: Path | str, job_directory: Path, *arguments: str) -> Result:
    """Measure `trainer.task` with a config file or a preset."""
    return measure_command("trainer.task", "--config", config, "--job-dir", job_directory, *arguments)


def measure_preprocessing(config: Path | str, job_directory: Path, *arguments: str) -> Result:
    """Measure `preprocessing.task` with a config file or a preset."""
    return measure_command("preprocessing.task", "--config", config, "--job-dir", job_directory, *arguments)
