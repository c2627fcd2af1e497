"""Grows a tree one node at a time, for drafters whose steps are cheap."""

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
    carries: Any
    candidates: Picks  # the children not yet added, with the probabilities of their whole paths


def grow_best_first(context: DraftContext, expand: Expand, carry: Any) -> Proposal:
    """Repeatedly adds the likeliest candidate of any node, or the one that a static shape names.

    `expand(parent's carry, token)` returns a node's own carry and its candidate children, in any
    order. `carry` is that of the token before the root.
    """
    shape = context.shape
    sequences = context.sequences

    def make_node(
        token: Array, parent: Array, depth: Array, confidence: Array, parent_carry: Any
    ) -> _Nodes:
        node_carry, (tokens, probs) = expand(parent_carry, token)
        path_probs = jnp.where(depth[:, None] < shape.depth, confidence[:, None] * probs, 0)
        return _Nodes(token, parent, depth, confidence, node_carry, Picks(tokens, path_probs))

    def add_node(index: Array, nodes: _Nodes) -> _Nodes:
        parent, chosen = _choose(shape, nodes.candidates.chances, index)
        parent_node: _Nodes = jax.tree.map(lambda array: take(array, parent), nodes)
        token = jnp.where(chosen, parent_node.candidates.tokens, 0).sum(axis=1)
        confidence = jnp.where(chosen, parent_node.candidates.chances, 0).sum(axis=1)
        token = jnp.where(confidence > 0, token, NO_TOKEN)
        # A static shape names a child by its rank among all candidates, so none may be removed.
        if not isinstance(shape, TreeShape):
            taken = (jnp.arange(shape.size) == parent[:, None])[..., None] & chosen[:, None]
            remaining = jnp.where(taken, 0, nodes.candidates.chances)
            nodes = nodes._replace(candidates=Picks(nodes.candidates.tokens, remaining))
        node = make_node(token, parent, parent_node.depths + 1, confidence, parent_node.carries)
        nodes = _set_node(nodes, index, node)
        # XLA takes minutes to look for fusions across dozens of unrolled steps.
        return jax.lax.optimization_barrier(nodes) if context.unrolls_loops else nodes

    def is_worth_growing(loop: tuple[Array, _Nodes]) -> Array:
        index, nodes = loop
        return (index < shape.size) & (nodes.candidates.chances.max() > context.least_chance)

    def grow_once(loop: tuple[Array, _Nodes]) -> tuple[Array, _Nodes]:
        index, nodes = loop
        return index + 1, add_node(index, nodes)

    roots = sequences.roots
    zeros = jnp.zeros_like(roots)
    root = make_node(roots, zeros, zeros, sequences.active.astype(jnp.float32), carry)
    nodes = _set_node(_empty_nodes(root, shape.size), 0, root)
    if context.least_chance and not context.unrolls_loops:
        _, nodes = jax.lax.while_loop(is_worth_growing, grow_once, (jnp.int32(1), nodes))
    else:  # not every platform supports loops of unknown length
        nodes = jax.lax.fori_loop(1, shape.size, add_node, nodes, unroll=context.unrolls_loops)
    tree = Tree.trimmed(nodes.tokens, nodes.parents, sequences.active)
    return Proposal(tree, confidences=nodes.confidences)


def _empty_nodes(node: _Nodes, size: int) -> _Nodes:
    """Returns room for `size` nodes like `node`."""
    empty = jax.tree.map(lambda x: jnp.zeros_like(x, shape=(len(x), size, *x.shape[1:])), node)
    return empty._replace(tokens=jnp.full_like(empty.tokens, NO_TOKEN))


def _set_node(nodes: _Nodes, index: Array | int, node: _Nodes) -> _Nodes:
    return jax.tree.map(lambda array, value: array.at[:, index].set(value), nodes, node)


def _choose(shape: Shape, probs: Array, index: Array) -> tuple[Array, Array]:
    """Returns the parent of node `index`, and a mask that picks one of its candidates."""
    if isinstance(shape, TreeShape):
        parent = jnp.full(len(probs), jnp.array(shape.parents)[index])
        rank = jnp.array([0, *(path[-1] for path in shape.paths[1:])])[index]
        return parent, ranks(take(probs, parent)) == rank
    parent = first_max(probs.max(axis=-1))
    candidate = first_max(take(probs, parent))
    return parent, jnp.arange(probs.shape[-1]) == candidate[:, None]
