"""Paged attention over trees. A pool is [page, slot, keys or values, head, dim]."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from specjax.core.arrays import MASKED, take
from specjax.core.platform import Heads
from specjax.core.span import SPARE_PAGE, Span
from specjax.ops.reference.dense import contract

# XLA's CPU scatter widens a whole pool of 16-bit floats, so they are stored as integers.
_STORED_AS = {"bfloat16": "uint16", "float16": "int16", "float32": "float32"}
_HOLDS = {stored: held for held, stored in _STORED_AS.items()}


def empty_pool(pages: int, page_size: int, heads: int, dim: int, dtype: Any) -> Array:
    return jnp.zeros((pages, page_size, 2, heads, dim), _STORED_AS[jnp.dtype(dtype).name])


def _locate(
    pool: Array, span: Span, nodes: Int[Array, "#batch rows"], used: Bool[Array, "batch rows"]
) -> tuple[Array, Array]:
    """The page and slot of each node; unused ones go to the spare page."""
    places = span.prefix_lengths[:, None] + nodes
    page_size = pool.shape[1]
    entries = jax.lax.div(places, jnp.int32(page_size))
    return jnp.where(used, take(span.page_table, entries), SPARE_PAGE), places - entries * page_size


def write(pool: Array, keys: Heads, values: Heads, span: Span) -> Array:
    dtype = _HOLDS[pool.dtype.name]
    # Attention weighs unseen slots by zero, so every stored value must be finite. A value that is
    # not is stored as zero under a NaN key, which spoils exactly the queries that see it.
    finite = jnp.all(jnp.abs(values) <= jnp.finfo(dtype).max, axis=-1, keepdims=True)
    entries = jnp.stack([jnp.where(finite, keys, jnp.nan), jnp.where(finite, values, 0)], axis=2)
    nodes = span.first_node + jnp.arange(keys.shape[1], dtype=jnp.int32)[None]
    return pool.at[_locate(pool, span, nodes, span.live)].set(
        entries.astype(dtype).view(pool.dtype)
    )


def keep(pool: Array, span: Span, path: Int[Array, "batch path"]) -> Array:
    levels = jnp.arange(path.shape[1], dtype=jnp.int32)[None]
    moves = path > levels
    return pool.at[_locate(pool, span, levels, moves)].set(pool[_locate(pool, span, path, moves)])


def _visible(span: Span, size: int, window: int | None) -> Bool[Array, "batch rows context"]:
    slots = jnp.arange(size, dtype=jnp.int32)
    nodes = slots - span.prefix_lengths[:, None]
    in_prefix, in_span = nodes < 0, nodes < span.positions.shape[1]
    allowed = take(span.mask.swapaxes(1, 2), nodes).swapaxes(1, 2) & in_span[:, None]
    visible = jnp.where(in_prefix[:, None], True, allowed)
    if window is None:
        return visible
    positions = jnp.where(in_prefix, slots, take(span.positions, nodes))
    return visible & (span.row_positions[:, :, None] - positions[:, None] < window)


def attend(queries: Heads, pool: Array, span: Span, scale: float, window: int | None) -> Heads:
    batch, rows, _, dim = queries.shape
    dtype, kv_heads = jnp.dtype(_HOLDS[pool.dtype.name]), pool.shape[3]
    entries = pool[span.page_table].view(dtype).reshape(batch, -1, 2, kv_heads, dim)
    keys, values = entries[:, :, 0], entries[:, :, 1]

    grouped = queries.reshape(batch, rows, kv_heads, -1, dim)
    scores = contract("brkgd,bskd->bkgrs", grouped, keys, dtype) * scale
    visible = _visible(span, keys.shape[1], window)[:, None, None]
    weights = jax.nn.softmax(jnp.where(visible, scores, MASKED))
    return contract("bkgrs,bskd->brkgd", weights, values, dtype).reshape(queries.shape)
