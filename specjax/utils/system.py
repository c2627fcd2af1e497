"""The cores, instructions and memory that this process may use."""

import os
from pathlib import Path
from typing import Any

import psutil

_CGROUP = Path("/sys/fs/cgroup")


def _container_numbers(name: str) -> list[int]:
    """The numbers in a cgroup file. The list is empty if the file is absent or sets no limit."""
    try:
        return [int(word) for word in (_CGROUP / name).read_text().split()]
    except (OSError, ValueError):
        return []


def usable_cores() -> int:
    """The number of physical cores, within the process's affinity and its container's quota.

    Hyper-threads are not counted: they gain nothing when memory bandwidth is the limit.
    """
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    if cpu_max := _container_numbers("cpu.max"):
        quota, period = cpu_max
        limits.append(quota // period)
    return max(min(limits), 1)


def multiplies_bfloat16(device: Any) -> bool:
    """Whether the device multiplies matrices faster in bfloat16 than in float32."""
    if device.platform != "cpu":
        return True
    cpuinfo = Path("/proc/cpuinfo")
    return cpuinfo.exists() and "avx512_bf16" in cpuinfo.read_text()


def free_host_memory() -> int:
    used = psutil.Process().memory_info().rss
    limits = _container_numbers("memory.max") + _container_numbers("memory/memory.limit_in_bytes")
    return min([psutil.virtual_memory().available, *(limit - used for limit in limits)])
