"""Grows the likeliest paths through a lattice, which has a few candidates for each depth."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from specjax.core.arrays import first_true, take
from specjax.drafters.growth.best_first import grow_best_first
from specjax.drafters.protocol import DraftContext, Proposal
from specjax.ops.api import Picks


def grow_through(
    context: DraftContext,
    tokens: Int[Array, "batch depths count"],
    probs: Float[Array, "batch depths _ count"],
) -> Proposal:
    """Grows a tree whose nodes at depth d + 1 are among `tokens[:, d]`.

    `probs[b, d, i, j]` is the probability of candidate j after candidate i of the depth before.
    Where the previous token makes no difference, as at the first depth, the axis i has equal rows
    or only one.
    """

    def expand(depth: Array, token: Array) -> tuple[Array, Picks]:
        rank = first_true(take(tokens, depth - 1) == token[:, None])
        return depth + 1, Picks(take(tokens, depth), take(take(probs, depth), rank))

    return grow_best_first(context, expand, jnp.zeros(len(tokens), jnp.int32))
