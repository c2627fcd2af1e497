"""Matrix products, with the norm before them and the bias, gate and residual after them.

One thread block sums all of a product's inputs, in order and in strips of 64. So a row's result
depends neither on the other rows nor on the tile sizes, which can be tuned freely.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int, Shaped

from pallas_kernels.hopper import layouts
from pallas_kernels.hopper.layouts import BY_COLUMN, BY_ROW, ROWS, STRIP, across, down, load
from pallas_kernels.hopper.widening import widened_strips
from pallas_kernels.quantized import Coding, Groups


class Tiles(NamedTuple):
    outputs: int  # of a block; a gated product reads twice as many rows of the matrix
    strips: int  # of inputs, in each stage of the pipeline
    stages: int
    warpgroups: int  # each takes 64 rows


class Operands(NamedTuple):
    """residual + gate(scales * (norm(x) @ matrix.T) + bias), without the parts that are None."""

    x: Float[Array, "rows inputs"]
    matrix: Shaped[Array, "experts outputs _"]  # of x's type, or the codes of `Fusion.coding`
    scales: Float[Array, "experts outputs"] | None = None
    norm_weight: Float[Array, "inputs"] | None = None
    bias: Float[Array, "experts outputs"] | None = None
    residual: Float[Array, "rows _"] | None = None  # of the result's type
    # The expert of each tile of rows, or -1 for a tile that is skipped. None stands for all 0.
    tile_experts: Int[Array, "tiles"] | None = None
    groups: Groups | None = None


class Fusion(NamedTuple):
    """The static choices of a product."""

    dtype: Any  # of the result
    epsilon: float = 0.0  # of the RMSNorm
    gate: Callable[[Array, Array], Array] | None = None  # joins the two halves of the outputs
    tile_rows: int | None = None  # if a tile has fewer rows than its warpgroups could take
    coding: Coding | None = None  # of a quantised matrix


class _Buffers(NamedTuple):
    x: Any  # [stages, strips, warpgroups, ROWS, STRIP]
    weights: Any  # [stages, matrix rows, inputs or their bytes]
    norm_weight: Any
    widened: Any  # two stages of quantised weights, in x's type
    result: Any  # [warpgroups, strips, ROWS, columns]
    arrived: Any
    consumed: Any
    all_widened: Any
    residual_arrived: Any


def tile_rows(rows: int, fusion: Fusion, tiles: Tiles) -> int:
    """The rows of a block. Tiles are counted back from the last row, so the first may be short."""
    return fusion.tile_rows or min(rows, ROWS) * tiles.warpgroups


@partial(jax.jit, static_argnums=(1, 2, 3))
def linear(
    operands: Operands, fusion: Fusion, tiles: Tiles, interpret: Any = None
) -> Float[Array, "rows outputs"]:
    """The inputs must be a multiple of a stage's, and the outputs a multiple of 8."""
    rows = len(operands.x)
    outputs = operands.matrix.shape[1] // (2 if fusion.gate else 1)
    row_tiles = pl.cdiv(rows, tile_rows(rows, fusion, tiles))
    return layouts.kernel(
        lambda *refs: _Block(fusion, tiles, *refs).run(),
        out_type=jax.ShapeDtypeStruct((rows, outputs), fusion.dtype),
        scratch_types=[_buffers(operands, fusion, tiles)],
        grid={"block": row_tiles * pl.cdiv(outputs, tiles.outputs)},
        num_threads=tiles.warpgroups,
        thread_name="warpgroup",
        name="linear",
        copies_little=True,
        cost_estimate=_cost_estimate(operands, row_tiles),
        interpret=interpret,
    )(operands)


def _cost_estimate(operands: Operands, row_tiles: int) -> pl.CostEstimate:
    """At most: each tile of rows reads one expert."""
    experts, outputs, _ = operands.matrix.shape
    inputs = operands.x.shape[1]
    stack = jax.tree.leaves((operands.matrix, operands.groups))
    expert_bytes = sum(array.size * array.dtype.itemsize for array in stack) // experts
    weight_bytes = min(experts, row_tiles) * expert_bytes
    return pl.CostEstimate(
        flops=2 * len(operands.x) * outputs * inputs,
        transcendentals=0,
        bytes_accessed=weight_bytes + operands.x.size * operands.x.dtype.itemsize,
    )


