"""`Kernels` in plain `jax.numpy`. They run wherever XLA does, and define what others compute."""

from specjax.ops.reference.attention import attend, init_kv_cache, keep, write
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
    "init_kv_cache",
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
