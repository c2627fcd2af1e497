"""Multiplies tiles of rows by their experts' matrices, and reads no other expert.

A thread block takes one tile and one block of outputs, and sums over all inputs in order.
"""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Int, Shaped

from pallas_kernels.grouping import UNUSED
from pallas_kernels.products import grouped_bytes, product
from pallas_kernels.triton import limits

LARGEST_TILE = 64
_OUTPUTS = 64
_INPUT_BYTES = 256  # of a row, in each turn of the loop


def objection(shape: tuple[int, ...], stored: Any, dtype: Any) -> str | None:
    """Why the kernel cannot multiply rows of `dtype` by such a stack, or None if it can."""
    _, outputs, inputs = shape
    if outputs % limits.SMALLEST or inputs % limits.SMALLEST:
        return f"it takes sizes that are multiples of {limits.SMALLEST}, not {outputs} by {inputs}"
    return limits.offset_objection(shape, stored)


@partial(jax.jit, static_argnames="interpret")
def grouped_product(
    rows: Float[Array, "rows inputs"],
    stack: Shaped[Array, "experts outputs inputs"],
    experts: Int[Array, "tiles"],
    interpret: Any = None,
) -> Float[Array, "rows outputs"]:
    """Multiplies in the type of `rows`. Tiles that are `UNUSED` are not written."""
    _, outputs, inputs = stack.shape
    tile = len(rows) // len(experts)
    block = math.gcd(outputs, _OUTPUTS)
    return pl.pallas_call(
        _kernel,
        out_shape=jax.ShapeDtypeStruct((len(rows), outputs), jnp.float32),
        # The first axis runs fastest, so the tiles of one expert meet its weights in the L2 cache.
        grid=(len(experts), outputs // block),
        in_specs=[
            pl.BlockSpec(),
            pl.BlockSpec((tile, inputs), lambda t, b: (t, 0)),
            pl.BlockSpec(),
        ],
        out_specs=pl.BlockSpec((tile, block), lambda t, b: (t, b)),
        name="grouped_product",
        # For `specjax compile`. Triton's lowering would drop a `cost_estimate`.
        metadata={"bytes_accessed": grouped_bytes(rows, stack, len(experts))},  # type: ignore[dict-item]
        **limits.call_options(interpret),
    )(experts, rows, stack)


def _kernel(experts: Any, rows: Any, stack: Any, results: Any) -> None:
    inputs = rows.shape[1]
    block = results.shape[1]
    depth = math.gcd(inputs, _INPUT_BYTES // rows.dtype.itemsize)
    expert = experts[pl.program_id(0)]
    outputs = pl.ds(pl.program_id(1) * block, block)

    def add_part(number: Array, total: Array) -> Array:
        part = pl.ds(number * depth, depth)
        return total + product(rows[:, part], stack[expert, outputs, part].astype(rows.dtype), 1)

    @pl.when(expert != UNUSED)
    def multiply() -> None:
        zeros = jnp.zeros(results.shape, jnp.float32)
        results[...] = jax.lax.fori_loop(0, inputs // depth, add_part, zeros)
