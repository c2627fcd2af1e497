"""Combines drafters: each proposes a tree, and the best nodes of the trees' union are kept."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, UInt32

from specjax.core.arrays import first_true, take
from specjax.core.noise import mix
from specjax.core.ranking import keep_best
from specjax.core.tree import Tree
from specjax.core.tree_shape import DynamicTree, GrownShape, Shape, TreeShape
from specjax.drafters import guard
from specjax.drafters.protocol import DraftContext, Drafter, Observation, Proposal
from specjax.models.target import Capacity


class Composite(Drafter):
    fixed_cost = True

    def __init__(self, members: Sequence[Drafter]) -> None:
        self.members = nnx.List(members)
        self.reads_states = any(member.reads_states for member in members)
        lookaheads = [guard.lookahead_of(member) for member in members]
        stated = [lookahead for lookahead in lookaheads if lookahead is not None]
        self.lookahead = max(stated) if len(stated) == len(members) else None
        depths = [member.max_depth for member in members if member.max_depth]
        self.max_depth = min(depths, default=None)
        self.scratch_slots = max(member.scratch_slots for member in members)

    @property
    def name(self) -> str:
        return "+".join(member.name for member in self.members)

    def taps(self) -> tuple[int, ...]:
        return tuple(tap for member in self.members for tap in member.taps())

    def describe(self) -> dict[str, str]:
        return {
            f"{number}: {key}": value
            for number, member in enumerate(self.members, start=1)
            for key, value in member.describe().items()
        }

    def default_shapes(self) -> tuple[Shape, ...]:
        """A member with a fixed cost drafts its largest shape, and any other its middle one."""
        parts = []
        for member in self.members:
            shapes = guard.shapes_of(member)
            parts.append(shapes[-1] if member.fixed_cost else shapes[len(shapes) // 2])
        return tuple(_union_shape(nodes, parts) for nodes in (3, 7, 15))

    def dynamic_shape(self, tree: DynamicTree) -> Shape:
        """A member that is not known to grow a tree drafts a chain."""
        parts = []
        for member in self.members:
            shape = member.dynamic_shape(tree) if member.states_dynamic_trees else None
            if shape is None:
                limits = tree.nodes, tree.depth, member.max_depth
                shape = TreeShape.chain(min(limit for limit in limits if limit))
            parts.append(shape)
        return _union_shape(tree.nodes, parts)

    def init_state(self, capacity: Capacity) -> tuple[Any, ...]:
        return tuple(member.init_state(capacity) for member in self.members)

    def observe(self, state: Any, seen: Observation, context: DraftContext) -> tuple[Any, ...]:
        remaining_taps = iter(seen.taps)
        states = []
        for member, member_state, member_context in self._calls(state, context):
            taps = tuple(next(remaining_taps) for _ in member.taps())
            member_seen = seen.replace(taps=taps)
            states.append(guard.observe(member, member_state, member_seen, member_context))
        return tuple(states)

    def propose(self, state: Any, context: DraftContext) -> tuple[Proposal, tuple[Any, ...]]:
        proposals = []
        states = []
        for member, member_state, member_context in self._calls(state, context):
            proposal, member_state = guard.propose(member, member_state, member_context)
            proposals.append(proposal)
            states.append(member_state)
        return _unite(proposals, context.shape.size), tuple(states)

    def _calls(self, state: Any, context: DraftContext) -> list[tuple[Drafter, Any, DraftContext]]:
        """Pairs each member with its state, and with a context that has the member's own shape."""
        shape = context.shape
        if isinstance(shape, GrownShape) and shape.parts:
            contexts = [dataclasses.replace(context, shape=part) for part in shape.parts]
        else:
            contexts = [context] * len(state)
        return list(zip(self.members, state, contexts, strict=True))


def _union_shape(nodes: int, parts: Sequence[Shape]) -> GrownShape:
    depth = min(nodes, max(part.depth for part in parts))
    return GrownShape(nodes + 1, depth, width=1, parts=tuple(parts))


def _unite(proposals: Sequence[Proposal], size: int) -> Proposal:
    """Merges the trees, and keeps the `size` likeliest nodes.

    A path that several members propose appears once. Its confidence is the probability that at
    least one of them is right, if they are independent.
    """
    trees = [proposal.tree for proposal in proposals]
    offsets = [0, *itertools.accumulate(tree.size for tree in trees)]
    total_nodes = offsets.pop()
    tokens = jnp.hstack([tree.tokens for tree in trees])
    parents = jnp.hstack(
        [tree.parents + offset for tree, offset in zip(trees, offsets, strict=True)]
    )
    paths = jnp.hstack([_path_hashes(tree) for tree in trees])
    confidences = jnp.hstack(
        [each.tree.live * each.tree.along_paths(each.chances) for each in proposals]
    )

    same_path = paths[:, :, None] == paths[:, None]
    first_copy = first_true(same_path)
    combined = 1 - jnp.where(same_path, 1 - confidences[:, None], 1).prod(axis=-1)
    count = total_nodes * jnp.minimum(trees[0].count, 1)  # 0 for a padding sequence
    union = Tree(tokens, take(first_copy, parents), count)
    is_first_copy = first_copy == jnp.arange(total_nodes)
    tree, kept_confidences = keep_best(union, jnp.where(is_first_copy, combined, 0), size)
    return Proposal(tree, confidences=kept_confidences)


def _path_hashes(tree: Tree) -> UInt32[Array, "batch nodes"]:
    """Hashes the tokens on the path to each node."""
    node_hashes = mix(mix(tree.tokens.astype(jnp.uint32)) + tree.depths.astype(jnp.uint32))
    return jnp.where(tree.ancestors, node_hashes[:, None], 0).sum(axis=-1)
