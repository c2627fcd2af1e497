"""How much of a GPU's memory JAX takes, if specjax is the first in the process to use JAX."""

import functools
import os
from typing import Any

import jax

# JAX's own default is 75%. The rest is for CUDA's context, compiled code and NCCL's buffers.
GPU_MEMORY_SHARE = 0.9
# XLA's scheduler takes this share of a card for all that there is, whatever JAX has allocated.
_SCHEDULER_SHARE = 0.8

_SHARE_VARIABLE = "XLA_CLIENT_MEM_FRACTION"
# Whoever sets one of these has decided how JAX allocates.
_ALLOCATOR_VARIABLES = (
    _SHARE_VARIABLE,
    "XLA_PYTHON_CLIENT_MEM_FRACTION",
    "XLA_PYTHON_CLIENT_PREALLOCATE",
    "XLA_PYTHON_CLIENT_ALLOCATOR",
)


@functools.cache
def start_jax_with_gpu_share() -> None:
    """JAX reads the share when it starts its back ends, so this changes nothing after that.

    The environment is restored, so that child processes do not inherit the share.
    """
    if any(name in os.environ for name in _ALLOCATOR_VARIABLES):
        return
    os.environ[_SHARE_VARIABLE] = str(GPU_MEMORY_SHARE)
    try:
        jax.devices()
    finally:
        os.environ.pop(_SHARE_VARIABLE, None)


def unseen_by_scheduler(device: Any) -> int:
    """The bytes of JAX's default share that XLA does not expect a program's arguments to fill.

    If they do, XLA logs an error for each program that it compiles, though the program is right.
    """
    if device.platform != "gpu":
        return 0
    limit = (device.memory_stats() or {}).get("bytes_limit", 0)
    return int(limit * (1 - _SCHEDULER_SHARE / GPU_MEMORY_SHARE))
