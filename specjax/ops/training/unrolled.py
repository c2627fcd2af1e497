"""`Kernels` for training, which draft from every token of a text at once.

A layer's KV cache is the keys and values of each pass so far. The first pass is over the text, and
a row sees what the metadata's mask allows of it. Of each later pass a row sees only itself, as a
draft sees only its ancestors. This is EAGLE-3's training-time test (Li et al. 2025, arXiv
2503.01840).
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from specjax.core.arrays import MASKED
from specjax.core.attention_metadata import AttentionMetadata
from specjax.ops.reference import ReferenceKernels
from specjax.ops.reference.dense import contract
from specjax.ops.reference.matrices import DenseMatrix
from specjax.ops.specs import AttentionSpec, Heads, KVCacheSpec, Live, Sinks

# Attention takes the queries in blocks: at most this many, of at least this many rows.
_MOST_BLOCKS = 4
_LEAST_BLOCK = 256

Passes = tuple[tuple[Array, Array], ...]  # the keys and values of each


@partial(jax.custom_vjp, nondiff_argnums=(2,))
def product(x: Array, matrix: Array, dtype: Any) -> Array:
    """Its gradients are multiplied in `dtype` too, where JAX's own would be in float32."""
    return contract("...i,oi->...o", x, matrix, dtype)


def _product_forward(x: Array, matrix: Array, dtype: Any) -> tuple[Array, tuple[Array, Array]]:
    return product(x, matrix, dtype), (x, matrix)


def _product_backward(dtype: Any, inputs: tuple[Array, Array], dy: Array) -> tuple[Array, Array]:
    x, matrix = inputs
    rows_of_dy, rows_of_x = (each.reshape(-1, each.shape[-1]) for each in (dy, x))
    # Only in this form does XLA multiply it in bfloat16 on a CPU.
    columns_of_x = jax.lax.optimization_barrier(rows_of_x.T[None])
    transposed = contract("...ir,ro->...io", columns_of_x, rows_of_dy, dtype)
    by_matrix = jax.lax.optimization_barrier(transposed)[0].T
    return contract("...o,oi->...i", dy, matrix, dtype), by_matrix.astype(matrix.dtype)


product.defvjp(_product_forward, _product_backward)


class TrainingKernels(ReferenceKernels):
    """Differentiable products, and a KV cache that lists each pass's keys and values unpaged."""

    def linear(
        self, x: Array, matrix: DenseMatrix, live: Live, bias: Array | None, residual: Array | None
    ) -> Array:
        y = product(x, matrix.values, matrix.dtype)
        if bias is not None:
            y += bias
        return y if residual is None else y + residual

    def init_kv_cache(self, pages: int, page_size: int, spec: KVCacheSpec) -> Any:
        return ()

    def write(
        self, kv_cache: Any, keys: Heads, values: Heads | None, metadata: AttentionMetadata
    ) -> Any:
        return (*kv_cache, (keys, values))


class UnrolledKernels(TrainingKernels):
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
        if spec.cache.is_latent:
            kv_cache = [(keys, keys[..., -spec.cache.value_dim :]) for keys, _ in kv_cache]
        window = spec.window
        (keys, values), *drafts = kv_cache
        visible = metadata.mask
        if window is not None:
            distances = metadata.positions[:, :, None] - metadata.positions[:, None] + len(drafts)
            visible &= distances < window
            drafts = drafts[-window:]

        grouped = spec.scale * queries.reshape(*keys.shape[:3], -1, keys.shape[3])
        # No row sees a later one, so a block of queries needs only the keys up to its end.
        rows = grouped.shape[1]
        size = max(_LEAST_BLOCK, -(-rows // _MOST_BLOCKS))
        outputs = []
        for start in range(0, rows, size):
            end = start + size
            block = np.s_[:, start:end]
            passes = ((keys[:, :end], values[:, :end]), *((k[block], v[block]) for k, v in drafts))
            outputs.append(_attend_block(grouped[block], passes, visible[:, start:end, :end]))
        return jnp.concatenate(outputs, axis=1).reshape(*queries.shape[:3], -1)


def _attend_block(grouped: Array, passes: Passes, visible: Array) -> Array:
    (keys, values), *drafts = passes
    scores = jnp.einsum("brkgd,bskd->bkrgs", grouped, keys)
    scores = jnp.where(visible[:, None, :, None], scores, MASKED)
    draft_scores = [
        (grouped * key[:, :, :, None]).sum(-1, keepdims=True).swapaxes(1, 2) for key, _ in drafts
    ]

    # One softmax over the text's scores and the drafts', without concatenating them into a copy.
    peaks = jnp.stack([scores.max(axis=-1, keepdims=True), *draft_scores])
    peak = jax.lax.stop_gradient(peaks.max(axis=0))
    weights = jnp.exp(scores - peak)
    output = jnp.einsum("bkrgs,bskd->bkrgd", weights, values)
    total = weights.sum(-1, keepdims=True)
    for score, (_, value) in zip(draft_scores, drafts, strict=True):
        weight = jnp.exp(score - peak)
        output += weight * value.swapaxes(1, 2)[:, :, :, None]
        total += weight
    return (output / total).swapaxes(1, 2)


UNROLLED = UnrolledKernels()
