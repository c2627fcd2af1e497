"""The cores, instructions and memory that this process may use."""

import os
from pathlib import Path
from typing import Any

import psutil

from specjax.utils import cgroups


def usable_cores() -> int:
    """The number of physical cores, within the process's affinity and its control groups' quotas.

    Hyper-threads are not counted: they gain nothing when memory bandwidth is the limit.
    """
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    limits.extend(cgroups.core_limits())
    return max(min(limits), 1)


def multiplies_bfloat16(device: Any) -> bool:
    """Whether the device multiplies matrices faster in bfloat16 than in float32."""
    if device.platform != "cpu":
        return True
    cpuinfo = Path("/proc/cpuinfo")
    return cpuinfo.exists() and "avx512_bf16" in cpuinfo.read_text()


def free_host_memory() -> int:
    """The bytes that the host has available, within the limits of the process's control groups."""
    return min([psutil.virtual_memory().available, *cgroups.memory_left()])
