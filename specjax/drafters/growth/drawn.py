"""Grows a tree of any shape by sampling from a drafter's logits."""

from collections.abc import Callable
from typing import TypeVar

import jax.numpy as jnp

from specjax.core.arrays import to_probabilities
from specjax.core.token_subset import TokenSubset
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
    *,
    subset: TokenSubset | None = None,
) -> tuple[Carry, Proposal]:
    """Calls `next_logits(carry, tree, level)` for each depth, starting with the root's.

    `tree` ends with the nodes of `level`. Their children are sampled from the logits with the
    request's sampling params. `rejudge` may then replace the children's probabilities with better
    estimates, but must keep their tokens. With a `subset`, the logits are of its tokens alone.
    """
    sequences = context.sequences
    temperature = sequences.sampling.temperature
    sampler = context.sampler
    vocab_size = context.target.vocab_size if subset is None else len(subset.tokens)
    # A dynamic tree is pruned by what was sampled, so its tokens must count as fixed choices.
    has_probabilities = isinstance(context.shape, TreeShape)
    scores_by_level = []

    def expand(carry: Carry, tree: Tree, level: range, fanout: int) -> tuple[Carry, Picks]:
        carry, logits = next_logits(carry, tree, level)
        expected = (len(temperature), len(level), vocab_size)
        if logits.shape != expected:
            raise OptionError(
                f"The logits must have the shape {expected}, but have {logits.shape}."
            )
        keys = context.keys(tree, level.start)
        if has_probabilities:
            spread = logits if subset is None else subset.spread(logits)
            scores_by_level.append(sampler.score(spread, tree, sequences))
        if has_probabilities and not context.shares_noise:
            live = tree.live[:, level.start :]
            picks = sampler.pick(scores_by_level[-1], live, temperature, keys, fanout)
        else:  # the rule will not read any probabilities
            picks = sampler.draft(logits, tree, sequences, keys, fanout, subset)
        if rejudge:
            picks = rejudge(carry, picks)
        return carry, picks

    carry, proposal = grow_by_levels(context, expand, carry)
    if has_probabilities:
        probabilities = to_probabilities(jnp.concatenate(scores_by_level, axis=1), temperature)
        last_level = context.shape.size - probabilities.shape[1]  # nodes that are never scored
        probabilities = jnp.pad(probabilities, ((0, 0), (0, last_level), (0, 0)))
        proposal = proposal._replace(probabilities=probabilities)
    return carry, proposal
