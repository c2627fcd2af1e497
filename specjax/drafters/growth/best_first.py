"""Grows a tree a node at a time, for drafters whose every step is cheap."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from specjax.core.arrays import NO_TOKEN, first_max, take
from specjax.core.ranking import ranks
from specjax.core.tree import Tree
from specjax.core.tree_shape import Shape, TreeShape
from specjax.drafters.protocol import DraftContext, Proposal
from specjax.ops.api import Picks

Expand = Callable[[Any, Int[Array, "batch"]], tuple[Any, Picks]]


class _Nodes(NamedTuple):
    tokens: Array
    parents: Array
    depths: Array
    confidences: Array
    notes: Any
    offers: Picks  # the candidate children that are left, with the chances of their whole paths


def grow_best_first(context: DraftContext, expand: Expand, note: Any) -> Proposal:
    """Adds the likeliest candidate of any node, again and again; or those a static shape names.

    `expand(parent's note, token)` gives a node's own note and its candidate children, in any
    order. `note` stands for the root's parent.
    """
    shape, roots = context.shape, context.sequences.roots

    def make_node(token: Array, parent: Array, depth: Array, chance: Array, above: Any) -> _Nodes:
        own, (tokens, chances) = expand(above, token)
        chances = jnp.where(depth[:, None] < shape.depth, chance[:, None] * chances, 0)
        return _Nodes(token, parent, depth, chance, own, Picks(tokens, chances))

    def add_node(index: Array, nodes: _Nodes) -> _Nodes:
        parent, chosen = _choose(shape, nodes.offers.chances, index)
        above: _Nodes = jax.tree.map(lambda array: take(array, parent), nodes)
        token, chance = (jnp.where(chosen, array, 0).sum(axis=1) for array in above.offers)
        token = jnp.where(chance > 0, token, NO_TOKEN)
        if not isinstance(shape, TreeShape):  # a static shape counts ranks among all offers
            taken = (jnp.arange(shape.size) == parent[:, None])[..., None] & chosen[:, None]
            left = jnp.where(taken, 0, nodes.offers.chances)
            nodes = nodes._replace(offers=Picks(nodes.offers.tokens, left))
        node = make_node(token, parent, above.depths + 1, chance, above.notes)
        return jax.tree.map(lambda array, row: array.at[:, index].set(row), nodes, node)

    root = make_node(roots, 0 * roots, 0 * roots, context.sequences.active * jnp.float32(1), note)
    blank = jax.tree.map(
        lambda x: jnp.zeros_like(x, shape=(len(x), shape.size, *x.shape[1:])), root
    )
    blank = blank._replace(tokens=jnp.full_like(blank.tokens, NO_TOKEN))
    nodes = jax.tree.map(lambda array, row: array.at[:, 0].set(row), blank, root)
    if context.least_chance:
        _, nodes = jax.lax.while_loop(
            lambda at: (at[0] < shape.size) & (at[1].offers.chances.max() > context.least_chance),
            lambda at: (at[0] + 1, add_node(*at)),
            (jnp.int32(1), nodes),
        )
    else:  # not every platform has loops of unknown length
        nodes = jax.lax.fori_loop(1, shape.size, add_node, nodes)
    tree = Tree.trimmed(nodes.tokens, nodes.parents, context.sequences.active)
    return Proposal(tree, confidences=nodes.confidences)


def _choose(shape: Shape, chances: Array, index: Array) -> tuple[Array, Array]:
    """The parent of node `index`, and a mask of the offer that it takes."""
    if isinstance(shape, TreeShape):
        parent = jnp.full(len(chances), jnp.array(shape.parents)[index])
        rank = jnp.array([0, *(path[-1] for path in shape.paths[1:])])[index]
        return parent, ranks(take(chances, parent)) == rank
    parent = first_max(chances.max(axis=-1))
    return parent, jnp.arange(chances.shape[-1]) == first_max(take(chances, parent))[:, None]
