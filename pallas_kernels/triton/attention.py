"""Paged attention over trees. Its tile sizes are reasoned, and have not been tuned on hardware.

A thread block takes one tile of one sequence's rows, for one key head, and reads only the slots
that those rows see. If that makes too few thread blocks to fill a GPU, the slots are split among
several, and XLA merges their parts.
"""

from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Shaped

from pallas_kernels.problem import (
    MASKED,
    AttentionMetadata,
    Layer,
    fold,
    fold_rows,
    fold_sinks,
    mask_info,
    unfold,
)
from pallas_kernels.products import product
from pallas_kernels.sizes import power_of_two_covering, power_of_two_within
from pallas_kernels.triton import limits

# Of a tile's queries, and of a block's keys. With the copies in flight, they fit the 99 KB of
# shared memory that the smallest GPUs have.
_OPERAND_BYTES = 16 << 10
_LARGEST_HEAD_BYTES = _OPERAND_BYTES // limits.SMALLEST
_THREAD_BLOCKS = 256  # about two for each multiprocessor
_MOST_SPLITS = 32


class _Inputs(NamedTuple):
    page_table: Any
    first_blocks: Any
    tail_blocks: Any
    ends: Any
    queries: Any
    tail_mask: Any
    lowest: Any  # None without a window
    entries: Any
    scales: Any  # None unless the cache is int8


class _Softmax(NamedTuple):
    """The state of an online softmax over some slots."""

    peaks: Any  # each row's largest score
    totals: Any  # of the weights, which are relative to the peak
    sums: Any  # of the weighted values


def cache_objection(dim: int, latent_dim: int | None, dtype: Any) -> str | None:
    """Why the kernel cannot read such a cache, or None if it can."""
    largest = _LARGEST_HEAD_BYTES // _operand_type(dtype).itemsize
    if latent_dim:  # whose values take no room of their own
        largest += largest // 8
    if dim % limits.SMALLEST or (latent_dim or 0) % limits.SMALLEST or dim > largest:
        return f"it takes head sizes that are multiples of 16 up to {largest}, not {dim}"
    return None


def objection(queries: tuple[int, ...], entries: Any, nodes: int, layer: Layer) -> str | None:
    """Why the kernel cannot serve a pass with queries of that shape, or None if it can."""
    return limits.offset_objection(entries.shape, entries.dtype)


