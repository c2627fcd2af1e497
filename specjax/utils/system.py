"""The cores, instructions and memory that this process may use."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import psutil

_CGROUP = Path("/sys/fs/cgroup")


def _container_numbers(name: str) -> list[int]:
    """The numbers in a control-group file; none if it is absent or sets no limit."""
    try:
        return [int(word) for word in (_CGROUP / name).read_text().split()]
    except (OSError, ValueError):
        return []


def usable_cores() -> int:
    """Physical cores, since two threads on one core gain nothing when memory is the limit."""
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    if quota := _container_numbers("cpu.max"):
        limits.append(quota[0] // quota[1])
    return max(min(limits), 1)


def multiplies_bfloat16(device: Any) -> bool:
    """Whether that is faster than float32."""
    if device.platform != "cpu":
        return True
    cpuinfo = Path("/proc/cpuinfo")
    return cpuinfo.exists() and "avx512_bf16" in cpuinfo.read_text()


def free_memory(devices: Sequence[Any]) -> int:
    """What each of these devices of one host can count on."""
    stats = [device.memory_stats() or {} for device in devices]
    if devices[0].platform != "cpu" and "bytes_limit" in stats[0]:
        return min(each["bytes_limit"] - each["bytes_in_use"] for each in stats)
    used = psutil.Process().memory_info().rss
    limits = _container_numbers("memory.max") + _container_numbers("memory/memory.limit_in_bytes")
    return min([psutil.virtual_memory().available, *(limit - used for limit in limits)]) // len(
        devices
    )
