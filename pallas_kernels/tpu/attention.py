"""The TPU kernel, in Mosaic. Its tile sizes are reasoned, and have not been tuned on hardware.

A step takes one tile of one sequence's rows, for all key heads, since a page holds them all. While
it works on a block of pages the next is fetched, even if that belongs to the next step.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Float

from pallas_kernels.tpu.problem import (
    MASKED,
    AttentionMetadata,
    fold,
    fold_sinks,
    mask_info,
    most_nodes,
    round_up,
    unfold,
)

PAGE_SIZE = 64
_LANES = 128
_PACKED_ROWS = 16
# With their copies and the scores, these fit the 16 MB that every generation allows a kernel.
_BLOCK_BYTES = _TILE_BYTES = 1 << 20
_TABLE_ENTRIES = 1 << 16  # a quarter of the scalar memory


def objection(kv_heads: int, dim: int, dtype: Any, nodes: int = 1) -> str | None:
    """Why the kernel cannot serve such a layer, or None if it can."""
    if dtype not in (jnp.bfloat16, jnp.float32):
        return f"it reads a cache of bfloat16 or float32, not {jnp.dtype(dtype).name}"
    if dim % 64 or dim > 512:
        return f"it takes head sizes that are multiples of 64 up to 512, not {dim}"
    if kv_heads * dim * jnp.dtype(dtype).itemsize > 16384:
        return f"{kv_heads} key heads of size {dim} on one chip overflow its memory"
    return f"it takes {most_nodes(_LANES)} nodes at most" if nodes > most_nodes(_LANES) else None


def interpreter(**options: Any) -> Any:
    return pltpu.InterpretParams(**options)


def attend(
    queries: Float[Array, "batch rows heads dim"],
    kv_cache: Float[Array, "pages slots keys_then_values"],
    metadata: AttentionMetadata,
    scale: float,
    window: int | None = None,
    sinks: Float[Array, "heads"] | None = None,
    interpret: Any = None,
) -> Float[Array, "batch rows heads dim"]:
    """Multiplies in the cache's type; the softmax and the result are float32."""
    batch, rows, heads, dim = queries.shape
    if batch > 1 and metadata.page_table.size > _TABLE_ENTRIES:
        # The page table would not fit in scalar memory, so take half of the batch at a time.
        halves = (slice(batch // 2), slice(batch // 2, None))
        parts = (
            (queries[half], kv_cache, AttentionMetadata(*(x[half] for x in metadata)))
            for half in halves
        )
        return jnp.concatenate([attend(*p, scale, window, sinks, interpret) for p in parts])

    _, page_size, width = kv_cache.shape
    kv_heads = kv_cache.shape[2] // (2 * dim)
    group = heads // kv_heads
    slot_bytes = width * kv_cache.dtype.itemsize
    block = round_up(_fitting(_BLOCK_BYTES // slot_bytes, _LANES, 512), page_size)
    tile = _fitting(_TILE_BYTES // (4 * kv_heads * max(dim, _LANES)), _PACKED_ROWS, 256)
    tile = min(tile, round_up(rows * group, _PACKED_ROWS))
    folded = fold(queries.astype(kv_cache.dtype), kv_heads, tile)
    seen = mask_info(metadata, window, group, tile, block)

    by_head = pl.BlockSpec((None, kv_heads, tile, dim), lambda b, t, *_: (b, 0, t, 0))

    def by_row(columns: int) -> pl.BlockSpec:
        return pl.BlockSpec((None, tile, columns), lambda b, t, *_: (b, t, 0))

    lowest = None
    lowest_spec = None
    if window is not None:
        lowest = seen.lowest[..., None]
        lowest_spec = by_row(1)
    sinks_spec = None
    if sinks is not None:
        sinks = fold_sinks(sinks, rows, kv_heads, tile)
        sinks_spec = pl.BlockSpec((kv_heads, tile, 1), lambda b, t, *_: (0, t, 0))
    scalars = metadata.page_table, seen.first_blocks, seen.tail_blocks, seen.ends
    outputs = pl.pallas_call(
        partial(_kernel, scale),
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
        compiler_params=pltpu.CompilerParams(dimension_semantics=("arbitrary", "arbitrary")),
        interpret=interpret or False,
        name="tree_attention",
    )(*(x.ravel() for x in scalars), folded, seen.tail_bits, lowest, sinks, kv_cache)
    return unfold(outputs, queries.shape)


def _fitting(most: int, low: int, high: int) -> int:
    """The largest power of two up to `most`, clamped between `low` and `high`."""
    return min(max(1 << (max(most, 1).bit_length() - 1), low), high)


def _kernel(
    scale: float,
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
    kv_heads, tile, dim = queries.shape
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
            keys, values = (buffers[side, :, pl.ds(h * dim, dim)] for h in (head, kv_heads + head))
            scores = jnp.where(visible, _product(queries[head], keys, 1) * scale, MASKED)
            peak = jnp.maximum(peaks[head], scores.max(axis=1, keepdims=True))
            weights = jnp.exp(scores - peak)
            rescale = jnp.exp(peaks[head] - peak)
            peaks[head] = peak
            totals[head] = rescale * totals[head] + weights.sum(axis=1, keepdims=True)
            outputs[head] = rescale * outputs[head] + _product(
                weights.astype(values.dtype), values, 0
            )

    outputs[...] /= totals[...]


def _iota(shape: tuple[int, int], axis: int) -> Array:
    return jax.lax.broadcasted_iota(jnp.int32, shape, axis)


def _product(left: Array, right: Array, right_axis: int) -> Array:
    precision = "highest" if left.dtype == jnp.float32 else "default"
    axes = ((1,), (right_axis,)), ((), ())
    return jax.lax.dot_general(left, right, axes, precision, preferred_element_type=jnp.float32)
