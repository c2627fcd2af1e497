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
_TILE, _STAGES = 64, 2  # a tile is as tall as a `wgmma`
_BLOCKS_WANTED, _MOST_SPLITS, _LEAST_PAGES = 2 * 132, 32, 2  # an H100 has 132 multiprocessors
_LOG2_E = math.log2(math.e)


def objection(kv_heads: int, dim: int, dtype: Any, nodes: int = 1) -> str | None:
    """Why the kernel cannot serve these, if it cannot."""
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
    """Multiplies in the pool's type; the softmax and the result are float32."""
    (batch, rows, heads, dim), page_size = queries.shape, kv_cache.shape[1]
    kv_heads = kv_cache.shape[2] // (2 * dim)
    group, folded = heads // kv_heads, fold(queries.astype(kv_cache.dtype), kv_heads, _TILE)
    seen, tiles = mask_info(metadata, window, group, _TILE, page_size), folded.shape[2] // _TILE
    # A wide head's sums would not fit the registers, so its values are shared out too.
    width = math.gcd(dim, 128)
    grid = {"sequence": batch, "head": kv_heads, "tile": tiles, "part": dim // width}
    most = min(metadata.page_table.shape[1] // _LEAST_PAGES, _MOST_SPLITS)
    grid["split"] = splits = max(min(_BLOCKS_WANTED // math.prod(grid.values()), most), 1)

    def buffer(*shape: int) -> Any:
        transforms = plgpu.TilingTransform((8, 64)), plgpu.SwizzleTransform(128)
        return plgpu.SMEM(shape, kv_cache.dtype, transforms=transforms)

    mixed, masses = plgpu.kernel(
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

    each = jax.vmap(unfold, (0, None))
    masses = each(masses[:, 0, ..., None], (batch, rows, heads, 1))
    parts = jnp.broadcast_arrays(each(mixed, queries.shape), masses)
    whole = jax.lax.reduce(tuple(parts), (0.0, MASKED), _merge, (0,))  # in one launch
    return (whole if sinks is None else _merge(whole, (0.0, sinks[:, None] * _LOG2_E)))[0]


def _merge(one: tuple[Any, Any], other: tuple[Any, Any]) -> tuple[Any, Any]:
    """Each is a result, and the binary logarithm of its softmax's denominator."""
    peak = jnp.maximum(one[1], other[1])
    weight, other_weight = jnp.exp2(one[1] - peak), jnp.exp2(other[1] - peak)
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
    mixed: Any,
    masses: Any,
    queries: Any,
    keys: Any,
    values: Any,
    queries_arrived: Any,
    page_arrived: Any,
) -> None:
    """Gives its stretch's own result, and the binary logarithm of its softmax's denominator."""
    names = "sequence", "head", "tile", "part", "split"
    sequence, head, tile, part, split = map(jax.lax.axis_index, names)
    (_, page_size, width), dim, splits = values.shape, keys.shape[2], mixed.shape[0]
    rows, square = pl.ds(tile * _TILE, _TILE), (_TILE, page_size)
    first, tail, end = first_blocks[sequence, tile], tail_blocks[sequence], ends[sequence, tile]
    stop = pl.cdiv(end, jnp.int32(page_size))
    each = jnp.maximum(pl.cdiv(stop - first, jnp.int32(splits)), _LEAST_PAGES)
    first += split * each
    count = jnp.clip(stop - first, 0, each)

    def fetch(step: Any, stage: Any) -> None:
        @pl.when(step < count)
        def _() -> None:
            page, arrived = page_table[sequence, first + step], page_arrived.at[stage]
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
        """A weight of zero does not hide a NaN. It goes in strips, to spare registers."""
        for start in range(0, width, 64):
            strip = page.at[:, pl.ds(start, 64)]
            kept = _iota((page_size, 64), 0) < used
            strip[...] = jnp.where(kept, strip[...], jnp.zeros((), page.dtype))
        plgpu.commit_smem()

    def attend_page(is_tail: bool, step: Any, carry: tuple[Any, Any, Any]) -> tuple[Any, Any, Any]:
        (sums, peak, total), number = carry, first + step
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
        weights, fading = jnp.exp2(scores - _across(new_peak, page_size)), jnp.exp2(peak - new_peak)

        def accumulate(product: Any) -> None:
            plgpu.wgmma(product, weights.astype(values.dtype), values.at[stage])

        sums = pl.run_state(accumulate)(plgpu.ACC.init(sums * _across(fading, width)))
        fetch(step + _STAGES, stage)
        return sums, new_peak, fading * total + weights.sum(axis=1)

    plgpu.copy_gmem_to_smem(all_queries.at[sequence, head, rows], queries, queries_arrived)
    for stage in range(_STAGES):
        fetch(stage, stage)
    plgpu.barrier_wait(queries_arrived)

    carry = (
        plgpu.layout_cast(jnp.zeros((_TILE, width), jnp.float32), plgpu.Layout.WGMMA),
        plgpu.layout_cast(jnp.full(_TILE, MASKED, jnp.float32), _by_row()),
        plgpu.layout_cast(
            jnp.ones(_TILE, jnp.float32), _by_row()
        ),  # which the first page fades out
    )
    in_prefix = jnp.clip(tail - first, 0, count)
    carry = jax.lax.fori_loop(0, in_prefix, partial(attend_page, False), carry)
    sums, peak, total = jax.lax.fori_loop(in_prefix, count, partial(attend_page, True), carry)
    mixed[split, sequence, head, rows, pl.ds(part * width, width)] = sums / _across(total, width)
    masses[split, part, sequence, head, rows] = peak + jnp.log(total) * _LOG2_E


def _by_row() -> Any:
    return plgpu.Layout.WGMMA.reduce(1)


def _across(by_row: Any, columns: int) -> Any:
    return jax.lax.broadcast_in_dim(by_row, (_TILE, columns), [0])


def _iota(shape: tuple[int, int], axis: int) -> Any:
    return plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=plgpu.Layout.WGMMA)
