"""How much memory is free on a platform's devices."""

from specjax.ops.api import Platform
from specjax.utils.system import free_host_memory


def free_memory(platform: Platform) -> int:
    """The free bytes on each of this host's devices. CPU devices share the host's memory."""
    devices = platform.devices
    stats = [device.memory_stats() or {} for device in devices.local]
    if platform.device.platform != "cpu" and "bytes_limit" in stats[0]:
        return min(each["bytes_limit"] - each["bytes_in_use"] for each in stats)
    return free_host_memory() // devices.num_on_host
