"""Multiplies tiles of rows by their experts' matrices, and reads no other expert.

A step takes one tile, and a block of outputs with all of their inputs. The tiles are the inner axis
of the grid, so those of one expert share one fetch of each block.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Float, Int, Shaped

from pallas_kernels.grouping import UNUSED
from pallas_kernels.products import grouped_bytes, product
from pallas_kernels.sizes import power_of_two_within
from pallas_kernels.tpu import memory

LARGEST_TILE = 128
_BLOCK_BYTES = 2 << 20


def objection(shape: tuple[int, ...], stored: Any, dtype: Any) -> str | None:
    """Why the kernel cannot multiply rows of `dtype` by such a stack, or None if it can."""
    if dtype not in (jnp.bfloat16, jnp.float32):
        return f"it multiplies in bfloat16 or float32, not {jnp.dtype(dtype).name}"
    return memory.objection(_vmem_bytes(LARGEST_TILE, shape, stored, dtype))


@partial(jax.jit, static_argnames="interpret")
def grouped_product(
    rows: Float[Array, "rows inputs"],
    stack: Shaped[Array, "experts outputs inputs"],
    experts: Int[Array, "tiles"],
    interpret: Any = None,
) -> Float[Array, "rows outputs"]:
    """Multiplies in the type of `rows`. Tiles that are `UNUSED` come last, and are not written."""
    _, outputs, inputs = stack.shape
    tile = len(rows) // len(experts)
    block = _block_size(stack.shape, stack.dtype)
    # A pass of padding alone still runs one tile, so that the grid is never empty.
    tiles_in_use = jnp.maximum((experts != UNUSED).sum(dtype=jnp.int32), 1)
    needed = _vmem_bytes(tile, stack.shape, stack.dtype, rows.dtype)
    return pl.pallas_call(
        _kernel,
        out_shape=jax.ShapeDtypeStruct((len(rows), outputs), jnp.float32),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=(pl.cdiv(outputs, block), tiles_in_use),
            in_specs=[
                pl.BlockSpec((tile, inputs), lambda b, t, _: (t, 0)),
                pl.BlockSpec((None, block, inputs), lambda b, t, experts: (experts[t], b, 0)),
            ],
            out_specs=pl.BlockSpec((tile, block), lambda b, t, _: (t, b)),
        ),
        compiler_params=memory.compiler_params(needed, "parallel", "arbitrary"),
        cost_estimate=pl.CostEstimate(
            flops=2 * rows.size * outputs,
            transcendentals=0,
            bytes_accessed=grouped_bytes(rows, stack, len(experts)),
        ),
        interpret=interpret or False,
        name="grouped_product",
    )(jnp.maximum(experts, 0), rows, stack)


def _block_size(shape: tuple[int, ...], stored: Any) -> int:
    """How many outputs a step takes: all, or whole lanes that divide them if any do."""
    _, outputs, inputs = shape
    fitting = _BLOCK_BYTES // (inputs * jnp.dtype(stored).itemsize)
    largest = power_of_two_within(fitting, memory.LANES, 2048)
    if outputs <= largest:
        return outputs
    divisors = (size for size in range(largest, 0, -memory.LANES) if outputs % size == 0)
    return next(divisors, largest)


def _vmem_bytes(tile: int, shape: tuple[int, ...], stored: Any, dtype: Any) -> int:
    weights = (_block_size(shape, stored), shape[2])
    results = memory.size_of((tile, weights[0]), jnp.float32)
    blocks = memory.size_of((tile, shape[2]), dtype) + memory.size_of(weights, stored) + results
    # Blocks are double-buffered. The weights may be held once more, converted or transposed.
    return 2 * blocks + memory.size_of(weights, dtype) + results


def _kernel(_experts: Any, rows: Any, weights: Any, results: Any) -> None:
    results[...] = product(rows[...], weights[...].astype(rows.dtype), 1)
