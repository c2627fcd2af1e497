"""Paged attention over trees, and its KV cache."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Shaped

from specjax.core.arrays import MASKED, all_finite, log_sum_exp, softmax, take
from specjax.core.attention_metadata import SPARE_PAGE, AttentionMetadata
from specjax.ops.reference.dense import contract
from specjax.ops.specs import AttentionSpec, Heads, KVCacheSpec, Sinks

# On a CPU, XLA's scatter widens a whole array of 16-bit floats, so they are stored as integers.
_STORED_AS = {"bfloat16": "uint16", "float16": "int16", "float32": "float32", "int8": "int8"}
# The type that an array holds, by its own. Pallas and Neuron store 16-bit floats as they are.
_HOLDS = {name: held for held, stored in _STORED_AS.items() for name in (held, stored)}


class KVCache(NamedTuple):
    """A slot is one flat row, since a TPU would pad an axis of a few heads to a whole tile.

    A back end may follow a latent cache's key with zeros.
    """

    entries: Shaped[Array, "pages slots width"]  # each head's key, then each head's value
    scales: Float[Array, "pages slots vectors"] | None  # in int8: one for each key and value


def init_kv_cache(pages: int, page_size: int, spec: KVCacheSpec) -> KVCache:
    stored = _STORED_AS[jnp.dtype(spec.dtype).name]
    entries = jnp.zeros((pages, page_size, spec.vectors * spec.key_dim), stored)
    if stored != "int8":
        return KVCache(entries, None)
    return KVCache(entries, jnp.zeros((pages, page_size, spec.vectors), jnp.float32))


def locate(
    kv_cache: KVCache,
    metadata: AttentionMetadata,
    nodes: Int[Array, "#batch rows"],
    used: Bool[Array, "batch rows"],
) -> tuple[Array, Array]:
    """The page and slot of each node. Nodes that are not `used` go to the spare page."""
    places = metadata.prefix_lengths[:, None] + nodes
    page_size = kv_cache.entries.shape[1]
    columns = jax.lax.div(places, jnp.int32(page_size))
    pages = jnp.where(used, take(metadata.page_table, columns), SPARE_PAGE)
    return pages, places - columns * page_size


def _quantized(vectors: Array) -> KVCache:
    """In int8. A vector that is not finite becomes zeros with a NaN scale."""
    finite = all_finite(vectors)
    scales = jnp.abs(vectors).max(axis=-1) / 127
    steps = jnp.where((finite & (scales > 0))[..., None], vectors / scales[..., None], 0)
    return KVCache(jnp.floor(steps + 0.5).astype(jnp.int8), jnp.where(finite, scales, jnp.nan))


def with_finite_values(keys: Array, values: Array | None, dtype: str) -> list[Array]:
    """The vectors to store.

    Attention weighs unseen slots by zero, so every stored value must be finite. A value that is
    not is stored as zero under a NaN key, which spoils exactly the queries that see it.
    """
    magnitudes = jnp.abs(keys if values is None else values)
    finite = (magnitudes <= jnp.finfo(dtype).max).min(axis=-1, keepdims=True)
    if values is None:  # a key's first number is no part of the value inside it
        spoilt = jnp.where(jnp.arange(keys.shape[-1]) == 0, jnp.nan, 0)
        return [jnp.where(finite, keys, spoilt)]
    return [jnp.where(finite, keys, jnp.nan), jnp.where(finite, values, 0)]


def write(
    kv_cache: KVCache, keys: Heads, values: Heads | None, metadata: AttentionMetadata
) -> KVCache:
    live = metadata.live
    stored = kv_cache.entries.dtype
    if kv_cache.scales is None:
        dtype = _HOLDS[stored.name]
        vectors = with_finite_values(keys, values, dtype)
        encoded = [KVCache(each.astype(dtype).view(stored), None) for each in vectors]
    else:
        encoded = [_quantized(each) for each in with_finite_values(keys, values, "float32")]

    def as_slots(*arrays: Array) -> Array:
        return jnp.concatenate([array.reshape(*live.shape, -1) for array in arrays], axis=-1)

    new = jax.tree.map(as_slots, *encoded)
    if padding := kv_cache.entries.shape[2] - new.entries.shape[2]:
        new = new._replace(entries=jnp.pad(new.entries, ((0, 0), (0, 0), (0, padding))))
    nodes = metadata.first_node + jnp.arange(live.shape[1], dtype=jnp.int32)[None]
    places = locate(kv_cache, metadata, nodes, live)
    if live.size == 1:
        # XLA would fuse a scatter of one row into the read, and copy the cache. So write it twice.
        places, new = jax.tree.map(lambda x: jnp.concatenate([x, x]), (places, new))
    return jax.tree.map(lambda held, rows: held.at[places].set(rows), kv_cache, new)


def compact_kv(
    kv_cache: KVCache, metadata: AttentionMetadata, path: Int[Array, "batch path"]
) -> KVCache:
    depths = jnp.arange(path.shape[1], dtype=jnp.int32)[None]
    moves = path > depths
    destination = locate(kv_cache, metadata, depths, moves)
    source = locate(kv_cache, metadata, path, moves)
    return jax.tree.map(lambda held: held.at[destination].set(held[source]), kv_cache)


def _visible(
    metadata: AttentionMetadata, size: int, window: int | None
) -> Bool[Array, "batch rows context"]:
    """Which of a sequence's first `size` slots each row sees."""
    slots = jnp.arange(size, dtype=jnp.int32)
    nodes = slots - metadata.prefix_lengths[:, None]
    in_prefix = nodes < 0
    is_node = nodes < metadata.nodes
    allowed = take(metadata.mask.swapaxes(1, 2), nodes).swapaxes(1, 2) & is_node[:, None]
    visible = jnp.where(in_prefix[:, None], True, allowed)
    if window is None:
        return visible
    positions = jnp.where(in_prefix, slots, take(metadata.positions, nodes))
    return visible & (metadata.row_positions[:, :, None] - positions[:, None] < window)


