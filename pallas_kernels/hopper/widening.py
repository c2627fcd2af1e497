"""Decodes quantised weights in registers, for the product kernel."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array

from pallas_kernels.hopper.layouts import BY_ROW, STRIP, across, iota, load, split
from pallas_kernels.quantized import (
    Groups,
    code_values,
    nibble,
    scale_values,
    scaled_weights,
    zero_points,
)


def widened_strips(
    coding: Any, codes: Any, groups: Groups | None, first_input: Array
) -> Iterator[Array]:
    """The weights of 64 outputs, a strip of inputs at a time. The arguments hold references."""
    for start in range(0, codes.shape[1], STRIP):
        stored = load(codes.at[:, pl.ds(start, STRIP)])
        if coding.codes == "int8" and groups is None:
            yield stored
        elif coding.bits == 8:
            yield _decoded(coding, stored, groups, first_input + start)
        else:
            low = first_input + 2 * start
            yield _decoded(coding, nibble(stored, high=False), groups, low)
            yield _decoded(coding, nibble(stored, high=True), groups, low + STRIP)


def _decoded(coding: Any, codes: Array, groups: Groups | None, first_input: Array) -> Array:
    values = code_values(coding, codes)
    if groups is None:
        return values
    piece = math.gcd(coding.group_size, STRIP)  # of the strip, which lies within one group

    def by_input(of_group: Callable[[Array], Array]) -> Array:
        def from_column(start: int) -> Array:
            group, _ = split(first_input + start, coding.group_size)
            return across(of_group(group), STRIP)

        tile = from_column(0)
        for start in range(piece, STRIP, piece):
            tile = jnp.where(iota(STRIP, 1) >= start, from_column(start), tile)
        return tile

    scales = by_input(lambda group: scale_values(coding, load(groups.scales.at[group], BY_ROW)))
    zeros = None
    if (stored := groups.zeros) is not None:
        zeros = by_input(partial(zero_points, coding, lambda row: load(stored.at[row], BY_ROW)))
    return scaled_weights(coding, values, scales, zeros)
