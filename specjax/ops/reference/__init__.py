"""`Kernels` in plain `jax.numpy`. They run wherever XLA does, and define what others compute."""

from specjax.ops.reference.attention import attend, empty_pool, keep, write
from specjax.ops.reference.dense import (
    embed,
    linear,
    linear_by_expert,
    pack,
    rms_norm,
    rotate,
    swiglu,
)

__all__ = [
    "attend",
    "embed",
    "empty_pool",
    "keep",
    "linear",
    "linear_by_expert",
    "pack",
    "rms_norm",
    "rotate",
    "swiglu",
    "write",
]
