"""`Kernels` for training a block drafter, which runs many blocks against each sequence's context.

A pool is the keys and values of the sequences, and then those of their blocks, in order. Each block
is a sequence of its span. Its one page is the row where its text starts, and its prefix is the part
of that text before its anchor.
"""

import jax
import jax.numpy as jnp

from specjax.core.arrays import MASKED
from specjax.core.attention_metadata import AttentionMetadata
from specjax.ops.api import Heads
from specjax.ops.reference.dense import apply_rope as apply_rope
from specjax.ops.reference.dense import embed as embed
from specjax.ops.reference.dense import layer_norm as layer_norm
from specjax.ops.reference.dense import rms_norm as rms_norm
from specjax.ops.reference.dense import swiglu as swiglu
from specjax.ops.training.unrolled import linear as linear

KVCache = tuple[tuple[jax.Array, jax.Array], ...]


def write(kv_cache: KVCache, keys: Heads, values: Heads, metadata: AttentionMetadata) -> KVCache:
    return (*kv_cache, (keys, values))


def attend(
    queries: Heads,
    kv_cache: KVCache,
    metadata: AttentionMetadata,
    scale: float,
    window: int | None,
    sinks: None = None,
) -> Heads:
    (keys, values), own = kv_cache
    (batch, length, kv_heads, dim), rows = keys.shape, queries.shape[1]
    positions, asking = (
        (jnp.arange(length) - metadata.page_table)[:, None],
        metadata.positions[..., None],
    )
    in_prefix = (positions >= 0) & (positions < metadata.prefix_lengths[:, None, None])
    in_block = metadata.mask
    if window is not None:
        in_prefix &= asking - positions < window
        in_block &= asking - metadata.positions[:, None] < window

    def masked(scores: jax.Array, visible: jax.Array) -> jax.Array:
        return jnp.where(
            visible.reshape(batch, 1, -1, visible.shape[1], 1, visible.shape[2]), scores, MASKED
        )

    grouped = scale * queries.reshape(batch, -1, rows, kv_heads, queries.shape[2] // kv_heads, dim)
    own_keys, own_values = (each.reshape(batch, -1, rows, kv_heads, dim) for each in own)
    far = masked(jnp.einsum("barkgd,bskd->bkargs", grouped, keys), in_prefix)
    near = masked(jnp.einsum("barkgd,baskd->bkargs", grouped, own_keys), in_block)

    # One softmax over both, without joining them into a copy.
    peak = jax.lax.stop_gradient(jnp.maximum(far.max(axis=-1), near.max(axis=-1)))[..., None]
    far, near = jnp.exp(far - peak), jnp.exp(near - peak)
    mixed = jnp.einsum("bkargs,bskd->bkargd", far, values)
    mixed += jnp.einsum("bkargs,baskd->bkargd", near, own_values)
    mixed /= (far.sum(axis=-1) + near.sum(axis=-1))[..., None]
    return jnp.moveaxis(mixed, 1, 3).reshape(queries.shape)
