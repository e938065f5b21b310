"""Device memory limits.

These are totals rather than free memory, so that a resumed run selects the same graph mode as the interrupted one.
"""

import ctypes
import os
from pathlib import Path

import tensorflow as tf

CGROUP_ROOT = Path("/sys/fs/cgroup")
PROCESS_CGROUPS_FILE = Path("/proc/self/cgroup")


def has_gpu() -> bool:
    return bool(tf.config.get_visible_devices("GPU"))


def get_gpu_memory_bytes() -> int:
    """Return the total memory of the smallest visible GPU."""
    driver = ctypes.CDLL("libcuda.so.1")  # TensorFlow reports only the memory that was free at startup.
    totals = []
    for gpu in tf.config.get_visible_devices("GPU"):
        device = ctypes.c_int()
        total = ctypes.c_size_t()
        driver.cuDeviceGet(ctypes.byref(device), int(gpu.name.rpartition(":")[2]))
        driver.cuDeviceTotalMem_v2(ctypes.byref(total), device)
        totals.append(total.value)
    return min(totals)


def get_host_memory_bytes() -> int:
    """Return the minimum of the physical memory and the limits of this process's cgroups and their ancestors."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    lines = PROCESS_CGROUPS_FILE.read_text().splitlines() if PROCESS_CGROUPS_FILE.exists() else []
    for line in lines:
        _, controllers, name = line.split(":", 2)
        file_name = "memory.limit_in_bytes" if controllers else "memory.max"  # cgroup v1 or v2.
        cgroup = Path(name.lstrip("/"))
        for directory in (cgroup, *cgroup.parents):
            path = CGROUP_ROOT / controllers / directory / file_name
            limit = path.read_text().strip() if path.exists() else "max"
            if limit != "max":
                limits.append(int(limit))
    return min(limits)
