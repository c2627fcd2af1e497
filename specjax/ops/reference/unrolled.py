"""`Kernels` for training, which draft from every row of a text at once.

A pool is the keys and values of each pass so far. The first pass is the text, which the span masks.
Of each later one a row sees only itself, as a draft sees only its ancestors. This is EAGLE-3's
training-time test (Li et al. 2025, arXiv 2503.01840).
"""

from typing import Any

import jax
import jax.numpy as jnp

from specjax.core.arrays import MASKED
from specjax.core.platform import Heads
from specjax.core.span import Span
from specjax.ops.reference.dense import linear as linear
from specjax.ops.reference.dense import rms_norm as rms_norm
from specjax.ops.reference.dense import rotate as rotate
from specjax.ops.reference.dense import swiglu as swiglu

Passes = tuple[tuple[Heads, Heads], ...]


def empty_pool(*geometry: Any) -> Passes:
    return ()


def write(pool: Passes, keys: Heads, values: Heads, span: Span) -> Passes:
    return (*pool, (keys, values))


def attend(queries: Heads, pool: Passes, span: Span, scale: float, window: int | None) -> Heads:
    (keys, values), *drafts = pool
    visible = span.mask
    if window is not None:
        distances = span.positions[:, :, None] - span.positions[:, None] + len(drafts)
        visible, drafts = visible & (distances < window), drafts[-window:]

    grouped = scale * queries.reshape(*keys.shape[:3], -1, keys.shape[3])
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
    return (mixed / total).swapaxes(1, 2).reshape(queries.shape)
