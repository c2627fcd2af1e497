"""The steps of a thread block in attention: fetching pages, arranging them, storing results."""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from pallas_kernels.hopper import layouts
from pallas_kernels.hopper.attention.operands import (
    STATISTICS,
    Buffers,
    Plan,
    lane_stride,
)
from pallas_kernels.hopper.attention.pages import PAGE_SIZE, Pages
from pallas_kernels.hopper.attention.softmax import Softmax
from pallas_kernels.hopper.layouts import BY_ROW, ROWS, across, down, iota, load, split


class Tile(NamedTuple):
    """The queries of a thread block."""

    sequence: Array
    row: Array  # the first
    end: Array  # after the last position that any of them sees
    # With these, the position after the last that each row sees is `first_end + row // group`.
    first_end: Array | None = None
    moves_nodes: bool = False


class Block:
    """What a thread block can do for its key head, and its part of the output's columns."""

    def __init__(
        self, plan: Plan, arrays: Any, queries: Any, result: Any, buffers: Buffers
    ) -> None:
        self.plan = plan
        self.arrays = arrays
        self.queries = queries
        self.result = result
        self.buffers = buffers
        self.stages, _, self.width = buffers.values.shape
        self.kv_heads, _, self.dim = arrays.heads.shape
        self.tiles = pl.cdiv(queries.positions.shape[1], plan.tile_tokens)
        self.key_strip = math.gcd(self.dim, self.width)
        latent_dim = plan.layer.latent_dim
        parts = (latent_dim or self.dim) // self.width
        self.head, self.part = split(jax.lax.axis_index("head"), parts)
        self.key_column = 0 if latent_dim else self.head * self.dim
        value_start = (
            self.dim - latent_dim if latent_dim else (self.kv_heads + self.head) * self.dim
        )
        self.value_column = value_start + self.part * self.width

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

    def prefix_pages(self, sequence: Array) -> Pages:
        prefix = self.queries.prefix_lengths[sequence]
        return Pages(self.first_page(prefix), split(prefix, PAGE_SIZE)[0], self.plan.lanes)

    def load_queries(self, tile: Tile) -> None:
        first = (self.queries.offsets[tile.sequence] + tile.row) * self.plan.group
        for start in range(0, self.dim, self.key_strip):
            columns = pl.ds(start, self.key_strip)
            heads = self.arrays.heads.at[self.head, pl.ds(first, ROWS), columns]
            self.buffers.queries[:, columns] = load(heads)
        plgpu.commit_smem()

    def fetch(self, tile: Tile, page: Array, step: Any) -> None:
        buffers = self.buffers
        _, stage = split(jnp.int32(step), self.stages)
        entries = self.arrays.entries.at[self.queries.page_table[tile.sequence, page]]
        copy = partial(plgpu.copy_gmem_to_smem, barrier=buffers.page_arrived.at[stage])
        copy(entries.at[:, pl.ds(self.key_column, self.dim)], buffers.keys.at[stage])
        copy(entries.at[:, pl.ds(self.value_column, self.width)], buffers.values.at[stage])

    def all_lanes(self, tile: Tile, pages: Pages, own_pages: Pages, begun: Any) -> Softmax:
        """Merges the lanes of `pages`. Each goes on from `begun(lane)`, through `own_pages`."""
        layer = self.plan.layer
        self.fetch(tile, own_pages.start_of(own_pages.used_lane(0)), 0)
        self.load_queries(tile)
        whole = Softmax.empty(self.width)
        if self.arrays.sinks is not None:
            sinks = load(self.arrays.sinks.at[self.head], BY_ROW)
            whole = Softmax.of_sinks(sinks, self.width, layer)

        def merge_lane(index: Array, carry: tuple[Softmax, Array]) -> tuple[Softmax, Array]:
            whole, step = carry
            lane = pages.used_lane(index)
            own, step = self.lane(tile, own_pages, lane, begun(lane), step, own_pages.after)
            return whole.merged(own, layer), step

        return jax.lax.fori_loop(0, pages.used_lanes, merge_lane, (whole, jnp.int32(0)))[0]

    def lane(
        self, tile: Tile, pages: Pages, lane: Array, begun: Softmax, first_step: Any, after: Any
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
            layer = self.plan.layer
            softmax = softmax.with_page(self.buffers.queries, keys, values, visible, layer)
            if self.stages == 1:
                fetch_following()
            return softmax

        count = pages.count_in(lane)
        return jax.lax.fori_loop(0, count, add_page, begun), first_step + count

    def visible(self, tile: Tile, page: Array) -> Array:
        positions = page * PAGE_SIZE + iota(PAGE_SIZE, 1)
        visible = positions < tile.end
        if tile.first_end is not None:
            visible &= (positions - tile.first_end + 1) * self.plan.group <= iota(PAGE_SIZE, 0)
        if self.arrays.lowest is not None:
            rows = pl.ds(tile.row * self.plan.group, ROWS)
            lowest = load(self.arrays.lowest.at[tile.sequence, rows], BY_ROW)
            visible &= positions >= across(lowest, PAGE_SIZE)
        return visible

    def prepared(self, tile: Tile, page: Array, stage: Array) -> tuple[Any, Any]:
        """A page's keys and values as `wgmma` needs them: floats, in order, and finite."""
        buffers = self.buffers
        fetched = buffers.keys.at[stage], buffers.values.at[stage]
        keys, values = buffers.widened or fetched

        def prepare() -> None:
            if tile.moves_nodes or buffers.widened:
                for start in range(0, self.dim, self.key_strip):
                    columns = pl.ds(start, self.key_strip)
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

    def vectors(self, tile: Tile, page: Array, fetched: Any, column: Any) -> Array:
        """Some columns of a page, with each of the node's ancestors at its position."""
        queries, arrays = self.queries, self.arrays
        dtype = arrays.heads.dtype
        width = fetched.shape[1]
        vector, _ = split(jnp.int32(column), self.dim)
        vectors = load(fetched)
        if arrays.scales is not None:
            own_page = queries.page_table[tile.sequence, page]
            scales = load(arrays.scales.at[own_page, :, vector], BY_ROW)
            vectors = (vectors.astype(jnp.float32) * across(scales, width)).astype(dtype)
        if not tile.moves_nodes:
            return vectors
        prefix = queries.prefix_lengths[tile.sequence]
        start = page * PAGE_SIZE

        def move(position: Array, vectors: Array) -> Array:
            slot = queries.slots[tile.sequence, tile.row, position - prefix]
            entry, slot = split(slot, PAGE_SIZE)
            source = queries.page_table[tile.sequence, entry]
            moved = arrays.entries.at[source, slot, pl.ds(column, width)]
            moved = load(moved, layouts.BY_COLUMN)
            if arrays.scales is not None:
                scale = arrays.scales[source, slot, vector]
                moved = (moved.astype(jnp.float32) * scale).astype(dtype)
            return jnp.where(iota(width, 0) == position - start, down(moved), vectors)

        first = jnp.maximum(queries.settled[tile.sequence, tile.row], start)
        return jax.lax.fori_loop(first, jnp.minimum(tile.end, start + PAGE_SIZE), move, vectors)

    def store_tokens(self, tile: Tile, whole: Softmax, count: Any) -> None:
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
        peak, total = (across(each, STATISTICS) for each in (softmax.peak, softmax.total))
        layouts.store(buffer.at[:, : self.width], softmax.sums)
        layouts.store(buffer.at[:, self.width :], jnp.where(iota(STATISTICS, 1) == 0, peak, total))
        plgpu.commit_smem()
        rows = self.plan.tile_tokens * self.plan.group
        place = self.result.at[self.head, self.part, lane, pl.ds(tile_index * rows, rows)]
        plgpu.copy_smem_to_gmem(buffer.at[:rows], place)
        plgpu.wait_smem_to_gmem(0)

    def fetch_lanes(self, tile: Tile) -> None:
        """Copies all lanes of one token to shared memory."""
        plan, buffers = self.plan, self.buffers
        stride = lane_stride(plan.group)
        token = tile.sequence * self.tiles * plan.tile_tokens + tile.row
        rows = pl.ds(token * plan.group, stride)
        for lane in range(plan.lanes):
            stored = self.arrays.lanes.at[self.head, self.part, lane, rows]
            place = buffers.lanes.at[pl.ds(lane * stride, stride)]
            plgpu.copy_gmem_to_smem(stored, place, buffers.lanes_arrived)
        plgpu.barrier_wait(buffers.lanes_arrived)

    def load_lane(self, lane: Array) -> Softmax:
        stored = self.buffers.lanes.at[pl.ds(lane * lane_stride(self.plan.group), ROWS)]
        return Softmax(
            sums=load(stored.at[:, : self.width]),
            peak=load(stored.at[:, self.width], BY_ROW),
            total=load(stored.at[:, self.width + 1], BY_ROW),
        )
