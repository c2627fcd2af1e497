"""Paged attention over trees."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Shaped

from specjax.core.arrays import MASKED, all_finite, log_sum_exp, softmax, take
from specjax.core.attention_metadata import SPARE_PAGE, AttentionMetadata
from specjax.ops.api import Heads, Sinks
from specjax.ops.reference.dense import contract

# XLA's CPU scatter widens a whole pool of 16-bit floats, so they are stored as integers.
_STORED_AS = {"bfloat16": "uint16", "float16": "int16", "float32": "float32", "int8": "int8"}
_HOLDS = {name: held for held, stored in _STORED_AS.items() for name in (held, stored)}


class KVCache(NamedTuple):
    """A slot is one row, since a TPU would pad an axis of a few heads to a whole tile."""

    entries: Shaped[Array, "pages slots width"]  # each head's key, then each head's value
    scales: Float[Array, "pages slots vectors"] | None  # in int8


def init_kv_cache(pages: int, page_size: int, heads: int, dim: int, dtype: Any) -> KVCache:
    entries = jnp.zeros((pages, page_size, 2 * heads * dim), _STORED_AS[jnp.dtype(dtype).name])
    scaled = entries.dtype == jnp.int8
    return KVCache(
        entries, jnp.zeros((pages, page_size, 2 * heads), jnp.float32) if scaled else None
    )


def _locate(
    kv_cache: KVCache,
    metadata: AttentionMetadata,
    nodes: Int[Array, "#batch rows"],
    used: Bool[Array, "batch rows"],
) -> tuple[Array, Array]:
    """The page and slot of each node; unused ones go to the spare page."""
    places = metadata.prefix_lengths[:, None] + nodes
    page_size = kv_cache.entries.shape[1]
    entries = jax.lax.div(places, jnp.int32(page_size))
    return jnp.where(
        used, take(metadata.page_table, entries), SPARE_PAGE
    ), places - entries * page_size


def _quantized(entries: Array) -> KVCache:
    finite = all_finite(entries)
    scales = jnp.abs(entries).max(axis=-1) / 127
    steps = jnp.where((finite & (scales > 0))[..., None], entries / scales[..., None], 0)
    return KVCache(jnp.floor(steps + 0.5).astype(jnp.int8), jnp.where(finite, scales, jnp.nan))


def write(kv_cache: KVCache, keys: Heads, values: Heads, metadata: AttentionMetadata) -> KVCache:
    stored = kv_cache.entries.dtype
    dtype = _HOLDS[stored.name] if kv_cache.scales is None else "float32"
    # Attention weighs unseen slots by zero, so every stored value must be finite. A value that is
    # not is stored as zero under a NaN key, which spoils exactly the queries that see it.
    finite = (jnp.abs(values) <= jnp.finfo(dtype).max).min(axis=-1, keepdims=True)
    entries = jnp.stack([jnp.where(finite, keys, jnp.nan), jnp.where(finite, values, 0)], axis=2)
    nodes = metadata.first_node + jnp.arange(keys.shape[1], dtype=jnp.int32)[None]
    new = (
        KVCache(entries.astype(dtype).view(stored), None)
        if kv_cache.scales is None
        else _quantized(entries)
    )
    new = jax.tree.map(lambda rows: rows.reshape(*metadata.live.shape, -1), new)
    places = _locate(kv_cache, metadata, nodes, metadata.live)
    if (
        metadata.live.size == 1
    ):  # XLA would fuse a scatter of one row into the read, and copy the pool
        places, new = jax.tree.map(lambda x: jnp.concatenate([x, x]), (places, new))
    return jax.tree.map(lambda held, rows: held.at[places].set(rows), kv_cache, new)


def compact_kv(
    kv_cache: KVCache, metadata: AttentionMetadata, path: Int[Array, "batch path"]
) -> KVCache:
    levels = jnp.arange(path.shape[1], dtype=jnp.int32)[None]
    moves = path > levels
    to, origin = (
        _locate(kv_cache, metadata, levels, moves),
        _locate(kv_cache, metadata, path, moves),
    )
    return jax.tree.map(lambda held: held.at[to].set(held[origin]), kv_cache)


def _visible(
    metadata: AttentionMetadata, size: int, window: int | None
) -> Bool[Array, "batch rows context"]:
    slots = jnp.arange(size, dtype=jnp.int32)
    nodes = slots - metadata.prefix_lengths[:, None]
    in_prefix, in_span = nodes < 0, nodes < metadata.positions.shape[1]
    allowed = take(metadata.mask.swapaxes(1, 2), nodes).swapaxes(1, 2) & in_span[:, None]
    visible = jnp.where(in_prefix[:, None], True, allowed)
    if window is None:
        return visible
    positions = jnp.where(in_prefix, slots, take(metadata.positions, nodes))
    return visible & (metadata.row_positions[:, :, None] - positions[:, None] < window)


def attend(
    queries: Heads,
    kv_cache: KVCache,
    metadata: AttentionMetadata,
    scale: float,
    window: int | None,
    sinks: Sinks = None,
) -> Heads:
    batch, rows, _, dim = queries.shape
    held, kv_heads = (
        jnp.dtype(_HOLDS[kv_cache.entries.dtype.name]),
        kv_cache.entries.shape[2] // (2 * dim),
    )
    entries = kv_cache.entries[metadata.page_table].view(held).reshape(batch, -1, 2, kv_heads, dim)
    keys, values = entries[:, :, 0], entries[:, :, 1]
    dtype, key_scales, value_scales = held, 1, 1
    if kv_cache.scales is not None:
        scales = (
            kv_cache.scales[metadata.page_table]
            .reshape(batch, -1, 2, kv_heads)
            .transpose(2, 0, 3, 1)
        )
        dtype, (key_scales, value_scales) = jnp.dtype("bfloat16"), scales[:, :, :, None, None]

    grouped = queries.reshape(batch, rows, kv_heads, -1, dim)
    scores = contract("brkgd,bskd->bkgrs", grouped, keys, dtype) * (scale * key_scales)
    visible = _visible(metadata, keys.shape[1], window)[:, None, None]
    scores = jnp.where(visible, scores, MASKED)
    weights = softmax(scores) * value_scales
    if sinks is not None:
        weights *= jax.nn.sigmoid(log_sum_exp(scores) - sinks.reshape(kv_heads, -1, 1, 1))
    return contract("bkgrs,bskd->brkgd", weights, values, dtype).reshape(queries.shape)
