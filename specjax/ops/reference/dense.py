"""The operations that treat each token alone."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from pallas_kernels.grouping import group_by_expert
from pallas_kernels.sizes import power_of_two_covering
from specjax.ops.kernels import cast, true_after
from specjax.ops.reference.matrices import DenseMatrix
from specjax.ops.specs import Angles, Heads, Live, Rows

_LARGEST_TILE = 128  # of rows that are multiplied by one decoded expert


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
    return matrix.rows(tokens.ravel()).unpack().reshape(*tokens.shape, -1)


def _operand(matrix: DenseMatrix, x: Array) -> Array:
    """Codes are made to depend on `x`. Otherwise XLA may decode all matrices before it uses any."""
    if not matrix.is_coded:
        return matrix.values
    zero = (~true_after(x.ravel()[:2])).astype(matrix.values.dtype)
    return matrix.replace(values=matrix.values + zero).operand()


def linear(
    x: Rows, matrix: DenseMatrix, live: Live, bias: Array | None, residual: Rows | None
) -> Rows:
    y = contract("bri,oi->bro", x, _operand(matrix, x), matrix.dtype)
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
    if stack.is_coded:
        return _by_coded_expert(x, stack, experts, live)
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


def _by_coded_expert(
    x: Rows, stack: DenseMatrix, experts: Int[Array, "batch rows"], live: Live
) -> Rows:
    """A loop over tiles of rows, so that only one expert at a time is ever in floats."""
    num_experts = len(stack.values)
    height = power_of_two_covering(-(-live.size // num_experts), 1, _LARGEST_TILE)
    tiles = group_by_expert(experts.reshape(-1, 1), live.ravel(), num_experts, height)

    def multiply(tile: tuple[Array, Array]) -> Array:
        rows, expert = tile
        matrix = jax.tree.map(lambda array: array[expert], stack)
        return contract("ri,oi->ro", rows, matrix.operand(), stack.dtype) * matrix.scales

    rows = x.reshape(live.size, -1)[tiles.tokens.reshape(-1, height)]
    products = jax.lax.map(multiply, (rows, jnp.maximum(tiles.experts, 0)))
    return products.reshape(len(tiles.tokens), -1)[tiles.rows].reshape(*live.shape, -1)


def linear_by_head(x: Heads, stack: DenseMatrix) -> Heads:
    y = contract("brhi,hoi->brho", x, _operand(stack, x), stack.dtype)
    return y if stack.scales is None else y * stack.scales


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
