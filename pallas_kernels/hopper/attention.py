"""Paged attention whose result for a token depends on that token's own context alone.

The order of every sum is fixed by positions. Page p of a sequence belongs to lane p mod `lanes`.
Each lane is an online softmax over its pages in order, and the lanes are merged in order. There
are two ways to compute that, with the same bits:

- Consecutive tokens that fill the device take one launch, in which a thread block does all lanes.
- Otherwise a first launch gives each lane of the prefix a block of its own. In a second, a block
  takes one node. It moves the node's ancestors to the slots that plain decoding would have given
  them, since a tensor core rounds by where its terms lie, and it finishes and merges the lanes.

The rows of a tile are tokens, each with all the query heads that read one key head.
"""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int, Shaped

from pallas_kernels.hopper import layouts
from pallas_kernels.hopper.layouts import BY_ROW, ROWS, across, down, iota, load, split
from pallas_kernels.hopper.softmax import Softmax

PAGE_SIZE = 64
LARGEST_GROUP = 32  # of query heads for one key head
# With fewer thread blocks than this, the lanes get blocks of their own. An H100 runs 264 at once.
_ENOUGH_BLOCKS = 128
# A stored lane has its peak and its total after its sums. This width avoids bank conflicts.
_STATISTICS = 8


class Layer(NamedTuple):
    """The static choices of an attention layer."""

    scale: float
    window: int | None


class Queries(NamedTuple):
    """A rectangle of [batch, rows] queries among the flat tokens. Live rows come first.

    A row sees its sequence's prefix, and then one node at each position up to its `ends`.
    """

    page_table: Int[Array, "batch pages"]
    prefix_lengths: Int[Array, "batch"]
    offsets: Int[Array, "batch"]  # of each sequence's first row, among the flat tokens
    counts: Int[Array, "batch"]  # of live rows
    positions: Int[Array, "batch rows"]
    # If these are None, each row sees all slots up to its own position.
    ends: Int[Array, "batch rows"] | None = None
    settled: Int[Array, "batch rows"] | None = None  # before this position, slots are positions
    slots: Int[Array, "batch rows nodes"] | None = None  # by position, from the prefix's end on


class _Arrays(NamedTuple):
    heads: Float[Array, "kv_heads folded dim"]
    entries: Shaped[Array, "pages slots keys_then_values"]
    scales: Float[Array, "pages slots vectors"] | None
    sinks: Float[Array, "kv_heads tile"] | None
    lowest: Int[Array, "batch folded"] | None  # the first position in each row's window
    lanes: Float[Array, "kv_heads parts lanes folded stored"] | None


class _Buffers(NamedTuple):
    queries: Any
    keys: Any
    values: Any
    widened: Any  # a page of int8 keys and one of values, in the queries' type
    page_arrived: Any
    result: Any
    lanes: Any = None
    lanes_arrived: Any = None


class _Plan(NamedTuple):
    layer: Layer
    group: int  # query heads for each key head
    lanes: int
    tile_tokens: int


def objection(dim: int, dtype: Any) -> str | None:
    """Why the kernels cannot serve a KV cache with such heads, if they cannot."""
    if dtype not in (jnp.bfloat16, jnp.float16, jnp.int8):
        return f"it reads a cache of bfloat16, float16 or int8, not {jnp.dtype(dtype).name}"
    largest = 256 if dtype == jnp.int8 else 512
    if dim % 64 or dim > largest:
        return f"it takes head sizes that are multiples of 64 up to {largest}, not {dim}"
    return None


