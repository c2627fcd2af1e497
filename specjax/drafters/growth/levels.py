"""Grows a tree a level at a time, for drafters that score many nodes in one pass."""

from collections.abc import Callable
from typing import TypeVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from specjax.core.arrays import NO_TOKEN, as_chances, take
from specjax.core.ranking import best, keep_best
from specjax.core.tree import Tree
from specjax.core.tree_shape import GrownShape, TreeShape
from specjax.drafters.protocol import DraftContext, Proposal
from specjax.ops.api import Picks

Carry = TypeVar("Carry")
Expand = Callable[[Carry, Tree, range, int], tuple[Carry, Picks]]


def grow_by_levels(context: DraftContext, expand: Expand, carry: Carry) -> tuple[Carry, Proposal]:
    """Calls `expand(carry, tree, level, fanout)` on each level that may have children.

    `tree` ends with the nodes of `level`. For each of them, `expand` gives the best `fanout`
    tokens in order, with their chances; `NO_TOKEN` with no chance where it has none.
    """
    if isinstance(context.shape, TreeShape):
        return _fill(context, context.shape, expand, carry)
    return _expand_and_rerank(context, context.shape, expand, carry)


def _root(context: DraftContext) -> tuple[Tree, Array]:
    roots, active = context.sequences.roots[:, None], context.sequences.active
    return Tree(roots, jnp.zeros_like(roots), active.astype(jnp.int32)), jnp.ones(roots.shape)


def _join(left: Array, right: Array) -> Array:
    return jnp.concatenate([left, jnp.broadcast_to(right, (len(left), right.shape[-1]))], axis=1)


def _with_nodes(tree: Tree, tokens: Array, parents: Array) -> Tree:
    count = (tree.size + tokens.shape[1]) * jnp.minimum(tree.count, 1)
    return Tree(_join(tree.tokens, tokens), _join(tree.parents, parents), count)


def _fill(
    context: DraftContext, shape: TreeShape, expand: Expand, carry: Carry
) -> tuple[Carry, Proposal]:
    tree, confidences = _root(context)
    for depth in range(shape.depth):
        level, children = shape.level(depth), shape.level(depth + 1)
        parents = np.array([shape.parents[child] for child in children], np.int32)
        ranks = np.array([shape.paths[child][-1] for child in children])
        carry, picks = expand(carry, tree, level, int(ranks.max()) + 1)
        tokens, chances = (array[:, parents - level.start, ranks] for array in picks)
        tree = _with_nodes(tree, tokens, jnp.asarray(parents))
        confidences = _join(confidences, confidences[:, parents] * chances)
    return carry, Proposal(context.tree(tree.tokens[:, 1:]), confidences=confidences)


def _expand_and_rerank(
    context: DraftContext, shape: GrownShape, expand: Expand, carry: Carry
) -> tuple[Carry, Proposal]:
    """EAGLE-2 (Li et al. 2024, arXiv 2406.16858).

    The `width` likeliest nodes of each level are expanded, and the likeliest of all are kept.
    """
    recorded, confidences = _root(context)
    expanded, level = recorded, range(1)
    frontier = jnp.zeros_like(recorded.parents)  # where the nodes of `level` are in `recorded`
    for _ in range(shape.depth):
        carry, picks = expand(carry, expanded, level, shape.width)
        rows = jnp.asarray(np.arange(len(level), dtype=np.int32).repeat(shape.width))
        tokens, chances = (array.reshape(len(array), -1) for array in picks)
        chances = jnp.where(tokens != NO_TOKEN, as_chances(chances), 0)
        scores = take(confidences, frontier[:, rows]) * chances
        chosen = best(scores, shape.width)

        first_new = recorded.size
        recorded = _with_nodes(recorded, tokens, frontier[:, rows])
        confidences, frontier = _join(confidences, scores), first_new + chosen
        expanded = _with_nodes(expanded, take(tokens, chosen), level.start + rows[chosen])
        level = range(level.stop, expanded.size)
    tree, confidences = keep_best(recorded, confidences, shape.size)
    return carry, Proposal(tree, confidences=confidences)
