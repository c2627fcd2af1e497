"""Top-k of a few values, found by comparing all pairs, since not every platform can sort."""

from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from specjax.core.arrays import any_true, take
from specjax.core.tree import Tree


@jax.jit
def ranks(values: Float[Array, "*lead size"]) -> Int[Array, "*lead size"]:
    """Each value's rank: 0 for the largest. Of equal values, the earlier ranks first."""
    indices = jnp.arange(values.shape[-1])
    own = values[..., None]
    other = values[..., None, :]
    other_is_earlier = indices < indices[:, None]
    ahead = jnp.where(other_is_earlier, other >= own, other > own)
    return ahead.sum(axis=-1, dtype=jnp.int32)


@partial(jax.jit, static_argnames="count")
def best(values: Float[Array, "*lead size"], count: int) -> Int[Array, "*lead count"]:
    """The indices of the `count` largest values, largest first."""
    found = ranks(values)[..., None, :] == jnp.arange(count)[:, None]
    return jnp.max(jnp.where(found, jnp.arange(values.shape[-1]), 0), axis=-1)


@partial(jax.jit, static_argnames="size")
def keep_best(
    tree: Tree, confidences: Float[Array, "batch nodes"], size: int
) -> tuple[Tree, Float[Array, "batch size"]]:
    """Prunes a tree to its `size` likeliest nodes, likeliest first, with their confidences.

    Nodes of confidence 0 are left out. No node may be likelier than its parent, so that the result,
    and each prefix of it, is a tree.
    """
    confidences = jnp.where(tree.live & (confidences > 0), confidences, 0)
    order = best(confidences, size)
    kept = jnp.where(jnp.arange(size) < tree.size, take(confidences, order), 0)
    parents = take(ranks(confidences), take(tree.parents, order))
    count = (kept > 0).sum(-1, dtype=jnp.int32)
    return Tree(tokens=take(tree.tokens, order), parents=parents, count=count), kept


@jax.jit
def pool_equals(
    names: Int[Array, "*lead size"], weights: Float[Array, "*lead size"]
) -> Float[Array, "*lead size"]:
    """Sums the weights of equal names at the name's first occurrence. Later ones get 0."""
    indices = jnp.arange(names.shape[-1])
    same = names[..., None] == names[..., None, :]
    repeated = any_true(same & (indices < indices[:, None]))
    return jnp.where(repeated, 0, jnp.where(same, weights[..., None, :], 0).sum(axis=-1))