@partial(jax.jit, static_argnames=("layer", "in_one_launch", "interpret"))
def attend(
    output: Float[Array, "tokens heads dim"],
    heads: Float[Array, "kv_heads folded dim"],
    entries: Shaped[Array, "pages slots keys_then_values"],
    scales: Float[Array, "pages slots vectors"] | None,
    sinks: Float[Array, "heads"] | None,
    queries: Queries,
    layer: Layer,
    in_one_launch: bool | None = None,
    interpret: Any = None,
) -> Float[Array, "tokens heads dim"]:
    """Writes the live rows of `queries` to `output`. `heads` is as `cache.write` returns it."""
    kv_heads, _, dim = heads.shape
    batch, rows = queries.positions.shape
    group = output.shape[1] // kv_heads
    plan = _Plan(layer, group, _lanes(kv_heads, group, dim), min(rows, ROWS // group))
    tiles = pl.cdiv(rows, plan.tile_tokens)
    width = math.gcd(dim, 128)  # a wider output would not fit in the registers
    parts = dim // width

    lowest = None
    if layer.window is not None:
        lowest = (queries.positions - layer.window + 1).repeat(group, axis=1)
        lowest = jnp.pad(lowest, ((0, 0), (0, ROWS)))
    if sinks is not None:
        sinks = sinks.astype(jnp.float32).reshape(kv_heads, group)[:, jnp.arange(ROWS) % group]
    arrays = _Arrays(heads, entries, scales, sinks, lowest, lanes=None)

    def launch(work: Any, grid: tuple[int, ...], buffers: _Buffers, result: Array) -> Array:
        result_ref = jax.new_ref(result)
        layouts.kernel(
            lambda *refs: work(_Block(plan, *refs)),
            scratch_types=[buffers],
            grid={"head": kv_heads * parts, "work": math.prod(grid)},
            name=work.__name__,
            interpret=interpret,
        )(arrays, queries, result_ref)
        return jax.freeze(result_ref)

    def buffers(stages: int, result: Any) -> _Buffers:
        page = partial(_page_buffers, dim=dim, width=width)
        return _Buffers(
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

    stored = width + _STATISTICS
    stride = _lane_stride(group)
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
    return min(wanted, (128 if dim <= 256 else 48) // _lane_stride(group))


def _lane_stride(group: int) -> int:
    """The rows that are copied for a token's lane, since a copy moves multiples of 128 bytes."""
    return pl.cdiv(group, 4) * 4


def _page_buffers(lead: tuple[int, ...], dtype: Any, dim: int, width: int) -> tuple[Any, Any]:
    keys = layouts.operand((*lead, PAGE_SIZE, dim), dtype)
    return keys, layouts.operand((*lead, PAGE_SIZE, width), dtype)


class _Pages(NamedTuple):
    """The pages from `first` to before `stop`, taken lane by lane."""

    first: Array
    stop: Array
    lanes: int

    @property
    def used_lanes(self) -> Array:
        return jnp.clip(self.stop - self.first, 0, self.lanes)

    def start_of(self, lane: Any) -> Array:
        """The lane's first page, which is not before `stop` if it has none."""
        _, first_lane = split(self.first, self.lanes)
        return self.first + split(lane + self.lanes - first_lane, self.lanes)[1]

    def count_in(self, lane: Array) -> Array:
        remaining = jnp.maximum(self.stop - self.start_of(lane), 0)
        return split(remaining + self.lanes - 1, self.lanes)[0]

    def used_lane(self, index: Any) -> Array:
        """The lanes that have pages, in rising order."""
        _, first_lane = split(self.first, self.lanes)
        wrapped = jnp.maximum(first_lane + self.used_lanes - self.lanes, 0)
        return jnp.where(index < wrapped, index, first_lane + index - wrapped)

    def after(self, page: Array) -> Array:
        """The page that is taken after `page`. After the last, it is `stop`."""
        _, lane = split(page, self.lanes)
        _, first_lane = split(self.first, self.lanes)
        in_next_lane = self.start_of(lane + 1)
        has_next_lane = (lane + 1 < self.lanes) & (in_next_lane < self.stop)
        otherwise = jnp.where(lane < first_lane, self.first, self.stop)
        next_start = jnp.where(has_next_lane, in_next_lane, otherwise)
        return jnp.where(page + self.lanes < self.stop, page + self.lanes, next_start)


class _Tile(NamedTuple):
    """The queries of a thread block."""

    sequence: Array
    row: Array  # the first
    end: Array  # after the last position that any of them sees
    # With these, the position after the last that each row sees is `first_end + row // group`.
    first_end: Array | None = None
    moves_nodes: bool = False


def attend_tile(block: "_Block") -> None:
    """All lanes, for consecutive tokens."""
    plan, queries = block.plan, block.queries
    sequence, row = block.tile_of(jax.lax.axis_index("work"))
    count = jnp.minimum(queries.counts[sequence] - row, plan.tile_tokens)

    @pl.when(count > 0)
    def _() -> None:
        position = queries.positions[sequence, row]
        tile = _Tile(sequence, row, position + count, first_end=position + 1)
        pages = _Pages(block.first_page(position), pl.cdiv(tile.end, PAGE_SIZE), plan.lanes)
        whole = block.all_lanes(tile, pages, pages, lambda lane: Softmax.empty(block.width))
        block.store_tokens(tile, whole, count)


def attend_lane(block: "_Block") -> None:
    """One lane of the pages that lie wholly in the prefix."""
    plan, queries = block.plan, block.queries
    tile_index, lane = split(jax.lax.axis_index("work"), plan.lanes)
    sequence, row = block.tile_of(tile_index)
    pages = block.prefix_pages(sequence)

    @pl.when((row < queries.counts[sequence]) & (pages.count_in(lane) > 0))
    def _() -> None:
        tile = _Tile(sequence, row, pages.stop * PAGE_SIZE)
        start = pages.start_of(lane)
        block.fetch(tile, start, 0)
        block.load_queries(tile)
        empty = Softmax.empty(block.width)
        own, _ = block.lane(tile, pages, lane, empty, 0, lambda page: page + plan.lanes)
        block.store_lane(own, lane, tile_index)


def attend_node(block: "_Block") -> None:
    """Continues the prefix's lanes for one node, and merges them."""
    plan, queries = block.plan, block.queries
    sequence, row = split(jax.lax.axis_index("work"), queries.positions.shape[1])

    @pl.when(row < queries.counts[sequence])
    def _() -> None:
        is_causal = queries.ends is None
        end = queries.positions[sequence, row] + 1 if is_causal else queries.ends[sequence, row]
        tile = _Tile(sequence, row, end, moves_nodes=not is_causal)
        prefix = block.prefix_pages(sequence)
        stop = pl.cdiv(end, PAGE_SIZE)
        block.fetch_lanes(tile)

        def stored_lane(lane: Array) -> Softmax:
            is_stored = prefix.count_in(lane) > 0
            empty = partial(Softmax.empty, block.width)
            return jax.lax.cond(is_stored, partial(block.load_lane, lane), empty)

        tail = _Pages(prefix.stop, stop, plan.lanes)
        whole = block.all_lanes(tile, prefix._replace(stop=stop), tail, stored_lane)
        block.store_tokens(tile, whole, 1)


class _Block:
    """What a thread block can do for its key head, and its part of the output's columns."""

    def __init__(
        self, plan: _Plan, arrays: Any, queries: Any, result: Any, buffers: _Buffers
    ) -> None:
        self.plan = plan
        self.arrays = arrays
        self.queries = queries
        self.result = result
        self.buffers = buffers
        self.stages, _, self.width = buffers.values.shape
        self.kv_heads, _, self.dim = arrays.heads.shape
        self.tiles = pl.cdiv(queries.positions.shape[1], plan.tile_tokens)
        self.head, self.part = split(jax.lax.axis_index("head"), self.dim // self.width)
        self.key_column = self.head * self.dim
        self.value_column = (self.kv_heads + self.head) * self.dim + self.part * self.width

    def tile_of(self, index: Array) -> tuple[Array, Array]:
        """The sequence and the first row of a tile."""
        sequence, tile = split(index, self.tiles)
        return sequence, tile * self.plan.tile_tokens

    def first_page(self, position: Array) -> Array:
        """The first that a query at `position`, or later, may see."""
        window = self.plan.layer.window
        if window is None:
            return jnp.int32(0)
        return split(jnp.maximum(position - window + 1, 0), PAGE_SIZE)[0]

    def prefix_pages(self, sequence: Array) -> _Pages:
        prefix = self.queries.prefix_lengths[sequence]
        return _Pages(self.first_page(prefix), split(prefix, PAGE_SIZE)[0], self.plan.lanes)

    def load_queries(self, tile: _Tile) -> None:
        first = (self.queries.offsets[tile.sequence] + tile.row) * self.plan.group
        for start in range(0, self.dim, self.width):
            columns = pl.ds(start, self.width)
            heads = self.arrays.heads.at[self.head, pl.ds(first, ROWS), columns]
            self.buffers.queries[:, columns] = load(heads)
        plgpu.commit_smem()

    def fetch(self, tile: _Tile, page: Array, step: Any) -> None:
        buffers = self.buffers
        _, stage = split(jnp.int32(step), self.stages)
        entries = self.arrays.entries.at[self.queries.page_table[tile.sequence, page]]
        copy = partial(plgpu.copy_gmem_to_smem, barrier=buffers.page_arrived.at[stage])
        copy(entries.at[:, pl.ds(self.key_column, self.dim)], buffers.keys.at[stage])
        copy(entries.at[:, pl.ds(self.value_column, self.width)], buffers.values.at[stage])

    def all_lanes(self, tile: _Tile, pages: _Pages, own_pages: _Pages, begun: Any) -> Softmax:
        """Merges the lanes of `pages`. Each goes on from `begun(lane)`, through `own_pages`."""
        scale = self.plan.layer.scale
        self.fetch(tile, own_pages.start_of(own_pages.used_lane(0)), 0)
        self.load_queries(tile)
        whole = Softmax.empty(self.width)
        if self.arrays.sinks is not None:
            sinks = load(self.arrays.sinks.at[self.head], BY_ROW)
            whole = Softmax.of_sinks(sinks, self.width, scale)

        def merge_lane(index: Array, carry: tuple[Softmax, Array]) -> tuple[Softmax, Array]:
            whole, step = carry
            lane = pages.used_lane(index)
            own, step = self.lane(tile, own_pages, lane, begun(lane), step, own_pages.after)
            return whole.merged(own, scale), step

        return jax.lax.fori_loop(0, pages.used_lanes, merge_lane, (whole, jnp.int32(0)))[0]

    def lane(
        self, tile: _Tile, pages: _Pages, lane: Array, begun: Softmax, first_step: Any, after: Any
    ) -> tuple[Softmax, Array]:
        """Adds a lane's pages. The first has been fetched, and `after(page)` is fetched next."""
        start = pages.start_of(lane)

        def add_page(index: Array, softmax: Softmax) -> Softmax:
            page = start + index * self.plan.lanes
            step = first_step + index
            _, stage = split(step, self.stages)
            following = after(page)

            def fetch_following() -> None:
                pl.when(following < pages.stop)(partial(self.fetch, tile, following, step + 1))

            if self.stages > 1:
                fetch_following()
            plgpu.barrier_wait(self.buffers.page_arrived.at[stage])
            keys, values = self.prepared(tile, page, stage)
            visible = self.visible(tile, page)
            scale = self.plan.layer.scale
            softmax = softmax.with_page(self.buffers.queries, keys, values, visible, scale)
            if self.stages == 1:
                fetch_following()
            return softmax

        count = pages.count_in(lane)
        return jax.lax.fori_loop(0, count, add_page, begun), first_step + count

    def visible(self, tile: _Tile, page: Array) -> Array:
        positions = page * PAGE_SIZE + iota(PAGE_SIZE, 1)
        visible = positions < tile.end
        if tile.first_end is not None:
            visible &= (positions - tile.first_end + 1) * self.plan.group <= iota(PAGE_SIZE, 0)
        if self.arrays.lowest is not None:
            rows = pl.ds(tile.row * self.plan.group, ROWS)
            lowest = load(self.arrays.lowest.at[tile.sequence, rows], BY_ROW)
            visible &= positions >= across(lowest, PAGE_SIZE)
        return visible

    def prepared(self, tile: _Tile, page: Array, stage: Array) -> tuple[Any, Any]:
        """A page's keys and values as `wgmma` needs them: floats, in order, and finite."""
        buffers = self.buffers
        fetched = buffers.keys.at[stage], buffers.values.at[stage]
        keys, values = buffers.widened or fetched

        def prepare() -> None:
            if tile.moves_nodes or buffers.widened:
                for start in range(0, self.dim, self.width):
                    columns = pl.ds(start, self.width)
                    own = fetched[0].at[:, columns]
                    keys[:, columns] = self.vectors(tile, page, own, self.key_column + start)
            vectors = self.vectors(tile, page, fetched[1], self.value_column)
            # Slots past the end may hold anything, and 0 * NaN is NaN.
            is_used = page * PAGE_SIZE + iota(self.width, 0) < tile.end
            values[...] = jnp.where(is_used, vectors, jnp.zeros((), vectors.dtype))
            plgpu.commit_smem()

        if tile.moves_nodes or buffers.widened:
            prepare()
        else:
            pl.when((page + 1) * PAGE_SIZE > tile.end)(prepare)
        return keys, values

    def vectors(self, tile: _Tile, page: Array, fetched: Any, column: Array) -> Array:
        """Some columns of a page, with each of the node's ancestors at its position."""
        queries, arrays = self.queries, self.arrays
        dtype = arrays.heads.dtype
        vector, _ = split(column, self.dim)
        vectors = load(fetched)
        if arrays.scales is not None:
            own_page = queries.page_table[tile.sequence, page]
            scales = load(arrays.scales.at[own_page, :, vector], BY_ROW)
            vectors = (vectors.astype(jnp.float32) * across(scales, self.width)).astype(dtype)
        if not tile.moves_nodes:
            return vectors
        prefix = queries.prefix_lengths[tile.sequence]
        start = page * PAGE_SIZE

        def move(position: Array, vectors: Array) -> Array:
            slot = queries.slots[tile.sequence, tile.row, position - prefix]
            entry, slot = split(slot, PAGE_SIZE)
            source = queries.page_table[tile.sequence, entry]
            moved = arrays.entries.at[source, slot, pl.ds(column, self.width)]
            moved = load(moved, layouts.BY_COLUMN)
            if arrays.scales is not None:
                scale = arrays.scales[source, slot, vector]
                moved = (moved.astype(jnp.float32) * scale).astype(dtype)
            return jnp.where(iota(self.width, 0) == position - start, down(moved), vectors)

        first = jnp.maximum(queries.settled[tile.sequence, tile.row], start)
        return jax.lax.fori_loop(first, jnp.minimum(tile.end, start + PAGE_SIZE), move, vectors)

    def store_tokens(self, tile: _Tile, whole: Softmax, count: Any) -> None:
        group = self.plan.group
        buffer = self.buffers.result
        layouts.store(buffer, whole.output().astype(buffer.dtype))
        plgpu.commit_smem()
        first = self.queries.offsets[tile.sequence] + tile.row
        heads = pl.ds(self.head * group, group)
        columns = pl.ds(self.part * self.width, self.width)

        @pl.loop(0, count)
        def _(token: Array) -> None:
            own = buffer.at[pl.ds(token * group, group)]
            plgpu.copy_smem_to_gmem(own, self.result.at[first + token, heads, columns])

        plgpu.wait_smem_to_gmem(0)

    def store_lane(self, softmax: Softmax, lane: Array, tile_index: Array) -> None:
        buffer = self.buffers.result
        peak, total = (across(each, _STATISTICS) for each in (softmax.peak, softmax.total))
        layouts.store(buffer.at[:, : self.width], softmax.sums)
        layouts.store(buffer.at[:, self.width :], jnp.where(iota(_STATISTICS, 1) == 0, peak, total))
        plgpu.commit_smem()
        rows = self.plan.tile_tokens * self.plan.group
        place = self.result.at[self.head, self.part, lane, pl.ds(tile_index * rows, rows)]
        plgpu.copy_smem_to_gmem(buffer.at[:rows], place)
        plgpu.wait_smem_to_gmem(0)

    def fetch_lanes(self, tile: _Tile) -> None:
        """Copies all lanes of one token to shared memory."""
        plan, buffers = self.plan, self.buffers
        stride = _lane_stride(plan.group)
        token = tile.sequence * self.tiles * plan.tile_tokens + tile.row
        rows = pl.ds(token * plan.group, stride)
        for lane in range(plan.lanes):
            stored = self.arrays.lanes.at[self.head, self.part, lane, rows]
            place = buffers.lanes.at[pl.ds(lane * stride, stride)]
            plgpu.copy_gmem_to_smem(stored, place, buffers.lanes_arrived)
        plgpu.barrier_wait(buffers.lanes_arrived)

    def load_lane(self, lane: Array) -> Softmax:
        stored = self.buffers.lanes.at[pl.ds(lane * _lane_stride(self.plan.group), ROWS)]
        return Softmax(
            sums=load(stored.at[:, : self.width]),
            peak=load(stored.at[:, self.width], BY_ROW),
            total=load(stored.at[:, self.width + 1], BY_ROW),
        )
