"""Counter-based random numbers: a hash of the seed, the position and the token.

A seed must give the same text in every release and on every platform, so this arithmetic must never
change. The hash uses only addition, multiplication, bitwise "and" and right shifts, which every
platform has.
"""

import enum
from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, UInt32


class Stream(enum.IntEnum):
    """The uses of a request's seed. Each gets random numbers independent of the others'."""

    TARGET = 0
    DRAFT = 1
    ACCEPT = 2
    CORRECT = 3


def _xor(a: Array, b: Array) -> Array:
    """Neuron has no xor instruction, so it is spelt with others.

    LLVM folds this form back into a xor. With `a + b - 2 * both`, its vectoriser can hang.
    """
    both = a & b
    either = a + b - both
    return either - both


@jax.jit
def mix(x: Array) -> Array:
    """A bijection on 32 bits; the constants are those of Wellons's lowbias32."""
    x = _xor(x, x >> 16) * jnp.uint32(0x7FEB352D)
    x = _xor(x, x >> 15) * jnp.uint32(0x846CA68B)
    return _xor(x, x >> 16)


@partial(jax.jit, static_argnames="stream")
def make_keys(
    seeds: UInt32[Array, "batch 2"],
    stream: Stream,
    positions: Int[Array, "batch #rows"],
    nodes: Int[Array, "..."] | int = 0,
) -> UInt32[Array, "batch rows 2"]:
    """Keys for the tokens at `positions`; `nodes` tells apart several draws at one position."""
    low, high = seeds[:, :1], seeds[:, 1:]
    for word in (int(stream), positions, nodes):
        low = mix(low + mix(high + jnp.uint32(0x9E3779B9)) + jnp.asarray(word, jnp.uint32))
        high = mix(high + low)
    return jnp.stack([low, high], axis=-1)


def _uniform_at(low: Array, high: Array, indices: Array) -> Array:
    """The uniform numbers at `indices` of the sequence of the key with these two words."""
    bits = mix(mix(indices.astype(jnp.uint32) + low) + high)
    top_bits = (bits >> 1).astype(jnp.int32)  # a TPU kernel converts only signed integers to floats
    return jnp.minimum((top_bits.astype(jnp.float32) + 0.5) * 2.0**-31, 1 - 2.0**-24)


def uniform(keys: UInt32[Array, "*lead 2"], count: int) -> Float[Array, "*lead count"]:
    """`count` numbers for each key, strictly between 0 and 1, and most finely spaced near 0."""
    return _uniform_at(keys[..., :1], keys[..., 1:], jnp.arange(count))


def gumbel(keys: UInt32[Array, "*lead 2"], count: int) -> Float[Array, "*lead count"]:
    """Gumbel noise for the token ids from 0 to `count` - 1."""
    return gumbel_at(keys, jnp.arange(count))


@jax.jit
def gumbel_at(
    keys: UInt32[Array, "*lead 2"], tokens: Int[Array, "... some"]
) -> Float[Array, "*lead some"]:
    """The entries of `gumbel` for some token ids, without computing the others."""
    return gumbel_of_words(keys[..., :1], keys[..., 1:], tokens)


def gumbel_of_words(low: Array, high: Array, tokens: Array) -> Array:
    """`gumbel_at` for a key's two words, signed or not. Kernels can call this one."""
    u = _uniform_at(low.astype(jnp.uint32), high.astype(jnp.uint32), tokens)
    # The largest noise comes from tiny u, where log(1 - u) would lose every digit, so a Taylor
    # series of -log(1 - u) is used there.
    series = u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4 + u * (1 / 5)))))
    return -jnp.log(jnp.where(u < 1 / 32, series, -jnp.log(1 - u)))