def _codes_per_column(fusion: Fusion) -> int:
    return 8 // fusion.coding.bits if fusion.coding else 1


def _buffers(operands: Operands, fusion: Fusion, tiles: Tiles) -> _Buffers:
    dtype = operands.x.dtype
    halves = 2 if fusion.gate else 1
    stage = (halves * tiles.outputs, tiles.strips * STRIP)
    columns = math.gcd(
        tiles.outputs, operands.matrix.shape[1] // halves, 128 // jnp.dtype(fusion.dtype).itemsize
    )
    has_norm = operands.norm_weight is not None
    is_quantized = fusion.coding is not None
    stored = (stage[0], stage[1] // _codes_per_column(fusion))
    is_shared = tiles.warpgroups > 1
    copies = tiles.strips * tiles.warpgroups + halves + has_norm
    meeting = partial(plgpu.Barrier, num_arrivals=tiles.warpgroups)
    return _Buffers(
        x=layouts.strips((tiles.stages, tiles.strips, tiles.warpgroups, ROWS, STRIP), dtype),
        weights=layouts.operand((tiles.stages, *stored), operands.matrix.dtype),
        norm_weight=plgpu.SMEM((tiles.stages, stage[1]), jnp.float32) if has_norm else None,
        widened=layouts.operand((2, *stage), dtype) if is_quantized else None,
        result=layouts.strips(
            (tiles.warpgroups, tiles.outputs // columns, ROWS, columns), fusion.dtype
        ),
        arrived=plgpu.Barrier(num_arrivals=copies, num_barriers=tiles.stages),
        consumed=meeting(num_barriers=tiles.stages) if is_shared else None,
        all_widened=meeting() if is_shared and is_quantized else None,
        residual_arrived=plgpu.Barrier(
            num_arrivals=tiles.outputs // columns, num_barriers=tiles.warpgroups
        ),
    )


class _Block:
    """One warpgroup's work on a tile of rows and outputs. Its `operands` hold references."""

    def __init__(
        self, fusion: Fusion, tiles: Tiles, operands: Any, result: Any, buffers: _Buffers
    ) -> None:
        self.fusion = fusion
        self.tiles = tiles
        self.operands = operands
        self.result = result
        self.buffers = buffers
        rows, outputs = result.shape
        height = tile_rows(rows, fusion, tiles)
        self.own_rows = height // tiles.warpgroups
        self.missing_rows = -rows % height
        self.steps = operands.x.shape[1] // (tiles.strips * STRIP)
        self.warpgroup = jax.lax.axis_index("warpgroup") if tiles.warpgroups > 1 else 0

        # Neighbouring blocks share their weights, which they then find in the L2 cache.
        block = jax.lax.axis_index("block")
        row_tiles = jnp.int32(pl.cdiv(rows, height))
        row_tile = jax.lax.rem(block, row_tiles)
        self.first_row = row_tile * height - self.missing_rows
        # A tile that would leave the array is moved into it, and stores only what is its own.
        self.own_output = jax.lax.div(block, row_tiles) * tiles.outputs
        self.first_output = pl.multiple_of(jnp.minimum(self.own_output, outputs - tiles.outputs), 8)
        self.halves = (0, outputs) if fusion.gate else (0,)
        self.expert = 0 if operands.tile_experts is None else operands.tile_experts[row_tile]

    def run(self) -> None:
        @pl.when(self.expert >= 0)
        def _() -> None:
            for step in range(min(self.tiles.stages, self.steps)):
                pl.when(self.warpgroup == 0)(partial(self.fetch, step))
            if self.operands.residual is not None:
                arrived = self.buffers.residual_arrived.at[self.warpgroup]
                for strip in range(self.buffers.result.shape[1]):
                    place, buffer = self.result_strip(self.operands.residual, strip, self.own_rows)
                    plgpu.copy_gmem_to_smem(place, buffer, arrived)
            shape = (ROWS, len(self.halves) * self.tiles.outputs)
            self.finish(*pl.run_scoped(self.multiply, plgpu.ACC(shape, jnp.float32)))

    def rows_of(self, warpgroup: Any, count: int) -> Any:
        return pl.ds(jnp.maximum(self.first_row + warpgroup * self.own_rows, 0), count)

    def stage_of(self, step: Any) -> Any:
        return jax.lax.rem(jnp.int32(step), jnp.int32(self.tiles.stages))

    def fetch(self, step: Any) -> None:
        """Starts the copies of one stage, for all warpgroups."""
        operands, buffers, tiles = self.operands, self.buffers, self.tiles
        stage = self.stage_of(step)
        copy = partial(plgpu.copy_gmem_to_smem, barrier=buffers.arrived.at[stage])
        start = step * tiles.strips * STRIP
        inputs = pl.ds(start, tiles.strips * STRIP)
        width = buffers.weights.shape[2]
        for index, half in enumerate(self.halves):
            outputs = pl.ds(half + self.first_output, tiles.outputs)
            place = buffers.weights.at[stage, pl.ds(index * tiles.outputs, tiles.outputs)]
            copy(operands.matrix.at[self.expert, outputs, pl.ds(step * width, width)], place)
        for strip in range(tiles.strips):
            for warpgroup in range(tiles.warpgroups):
                rows = self.rows_of(warpgroup, self.own_rows)
                x = operands.x.at[rows, pl.ds(start + strip * STRIP, STRIP)]
                copy(x, buffers.x.at[stage, strip, warpgroup, : self.own_rows])
        if operands.norm_weight is not None:
            copy(operands.norm_weight.at[inputs], buffers.norm_weight.at[stage])

    def refill(self, step: Any) -> None:
        """Fetches into the stage of `step`, once every warpgroup is done with it."""
        if self.buffers.consumed is not None:
            plgpu.barrier_wait(self.buffers.consumed.at[self.stage_of(step)])
        following = step + self.tiles.stages
        pl.when((self.warpgroup == 0) & (following < self.steps))(partial(self.fetch, following))

    def multiply(self, products: Any) -> tuple[Array, Array]:
        """Returns the products, and the sum of the squares of each row's inputs."""
        buffers = self.buffers

        def multiply_stage(step: Any, squares: Array) -> Array:
            stage = self.stage_of(step)
            plgpu.barrier_wait(buffers.arrived.at[stage])
            weights = buffers.weights.at[stage] if buffers.widened is None else self.widen(step)
            for strip in range(self.tiles.strips):
                inputs = pl.ds(strip * STRIP, STRIP)
                x = plgpu.load(buffers.x.at[stage, strip, self.warpgroup], layout=layouts.TILE)
                if buffers.norm_weight is not None:
                    # The norm's scale is known only at the end, so it multiplies the products.
                    wide = x.astype(jnp.float32)
                    squares += (wide * wide).sum(axis=1)
                    norm_weight = load(buffers.norm_weight.at[stage, inputs], BY_COLUMN)
                    x = (wide * down(norm_weight)).astype(x.dtype)
                plgpu.wgmma(products, x, weights.at[:, inputs].transpose((1, 0)))
            pl.when(step > 0)(partial(self.refill, step - 1))
            plgpu.wgmma_wait(0)
            plgpu.commit_smem()  # orders the reads of this stage before the copies that refill it
            if buffers.consumed is not None:
                plgpu.barrier_arrive(buffers.consumed.at[stage])
            return squares

        squares = jax.lax.fori_loop(0, self.steps, multiply_stage, layouts.full((ROWS,), 0, BY_ROW))
        if buffers.consumed is not None:  # no barrier may be left with an arrival unseen
            plgpu.barrier_wait(buffers.consumed.at[self.stage_of(self.steps - 1)])
        return products[...], squares

    def widen(self, step: Any) -> Any:
        """Converts a stage of quantised weights, of which each warpgroup takes a share."""
        buffers = self.buffers
        widened = buffers.widened.at[jax.lax.rem(step, jnp.int32(2))]
        share = widened.shape[0] // self.tiles.warpgroups
        for start in range(0, share, ROWS):
            first_row = self.warpgroup * share + start
            rows = pl.ds(first_row, ROWS)
            codes = buffers.weights.at[self.stage_of(step), rows]
            strips = widened_strips(
                self.fusion.coding, codes, self.groups_of(first_row), step * widened.shape[1]
            )
            for strip, weights in enumerate(strips):
                widened[rows, pl.ds(strip * STRIP, STRIP)] = weights.astype(widened.dtype)
        plgpu.commit_smem()
        if buffers.all_widened is not None:
            plgpu.barrier_arrive(buffers.all_widened)
            plgpu.barrier_wait(buffers.all_widened)
        return widened

    def groups_of(self, first_row: Any) -> Groups | None:
        """Those of 64 rows of a stage, which lie within one half of the outputs."""
        if self.operands.groups is None:
            return None
        half, row = layouts.split(jnp.int32(first_row), self.tiles.outputs)
        outputs = pl.ds(pl.multiple_of(half * self.halves[-1] + self.first_output + row, 8), ROWS)
        scales, zeros = self.operands.groups
        place = (self.expert, slice(None), outputs)
        return Groups(scales.at[place], None if zeros is None else zeros.at[place])

    def result_strip(self, array: Any, strip: int, rows: int) -> tuple[Any, Any]:
        """The first `rows` of a strip of this warpgroup's tile: in `array`, and in the buffer."""
        columns = self.buffers.result.shape[-1]
        outputs = pl.ds(self.first_output + strip * columns, columns)
        place = array.at[self.rows_of(self.warpgroup, rows), outputs]
        return place, self.buffers.result.at[self.warpgroup, strip, :rows]

    def finish(self, products: Array, squares: Array) -> None:
        operands, buffers = self.operands, self.buffers
        _, count, _, columns = buffers.result.shape
        norm_scale = jax.lax.rsqrt(squares * (1 / operands.x.shape[1]) + self.fusion.epsilon)

        def scaled(index: int, start: int) -> Array:
            """Some columns of one half of the products, with their scales and bias."""
            y = products[:, index * self.tiles.outputs + start :][:, :columns]
            outputs = pl.ds(self.halves[index] + self.first_output + start, columns)
            if operands.norm_weight is not None:
                y *= across(norm_scale, columns)
            if operands.scales is not None:
                y *= down(load(operands.scales.at[self.expert, outputs], BY_COLUMN))
            if operands.bias is not None:
                y += down(load(operands.bias.at[self.expert, outputs], BY_COLUMN))
            return y

        if operands.residual is not None:
            plgpu.barrier_wait(buffers.residual_arrived.at[self.warpgroup])
        for strip in range(count):
            buffer = buffers.result.at[self.warpgroup, strip]
            y = scaled(0, strip * columns)
            if self.fusion.gate:
                y = self.fusion.gate(y, scaled(1, strip * columns))
            if operands.residual is not None:
                y += load(buffer).astype(jnp.float32)
            layouts.store(buffer, y.astype(buffer.dtype))
        plgpu.commit_smem()
        first_row = self.first_row + self.warpgroup * self.own_rows
        pl.when(first_row >= 0)(partial(self.store, self.own_rows))
        if missing := self.missing_rows % self.own_rows:
            pl.when(first_row == -missing)(partial(self.store, self.own_rows - missing))
        plgpu.wait_smem_to_gmem(0)

    def store(self, rows: int) -> None:
        _, count, _, columns = self.buffers.result.shape
        for strip in range(count):
            place, buffer = self.result_strip(self.result, strip, rows)
            is_own = self.first_output + strip * columns >= self.own_output
            pl.when(is_own)(partial(plgpu.copy_smem_to_gmem, buffer, place))
