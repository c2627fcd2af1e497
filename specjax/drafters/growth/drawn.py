"""Grows any shape for a drafter that can only give the logits after a node."""

from collections.abc import Callable
from typing import TypeVar

import jax.numpy as jnp

from specjax.core.arrays import to_probabilities
from specjax.core.tree import Tree
from specjax.core.tree_shape import TreeShape
from specjax.drafters.growth.levels import grow_by_levels
from specjax.drafters.protocol import DraftContext, Proposal
from specjax.ops.api import Logits, Picks
from specjax.utils.errors import OptionError

Carry = TypeVar("Carry")


def grow(
    context: DraftContext,
    next_logits: Callable[[Carry, Tree, range], tuple[Carry, Logits]],
    carry: Carry,
    rejudge: Callable[[Carry, Picks], Picks] | None = None,
) -> tuple[Carry, Proposal]:
    """Calls `next_logits(carry, tree, level)` for each depth, from the root's.

    `tree` ends with the nodes of `level`. Their children are drawn from the logits as the request
    would draw them from the target's. `rejudge` may then give them better estimates of their
    chances, but no other tokens.
    """
    sequences, sampler = context.sequences, context.sampler
    temperature, all_scores = sequences.sampling.temperature, []

    def expand(carry: Carry, tree: Tree, level: range, fanout: int) -> tuple[Carry, Picks]:
        carry, logits = next_logits(carry, tree, level)
        if logits.shape != (expected := (len(temperature), len(level), context.target.vocab_size)):
            raise OptionError(
                f"The logits must have the shape {expected}, but have {logits.shape}."
            )
        all_scores.append(sampler.score(logits, tree, sequences))
        live, keys = tree.live[:, level.start :], context.keys(tree, level.start)
        picks = sampler.pick(all_scores[-1], live, temperature, keys, fanout)
        return carry, rejudge(carry, picks) if rejudge else picks

    carry, proposal = grow_by_levels(context, expand, carry)
    # Reranking prunes by the tokens drawn, after which they count as fixed choices.
    if isinstance(context.shape, TreeShape):
        drawn_from = to_probabilities(jnp.concatenate(all_scores, axis=1), temperature)
        leaves = (0, 0), (0, context.shape.size - drawn_from.shape[1]), (0, 0)
        proposal = proposal._replace(probabilities=jnp.pad(drawn_from, leaves))
    return carry, proposal
