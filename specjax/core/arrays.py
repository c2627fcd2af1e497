"""Small array helpers that lower to operations every platform has.

Here and in the rest of the device code, a function is jitted so that it is traced once for each
shape, and not once for each use. XLA inlines it.
"""

import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Shaped

# Finite, because some accelerators turn arithmetic on infinities into NaN.
MASKED = -1e30
NO_TOKEN = -1

AnyArray = np.ndarray | jax.Array  # on the host, or on a device


def size_in_bytes(arrays: Any) -> int:
    """The total size of a pytree of arrays, or of `ShapeDtypeStruct`s."""
    return sum(array.size * array.dtype.itemsize for array in jax.tree.leaves(arrays))


def library_of(*arrays: AnyArray) -> Any:
    """`jax.numpy` if any of them is JAX's, so that it stays on its device, or else NumPy."""
    return jnp if any(isinstance(array, jax.Array) for array in arrays) else np


def joined_copy(parts: list[Any]) -> Any:
    """Concatenates them, into memory that is no file's. One part that owns its memory is kept."""
    if library_of(*parts) is jnp:
        return jnp.copy(parts[0]) if len(parts) == 1 else jnp.concatenate(parts)
    return parts[0] if len(parts) == 1 and parts[0].flags.owndata else np.concatenate(parts)


def take_columns(matrix: Any, places: np.ndarray, used: np.ndarray) -> Any:
    """The columns at `places`, with zeros where they are not `used`."""
    columns = matrix.take(places, axis=1)
    if used.all():
        return columns
    return library_of(columns).where(used, columns, np.zeros((), columns.dtype))


def rounded(x: Array) -> Array:
    """An identity that stops XLA from fusing the multiply that made `x` with a later add.

    XLA fuses them only at some batch sizes, which changes the last bit. `optimization_barrier` does
    not prevent that in JAX 0.10.
    """
    return jnp.where(jnp.isnan(x), jnp.nan, x)


def sum_in_order(terms: Array, axis: int) -> Array:
    """A sum from left to right. XLA's own reductions change their order with the batch size."""
    return functools.reduce(operator.add, jnp.unstack(terms, axis=axis))


def sum_by_halves(x: Array) -> Array:
    """A sum over the last axis, which is kept, in a fixed order and in few steps."""
    width = 1 << (x.shape[-1] - 1).bit_length()
    x = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, width - x.shape[-1])])
    while x.shape[-1] > 1:
        first, second = jnp.split(x, 2, axis=-1)
        x = first + second
    return x


def any_true(flags: Array, axis: int = -1) -> Array:
    """`any`, computed as a maximum, since not every platform has a logical "or"."""
    return flags.max(axis=axis)


def either(a: Array, b: Array) -> Array:
    """`a | b`, computed as a maximum, since not every platform has a logical "or"."""
    return jnp.maximum(a, b)


@jax.jit
def softmax(scores: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """A softmax over the last axis that, unlike `jax.nn.softmax`, uses no infinity."""
    weights = jnp.exp(scores - jax.lax.stop_gradient(scores.max(axis=-1, keepdims=True)))
    return weights / weights.sum(axis=-1, keepdims=True)


@jax.jit
def log_sum_exp(scores: Float[Array, "*lead size"]) -> Float[Array, "*lead 1"]:
    peak = jax.lax.stop_gradient(scores.max(axis=-1, keepdims=True))
    return peak + jnp.log(jnp.exp(scores - peak).sum(axis=-1, keepdims=True))


@jax.jit
def first_true(flags: Bool[Array, "*lead size"]) -> Int[Array, "*lead"]:
    """The index of the first true value, or the size of the axis if there is none."""
    size = flags.shape[-1]
    return jnp.min(jnp.where(flags, jnp.arange(size, dtype=jnp.int32), size), axis=-1)


@jax.jit
def first_max(values: Float[Array, "*lead size"]) -> Int[Array, "*lead"]:
    """`argmax` without a reduction over two operands, which not every platform has."""
    index = first_true(values == values.max(axis=-1, keepdims=True))
    return jnp.minimum(index, values.shape[-1] - 1)


@jax.jit
def take(values: Shaped[Array, "batch size ..."], index: Int[Array, "batch ..."]) -> Array:
    """`values[b, index[b]]` for each sequence b, with the index clamped to the axis."""
    batch = jnp.arange(len(values)).reshape(-1, *[1] * (index.ndim - 1))
    return values.at[batch, jnp.clip(index, 0, values.shape[1] - 1)].get(mode="promise_in_bounds")


def put(held: Array, places: Any, rows: Array) -> Array:
    """`held[places] = rows`, in a form that XLA performs in place.

    A single row is written twice. Otherwise XLA would fuse the write with a read, and copy the
    whole array.
    """
    if len(rows) == 1:
        places = jnp.concatenate([places, places])
        rows = jnp.concatenate([rows, rows])
    return held.at[places].set(rows)


@jax.jit
def all_finite(values: Float[Array, "*lead size"]) -> Bool[Array, "*lead"]:
    return (jnp.abs(values) <= jnp.finfo(values.dtype).max).min(axis=-1)


@jax.jit
def to_probabilities(
    scores: Float[Array, "batch rows vocab"], temperature: Float[Array, "batch"]
) -> Float[Array, "batch rows vocab"]:
    """The distribution that a sampler draws from, given its scores: one-hot at temperature 0."""
    best = jnp.arange(scores.shape[-1]) == first_max(scores)[..., None]
    return jnp.where(temperature[:, None, None] > 0, softmax(scores), best)


def as_chances(values: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Makes valid probabilities of `values`: clips them to [0, 1], and turns NaN into 0."""
    return jnp.where(values > 0, jnp.minimum(values, 1), 0)
