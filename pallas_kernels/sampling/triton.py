"""The sampling kernel in Triton, for GPUs other than Hopper. One program takes a row."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as pltriton
from jaxtyping import Array

from pallas_kernels.sampling import row
from pallas_kernels.sampling.problem import Inputs, Job, Outputs, output_shapes, rows_of

ALIGNMENT = 1  # of a row's width
SMALLEST_TILE = 256
LARGEST_TILE = 4096
_COLUMNS_PER_WARP = 256


class _Tiles(NamedTuple):
    size: int
    has_threads: bool  # the interpreter has none, and no barrier

    def load(self, row: Any, start: Array | int) -> Array:
        return row[pl.ds(start, self.size)]

    def store(self, row: Any, start: Array | int, tile: Array) -> None:
        # Triton does not say which thread holds a column, so it may differ between accesses.
        self.wait_for_threads()
        row[pl.ds(start, self.size)] = tile
        self.wait_for_threads()

    def wait_for_threads(self) -> None:
        if self.has_threads:
            pltriton.debug_barrier()

    def full(self, value: float) -> Array:
        return jnp.full(self.size, value, jnp.float32)

    def lanes(self) -> Array:
        return jnp.arange(self.size, dtype=jnp.int32)


@partial(jax.jit, static_argnames=("job", "tile", "interpret"))
def run(inputs: Inputs, job: Job, tile: int, interpret: Any = None) -> Outputs:
    rows, width = inputs.logits.shape

    def body(inputs: Any, *outputs: Any) -> None:
        own = rows_of(inputs, Outputs(*outputs), pl.program_id(0))
        row.run(_Tiles(tile, has_threads=not interpret), job, width, *own)

    kernel = pl.pallas_call(
        body,
        out_shape=tuple(output_shapes(inputs, job, tile)),
        grid=(rows,),
        name=job.task.value,
        compiler_params=pltriton.CompilerParams(num_warps=tile // _COLUMNS_PER_WARP, num_stages=1),
        interpret=interpret or False,
    )
    return Outputs(*kernel(inputs))
