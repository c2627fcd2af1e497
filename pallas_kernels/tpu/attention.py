"""Paged attention over trees. Its tile sizes are reasoned, and have not been tuned on hardware.

A step takes one tile of one sequence's rows, for all key heads, since a page holds them all. While
it works on a block of pages the next is fetched, even if that belongs to the next step.

Every product takes whole lanes. A head of 64 shares its 128 lanes of the cache with a neighbour, so
its queries are padded with zeros there, and the neighbour's half of the result is dropped. The
cache itself is not padded, which would double it. Only a latent cache's slots are, to whole lanes.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Float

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
from pallas_kernels.sizes import power_of_two_within, round_up
from pallas_kernels.tpu import memory
from pallas_kernels.tpu.memory import LANES, PACKED_ROWS

_HALF = LANES // 2
_BLOCK_BYTES = 1 << 20
_TILE_BYTES = 1 << 20
_TABLE_ENTRIES = 1 << 16  # a quarter of the scalar memory
_MASK_BITS = 32


class _Sizes(NamedTuple):
    tile: int  # folded rows in a step
    block: int  # slots in a turn of its loop
    vmem_bytes: int


def cache_objection(dim: int, latent_dim: int | None, dtype: Any) -> str | None:
    """Why the kernel cannot read such a cache, or None if it can."""
    if dtype not in (jnp.bfloat16, jnp.float32):
        return f"it reads a cache of bfloat16 or float32, not {jnp.dtype(dtype).name}"
    if not latent_dim and (dim % _HALF or dim > 512):
        return f"it takes head sizes that are multiples of 64 up to 512, not {dim}"
    return None


def objection(queries: tuple[int, ...], entries: Any, nodes: int, layer: Layer) -> str | None:
    """Why the kernel cannot serve a pass with queries of that shape, or None if it can."""
    sizes = _sizes(queries, entries, layer)
    most_nodes = (_MASK_BITS - 1) * sizes.block  # wherever in a block the prefix ends
    if nodes > most_nodes:
        return f"it takes {most_nodes} nodes at most, not {nodes}"
    return memory.objection(sizes.vmem_bytes)


@partial(jax.jit, static_argnames=("layer", "interpret"))
def attend(
    queries: Float[Array, "batch rows heads dim"],
    kv_cache: Float[Array, "pages slots keys_then_values"],
    metadata: AttentionMetadata,
    layer: Layer,
    sinks: Float[Array, "heads"] | None = None,
    interpret: Any = None,
) -> Float[Array, "batch rows heads value_dim"]:
    """Multiplies in the cache's type; the softmax and the result are float32."""
    batch, rows, heads, dim = queries.shape
    if batch > 1 and metadata.page_table.size > _TABLE_ENTRIES:
        # The page table would not fit in scalar memory, so take half of the batch at a time.
        halves = (slice(batch // 2), slice(batch // 2, None))
        parts = (
            (queries[half], kv_cache, AttentionMetadata(*(x[half] for x in metadata)))
            for half in halves
        )
        return jnp.concatenate([attend(*p, layer, sinks, interpret) for p in parts])

    width = kv_cache.shape[2]
    kv_heads = layer.kv_heads(width, dim)
    group = heads // kv_heads
    tile, block, vmem_bytes = _sizes(queries.shape, kv_cache, layer)
    folded = fold(queries.astype(kv_cache.dtype), kv_heads, tile)
    if layer.latent_dim:
        folded = jnp.pad(folded, [(0, 0)] * 3 + [(0, width - dim)])
    else:
        folded = _padded_to_lanes(folded)
    seen = mask_info(metadata, layer.window, group, tile, block)
    # Bit t of a row's entry j stands for slot j of the tail's block t, so a shift gives a mask.
    shifts = jnp.arange(seen.tail_mask.shape[2])[:, None]
    tail_bits = fold_rows((seen.tail_mask.astype(jnp.int32) << shifts).sum(axis=2), group, tile)

    by_head = pl.BlockSpec((None, kv_heads, tile, folded.shape[3]), lambda b, t, *_: (b, 0, t, 0))

    def by_row(columns: int) -> pl.BlockSpec:
        return pl.BlockSpec((None, tile, columns), lambda b, t, *_: (b, t, 0))

    lowest = None
    lowest_spec = None
    if layer.window is not None:
        lowest = seen.lowest[..., None]
        lowest_spec = by_row(1)
    sinks_spec = None
    if sinks is not None:
        sinks = fold_sinks(sinks, rows, kv_heads, tile)
        sinks_spec = pl.BlockSpec((kv_heads, tile, 1), lambda b, t, *_: (0, t, 0))
    scalars = metadata.page_table, seen.first_blocks, seen.tail_blocks, seen.ends
    outputs = pl.pallas_call(
        partial(_kernel, layer, dim),
        out_shape=jax.ShapeDtypeStruct(folded.shape, jnp.float32),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=len(scalars),
            grid=seen.ends.shape,
            in_specs=[
                by_head,
                by_row(block),
                lowest_spec,
                sinks_spec,
                pl.BlockSpec(memory_space=pl.ANY),
            ],
            out_specs=by_head,
            scratch_shapes=[
                pltpu.VMEM((2, block, width), kv_cache.dtype),
                pltpu.SemaphoreType.DMA((2,)),
                pltpu.SMEM((1,), jnp.int32),
                *[pltpu.VMEM((kv_heads, tile, 1), jnp.float32)] * 2,
            ],
        ),
        compiler_params=memory.compiler_params(vmem_bytes, "arbitrary", "arbitrary"),
        interpret=interpret or False,
        name="attend",
    )(*(x.ravel() for x in scalars), folded, tail_bits, lowest, sinks, kv_cache)
    if layer.latent_dim:  # the whole slot served as the value
        return unfold(outputs[..., dim - layer.latent_dim : dim], queries.shape)
    return unfold(_without_padding(outputs, dim), queries.shape)


def _sizes(queries: tuple[int, ...], kv_cache: Any, layer: Layer) -> _Sizes:
    _, rows, heads, dim = queries
    _, page_size, width = kv_cache.shape
    dtype = kv_cache.dtype
    kv_heads = layer.kv_heads(width, dim)
    lanes = round_up(dim, LANES)
    block = power_of_two_within(_BLOCK_BYTES // (width * dtype.itemsize), LANES, 512)
    block = round_up(block, page_size)
    tile = power_of_two_within(_TILE_BYTES // (4 * kv_heads * lanes), PACKED_ROWS, 256)
    tile = min(tile, round_up(rows * heads // kv_heads, PACKED_ROWS))

    by_head = (kv_heads, tile, lanes)
    by_slot = memory.size_of((tile, block), jnp.float32)
    by_row = memory.size_of((tile, 1), jnp.float32)
    # Queries, outputs, the mask, the window and the sinks are double-buffered.
    blocks = memory.size_of(by_head, dtype) + memory.size_of(by_head, jnp.float32)
    blocks += by_slot + by_row + kv_heads * by_row
    scratch = memory.size_of((2, block, width), dtype) + 2 * kv_heads * by_row
    # The last block is widened to be cleared, and each head has its scores and weights.
    values = memory.size_of((block, width), jnp.float32) + 2 * kv_heads * by_slot
    return _Sizes(tile, block, 2 * blocks + scratch + values)


def _starts_mid_lane(vectors: np.ndarray, dim: int) -> np.ndarray:
    """For each of those keys or values of a slot, shaped to select among folded heads."""
    return (vectors * dim % LANES != 0)[:, None, None]


def _padded_to_lanes(folded: Float[Array, "batch kv_heads folded dim"]) -> Array:
    """Puts each head's queries in the lanes that its keys have, and zeros in the others."""
    _, kv_heads, _, dim = folded.shape
    if dim % LANES == 0:
        return folded
    zeros = jnp.zeros((*folded.shape[:3], _HALF), folded.dtype)
    late = jnp.concatenate([zeros, folded], axis=-1)
    early = jnp.concatenate([folded, zeros], axis=-1)
    return jnp.where(_starts_mid_lane(np.arange(kv_heads), dim), late, early)


def _without_padding(outputs: Float[Array, "batch kv_heads folded lanes"], dim: int) -> Array:
    """Takes each head's results from the lanes that its values have."""
    kv_heads = outputs.shape[1]
    if dim % LANES == 0:
        return outputs
    is_late = _starts_mid_lane(kv_heads + np.arange(kv_heads), dim)
    return jnp.where(is_late, outputs[..., _HALF:], outputs[..., :dim])


def _kernel(
    layer: Layer,
    dim: int,
    page_table: Any,
    first_blocks: Any,
    tail_blocks: Any,
    ends: Any,
    queries: Any,
    tail_bits: Any,
    lowest: Any,
    sinks: Any,
    kv_cache: Any,
    outputs: Any,
    buffers: Any,
    arrivals: Any,
    turn: Any,
    peaks: Any,
    totals: Any,
) -> None:
    """Online softmax over blocks of pages. `turn` holds which of the two `buffers` is current."""
    kv_heads, tile, lanes = queries.shape
    _, block, width = buffers.shape
    page_size = kv_cache.shape[1]
    sequences = tail_blocks.shape[0]
    steps = ends.shape[0]
    tiles = steps // sequences
    table_width = page_table.shape[0] // sequences
    step = pl.program_id(0) * tiles + pl.program_id(1)
    first = first_blocks[step]
    tail = tail_blocks[pl.program_id(0)]
    end = ends[step]
    last = jnp.maximum(pl.cdiv(end, block) - 1, first)

    def transfer(step: Any, number: Any, side: Any, wait: bool = False) -> None:
        """Starts or awaits the copy of those pages of block `number` that `step` reads."""
        slots = jnp.clip(ends[step] - number * block, 0, block)
        entry = jax.lax.div(step, tiles) * table_width + number * (block // page_size)

        @pl.loop(0, pl.cdiv(slots, page_size))
        def copy_page(page: Any) -> None:
            place = buffers.at[side, pl.ds(pl.multiple_of(page * page_size, page_size), page_size)]
            copy = pltpu.make_async_copy(
                kv_cache.at[page_table[entry + page]], place, arrivals.at[side]
            )
            if wait:
                copy.wait()
            else:
                copy.start()

    @pl.when(step == 0)
    def fetch_first() -> None:
        turn[0] = 0
        transfer(step, first, 0)

    peaks[...] = jnp.full(peaks.shape, MASKED) if sinks is None else sinks[...]
    totals[...] = jnp.full(totals.shape, 0.0 if sinks is None else 1.0)
    outputs[...] = jnp.zeros_like(outputs)

    @pl.loop(first, last + 1)
    def attend_block(number: Any) -> None:
        side = turn[0]
        following = jnp.minimum(step + 1, steps - 1)
        turn[0] = 1 - side
        has_next_block = number < last

        @pl.when(has_next_block | (following > step))
        def fetch_next() -> None:
            next_number = jnp.where(has_next_block, number + 1, first_blocks[following])
            transfer(jnp.where(has_next_block, step, following), next_number, 1 - side)

        transfer(step, number, side, wait=True)

        @pl.when(~has_next_block)
        def clear_unused() -> None:
            """Zeroes the slots past the end, since 0 * NaN is NaN."""
            used = _iota((block, width), 0) < end - number * block
            buffers[side] = jnp.where(used, buffers[side].astype(jnp.float32), 0).astype(
                kv_cache.dtype
            )

        in_tail = (tail_bits[...] >> jnp.maximum(number - tail, 0)) & 1
        in_window = 1 if lowest is None else number * block + _iota((tile, block), 1) >= lowest[...]
        visible = jnp.where(number < tail, jnp.int32(in_window), in_tail) > 0
        for head in range(kv_heads):
            vectors = (head, head if layer.latent_dim else kv_heads + head)
            starts = (vector * dim // LANES * LANES for vector in vectors)
            keys, values = (buffers[side, :, pl.ds(start, lanes)] for start in starts)
            scores = layer.capped(product(queries[head], keys, 1) * layer.scale)
            scores = jnp.where(visible, scores, MASKED)
            peak = jnp.maximum(peaks[head], scores.max(axis=1, keepdims=True))
            weights = jnp.exp(scores - peak)
            rescale = jnp.exp(peaks[head] - peak)
            peaks[head] = peak
            totals[head] = rescale * totals[head] + weights.sum(axis=1, keepdims=True)
            outputs[head] = rescale * outputs[head] + product(
                weights.astype(values.dtype), values, 0
            )

    outputs[...] /= totals[...]


def _iota(shape: tuple[int, int], axis: int) -> Array:
    return jax.lax.broadcasted_iota(jnp.int32, shape, axis)
