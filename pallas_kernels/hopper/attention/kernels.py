"""Paged attention whose result for a token depends on that token's own context alone.

The order of every sum is fixed by positions. Page p of a sequence belongs to lane p mod `lanes`.
Each lane is an online softmax over its pages in order, and the lanes are merged in order. There
are two ways to compute that, with the same bits:

- Consecutive tokens that fill the device take one launch, in which a thread block does all lanes.
- Otherwise a first launch gives each lane of the prefix a block of its own. In a second, a block
  takes one node. It moves the node's ancestors to the slots that plain decoding would have given
  them, since a tensor core rounds by where its terms lie, and it finishes and merges the lanes.

The rows of a tile are tokens, each with all the query heads that read one key head. Latent
attention has one key for many heads, so a few of them at a time stand for a key head's group.
"""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Shaped

from pallas_kernels.hopper import layouts
from pallas_kernels.hopper.attention.block import Block, Tile
from pallas_kernels.hopper.attention.operands import (
    STATISTICS,
    Arrays,
    Buffers,
    Plan,
    Queries,
    lane_stride,
)
from pallas_kernels.hopper.attention.pages import PAGE_SIZE, Pages
from pallas_kernels.hopper.attention.softmax import Softmax
from pallas_kernels.hopper.layouts import ROWS, split
from pallas_kernels.problem import Layer

LARGEST_GROUP = 32  # of query heads for one key head
# With fewer thread blocks than this, the lanes get blocks of their own. An H100 runs 264 at once.
_ENOUGH_BLOCKS = 128
_LATENT_GROUP = 8


def objection(dim: int, latent_dim: int | None, dtype: Any) -> str | None:
    """Why the kernels cannot serve a KV cache with such heads, if they cannot."""
    if dtype not in (jnp.bfloat16, jnp.float16, jnp.int8):
        return f"it reads a cache of bfloat16, float16 or int8, not {jnp.dtype(dtype).name}"
    if latent_dim and dtype == jnp.int8:
        return "it reads a latent cache of bfloat16 or float16, not int8"
    largest = 256 if dtype == jnp.int8 else 576 if latent_dim else 512
    if dim % 64 or (latent_dim or 0) % 64 or dim > largest:
        return f"it takes head sizes that are multiples of 64 up to {largest}, not {dim}"
    return None


