"""Several drafters as one: each proposes a tree, and the best nodes of their union are kept."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from flax import nnx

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
        stated = [ahead for ahead in map(guard.lookahead_of, members) if ahead is not None]
        self.lookahead = max(stated) if len(stated) == len(members) else None
        self.max_depth = min(filter(None, (member.max_depth for member in members)), default=None)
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
        """Members that draft for nothing go as far as they can."""
        offered = [(member.fixed_cost, guard.shapes_of(member)) for member in self.members]
        parts = [shapes[-1 if free else len(shapes) // 2] for free, shapes in offered]
        return tuple(_joined(nodes, parts) for nodes in (3, 7, 15))

    def dynamic_shape(self, tree: DynamicTree) -> Shape:
        def chain(member: Drafter) -> Shape:
            return TreeShape.chain(min(filter(None, (tree.nodes, tree.depth, member.max_depth))))

        return _joined(
            tree.nodes, [each.dynamic_shape(tree) or chain(each) for each in self.members]
        )

    def init_state(self, capacity: Capacity) -> tuple[Any, ...]:
        return tuple(member.init_state(capacity) for member in self.members)

    def observe(self, state: Any, seen: Observation, context: DraftContext) -> tuple[Any, ...]:
        taps = iter(seen.taps)
        return tuple(
            guard.observe(
                member, own, seen.replace(taps=tuple(next(taps) for _ in member.taps())), lent
            )
            for member, own, lent in self._each(state, context)
        )

    def propose(self, state: Any, context: DraftContext) -> tuple[Proposal, tuple[Any, ...]]:
        proposals, states = zip(
            *(guard.propose(*each) for each in self._each(state, context)), strict=True
        )
        return _unite(proposals, context.shape.size), states

    def _each(self, state: Any, context: DraftContext) -> list[tuple[Drafter, Any, DraftContext]]:
        shape = context.shape
        parts = (
            shape.parts if isinstance(shape, GrownShape) and shape.parts else (shape,) * len(state)
        )
        lent = [dataclasses.replace(context, shape=part) for part in parts]
        return list(zip(self.members, state, lent, strict=True))


def _joined(nodes: int, parts: Sequence[Shape]) -> GrownShape:
    depth = min(nodes, max(part.depth for part in parts))
    return GrownShape(nodes + 1, depth, width=1, parts=tuple(parts))


def _unite(proposals: Sequence[Proposal], size: int) -> Proposal:
    """A path that several propose appears once, and counts as so many independent tries."""
    columns, offset = [], 0
    for proposal in proposals:
        tree = proposal.tree
        steps = mix(mix(tree.tokens.astype(jnp.uint32)) + tree.depths.astype(jnp.uint32))
        paths = jnp.where(tree.ancestors, steps[:, None], 0).sum(axis=-1)
        confidences = tree.live * tree.along_paths(proposal.chances)
        columns.append((tree.tokens, tree.parents + offset, paths, confidences))
        offset += tree.size
    tokens, parents, paths, confidences = (jnp.hstack(each) for each in zip(*columns, strict=True))

    same = paths[:, :, None] == paths[:, None]
    first = first_true(same)
    pooled = 1 - jnp.where(same, 1 - confidences[:, None], 1).prod(axis=-1)
    union = Tree(tokens, take(first, parents), offset * jnp.minimum(proposals[0].tree.count, 1))
    tree, kept = keep_best(union, jnp.where(first == jnp.arange(offset), pooled, 0), size)
    return Proposal(tree, confidences=kept)
