"""Quantises float weights as they are loaded. No data is needed."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
from jaxtyping import Array, Float

from pallas_kernels.quantized import code_values
from specjax.core.arrays import library_of
from specjax.core.quantized import FP8, INT4, INT8, QuantizedMatrix, QuantSpec

_BLOCK_ROWS = 256  # quantised at a time, which spares memory and compiles one program a width
_LARGEST_INT4 = 15
_LARGEST_E4M3 = 448
_LARGEST_E4M3_CODE = 0x7E
# The E4M3 codes that are tried for a group's scale, around the one that just holds its weights.
_SCALE_STEPS = (-1, 0, 1)


def quantize(values: np.ndarray, spec: QuantSpec) -> QuantizedMatrix:
    """`spec` is `INT8`, `FP8` or `INT4`. A row that is not finite gets a NaN scale."""
    quantizers: dict[QuantSpec, Callable[[np.ndarray], tuple[Any, ...]]] = {
        INT8: _to_int8,
        FP8: partial(_on_device, _to_fp8),
        INT4: _int4_on_device,
    }
    blocks = (values[start : start + _BLOCK_ROWS] for start in range(0, len(values), _BLOCK_ROWS))
    matrices = [QuantizedMatrix(spec, *quantizers[spec](block)) for block in blocks]
    return QuantizedMatrix.concatenate(matrices)


def _to_int8(block: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    xp = library_of(block)
    block = block.astype(np.float32)
    scales = xp.abs(block).max(axis=1) / 127
    with np.errstate(invalid="ignore"):  # rows of zeros, and rows that are not finite
        codes = xp.nan_to_num(xp.rint(block / scales[:, None])).astype(np.int8)
    return codes.view(np.uint8), scales


def _on_device(quantizer: Any, block: np.ndarray) -> tuple[np.ndarray, ...]:
    """The results are of the same library as the block."""
    xp = library_of(block)
    rows = len(block)
    if rows < _BLOCK_ROWS:
        block = xp.pad(block, ((0, _BLOCK_ROWS - rows), (0, 0)))
    return tuple(xp.asarray(array)[:rows] for array in quantizer(block))


def _int4_on_device(block: np.ndarray) -> tuple[np.ndarray, ...]:
    codes, row_scales, scales, zeros = _on_device(_to_int4, block)
    return codes, row_scales, scales.view(ml_dtypes.float8_e4m3fn), zeros


def _row_scales(block: Array, largest: float) -> tuple[Array, Array]:
    """The scales that take each row's largest weight to `largest`, and the rows divided by them."""
    is_finite = jnp.isfinite(block).all(axis=1)
    scales = jnp.where(is_finite, jnp.abs(block).max(axis=1) / largest, jnp.nan)
    return scales, jnp.where(scales[:, None] > 0, block / scales[:, None], 0)


def _e4m3_codes(values: Array) -> Array:
    """Rounds magnitudes up to 448 to the nearest code, in operations that every device has."""
    bits = jax.lax.bitcast_convert_type(values, jnp.int32)
    normal = jax.lax.shift_right_logical(bits + (1 << 19), 20) - (120 << 3)
    subnormal = jnp.floor(values * 2**9 + 0.5).astype(jnp.int32)
    return jnp.minimum(jnp.where(values < 2**-6, subnormal, normal), _LARGEST_E4M3_CODE)


@jax.jit
def _to_fp8(block: Float[Array, "rows inputs"]) -> tuple[Array, Array]:
    scales, scaled = _row_scales(block.astype(jnp.float32), _LARGEST_E4M3)
    codes = _e4m3_codes(jnp.abs(scaled)) + jnp.where(scaled < 0, 128, 0)
    return codes.astype(jnp.uint8), scales


@jax.jit
def _to_int4(block: Float[Array, "rows inputs"]) -> tuple[Array, Array, Array, Array]:
    """Of a few scales, each group takes the one with the least squared error.

    Its zero point centres the 16 levels on its range.
    """
    rows, inputs = block.shape
    block = jnp.pad(block.astype(jnp.float32), ((0, 0), (0, -inputs % INT4.group_size)))
    row_scales, scaled = _row_scales(block, _LARGEST_INT4 / 2 * _LARGEST_E4M3)
    groups = scaled.reshape(rows, -1, INT4.group_size)
    highest = jnp.maximum(groups.max(axis=-1, keepdims=True), 0)
    lowest = jnp.minimum(groups.min(axis=-1, keepdims=True), 0)
    nearest = _e4m3_codes((highest - lowest) / _LARGEST_INT4)

    def to_code(values: Array) -> Array:
        return jnp.clip(jnp.floor(values + 0.5), 0, _LARGEST_INT4)

    def encode(scales: Array) -> tuple[Array, Array]:
        zeros = to_code((_LARGEST_INT4 - (highest + lowest) / scales) / 2)
        return to_code(groups * (1 / scales) + zeros), zeros

    best = nearest
    least_error = jnp.full(nearest.shape, jnp.finfo(jnp.float32).max)
    for step in _SCALE_STEPS:
        candidate = jnp.clip(nearest + step, 1, _LARGEST_E4M3_CODE)
        scales = code_values(FP8, candidate)
        codes, zeros = encode(scales)
        error = jnp.square((codes - zeros) * scales - groups).sum(axis=-1, keepdims=True)
        best = jnp.where(error < least_error, candidate, best)
        least_error = jnp.minimum(error, least_error)
    codes, zeros = encode(code_values(FP8, best))
    codes = codes.astype(jnp.uint8).reshape(rows, -1)[:, :inputs]
    return codes, row_scales, best[..., 0].astype(jnp.uint8), zeros[..., 0].astype(jnp.int8)
