"""`Kernels` for training, which draft from every row of a text at once.

A pool is the keys and values of each pass so far. The first pass is the text, which the span masks.
Of each later one a row sees only itself, as a draft sees only its ancestors. This is EAGLE-3's
training-time test (Li et al. 2025, arXiv 2503.01840).
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from specjax.core.arrays import MASKED
from specjax.core.attention_metadata import AttentionMetadata
from specjax.ops.api import Heads, Live
from specjax.ops.reference.dense import DenseMatrix, contract
from specjax.ops.reference.dense import apply_rope as apply_rope
from specjax.ops.reference.dense import linear_by_expert as linear_by_expert
from specjax.ops.reference.dense import rms_norm as rms_norm
from specjax.ops.reference.dense import swiglu as swiglu

_LEAST_BLOCK, _MOST_BLOCKS = 256, 4

Passes = tuple[tuple[Heads, Heads], ...]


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


def linear(
    x: Array, matrix: DenseMatrix, live: Live, bias: Array | None, residual: Array | None
) -> Array:
    terms = (term for term in (bias, residual) if term is not None)
    return sum(terms, product(x, matrix.values, matrix.dtype))


def init_kv_cache(*geometry: Any) -> Passes:
    return ()


def write(kv_cache: Passes, keys: Heads, values: Heads, metadata: AttentionMetadata) -> Passes:
    return (*kv_cache, (keys, values))


def attend(
    queries: Heads, kv_cache: Passes, metadata: AttentionMetadata, scale: float, window: int | None
) -> Heads:
    (keys, values), *drafts = kv_cache
    visible = metadata.mask
    if window is not None:
        distances = metadata.positions[:, :, None] - metadata.positions[:, None] + len(drafts)
        visible, drafts = visible & (distances < window), drafts[-window:]

    grouped = scale * queries.reshape(*keys.shape[:3], -1, keys.shape[3])
    # No row sees a later one, so a block of them needs only the keys up to its end.
    rows = grouped.shape[1]
    size = max(_LEAST_BLOCK, -(-rows // _MOST_BLOCKS))
    blocks = []
    for start in range(0, rows, size):
        block, seen = np.s_[:, start : start + size], np.s_[:, : start + size]
        passes = ((keys[seen], values[seen]), *((k[block], v[block]) for k, v in drafts))
        blocks.append(_attend_block(grouped[block], passes, visible[block][..., : start + size]))
    return jnp.concatenate(blocks, axis=1).reshape(queries.shape)


def _attend_block(
    grouped: Array, kv_cache: tuple[tuple[Array, Array], ...], visible: Array
) -> Array:
    (keys, values), *drafts = kv_cache
    scores = jnp.einsum("brkgd,bskd->bkrgs", grouped, keys)
    scores = jnp.where(visible[:, None, :, None], scores, MASKED)
    own = [
        (grouped * key[:, :, :, None]).sum(-1, keepdims=True).swapaxes(1, 2) for key, _ in drafts
    ]

    # One softmax over both, without joining them into a copy.
    peak = jax.lax.stop_gradient(jnp.stack([scores.max(axis=-1, keepdims=True), *own]).max(axis=0))
    weights = jnp.exp(scores - peak)
    mixed, total = jnp.einsum("bkrgs,bskd->bkrgd", weights, values), weights.sum(-1, keepdims=True)
    for score, (_, value) in zip(own, drafts, strict=True):
        weight = jnp.exp(score - peak)
        mixed, total = mixed + weight * value.swapaxes(1, 2)[:, :, :, None], total + weight
    return (mixed / total).swapaxes(1, 2)
