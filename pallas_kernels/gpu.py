"""The Hopper kernel, in Mosaic GPU. Its sizes are reasoned, and have not been tuned on hardware.

A thread block takes one tile of rows for one key head, and a stretch of the context, page by page.
When there are too few tiles to fill the device, the context is split, and XLA merges the parts.
"""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from pallas_kernels.problem import MASKED, AttentionMetadata, fold, mask_info, most_nodes, unfold

PAGE_SIZE = 64
_TILE = 64  # rows, as in one `wgmma`
_STAGES = 2  # pages in flight
_BLOCKS_WANTED = 2 * 132  # an H100 has 132 multiprocessors
_MOST_SPLITS = 32
_LEAST_PAGES = 2  # in a split
_LOG2_E = math.log2(math.e)


def objection(kv_heads: int, dim: int, dtype: Any, nodes: int = 1) -> str | None:
    """Why the kernel cannot serve such a layer, or None if it can."""
    if dtype not in (jnp.bfloat16, jnp.float16):
        return f"it reads a cache of bfloat16 or float16, not {jnp.dtype(dtype).name}"
    if dim % 64 or dim > 512:
        return f"it takes head sizes that are multiples of 64 up to 512, not {dim}"
    most = most_nodes(PAGE_SIZE)
    return f"it takes {most} nodes at most" if nodes > most else None


