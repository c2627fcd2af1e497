"""`Kernels` for training a block drafter, which runs many blocks against each sequence's context.

A layer's KV cache has two passes: the keys and values of the sequences, and then those of their
blocks, in order. The metadata describes each block as a sequence. Its page table has one entry, the
row at which the block's text starts, and its prefix is the part of that text before its anchor.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from specjax.core.arrays import MASKED
from specjax.core.attention_metadata import AttentionMetadata
from specjax.ops.specs import AttentionSpec, Heads, Sinks
from specjax.ops.training.unrolled import TrainingKernels


class AnchoredKernels(TrainingKernels):
    def attend(
        self,
        queries: Heads,
        kv_cache: Any,
        metadata: AttentionMetadata,
        spec: AttentionSpec,
        sinks: Sinks = None,
    ) -> Heads:
        assert sinks is None, "Training has no attention sinks"
        assert spec.score_cap is None, "Training has no cap on scores"
        window = spec.window
        (keys, values), (block_keys, block_values) = kv_cache
        batch, length, kv_heads, dim = keys.shape
        _, rows, heads, _ = queries.shape

        key_positions = (jnp.arange(length) - metadata.page_table)[:, None]
        query_positions = metadata.positions[..., None]
        in_prefix = (key_positions >= 0) & (key_positions < metadata.prefix_lengths[:, None, None])
        in_block = metadata.mask
        if window is not None:
            in_prefix &= query_positions - key_positions < window
            in_block &= query_positions - metadata.positions[:, None] < window

        def masked(scores: Array, visible: Array) -> Array:
            visible = visible.reshape(batch, 1, -1, visible.shape[1], 1, visible.shape[2])
            return jnp.where(visible, scores, MASKED)

        # The axes are b: sequence, a: anchor, r: row, s: key, k: key head, g: its query heads.
        grouped = spec.scale * queries.reshape(batch, -1, rows, kv_heads, heads // kv_heads, dim)
        block_keys = block_keys.reshape(batch, -1, rows, kv_heads, dim)
        block_values = block_values.reshape(batch, -1, rows, kv_heads, dim)
        prefix_scores = masked(jnp.einsum("barkgd,bskd->bkargs", grouped, keys), in_prefix)
        block_scores = masked(jnp.einsum("barkgd,baskd->bkargs", grouped, block_keys), in_block)

        # One softmax over both, without concatenating them into a copy.
        peak = jnp.maximum(prefix_scores.max(axis=-1), block_scores.max(axis=-1))
        peak = jax.lax.stop_gradient(peak)[..., None]
        prefix_weights = jnp.exp(prefix_scores - peak)
        block_weights = jnp.exp(block_scores - peak)
        output = jnp.einsum("bkargs,bskd->bkargd", prefix_weights, values)
        output += jnp.einsum("bkargs,baskd->bkargd", block_weights, block_values)
        output /= (prefix_weights.sum(axis=-1) + block_weights.sum(axis=-1))[..., None]
        return jnp.moveaxis(output, 1, 3).reshape(queries.shape)
