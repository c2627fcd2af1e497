"""`Kernels` in plain `jax.numpy`. They run wherever XLA does, and define what others compute."""

from specjax.ops.reference.attention import attend, empty_pool, keep, write
from specjax.ops.reference.dense import (
    embed,
    layer_norm,
    linear,
    linear_by_expert,
    pack,
    rms_norm,
    rotate,
    swiglu,
)
from specjax.ops.reference.recurrent import recur, remember

__all__ = [
    "attend",
    "embed",
    "empty_pool",
    "keep",
    "layer_norm",
    "linear",
    "linear_by_expert",
    "pack",
    "recur",
    "remember",
    "rms_norm",
    "rotate",
    "swiglu",
    "write",
]