def interpreter(**options: Any) -> Any:
    return plgpu.InterpretGPUParams(**options)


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
    page_size = kv_cache.shape[1]
    kv_heads = kv_cache.shape[2] // (2 * dim)
    group = heads // kv_heads
    folded = fold(queries.astype(kv_cache.dtype), kv_heads, _TILE)
    seen = mask_info(metadata, window, group, _TILE, page_size)
    tiles = folded.shape[2] // _TILE
    # A wide head's output would not fit in the registers, so its columns are split into parts.
    width = math.gcd(dim, 128)
    grid = {"sequence": batch, "head": kv_heads, "tile": tiles, "part": dim // width}
    most = min(metadata.page_table.shape[1] // _LEAST_PAGES, _MOST_SPLITS)
    splits = max(min(_BLOCKS_WANTED // math.prod(grid.values()), most), 1)
    grid["split"] = splits

    def buffer(*shape: int) -> Any:
        transforms = plgpu.TilingTransform((8, 64)), plgpu.SwizzleTransform(128)
        return plgpu.SMEM(shape, kv_cache.dtype, transforms=transforms)

    outputs, log_sums = plgpu.kernel(
        partial(_kernel, scale, window is not None),
        out_type=[
            jax.ShapeDtypeStruct((splits, *folded.shape), jnp.float32),
            jax.ShapeDtypeStruct((splits, grid["part"], *folded.shape[:3]), jnp.float32),
        ],
        scratch_types=[
            buffer(_TILE, dim),
            buffer(_STAGES, page_size, dim),
            buffer(_STAGES, page_size, width),
            plgpu.Barrier(),
            plgpu.Barrier(num_arrivals=2, num_barriers=_STAGES),
        ],
        grid=tuple(grid.values()),
        grid_names=tuple(grid),
        compiler_params=plgpu.CompilerParams(),
        interpret=interpret,
    )(folded, kv_cache, metadata.page_table, *seen)

    unfold_splits = jax.vmap(unfold, (0, None))
    log_sums = unfold_splits(log_sums[:, 0, ..., None], (batch, rows, heads, 1))
    parts = jnp.broadcast_arrays(unfold_splits(outputs, queries.shape), log_sums)
    whole = jax.lax.reduce(tuple(parts), (0.0, MASKED), _merge, (0,))  # in one launch
    if sinks is not None:
        whole = _merge(whole, (0.0, sinks[:, None] * _LOG2_E))
    return whole[0]


def _merge(one: tuple[Any, Any], other: tuple[Any, Any]) -> tuple[Any, Any]:
    """Merges two partial attentions, each an output and its log-sum-exp in base 2."""
    peak = jnp.maximum(one[1], other[1])
    weight = jnp.exp2(one[1] - peak)
    other_weight = jnp.exp2(other[1] - peak)
    total = weight + other_weight
    return (weight * one[0] + other_weight * other[0]) / total, peak + jnp.log2(total)


def _kernel(
    scale: float,
    windowed: bool,
    all_queries: Any,
    kv_cache: Any,
    page_table: Any,
    first_blocks: Any,
    tail_blocks: Any,
    ends: Any,
    tail_bits: Any,
    lowest: Any,
    outputs: Any,
    log_sums: Any,
    queries: Any,
    keys: Any,
    values: Any,
    queries_arrived: Any,
    page_arrived: Any,
) -> None:
    """Writes the attention over one split of the context, and its log-sum-exp in base 2."""
    names = "sequence", "head", "tile", "part", "split"
    sequence, head, tile, part, split = map(jax.lax.axis_index, names)
    _, page_size, width = values.shape
    dim = keys.shape[2]
    splits = outputs.shape[0]
    rows = pl.ds(tile * _TILE, _TILE)
    square = (_TILE, page_size)
    first = first_blocks[sequence, tile]
    tail = tail_blocks[sequence]
    end = ends[sequence, tile]
    stop = pl.cdiv(end, jnp.int32(page_size))
    pages_per_split = jnp.maximum(pl.cdiv(stop - first, jnp.int32(splits)), _LEAST_PAGES)
    first += split * pages_per_split
    count = jnp.clip(stop - first, 0, pages_per_split)

    def fetch(step: Any, stage: Any) -> None:
        @pl.when(step < count)
        def _() -> None:
            page = page_table[sequence, first + step]
            arrived = page_arrived.at[stage]
            own_values = pl.ds(kv_cache.shape[2] // 2 + head * dim + part * width, width)
            plgpu.copy_gmem_to_smem(
                kv_cache.at[page, :, pl.ds(head * dim, dim)], keys.at[stage], arrived
            )
            plgpu.copy_gmem_to_smem(kv_cache.at[page, :, own_values], values.at[stage], arrived)

    def in_window(start: Any) -> Any:
        limits = plgpu.load(lowest.at[sequence, rows], layout=_by_row(), optimized=False)
        return start + _iota(square, 1) >= _across(limits, page_size)

    def in_tail(number: Any) -> Any:
        bits = plgpu.load(tail_bits.at[sequence, rows], layout=plgpu.Layout.WGMMA, optimized=False)
        return (bits >> (number - tail)) & 1 > 0

    def clear_unused(page: Any, used: Any) -> None:
        """Zeroes the values past `used`, since 0 * NaN is NaN. Strips spare registers."""
        for start in range(0, width, 64):
            strip = page.at[:, pl.ds(start, 64)]
            kept = _iota((page_size, 64), 0) < used
            strip[...] = jnp.where(kept, strip[...], jnp.zeros((), page.dtype))
        plgpu.commit_smem()

    def attend_page(is_tail: bool, step: Any, carry: tuple[Any, Any, Any]) -> tuple[Any, Any, Any]:
        sums, peak, total = carry
        number = first + step
        stage = jax.lax.rem(step, jnp.int32(_STAGES))
        plgpu.barrier_wait(page_arrived.at[stage])
        if is_tail:
            clear_unused(values.at[stage], end - number * page_size)

        def multiply(product: Any) -> Any:
            plgpu.wgmma(product, queries, keys.at[stage].transpose((1, 0)))
            return product[...]

        scores = pl.run_scoped(multiply, plgpu.ACC(square, jnp.float32)) * (scale * _LOG2_E)
        if is_tail:
            scores = jnp.where(in_tail(number), scores, MASKED)
        elif windowed:
            scores = jnp.where(in_window(number * page_size), scores, MASKED)

        new_peak = jnp.maximum(peak, scores.max(axis=1))
        weights = jnp.exp2(scores - _across(new_peak, page_size))
        rescale = jnp.exp2(peak - new_peak)

        def accumulate(product: Any) -> None:
            plgpu.wgmma(product, weights.astype(values.dtype), values.at[stage])

        sums = pl.run_state(accumulate)(plgpu.ACC.init(sums * _across(rescale, width)))
        fetch(step + _STAGES, stage)
        return sums, new_peak, rescale * total + weights.sum(axis=1)

    plgpu.copy_gmem_to_smem(all_queries.at[sequence, head, rows], queries, queries_arrived)
    for stage in range(_STAGES):
        fetch(stage, stage)
    plgpu.barrier_wait(queries_arrived)

    carry = (
        plgpu.layout_cast(jnp.zeros((_TILE, width), jnp.float32), plgpu.Layout.WGMMA),
        plgpu.layout_cast(jnp.full(_TILE, MASKED, jnp.float32), _by_row()),
        # The denominator is 1, so that an empty split divides safely. Any page rescales it to 0.
        plgpu.layout_cast(jnp.ones(_TILE, jnp.float32), _by_row()),
    )
    in_prefix = jnp.clip(tail - first, 0, count)
    carry = jax.lax.fori_loop(0, in_prefix, partial(attend_page, False), carry)
    sums, peak, total = jax.lax.fori_loop(in_prefix, count, partial(attend_page, True), carry)
    outputs[split, sequence, head, rows, pl.ds(part * width, width)] = sums / _across(total, width)
    log_sums[split, part, sequence, head, rows] = peak + jnp.log(total) * _LOG2_E


def _by_row() -> Any:
    return plgpu.Layout.WGMMA.reduce(1)


def _across(by_row: Any, columns: int) -> Any:
    return jax.lax.broadcast_in_dim(by_row, (_TILE, columns), [0])


def _iota(shape: tuple[int, int], axis: int) -> Any:
    return plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=plgpu.Layout.WGMMA)
