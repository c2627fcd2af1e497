"""Grows a static tree for any drafter that can rank the tokens after a node."""

from collections.abc import Callable
from typing import TypeVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from specjax.core.tree import Tree
from specjax.drafters.protocol import DraftContext

Carry = TypeVar("Carry")
Candidates = Int[Array, "batch rows fanout"]


def grow_tree(
    context: DraftContext,
    expand: Callable[[Carry, Tree, range, int], tuple[Carry, Candidates]],
    carry: Carry,
) -> tuple[Carry, Tree]:
    """Calls `expand(carry, tree, level, fanout)` on each level that has children.

    `tree` ends with the nodes of `level`. For each of them, `expand` gives the best `fanout`
    tokens in order, or `NO_TOKEN` where it has none.
    """
    shape, sequences = context.shape, context.sequences
    tokens = sequences.roots[:, None]
    for depth in range(shape.depth):
        level, children = shape.level(depth), shape.level(depth + 1)
        parents = jnp.broadcast_to(jnp.array(shape.parents[: level.stop], jnp.int32), tokens.shape)
        rows = np.array([shape.parents[child] - level.start for child in children])
        ranks = np.array([shape.paths[child][-1] for child in children])
        so_far = Tree(tokens, parents, level.stop * sequences.active.astype(jnp.int32))
        carry, candidates = expand(carry, so_far, level, int(ranks.max()) + 1)
        tokens = jnp.concatenate([tokens, candidates[:, rows, ranks]], axis=1)
    return carry, context.tree(tokens[:, 1:])
