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
from pallas_kernels.quantized import (
    NIBBLE_BLOCK,
    Coding,
    Groups,
    code_values,
    nibble,
    scale_values,
    scaled_weights,
    zero_points,
)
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


@partial(jax.jit, static_argnames=("interpret", "coding"))
def grouped_product(
    rows: Float[Array, "rows inputs"],
    stack: Shaped[Array, "experts outputs _"],
    experts: Int[Array, "tiles"],
    interpret: Any = None,
    coding: Coding | None = None,
    groups: Groups | None = None,
) -> Float[Array, "rows outputs"]:
    """Multiplies in the type of `rows`. Tiles that are `UNUSED` are not written.

    With a `coding`, the stack holds codes.
    """
    outputs = stack.shape[1]
    inputs = rows.shape[1]
    tile = len(rows) // len(experts)
    block = math.gcd(outputs, _OUTPUTS)
    return pl.pallas_call(
        partial(_kernel, coding),
        out_shape=jax.ShapeDtypeStruct((len(rows), outputs), jnp.float32),
        # The first axis runs fastest, so the tiles of one expert meet its weights in the L2 cache.
        grid=(len(experts), outputs // block),
        in_specs=[
            pl.BlockSpec(),
            pl.BlockSpec((tile, inputs), lambda t, b: (t, 0)),
            pl.BlockSpec(),
            jax.tree.map(lambda _: pl.BlockSpec(), groups),
        ],
        out_specs=pl.BlockSpec((tile, block), lambda t, b: (t, b)),
        name="grouped_product",
        # For `specjax compile`. Triton's lowering would drop a `cost_estimate`.
        metadata={"bytes_accessed": grouped_bytes(rows, stack, len(experts))},  # type: ignore[dict-item]
        **limits.call_options(interpret),
    )(experts, rows, stack, groups)


def _kernel(
    coding: Coding | None, experts: Any, rows: Any, stack: Any, groups: Any, results: Any
) -> None:
    inputs = rows.shape[1]
    block = results.shape[1]
    depth = math.gcd(inputs, _INPUT_BYTES // rows.dtype.itemsize)
    expert = experts[pl.program_id(0)]
    outputs = pl.ds(pl.program_id(1) * block, block)
    group_size = coding.group_size if coding else 0
    has_nibbles = coding is not None and coding.bits == 4
    if has_nibbles:
        depth = NIBBLE_BLOCK
    # A turn of the loop reads pieces of bytes, each of which lies within one group.
    depth_bytes = depth // 2 if has_nibbles else depth
    piece = math.gcd(depth_bytes, group_size)

    def multiply_piece(stored: Array, first_input: Array) -> Array:
        weights = code_values(coding, stored) if coding else stored
        if coding and groups is not None:
            group = jax.lax.div(first_input, group_size)
            scales = scale_values(coding, groups.scales[expert, group, outputs])[:, None]
            zeros = None
            if groups.zeros is not None:
                zeros = zero_points(coding, lambda row: groups.zeros[expert, row, outputs], group)
                zeros = zeros[:, None]
            weights = scaled_weights(coding, weights, scales, zeros)
        return product(rows[:, pl.ds(first_input, piece)], weights.astype(rows.dtype), 1)

    def add_part(number: Array, total: Array) -> Array:
        for start in range(0, depth_bytes, piece):
            stored = stack[expert, outputs, pl.ds(number * depth_bytes + start, piece)]
            first_input = number * depth + start
            if has_nibbles:
                total += multiply_piece(nibble(stored, high=False), first_input)
                total += multiply_piece(nibble(stored, high=True), first_input + depth_bytes)
            else:
                total += multiply_piece(stored, first_input)
        return total

    @pl.when(expert != UNUSED)
    def multiply() -> None:
        zeros = jnp.zeros(results.shape, jnp.float32)
        results[...] = jax.lax.fori_loop(0, inputs // depth, add_part, zeros)
