"""Calls to a drafter, which may be anyone's code. Whatever it gives, the target is safe."""

from typing import Any

import jax
import jax.numpy as jnp

from specjax.core.arrays import either
from specjax.core.tree import Tree
from specjax.core.tree_shape import MAX_DRAFT_NODES, Shape
from specjax.drafters.protocol import DraftContext, Drafter, Observation, Proposal
from specjax.utils.errors import OptionError, check_integer, show


def shapes_of(drafter: Drafter) -> tuple[Shape, ...]:
    shapes = drafter.default_shapes()
    listed = isinstance(shapes, tuple | list) and all(isinstance(shape, Shape) for shape in shapes)
    if not listed or not shapes or not all(1 < s.size <= MAX_DRAFT_NODES + 1 for s in shapes):
        raise OptionError(
            f"{type(drafter).__name__}.default_shapes must return TreeShapes of 1 to "
            f"{MAX_DRAFT_NODES} drafted nodes, but returned {show(shapes)}."
        )
    return tuple(sorted(set(shapes), key=lambda shape: shape.size))


def taps_of(drafter: Drafter, depth: int) -> tuple[int, ...]:
    name = "For this model, each of the drafter's taps"
    return tuple(check_integer(name, tap, 0, depth) for tap in drafter.taps())


def scratch_slots_of(drafter: Drafter) -> int:
    name = f"{type(drafter).__name__}.scratch_slots"
    return check_integer(name, drafter.scratch_slots, 0, MAX_DRAFT_NODES)


def lookahead_of(drafter: Drafter) -> int | None:
    """None if it must be shown the whole of each prompt. One without a state need not be."""
    if drafter.lookahead is None:
        return 0 if type(drafter).init_state is Drafter.init_state else None
    return check_integer(f"{type(drafter).__name__}.lookahead", drafter.lookahead, 0)


def propose(drafter: Drafter, state: Any, context: DraftContext) -> tuple[Proposal, Any]:
    proposal, state = propose_unrepaired(drafter, state, context)
    return proposal._replace(tree=_repair(proposal.tree, context)), state


def propose_unrepaired(drafter: Drafter, state: Any, context: DraftContext) -> tuple[Proposal, Any]:
    given = drafter.propose(state, context)
    proposal, new_state = given if isinstance(given, tuple) and len(given) == 2 else (None, None)
    if not isinstance(proposal, Proposal) or not isinstance(proposal.tree, Tree):
        raise OptionError(
            f"{type(drafter).__name__}.propose must return (Proposal(tree), state), "
            f"but returned {show(given)}."
        )
    tree, confidences = proposal.tree, proposal.confidences
    expected = (len(context.sequences.lengths), context.shape.size)
    if tree.tokens.shape != expected or tree.parents.shape != expected:
        raise OptionError(
            f"The drafter must give a tree of shape {expected}, but gave {tree.tokens.shape}."
        )
    if confidences is not None and confidences.shape != tree.tokens.shape:
        raise OptionError(
            f"The drafter must give confidences of shape {tree.tokens.shape}, "
            f"but gave {confidences.shape}."
        )
    return proposal, _same_form(drafter, "propose", state, new_state)


def observe(drafter: Drafter, state: Any, seen: Observation, context: DraftContext) -> Any:
    return _same_form(drafter, "observe", state, drafter.observe(state, seen, context))


def _same_form(drafter: Drafter, method: str, before: Any, after: Any) -> Any:
    def form(state: Any) -> Any:
        return jax.tree.map(lambda x: f"{jnp.result_type(x)}{list(jnp.shape(x))}", state)

    if form(after) != form(before):
        raise OptionError(
            f"{type(drafter).__name__}.{method} must return a state of the form it was given, "
            f"{show(form(before))}, but returned {show(form(after))}."
        )
    return after


def _repair(tree: Tree, context: DraftContext) -> Tree:
    """A true tree under the true root."""
    shape, sequences = context.shape, context.sequences
    nodes = jnp.arange(shape.size)
    tree = Tree(
        tokens=jnp.where(nodes == 0, sequences.roots[:, None], tree.tokens.astype(jnp.int32)),
        parents=jnp.clip(tree.parents, 0, jnp.maximum(nodes - 1, 0)),
        count=jnp.clip(tree.count, 1, shape.size) * sequences.active,
    )
    unknown = either(tree.tokens < 0, tree.tokens >= context.target.vocab_size)
    return tree.cut_at(either(unknown, tree.depths > shape.depth))