def _read_vectors(entries: Array, spec: KVCacheSpec) -> tuple[Array, Array]:
    """Keys and values [batch, context, heads, dim], from slots [batch, context, width]."""
    by_head = (*entries.shape[:2], spec.heads, -1)
    if spec.is_latent:
        keys = entries[:, :, None, : spec.key_dim]
        return keys, keys[..., -spec.value_dim :]
    keys, values = jnp.split(entries, [spec.heads * spec.key_dim], axis=-1)
    return keys.reshape(by_head), values.reshape(by_head)


def _read_scales(scales: Array, spec: KVCacheSpec) -> tuple[Array, Array]:
    """The scales of keys and of values, shaped to multiply scores."""
    scales = scales.swapaxes(1, 2)[:, :, None, None]
    if spec.is_latent:  # a NaN scale must spoil the key alone
        return scales, jnp.where(jnp.isnan(scales), 0, scales)
    return scales[:, : spec.heads], scales[:, spec.heads :]


def attend(
    queries: Heads,
    kv_cache: KVCache,
    metadata: AttentionMetadata,
    spec: AttentionSpec,
    sinks: Sinks = None,
) -> Heads:
    batch, rows, heads, dim = queries.shape
    width = kv_cache.entries.shape[2]
    kv_heads = spec.cache.heads
    dtype = jnp.dtype(_HOLDS[kv_cache.entries.dtype.name])
    entries = kv_cache.entries[metadata.page_table].view(dtype).reshape(batch, -1, width)
    keys, values = _read_vectors(entries, spec.cache)
    key_scales: Array | int = 1
    value_scales: Array | int = 1
    if kv_cache.scales is not None:
        scales = kv_cache.scales[metadata.page_table].reshape(*entries.shape[:2], -1)
        key_scales, value_scales = _read_scales(scales, spec.cache)
        dtype = jnp.dtype("bfloat16")  # which holds every int8 exactly

    grouped = queries.reshape(batch, rows, kv_heads, -1, dim)
    scores = contract("brkgd,bskd->bkgrs", grouped, keys, dtype) * (spec.scale * key_scales)
    if spec.score_cap:
        scores = spec.score_cap * jnp.tanh(scores / spec.score_cap)
    visible = _visible(metadata, keys.shape[1], spec.window)[:, None, None]
    scores = jnp.where(visible, scores, MASKED)
    weights = softmax(scores) * value_scales
    if sinks is not None:
        weights *= jax.nn.sigmoid(log_sum_exp(scores) - sinks.reshape(kv_heads, -1, 1, 1))
    return contract("bkgrs,bskd->brkgd", weights, values, dtype).reshape(batch, rows, heads, -1)
