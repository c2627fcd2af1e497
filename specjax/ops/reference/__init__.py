"""`Kernels` in plain `jax.numpy`. They run wherever XLA does, and define what others compute."""

from specjax.ops.reference.attention import attend, compact_kv, init_kv_cache, write
from specjax.ops.reference.dense import (
    apply_rope,
    embed,
    layer_norm,
    linear,
    linear_by_expert,
    pack,
    rms_norm,
    swiglu,
)
from specjax.ops.reference.recurrent import gated_delta_rule, update_state

__all__ = [
    "apply_rope",
    "attend",
    "compact_kv",
    "embed",
    "gated_delta_rule",
    "init_kv_cache",
    "layer_norm",
    "linear",
    "linear_by_expert",
    "pack",
    "rms_norm",
    "swiglu",
    "update_state",
    "write",
]
