"""The sampling kernel for TPUs. A grid step takes a row, which it holds in VMEM."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array

from pallas_kernels.sampling import row
from pallas_kernels.sampling.problem import Inputs, Job, Outputs, RowOf, output_shapes

_LANES = 128
ALIGNMENT = 8 * _LANES  # of a row's width: one vector register
SMALLEST_TILE = ALIGNMENT
LARGEST_TILE = 8 * ALIGNMENT


class _Tiles(NamedTuple):
    size: int

    @property
    def shape(self) -> tuple[int, int]:
        return self.size // _LANES, _LANES

    def sublanes(self, start: Array | int) -> Any:
        first = jax.lax.div(jnp.int32(start), jnp.int32(_LANES))
        return pl.ds(pl.multiple_of(first, 8), self.shape[0])

    def load(self, row: Any, start: Array | int) -> Array:
        return row[self.sublanes(start), :]

    def store(self, row: Any, start: Array | int, tile: Array) -> None:
        row[self.sublanes(start), :] = tile

    def full(self, value: float) -> Array:
        return jnp.full(self.shape, value, jnp.float32)

    def lanes(self) -> Array:
        sublanes, lanes = (jax.lax.broadcasted_iota(jnp.int32, self.shape, axis) for axis in (0, 1))
        return sublanes * _LANES + lanes


@partial(jax.jit, static_argnames=("job", "tile", "interpret"))
def run(inputs: Inputs, job: Job, tile: int, interpret: Any = None) -> Outputs:
    rows, width = inputs.logits.shape
    shapes = output_shapes(inputs, job, tile)

    def as_vectors(array: Any) -> tuple[int, ...]:
        return array.shape[0], array.shape[1] // _LANES, _LANES

    def as_scalars(array: Any) -> tuple[int, ...]:
        return array.shape[0], 1, array.shape[1]

    def block(array: Any) -> pl.BlockSpec:
        """An array has an entry for each row, for each sequence, or one for all."""
        entries, *shape = array.shape
        sharing = rows // entries
        space = pltpu.SMEM if shape[0] == 1 else pltpu.VMEM

        def index(step: Array) -> tuple[Array | int, ...]:
            return jax.lax.div(step, jnp.int32(sharing)), 0, 0

        return pl.BlockSpec((None, *shape), index, memory_space=space)

    def body(inputs: Any, outputs: Any) -> None:
        own = jax.tree.map(lambda x: RowOf(x, 0) if x.shape[0] == 1 else x, (inputs, outputs))
        row.run(_Tiles(tile), job, width, *own)

    scalars = inputs.records, inputs.options
    vectors = inputs.logits, inputs.tallies, inputs.tokens
    records, options = jax.tree.map(lambda array: array.reshape(as_scalars(array)), scalars)
    logits, tallies, tokens = jax.tree.map(lambda array: array.reshape(as_vectors(array)), vectors)
    inputs = Inputs(logits, records, options, tallies, tokens)
    blocked: list[Any] = [jax.ShapeDtypeStruct(as_vectors(shapes.scores), jnp.float32)]
    blocked += [jax.ShapeDtypeStruct(as_scalars(each), each.dtype) for each in shapes[1:]]
    outputs = pl.pallas_call(
        lambda inputs, *outputs: body(inputs, Outputs(*outputs)),
        out_shape=blocked,
        grid=(rows,),
        in_specs=[jax.tree.map(block, inputs)],
        out_specs=[block(each) for each in blocked],
        name=job.task.value,
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel",)),
        interpret=interpret or False,
    )(inputs)
    return Outputs(*(output.reshape(rows, -1) for output in outputs))
