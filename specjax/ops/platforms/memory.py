"""How much memory is free on a platform's devices."""

import math
from typing import Any

import jax

from specjax.ops.api import Platform
from specjax.utils.system import free_host_memory


def free_memory(platform: Platform) -> int:
    """The free bytes on each of this host's devices. CPU devices share the host's memory."""
    devices = platform.devices
    stats = [device.memory_stats() or {} for device in devices.local]
    if platform.device.platform != "cpu" and "bytes_limit" in stats[0]:
        return min(each["bytes_limit"] - each["bytes_in_use"] for each in stats)
    if platform.device_memory is not None:
        fullest = max(map(_bytes_of_arrays, devices.local))
        return max(platform.device_memory - fullest, 0)
    return free_host_memory() // devices.num_on_host


def _bytes_of_arrays(device: Any) -> int:
    """What this process's arrays take of the device. Two that share their memory both count."""
    return sum(
        math.prod(array.sharding.shard_shape(array.shape)) * array.dtype.itemsize
        for array in jax.live_arrays(device.platform)
        if device in array.sharding.device_set
    )
