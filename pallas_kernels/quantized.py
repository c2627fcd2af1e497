"""Turns quantised codes into weights, in operations that XLA and every kernel language have.

A weight is (value of its code - zero point) * scale, with a zero point and a scale for each group
of inputs. Codes and one-byte scales are held as uint8, since not every device has their types.
Four-bit codes come in blocks of 128 inputs: byte j holds input j in its low bits, and input 64 + j
in its high bits. Their zero points have four bits too, with an even group's in the low ones.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jaxtyping import Array, Shaped

NIBBLE_BLOCK = 128
_INT4_ZERO = 8


class Coding(Protocol):
    """The static description of a quantised matrix. It must be hashable."""

    @property
    def codes(self) -> str:
        """One of "int8", "e4m3", "int4" and "e2m1"."""

    @property
    def bits(self) -> int: ...

    @property
    def group_size(self) -> int:
        """0 if there are no groups."""

    @property
    def scale_type(self) -> str: ...


class Groups(NamedTuple):
    """Groups come before outputs, so that a kernel reads one group's scales side by side."""

    scales: Shaped[Any, "*experts groups outputs"]
    zeros: Shaped[Any, "*experts _ outputs"] | None


def nibble(packed: Array, high: bool) -> Array:
    packed = packed.astype(jnp.int32)
    return jax.lax.shift_right_logical(packed, jnp.full_like(packed, 4)) if high else packed & 15


def code_values(coding: Coding, codes: Array) -> Array:
    """In float32. Four-bit codes must have been taken out of their bytes."""
    if coding.codes == "e4m3":
        return _small_float(codes, exponent_bits=4, mantissa_bits=3)
    if coding.codes == "e2m1":
        return _small_float(codes, exponent_bits=2, mantissa_bits=1)
    return codes.astype(jnp.float32)


def scale_values(coding: Coding, scales: Array) -> Array:
    if coding.scale_type == "float8_e4m3fn":
        return _small_float(scales, exponent_bits=4, mantissa_bits=3)
    if coding.scale_type == "float8_e8m0fnu":
        return jax.lax.bitcast_convert_type(scales.astype(jnp.int32) * 2**23, jnp.float32)
    return scales.astype(jnp.float32)


def zero_points(coding: Coding, read_row: Callable[[Array], Array], group: Array) -> Array:
    """One group's, in float32. `read_row` loads a row of `Groups.zeros`."""
    if coding.bits == 8:
        return read_row(group).astype(jnp.float32)
    both = read_row(jax.lax.div(group, jnp.int32(2))).astype(jnp.int32)
    return ((both >> 4 * (group & 1)) & 15).astype(jnp.float32)


def scaled_weights(coding: Coding, values: Array, scales: Array, zeros: Array | None) -> Array:
    """All three are in float32, and broadcast against each other."""
    if zeros is not None:
        return (values - zeros) * scales
    return (values - _INT4_ZERO if coding.codes == "int4" else values) * scales


def _small_float(codes: Array, exponent_bits: int, mantissa_bits: int) -> Array:
    """Subnormal codes are converted as integers, since devices flush subnormal floats to zero."""
    codes = codes.astype(jnp.int32)
    sign_bit = 1 << (exponent_bits + mantissa_bits)
    bias = 2 ** (exponent_bits - 1) - 1
    magnitude = codes & (sign_bit - 1)
    bits = magnitude * 2 ** (23 - mantissa_bits) + (127 - bias) * 2**23
    normal = jax.lax.bitcast_convert_type(bits, jnp.float32)
    subnormal = magnitude.astype(jnp.float32) * 2.0 ** (1 - bias - mantissa_bits)
    size = jnp.where(magnitude < 2**mantissa_bits, subnormal, normal)
    return jnp.where(codes >= sign_bit, -size, size)