def fold_latent(queries: Float[Array, "tokens heads dim"]) -> Float[Array, "groups folded dim"]:
    """The queries of latent attention, as `cache.write` would return those of several key heads."""
    tokens, heads, dim = queries.shape
    group = math.gcd(heads, _LATENT_GROUP)
    grouped = queries.reshape(tokens, heads // group, group, dim).swapaxes(0, 1)
    return jnp.pad(grouped.reshape(heads // group, -1, dim), ((0, 0), (0, ROWS), (0, 0)))


@partial(jax.jit, static_argnames=("layer", "in_one_launch", "interpret"))
def attend(
    output: Float[Array, "tokens heads value_dim"],
    heads: Float[Array, "kv_heads folded dim"],
    entries: Shaped[Array, "pages slots keys_then_values"],
    scales: Float[Array, "pages slots vectors"] | None,
    sinks: Float[Array, "heads"] | None,
    queries: Queries,
    layer: Layer,
    in_one_launch: bool | None = None,
    interpret: Any = None,
) -> Float[Array, "tokens heads value_dim"]:
    """Writes the live rows of `queries` to `output`. `heads` is as `cache.write` returns it."""
    kv_heads, _, dim = heads.shape
    batch, rows = queries.positions.shape
    group = output.shape[1] // kv_heads
    plan = Plan(layer, group, _lanes(kv_heads, group, dim), min(rows, ROWS // group))
    tiles = pl.cdiv(rows, plan.tile_tokens)
    width = math.gcd(output.shape[2], 128)  # a wider output would not fit in the registers
    parts = output.shape[2] // width

    lowest = None
    if layer.window is not None:
        lowest = (queries.positions - layer.window + 1).repeat(group, axis=1)
        lowest = jnp.pad(lowest, ((0, 0), (0, ROWS)))
    if sinks is not None:
        sinks = sinks.astype(jnp.float32).reshape(kv_heads, group)[:, jnp.arange(ROWS) % group]
    arrays = Arrays(heads, entries, scales, sinks, lowest, lanes=None)

    def launch(work: Any, grid: tuple[int, ...], buffers: Buffers, result: Array) -> Array:
        result_ref = jax.new_ref(result)
        layouts.kernel(
            lambda *refs: work(Block(plan, *refs)),
            scratch_types=[buffers],
            grid={"head": kv_heads * parts, "work": math.prod(grid)},
            name=work.__name__,
            interpret=interpret,
        )(arrays, queries, result_ref)
        return jax.freeze(result_ref)

    def buffers(stages: int, result: Any) -> Buffers:
        page = partial(_page_buffers, dim=dim, width=width)
        return Buffers(
            layouts.operand((ROWS, dim), heads.dtype),
            *page((stages,), entries.dtype),
            widened=None if scales is None else page((), heads.dtype),
            page_arrived=plgpu.Barrier(num_arrivals=2, num_barriers=stages),
            result=result,
        )

    stages = 2 if dim <= 256 else 1
    result = plgpu.SMEM((ROWS, width), output.dtype)
    if in_one_launch is None:
        is_large = batch * tiles * kv_heads * parts >= _ENOUGH_BLOCKS
        in_one_launch = queries.slots is None and (is_large or tiles > 1)
    if in_one_launch:
        return launch(attend_tile, (batch, tiles), buffers(stages, result), output)

    stored = width + STATISTICS
    stride = lane_stride(group)
    folded = batch * tiles * plan.tile_tokens * group + stride
    lanes = jax.lax.empty((kv_heads, parts, plan.lanes, folded, stored), jnp.float32)
    first_buffers = buffers(stages, plgpu.SMEM((ROWS, stored), jnp.float32))
    arrays = arrays._replace(
        lanes=launch(attend_lane, (batch, tiles, plan.lanes), first_buffers, lanes)
    )
    # A lane is read as a whole tile, of which the rows after the first `group` are ignored.
    second_buffers = buffers(1, result)._replace(
        lanes=plgpu.SMEM(((plan.lanes - 1) * stride + ROWS, stored), jnp.float32),
        lanes_arrived=plgpu.Barrier(num_arrivals=plan.lanes),
    )
    return launch(attend_node, (batch, rows), second_buffers, output)


def _lanes(kv_heads: int, group: int, dim: int) -> int:
    """Enough to occupy the device with one sequence, if a token's lanes fit in shared memory."""
    wanted = 8 if kv_heads >= 8 else 16
    rows = 128 if dim <= 256 else 48 if dim <= 512 else 32
    return min(wanted, rows // lane_stride(group))


def _page_buffers(lead: tuple[int, ...], dtype: Any, dim: int, width: int) -> tuple[Any, Any]:
    keys = layouts.operand((*lead, PAGE_SIZE, dim), dtype)
    return keys, layouts.operand((*lead, PAGE_SIZE, width), dtype)


def attend_tile(block: Block) -> None:
    """All lanes, for consecutive tokens."""
    plan, queries = block.plan, block.queries
    sequence, row = block.tile_of(jax.lax.axis_index("work"))
    count = jnp.minimum(queries.counts[sequence] - row, plan.tile_tokens)

    @pl.when(count > 0)
    def _() -> None:
        position = queries.positions[sequence, row]
        tile = Tile(sequence, row, position + count, first_end=position + 1)
        pages = Pages(block.first_page(position), pl.cdiv(tile.end, PAGE_SIZE), plan.lanes)
        whole = block.all_lanes(tile, pages, pages, lambda lane: Softmax.empty(block.width))
        block.store_tokens(tile, whole, count)


def attend_lane(block: Block) -> None:
    """One lane of the pages that lie wholly in the prefix."""
    plan, queries = block.plan, block.queries
    tile_index, lane = split(jax.lax.axis_index("work"), plan.lanes)
    sequence, row = block.tile_of(tile_index)
    pages = block.prefix_pages(sequence)

    @pl.when((row < queries.counts[sequence]) & (pages.count_in(lane) > 0))
    def _() -> None:
        tile = Tile(sequence, row, pages.stop * PAGE_SIZE)
        start = pages.start_of(lane)
        block.fetch(tile, start, 0)
        block.load_queries(tile)
        empty = Softmax.empty(block.width)
        own, _ = block.lane(tile, pages, lane, empty, 0, lambda page: page + plan.lanes)
        block.store_lane(own, lane, tile_index)


def attend_node(block: Block) -> None:
    """Continues the prefix's lanes for one node, and merges them."""
    plan, queries = block.plan, block.queries
    sequence, row = split(jax.lax.axis_index("work"), queries.positions.shape[1])

    @pl.when(row < queries.counts[sequence])
    def _() -> None:
        is_causal = queries.ends is None
        end = queries.positions[sequence, row] + 1 if is_causal else queries.ends[sequence, row]
        tile = Tile(sequence, row, end, moves_nodes=not is_causal)
        prefix = block.prefix_pages(sequence)
        stop = pl.cdiv(end, PAGE_SIZE)
        block.fetch_lanes(tile)

        def stored_lane(lane: Array) -> Softmax:
            is_stored = prefix.count_in(lane) > 0
            empty = partial(Softmax.empty, block.width)
            return jax.lax.cond(is_stored, partial(block.load_lane, lane), empty)

        tail = Pages(prefix.stop, stop, plan.lanes)
        whole = block.all_lanes(tile, prefix._replace(stop=stop), tail, stored_lane)
        block.store_tokens(tile, whole, 1)
