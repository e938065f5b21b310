"""Runs Hearsay's compiled step on any device, with only JAX and NumPy. Usage: `python jax_peer.py RESULT < REQUEST`.

The request's `folder` is a directory written by `benchmarks/performance/compiled_step.py`. The script fails if its
losses differ from TensorFlow's.
"""

import json
import sys
import time
from pathlib import Path
from typing import Any

import jax
import jax.extend.backend
import numpy as np

RELATIVE_TOLERANCE = 1e-3  # A GPU multiplies matrices at reduced precision.


def time_steps(step_directory: Path) -> dict[str, Any]:
    """Return the loss, wall time and CPU time of each step. The first step includes compilation."""
    jax.config.update("jax_enable_x64", True)  # Otherwise int64 arguments are truncated to 32 bits.
    metadata = json.loads((step_directory / "step.json").read_text())
    device = jax.devices()[0]
    arguments = [jax.device_put(array, device) for array in np.load(step_directory / "arguments.npz").values()]
    losses = []
    timestamps = [(time.perf_counter(), time.process_time())]
    options = jax.extend.backend.get_compile_options(num_replicas=1, num_partitions=1)
    step = device.client.compile_and_load((step_directory / "step.mlir").read_text(), [device], options)
    for _ in metadata["losses"]:
        loss, *updated_values = jax.block_until_ready(step.execute(arguments))
        for index, value in zip(metadata["changed_arguments"], updated_values, strict=True):
            arguments[index] = value
        losses.append(float(loss))
        timestamps.append((time.perf_counter(), time.process_time()))
    np.testing.assert_allclose(losses, metadata["losses"], rtol=RELATIVE_TOLERANCE)
    seconds, cpu_seconds = np.diff(timestamps, axis=0).T.tolist()
    return {"device": device.device_kind, "losses": losses, "seconds": seconds, "cpu_seconds": cpu_seconds}


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(json.dumps(time_steps(Path(json.load(sys.stdin)["folder"]))))
