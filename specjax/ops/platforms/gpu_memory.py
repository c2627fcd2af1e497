"""How much of a GPU's memory JAX takes, if specjax is the first in the process to use JAX."""

import functools
import os

import jax

# JAX's own default is 75%. The rest is for CUDA's context, compiled code and NCCL's buffers.
GPU_MEMORY_SHARE = 0.9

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
