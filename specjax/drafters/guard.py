"""Calls a drafter, which may be a user's code, and checks or repairs what it returns.

Whatever a drafter proposes, the target is given a valid tree.
"""

from typing import Any

import jax
import jax.numpy as jnp

from specjax.core.arrays import either
from specjax.core.tree import Tree
from specjax.core.tree_shape import MAX_DRAFT_NODES, GrownShape, Shape
from specjax.drafters.protocol import DraftContext, Drafter, Observation, Proposal, StaticShapeError
from specjax.utils.errors import OptionError, check_integer, show


def shapes_of(drafter: Drafter) -> tuple[Shape, ...]:
    """Returns the drafter's default shapes, checked, and sorted by size."""
    shapes = drafter.default_shapes()
    if not isinstance(shapes, tuple | list) or not shapes or not all(map(_is_draft_shape, shapes)):
        raise OptionError(
            f"{type(drafter).__name__}.default_shapes must return TreeShapes of 1 to "
            f"{MAX_DRAFT_NODES} drafted nodes, but returned {show(shapes)}."
        )
    return tuple(sorted(set(shapes), key=lambda shape: shape.size))


def _is_draft_shape(shape: object) -> bool:
    return isinstance(shape, Shape) and 1 < shape.size <= MAX_DRAFT_NODES + 1


def taps_of(drafter: Drafter, depth: int) -> tuple[int, ...]:
    name = "For this model, each of the drafter's taps"
    return tuple(check_integer(name, tap, 0, depth) for tap in drafter.taps())


def scratch_slots_of(drafter: Drafter) -> int:
    name = f"{type(drafter).__name__}.scratch_slots"
    return check_integer(name, drafter.scratch_slots, 0, MAX_DRAFT_NODES)


def lookahead_of(drafter: Drafter) -> int | None:
    """Returns the drafter's lookahead, or None if it rules out prefix caching.

    A drafter without a state need not observe a cached prefix, so it need not state a lookahead.
    """
    if drafter.lookahead is None:
        is_stateless = type(drafter).init_state is Drafter.init_state
        return 0 if is_stateless else None
    return check_integer(f"{type(drafter).__name__}.lookahead", drafter.lookahead, 0)


def propose(drafter: Drafter, state: Any, context: DraftContext) -> tuple[Proposal, Any]:
    proposal, state = propose_unrepaired(drafter, state, context)
    return proposal._replace(tree=_repair(proposal.tree, context)), state


def propose_unrepaired(drafter: Drafter, state: Any, context: DraftContext) -> tuple[Proposal, Any]:
    """Calls `propose` and checks the types and shapes of its results, but not their values."""
    try:
        given = drafter.propose(state, context)
    except AttributeError as error:
        if not isinstance(error.obj, GrownShape):
            raise
        raise StaticShapeError(
            f"{type(drafter).__name__} reads context.shape.{error.name}, which a DynamicTree does "
            "not have. Give a static tree or num_speculative_tokens, or draft with grow."
        ) from error
    is_pair = isinstance(given, tuple) and len(given) == 2
    proposal = given[0] if is_pair else None
    if not isinstance(proposal, Proposal) or not isinstance(proposal.tree, Tree):
        raise OptionError(
            f"{type(drafter).__name__}.propose must return (Proposal(tree), state), "
            f"but returned {show(given)}."
        )
    tree = proposal.tree
    confidences = proposal.confidences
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
    _, new_state = given
    _check_state(drafter, "propose", state, new_state)
    return proposal, new_state


def observe(drafter: Drafter, state: Any, seen: Observation, context: DraftContext) -> Any:
    new_state = drafter.observe(state, seen, context)
    _check_state(drafter, "observe", state, new_state)
    return new_state


def _check_state(drafter: Drafter, method: str, before: Any, after: Any) -> None:
    """Raises unless the state has kept its structure, shapes and dtypes."""

    def form(state: Any) -> Any:
        return jax.tree.map(lambda x: f"{jnp.result_type(x)}{list(jnp.shape(x))}", state)

    if form(after) != form(before):
        raise OptionError(
            f"{type(drafter).__name__}.{method} must return a state of the form it was given, "
            f"{show(form(before))}, but returned {show(form(after))}."
        )


def _repair(tree: Tree, context: DraftContext) -> Tree:
    """Forces the tree to start at the sequence's root, with each parent before its children.

    The tree is cut at the first node that is too deep or whose token is not in the vocabulary.
    """
    shape = context.shape
    sequences = context.sequences
    nodes = jnp.arange(shape.size)
    tree = Tree(
        tokens=jnp.where(nodes == 0, sequences.roots[:, None], tree.tokens.astype(jnp.int32)),
        parents=jnp.clip(tree.parents, 0, jnp.maximum(nodes - 1, 0)),
        count=jnp.clip(tree.count, 1, shape.size) * sequences.active,
    )
    unknown = either(tree.tokens < 0, tree.tokens >= context.target.vocab_size)
    return tree.cut_at(either(unknown, tree.depths > shape.depth))