@partial(jax.jit, static_argnames=("layer", "interpret"))
def attend(
    queries: Float[Array, "batch rows heads dim"],
    entries: Shaped[Array, "pages slots keys_then_values"],
    metadata: AttentionMetadata,
    layer: Layer,
    sinks: Float[Array, "heads"] | None = None,
    interpret: Any = None,
    scales: Float[Array, "pages slots vectors"] | None = None,
) -> Float[Array, "batch rows heads value_dim"]:
    """Multiplies in the cache's type, or for int8 in bfloat16. The result is float32."""
    batch, rows, heads, dim = queries.shape
    _, page_size, width = entries.shape
    kv_heads = layer.kv_heads(width, dim)
    value_dim = layer.latent_dim or dim
    group = heads // kv_heads
    dtype = _operand_type(entries.dtype)
    block = power_of_two_within(
        _OPERAND_BYTES // (dim * dtype.itemsize), limits.SMALLEST, page_size
    )
    tile = power_of_two_covering(rows * group, limits.SMALLEST, block)
    folded = fold(queries.astype(dtype), kv_heads, tile)
    seen = mask_info(metadata, layer.window, group, tile, block)
    tail_mask = fold_rows(seen.tail_mask.reshape(batch, rows, -1).astype(jnp.int8), group, tile)
    tiles = seen.ends.shape[1]
    splits = power_of_two_within(_THREAD_BLOCKS // (batch * tiles * kv_heads), 1, _MOST_SPLITS)

    inputs = _Inputs(
        page_table=metadata.page_table,
        first_blocks=seen.first_blocks,
        tail_blocks=seen.tail_blocks,
        ends=seen.ends,
        queries=folded,
        tail_mask=tail_mask,
        lowest=None if layer.window is None else seen.lowest,
        entries=entries,
        scales=scales,
    )
    in_specs = jax.tree.map(lambda _: pl.BlockSpec(), inputs)._replace(
        queries=pl.BlockSpec((None, None, tile, dim), lambda t, h, b, s: (b, h, t, 0)),
        tail_mask=pl.BlockSpec((None, tile, tail_mask.shape[2]), lambda t, h, b, s: (b, t, 0)),
    )
    by_row = jax.ShapeDtypeStruct((splits, *folded.shape[:3]), jnp.float32)
    by_row_spec = pl.BlockSpec((None, None, None, tile), lambda t, h, b, s: (s, b, h, t))
    sums = jax.ShapeDtypeStruct((*by_row.shape, value_dim), jnp.float32)
    sums_spec = pl.BlockSpec(
        (None, None, None, tile, value_dim), lambda t, h, b, s: (s, b, h, t, 0)
    )
    (parts,) = pl.pallas_call(
        partial(_kernel, layer, block, splits),
        out_shape=[_Softmax(by_row, by_row, sums)],
        grid=(tiles, kv_heads, batch, splits),
        in_specs=[in_specs],
        out_specs=[_Softmax(by_row_spec, by_row_spec, sums_spec)],
        name="attend",
        **limits.call_options(interpret),
    )(inputs)
    if sinks is not None:
        sinks = fold_sinks(sinks, rows, kv_heads, tile)[..., 0]
    return unfold(_merged(parts, sinks), queries.shape)


def _operand_type(stored: Any) -> Any:
    return jnp.dtype(jnp.bfloat16 if stored == jnp.int8 else stored)  # which holds every int8


def _merged(parts: _Softmax, sinks: Float[Array, "kv_heads folded"] | None) -> Array:
    """The attention over all parts, which lie along the first axis."""
    peaks = parts.peaks.max(axis=0)
    shares = jnp.exp(parts.peaks - peaks)
    totals = (shares * parts.totals).sum(axis=0)
    if sinks is not None:
        totals += jnp.exp(sinks - peaks)
    return (shares[..., None] * parts.sums).sum(axis=0) / totals[..., None]


def _strips(dim: int) -> list[tuple[int, int]]:
    """Cuts a head into powers of two, as their starts and sizes: 96 is 64 and 32."""
    sizes = [1 << bit for bit in reversed(range(dim.bit_length())) if dim >> bit & 1]
    return [(sum(sizes[:index]), size) for index, size in enumerate(sizes)]


def _kernel(layer: Layer, block: int, splits: int, inputs: _Inputs, results: _Softmax) -> None:
    tile_number, head, sequence, split = (pl.program_id(axis) for axis in range(4))
    tile, dim = inputs.queries.shape
    _, page_size, width = inputs.entries.shape
    value_head = head if layer.latent_dim else width // (2 * dim) + head
    value_strips = _strips(layer.latent_dim or dim)
    rotary_dim = dim - (layer.latent_dim or dim)
    strips = _strips(rotary_dim) + [(rotary_dim + start, size) for start, size in value_strips]
    dtype = inputs.queries.dtype
    queries = [inputs.queries[:, pl.ds(start, size)] for start, size in strips]
    tail = inputs.tail_blocks[sequence]
    end = inputs.ends[sequence, tile_number]

    def attend_block(in_tail: bool, number: Array, state: _Softmax) -> _Softmax:
        page = inputs.page_table[sequence, jax.lax.div(number * block, page_size)]
        within = pl.ds(jax.lax.rem(number * block, page_size), block)
        slots = number * block + jnp.arange(block)

        def vectors(head: Array) -> list[Array]:
            columns = (pl.ds(head * dim + start, size) for start, size in strips)
            return [inputs.entries[page, within, each].astype(dtype) for each in columns]

        keys = vectors(head)
        scores = layer.scale * reduce(jnp.add, map(partial(product, right_axis=1), queries, keys))
        if inputs.scales is not None:
            scores *= inputs.scales[page, within, head][None]
        scores = layer.capped(scores)
        if in_tail:
            visible = inputs.tail_mask[:, pl.ds((number - tail) * block, block)] != 0
            scores = jnp.where(visible, scores, MASKED)
        elif inputs.lowest is not None:
            lowest = inputs.lowest[sequence, pl.ds(tile_number * tile, tile)]
            scores = jnp.where(slots[None] >= lowest[:, None], scores, MASKED)

        peaks = jnp.maximum(state.peaks, scores.max(axis=1))
        weights = jnp.exp(scores - peaks[:, None])
        rescale = jnp.exp(state.peaks - peaks)
        totals = rescale * state.totals + weights.sum(axis=1)
        values = keys[-len(value_strips) :] if layer.latent_dim else vectors(value_head)
        # Slots past the end may hold anything, and 0 * NaN is NaN.
        if inputs.scales is not None:
            scales = inputs.scales[page, within, value_head]
            # A latent key's NaN scale must spoil the key alone.
            weights *= jnp.where((slots < end) & (scales < jnp.inf), scales, 0)[None]
        elif in_tail:
            values = [jnp.where((slots < end)[:, None], strip, 0) for strip in values]
        sums = [
            rescale[:, None] * so_far + product(weights.astype(dtype), strip, 0)
            for so_far, strip in zip(state.sums, values, strict=True)
        ]
        return _Softmax(peaks, totals, sums)

    first = inputs.first_blocks[sequence, tile_number]
    blocks = jnp.maximum(pl.cdiv(end, block) - first, 0)
    share = pl.cdiv(blocks, splits)
    start = first + split * share
    stop = jnp.minimum(start + share, first + blocks)
    state = _Softmax(
        peaks=jnp.full(tile, MASKED, jnp.float32),
        totals=jnp.zeros(tile, jnp.float32),
        sums=[jnp.zeros((tile, size), jnp.float32) for _, size in value_strips],
    )
    state = jax.lax.fori_loop(start, jnp.minimum(stop, tail), partial(attend_block, False), state)
    state = jax.lax.fori_loop(jnp.maximum(start, tail), stop, partial(attend_block, True), state)

    results.peaks[...] = state.peaks
    results.totals[...] = state.totals
    for strip, sums in zip(value_strips, state.sums, strict=True):
        results.sums[:, pl.ds(*strip)] = sums
