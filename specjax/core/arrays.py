"""Small array helpers that lower to operations every platform has."""

import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Shaped

# Finite, because some accelerators turn arithmetic on infinities into NaN.
MASKED = -1e30
NO_TOKEN = -1


def size_in_bytes(arrays: Any) -> int:
    """Of a pytree of arrays, or of their shapes."""
    return sum(array.size * array.dtype.itemsize for array in jax.tree.leaves(arrays))


def rounded(x: Array) -> Array:
    """XLA fuses a multiplication with a later addition for some numbers of rows only, which changes
    the last bit. It does not across this choice, as it does across a barrier in JAX 0.10.
    """
    return jnp.where(jnp.isnan(x), jnp.nan, x)


def sum_in_order(terms: Array, axis: int) -> Array:
    """XLA's own sums change their order with the number of rows."""
    return functools.reduce(operator.add, jnp.unstack(terms, axis=axis))


def any_true(flags: Array, axis: int = -1) -> Array:
    """`any`, as a maximum, since not every platform has "or"."""
    return flags.max(axis=axis)


def either(a: Array, b: Array) -> Array:
    return jnp.maximum(a, b)


def softmax(scores: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """JAX's own computes with an infinity."""
    weights = jnp.exp(scores - jax.lax.stop_gradient(scores.max(axis=-1, keepdims=True)))
    return weights / weights.sum(axis=-1, keepdims=True)


def log_sum_exp(scores: Float[Array, "*lead size"]) -> Float[Array, "*lead 1"]:
    peak = jax.lax.stop_gradient(scores.max(axis=-1, keepdims=True))
    return peak + jnp.log(jnp.exp(scores - peak).sum(axis=-1, keepdims=True))


def first_true(flags: Bool[Array, "*lead size"]) -> Int[Array, "*lead"]:
    """The index of the first true value, or the size of the axis if there is none."""
    size = flags.shape[-1]
    return jnp.min(jnp.where(flags, jnp.arange(size, dtype=jnp.int32), size), axis=-1)


def first_max(values: Float[Array, "*lead size"]) -> Int[Array, "*lead"]:
    """`argmax`, without its reduction over two operands."""
    index = first_true(values == values.max(axis=-1, keepdims=True))
    return jnp.minimum(index, values.shape[-1] - 1)


def take(values: Shaped[Array, "batch size ..."], index: Int[Array, "batch ..."]) -> Array:
    """`values[b, index[b]]` for each sequence b, with the index clamped to the axis."""
    batch = jnp.arange(len(values)).reshape(-1, *[1] * (index.ndim - 1))
    return values.at[batch, jnp.clip(index, 0, values.shape[1] - 1)].get(mode="promise_in_bounds")


def put(held: Array, places: Any, rows: Array) -> Array:
    """`held[places] = rows`, in place. XLA would fuse a single row with a read, and copy it all."""
    if len(rows) == 1:
        places, rows = (jnp.concatenate([each, each]) for each in (places, rows))
    return held.at[places].set(rows)


def all_finite(values: Float[Array, "*lead size"]) -> Bool[Array, "*lead"]:
    return (jnp.abs(values) <= jnp.finfo(values.dtype).max).min(axis=-1)


def to_probabilities(
    scores: Float[Array, "batch rows vocab"], temperature: Float[Array, "batch"]
) -> Float[Array, "batch rows vocab"]:
    """The distribution that a sampler draws from, given its scores."""
    best = jnp.arange(scores.shape[-1]) == first_max(scores)[..., None]
    return jnp.where(temperature[:, None, None] > 0, softmax(scores), best)


def as_chances(values: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Clipped to lie from 0 to 1, with NaN as 0."""
    return jnp.where(values > 0, jnp.minimum(values, 1), 0)
