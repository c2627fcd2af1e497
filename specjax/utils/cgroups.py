"""The limits that Linux's control groups set, as containers, Slurm and systemd do.

A group's limit holds for all processes below it, so the process's own group and each of its
ancestors count. A host may have version 1, version 2, or some controllers in each.
"""

import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_PROCESS = Path("/proc/self")


def core_limits() -> Iterator[int]:
    """The whole cores that each group's quota of CPU time amounts to."""
    for group in _groups("cpu"):
        version_1 = _numbers(group / "cpu.cfs_quota_us") + _numbers(group / "cpu.cfs_period_us")
        numbers = _numbers(group / "cpu.max") or version_1
        if len(numbers) == 2:
            quota, period = numbers
            yield quota // period


def memory_left() -> Iterator[int]:
    """The bytes that are left under each group's limit, after what all its processes hold."""
    for group in _groups("memory"):
        stats = _memory_stats(group)
        # Beyond memory.high a process is not killed, but it is slowed almost to a halt.
        limits = _numbers(group / "memory.max") + _numbers(group / "memory.high")
        limits += _numbers(group / "memory.limit_in_bytes")
        if "hierarchical_memory_limit" in stats:  # it covers ancestors that a container hides
            limits.append(stats["hierarchical_memory_limit"])
        if limits:
            yield max(min(limits) - _held_memory(group, stats), 0)


def _held_memory(group: Path, stats: dict[str, int]) -> int:
    """The group's usage, without the caches that the kernel drops when it needs room.

    The entries "file" and "cache" would not do: they include shared memory, which it cannot drop.
    """
    if usage := _numbers(group / "memory.current"):
        caches = ["active_file", "inactive_file", "slab_reclaimable"]
    else:
        usage = _numbers(group / "memory.usage_in_bytes")
        caches = ["total_active_file", "total_inactive_file"]
    reclaimable = sum(stats.get(name, 0) for name in caches)
    return max(sum(usage) - reclaimable, 0)


def _memory_stats(group: Path) -> dict[str, int]:
    entries = (line.split() for line in _read(group / "memory.stat").splitlines())
    return {name: int(value) for name, value in entries}


def _groups(controller: str) -> Iterator[Path]:
    """The folders of the process's group and of its ancestors, as far as a mount shows them."""
    for line in _read(_PROCESS / "cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers:
            mounts = _mounts("cgroup2")
        elif controller in controllers.split(","):
            mounts = _mounts("cgroup", controller)
        else:
            continue
        own = PurePosixPath(name)
        if ".." in own.parts:  # the group is outside the process's namespace
            continue
        for root, mount_point in mounts:
            for group in (own, *own.parents):
                if group.is_relative_to(root):
                    yield mount_point / group.relative_to(root)


def _mounts(file_system: str, option: str | None = None) -> Iterator[tuple[str, Path]]:
    """Each mount's topmost group, which in a container may be its own, and that group's folder."""
    for line in _read(_PROCESS / "mountinfo").split("\n"):
        place, _, source = line.partition(" - ")
        kind, *details = source.split(" ")
        if kind == file_system and (option is None or option in details[-1].split(",")):
            root, mount_point = place.split(" ")[3:5]
            yield _unescaped(root), Path(_unescaped(mount_point))


def _unescaped(path: str) -> str:
    """The table of mounts writes spaces and backslashes in octal."""
    return re.sub(r"\\([0-7]{3})", lambda escape: chr(int(escape[1], 8)), path)


def _numbers(file: Path) -> list[int]:
    """The list is empty if the file is absent, or says with "max" or -1 that there is no limit."""
    words = _read(file).split()
    return [int(word) for word in words] if all(map(str.isdecimal, words)) else []


def _read(file: Path) -> str:
    """A group has only its controllers' files, and other systems than Linux have none."""
    try:
        return os.fsdecode(file.read_bytes())
    except OSError:
        return ""
