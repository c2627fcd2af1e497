"""The best of a few values, by comparing all pairs, since not every platform can sort."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from specjax.core.arrays import any_true, take
from specjax.core.tree import Tree


def ranks(values: Float[Array, "*lead size"]) -> Int[Array, "*lead size"]:
    """0 for the largest; among equals, the earlier comes first."""
    places, own, other = jnp.arange(values.shape[-1]), values[..., None], values[..., None, :]
    ahead = jnp.where(places < places[:, None], other >= own, other > own)
    return ahead.sum(axis=-1, dtype=jnp.int32)


def best(values: Float[Array, "*lead size"], count: int) -> Int[Array, "*lead count"]:
    """The places of the largest values, in order."""
    found = ranks(values)[..., None, :] == jnp.arange(count)[:, None]
    return jnp.max(jnp.where(found, jnp.arange(values.shape[-1]), 0), axis=-1)


def keep_best(
    tree: Tree, confidences: Float[Array, "batch nodes"], size: int
) -> tuple[Tree, Float[Array, "batch size"]]:
    """The likeliest nodes, likeliest first. Nodes without a chance are left out.

    No node may be likelier than its parent. Then the result, and each prefix of it, is a tree.
    """
    confidences = jnp.where(tree.live & (confidences > 0), confidences, 0)
    order = best(confidences, size)
    kept = jnp.where(jnp.arange(size) < tree.size, take(confidences, order), 0)
    parents = take(ranks(confidences), take(tree.parents, order))
    return Tree(take(tree.tokens, order), parents, (kept > 0).sum(-1, dtype=jnp.int32)), kept


def pool_equals(
    names: Int[Array, "*lead size"], weights: Float[Array, "*lead size"]
) -> Float[Array, "*lead size"]:
    """Moves the weight of equal names to the first of them."""
    places, same = jnp.arange(names.shape[-1]), names[..., None] == names[..., None, :]
    repeated = any_true(same & (places < places[:, None]))
    return jnp.where(repeated, 0, jnp.where(same, weights[..., None, :], 0).sum(axis=-1))
