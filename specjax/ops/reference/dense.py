"""Matrices, and the operations that treat each token alone."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Float, Int, Shaped

from specjax.ops.kernels import cast
from specjax.ops.specs import Angles, Heads, Live, QuantSpec, Rows


class DenseMatrix(struct.PyTreeNode):
    values: Shaped[Any, "*experts outputs inputs"]  # an array, or in an abstract model its shape
    scales: Float[Any, "*experts outputs"] | None
    dtype: Any = struct.field(pytree_node=False)  # of the product's operands
    padding: int = struct.field(pytree_node=False, default=0)  # last outputs that are only zeros

    def unpack(self) -> Float[Array, "*experts outputs inputs"]:
        values = self.values.astype(jnp.float32)
        if self.scales is not None:
            values *= self.scales[..., None]
        return values[..., : values.shape[-2] - self.padding, :]


def _blocks(values: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
    """Yields a matrix's rows in float32, a block at a time to spare memory."""
    rows = values.reshape(-1, values.shape[-1])
    for start in range(0, len(rows), 1024):
        yield slice(start, start + 1024), rows[start : start + 1024].astype(np.float32)


def quantization_scales(values: np.ndarray, quant: QuantSpec) -> np.ndarray:
    """One scale for each output, which takes its largest weight to the format's largest value."""
    largest = [np.abs(block).max(axis=1) for _, block in _blocks(values)]
    return np.concatenate(largest) / quant.largest


def pack(
    values: np.ndarray, quant: QuantSpec | None = None, scales: np.ndarray | None = None
) -> DenseMatrix:
    if quant is None:
        return DenseMatrix(jax.device_put(values), None, values.dtype)
    if scales is None:
        scales = quantization_scales(values, quant)
    quantized = np.empty((len(scales), values.shape[-1]), quant.dtype)
    for rows, block in _blocks(values):
        with np.errstate(invalid="ignore"):  # rows of zeros, and rows that are not finite
            quantized[rows] = np.nan_to_num(np.rint(block / scales[rows, None]))
    return DenseMatrix(
        jax.device_put(quantized.reshape(values.shape)),
        jax.device_put(scales.reshape(quant.scales_shape(values.shape))),
        values.dtype,
    )


def _precision(dtype: Any) -> jax.lax.Precision:
    """By default, accelerators round float32 operands to fewer bits."""
    return jax.lax.Precision("highest" if dtype == jnp.float32 else "default")


def contract(subscripts: str, a: Array, b: Array, dtype: Any) -> Array:
    """Multiplies in `dtype` and sums in float32."""
    operands = a.astype(dtype), b.astype(dtype)
    return jnp.einsum(
        subscripts, *operands, precision=_precision(dtype), preferred_element_type=jnp.float32
    )


def embed(matrix: DenseMatrix, tokens: Int[Array, "batch rows"]) -> Rows:
    tokens = jnp.clip(tokens, 0, len(matrix.values) - matrix.padding - 1)
    rows = matrix.values[tokens].astype(jnp.float32)
    return rows if matrix.scales is None else rows * matrix.scales[tokens][..., None]


def linear(
    x: Rows, matrix: DenseMatrix, live: Live, bias: Array | None, residual: Rows | None
) -> Rows:
    y = contract("bri,oi->bro", x, matrix.values, matrix.dtype)
    if matrix.scales is not None:
        y *= matrix.scales
    if matrix.padding:
        y = y[..., : -matrix.padding]
    if bias is not None:
        y += bias
    return y if residual is None else y + residual


def linear_by_expert(
    x: Rows, stack: DenseMatrix, experts: Int[Array, "batch rows"], live: Live
) -> Rows:
    # A counting sort brings each expert's rows together.
    chosen = experts.reshape(-1, 1) == jnp.arange(len(stack.values))
    sizes = chosen.sum(axis=0, dtype=jnp.int32)
    places = jnp.where(chosen, sizes.cumsum() - sizes + chosen.cumsum(axis=0) - 1, 0).sum(axis=1)
    rows = x.reshape(len(places), -1).astype(stack.dtype)
    products = jax.lax.ragged_dot_general(
        jnp.zeros_like(rows).at[places].set(rows),
        stack.values.astype(stack.dtype),
        sizes,
        jax.lax.RaggedDotDimensionNumbers((([1], [2]), ([], [])), [0], [0]),
        precision=_precision(stack.dtype),
        preferred_element_type=jnp.float32,
    )
    y = products[places].reshape(*live.shape, -1)
    return y if stack.scales is None else y * stack.scales[experts]


def rms_norm(x: Array, weight: Array, epsilon: float, live: Live) -> Array:
    x = cast(x, jnp.float32)
    return x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + epsilon) * weight


def layer_norm(x: Rows, weight: Array, bias: Array, epsilon: float, live: Live) -> Rows:
    x = cast(x, jnp.float32)
    return rms_norm(x - x.mean(axis=-1, keepdims=True), weight, epsilon, live) + bias


def swiglu(x: Rows, live: Live) -> Rows:
    gate, up = jnp.split(cast(x, jnp.float32), 2, axis=-1)
    return jax.nn.silu(gate) * up


def apply_rope(x: Heads, angles: Angles | None, live: Live, heads: range) -> Heads:
    x = cast(x[:, :, heads.start : heads.stop], jnp.float32)
    if angles is None:
        return x
    cos, sin = (each[:, :, None] for each in angles)
    pairs = cos.shape[-1]
    a, b, rest = jnp.split(x, [pairs, 2 * pairs], axis=-1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin, rest], axis=-1)
