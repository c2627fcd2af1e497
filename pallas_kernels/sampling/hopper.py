"""The sampling kernel in Mosaic GPU. One warpgroup takes a row, and reads it from global memory."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from pallas_kernels.sampling import row
from pallas_kernels.sampling.problem import Inputs, Job, Outputs, output_shapes, rows_of

ALIGNMENT = 2  # of a row's width: a thread loads this many adjacent columns at once
SMALLEST_TILE = 256
LARGEST_TILE = 4096  # 32 registers of each thread


class _Tiles(NamedTuple):
    size: int

    @property
    def layout(self) -> Any:
        return plgpu.Layout.WG_STRIDED((self.size,), vec_size=ALIGNMENT)

    def load(self, row: Any, start: Array | int) -> Array:
        tile = row.ref.at[row.row, pl.ds(start, self.size)]
        return plgpu.load(tile, layout=self.layout, optimized=False)  # type: ignore[call-arg]

    def store(self, row: Any, start: Array | int, tile: Array) -> None:
        row[pl.ds(start, self.size)] = tile

    def full(self, value: float) -> Array:
        return plgpu.layout_cast(jnp.full(self.size, value, jnp.float32), self.layout)

    def lanes(self) -> Array:
        return plgpu.broadcasted_iota(jnp.int32, (self.size,), 0, layout=self.layout)


@partial(jax.jit, static_argnames=("job", "tile", "interpret"))
def run(inputs: Inputs, job: Job, tile: int, interpret: Any = None) -> Outputs:
    rows, width = inputs.logits.shape

    def body(inputs: Any, *outputs: Any) -> None:
        own = rows_of(inputs, Outputs(*outputs), jax.lax.axis_index("row"))
        row.run(_Tiles(tile), job, width, *own)

    kernel = plgpu.kernel(
        body,
        out_type=tuple(output_shapes(inputs, job, tile)),
        grid=(rows,),
        grid_names=("row",),
        kernel_name=job.task.value,
        compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane),
        interpret=interpret,
    )
    return Outputs(*kernel(inputs))
