"""Finds where top-k and top-p cut a row, with no sort.

A token's gap is its distance below the row's peak, and a cut is the largest gap that is kept.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array


class Split(NamedTuple):
    """The tokens on the two sides of some gap. Those exactly at it count as outside."""

    weight: Array  # of the tokens inside
    inner: Array  # the largest gap inside
    outer: Array  # the smallest gap outside

    @classmethod
    def by_lane(cls, gaps: Array, weights: Array | float, at: Array) -> "Split":
        inside = gaps < at
        return cls(
            jnp.where(inside, weights, 0.0),
            jnp.where(inside, gaps, 0.0),
            jnp.where(inside, jnp.inf, gaps),
        )

    def merge(self, other: "Split") -> "Split":
        return Split(
            self.weight + other.weight,
            jnp.maximum(self.inner, other.inner),
            jnp.minimum(self.outer, other.outer),
        )

    def across_lanes(self) -> "Split":
        return Split(self.weight.sum(), self.inner.max(), self.outer.min())


def smallest_gap(
    split_at: Callable[[Array], Split], wanted: Array, limit: Array, close_steps: int = 0
) -> Array:
    """The least gap, up to `limit`, within which is `wanted` weight.

    It is a bisection whose ends move on to the nearest token, so it takes about log2(tokens) steps.
    Where `limit` is likely to be close, the first `close_steps` each go down by only one token.
    """

    def narrow(search: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        step, low, high = search
        middle = 0.5 * low + 0.5 * high
        split = split_at(jnp.where((step >= close_steps) & (middle > low), middle, high))
        enough = split.weight >= wanted
        low = jnp.where(enough, low, split.outer)
        high = jnp.where(enough, split.inner, high)
        return step + 1, low, high

    start = jnp.int32(0), jnp.float32(0), limit
    _, _, high = jax.lax.while_loop(lambda search: search[1] < search[2], narrow, start)
    return high
