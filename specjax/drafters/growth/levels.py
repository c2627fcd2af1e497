"""Grows a tree one level at a time, for drafters that score many nodes in one pass."""

from collections.abc import Callable
from typing import TypeVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from specjax.core.arrays import NO_TOKEN, as_chances, take
from specjax.core.ranking import best, keep_best
from specjax.core.tree import Tree
from specjax.core.tree_shape import GrownShape, TreeShape
from specjax.drafters.growth.leveled_tree import LeveledTree
from specjax.drafters.protocol import DraftContext, Proposal
from specjax.ops.api import Picks

Carry = TypeVar("Carry")
Expand = Callable[[Carry, Tree, range, int], tuple[Carry, Picks]]

# If the target is less likely than this to accept any of a level's nodes, their children would earn
# less than a step of the drafter and their own rows cost.
_LEAST_LEVEL_CHANCE = 0.25


def grow_by_levels(context: DraftContext, expand: Expand, carry: Carry) -> tuple[Carry, Proposal]:
    """Calls `expand(carry, tree, level, fanout)` on each level that may have children.

    `tree` ends with the nodes of `level`. For each of them, `expand` returns the best `fanout`
    tokens in order, with their probabilities. A missing candidate is `NO_TOKEN`, with probability
    0.
    """
    if isinstance(context.shape, TreeShape):
        return _fill(context, context.shape, expand, carry)
    return _expand_and_rerank(context, context.shape, expand, carry)


def _root(context: DraftContext) -> tuple[LeveledTree, Array]:
    """Returns the tree that has only the root, and its confidences."""
    tree = LeveledTree.of_roots(context.sequences.roots, context.sequences.active)
    return tree, jnp.ones(tree.tokens.shape)


def _fill(
    context: DraftContext, shape: TreeShape, expand: Expand, carry: Carry
) -> tuple[Carry, Proposal]:
    """Fills a static shape, in which each child is its parent's candidate of a given rank."""
    tree, confidences = _root(context)
    for depth in range(shape.depth):
        level = shape.level(depth)
        children = shape.level(depth + 1)
        parents = np.array([shape.parents[child] for child in children], np.int32)
        ranks = np.array([shape.paths[child][-1] for child in children])
        carry, picks = expand(carry, tree, level, int(ranks.max()) + 1)
        tokens = picks.tokens[:, parents - level.start, ranks]
        probs = picks.chances[:, parents - level.start, ranks]
        tree = tree.with_level(tokens, jnp.asarray(parents[None]))
        confidences = jnp.hstack([confidences, confidences[:, parents] * probs])
    return carry, Proposal(context.tree(tree.tokens[:, 1:]), confidences=confidences)


def _expand_and_rerank(
    context: DraftContext, shape: GrownShape, expand: Expand, carry: Carry
) -> tuple[Carry, Proposal]:
    """Grows a dynamic tree as EAGLE-2 does (Li et al. 2024, arXiv 2406.16858).

    The `width` likeliest nodes of each level are expanded. Finally the likeliest of all nodes are
    kept. Where padding is free, a level that is not worth expanding becomes padding.
    """
    candidates, confidences = _root(context)  # every node that has been scored
    expanded = candidates  # the nodes that the drafter has run on, or runs on next
    level = range(1)
    frontier = jnp.zeros_like(candidates.parents)  # the index in `candidates` of each of `level`
    for _ in range(shape.depth):
        carry, picks = expand(carry, expanded, level, shape.width)
        tokens = picks.tokens.reshape(len(frontier), -1)
        probs = picks.chances.reshape(tokens.shape)
        probs = jnp.where(tokens != NO_TOKEN, as_chances(probs), 0)
        if context.least_chance:
            probs = jnp.where(expanded.live[:, -1:], probs, 0)
        parents_in_level = jnp.asarray(np.arange(len(level), dtype=np.int32).repeat(shape.width))
        parents = frontier[:, parents_in_level]
        scores = take(confidences, parents) * probs
        chosen = best(scores, shape.width)

        frontier = candidates.size + chosen
        candidates = candidates.with_level(tokens, parents)
        confidences = jnp.hstack([confidences, scores])
        pays = not context.least_chance or take(scores, chosen).sum(axis=1) > _LEAST_LEVEL_CHANCE
        chosen_parents = level.start + parents_in_level[chosen]
        expanded = expanded.with_level(take(tokens, chosen), chosen_parents, pays)
        level = range(level.stop, expanded.size)
    tree, confidences = keep_best(candidates, confidences, shape.size)
    return carry, Proposal(tree, confidences=confidences)
