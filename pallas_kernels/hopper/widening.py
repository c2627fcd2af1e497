"""Decodes quantised weights in registers, for the product kernel."""

import math
from collections.abc import Iterator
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

    def by_input(by_group: Any, convert: Any) -> Array:
        def from_column(start: int) -> Array:
            group, _ = split(first_input + start, coding.group_size)
            return across(convert(load(by_group.at[group], BY_ROW)), STRIP)

        tile = from_column(0)
        for start in range(piece, STRIP, piece):
            tile = jnp.where(iota(STRIP, 1) >= start, from_column(start), tile)
        return tile

    scales = by_input(groups.scales, lambda stored: scale_values(coding, stored))
    zeros = None
    if groups.zeros is not None:
        zeros = by_input(groups.zeros, lambda stored: stored.astype(jnp.float32))
    return scaled_weights(coding, values, scales, zeros)
