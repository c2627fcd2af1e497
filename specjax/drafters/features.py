"""The base of drafters that continue from the target's hidden states, with a cache of their own.

Slot t of the cache holds the token at t + 1 with the feature at t, and predicts the token at t + 2.
A drafted node has its parent's feedback for a feature. Once the target has read a token, its slot
is written again with the true feature, so the cache is always that of a fresh prefill.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from specjax.core.arrays import MASKED, take
from specjax.core.platform import Live, Logits
from specjax.core.shape import DynamicTree, GrownShape, Shape
from specjax.core.span import Span
from specjax.core.tree import Tree
from specjax.drafters.growth.drawn import grow
from specjax.drafters.lesson import Teacher
from specjax.drafters.protocol import DraftContext, Drafter, Observation, Proposal
from specjax.models.layers import Parts, Table, scaled
from specjax.models.target import Capacity, States, Target


class Step(NamedTuple):
    final: States  # what the head reads
    feedback: States
    cache: Any


class State(NamedTuple):
    cache: Any
    roots: Float[Array, "seats 2 embed"]  # the final state and the feedback at each root
    skipped: Int[Array, "seats"]


class Vocabulary(nnx.Module):
    """A drafter's embedding and head. Those that it lacks are the target's."""

    def __init__(
        self,
        parts: Parts,
        size: int,
        width: int,
        own: tuple[bool, bool] = (False, False),
        tokens: np.ndarray | None = None,
        scale: float = 1.0,
    ) -> None:
        """`own` says which of the two it has, and `tokens` what a reduced head's rows stand for."""
        rows = size if tokens is None else len(tokens)
        self.scale = scale
        self.table = nnx.data(Table(parts, "embed_tokens", size, width) if own[0] else None)
        self.head = nnx.data(Table(parts, "lm_head", rows, width) if own[1] else None)
        self.tokens, self.rows_by_token = nnx.data(tokens), nnx.data(None)
        if tokens is not None:
            rows_by_token = np.full(size, -1, np.int32)
            rows_by_token[tokens] = np.arange(rows)
            self.rows_by_token = rows_by_token

    def embed(self, tokens: Int[Array, "batch rows"], target: Target | Teacher) -> States:
        return (self.table or target).embed(tokens)

    def logits(self, final: States, live: Live, target: Target) -> Logits:
        """Over the target's whole vocabulary."""
        logits = scaled((self.head or target.logits)(final, live), self.scale)
        if self.rows_by_token is None:
            return logits
        spread = logits.at[..., jnp.maximum(self.rows_by_token, 0)].get(mode="promise_in_bounds")
        return jnp.where(self.rows_by_token < 0, MASKED, spread)


class FeatureDrafter(Drafter):
    """A subclass gives `feature` and `step`, and sets these attributes."""

    lookahead = 1
    width: int
    vocabulary: Vocabulary
    layers: Any  # each with its `self_attn`

    def feature(self, final: States, taps: tuple[States, ...], live: Live) -> States:
        raise NotImplementedError

    def step(self, embedded: States, feature: States, span: Span, cache: Any) -> Step:
        raise NotImplementedError

    def default_shapes(self) -> tuple[Shape, ...]:
        return tuple(self.dynamic_shape(DynamicTree(nodes)) for nodes in (3, 7, 15))

    def dynamic_shape(self, tree: DynamicTree) -> Shape:
        depth = min(tree.nodes.bit_length() + (tree.nodes > 3), 8)
        return GrownShape.of(tree, depth, width=max(tree.nodes // 4, 2))

    def init_state(self, capacity: Capacity) -> State:
        cache = tuple(layer.self_attn.empty_pool(capacity) for layer in self.layers)
        roots = jnp.zeros((capacity.seats, 2, self.width))
        return State(cache, roots, jnp.zeros(capacity.seats, jnp.int32))

    def observe(self, state: State, seen: Observation, context: DraftContext) -> State:
        sequences, seats, rows = context.sequences, context.sequences.seats, seen.tokens.shape[1]
        skipped = seen.all_skipped(state.skipped[seats])
        span = Span.causal(sequences.page_table, seen.start - skipped, seen.count, rows)
        embedded = self.vocabulary.embed(sequences.read(seen.start + 1, rows), context.target)
        feature = self.feature(seen.final, seen.taps, span.live)
        final, feedback, cache = self.step(embedded, feature, span, state.cache)

        last = jnp.stack([take(final, seen.count - 1), take(feedback, seen.count - 1)], axis=1)
        roots = jnp.where(seen.count[:, None, None] > 0, last, state.roots[seats])
        return State(cache, state.roots.at[seats].set(roots), state.skipped.at[seats].set(skipped))

    def propose(self, state: State, context: DraftContext) -> tuple[Proposal, State]:
        sequences, target = context.sequences, context.target
        slots = sequences.replace(lengths=sequences.lengths - 1 - state.skipped[sequences.seats])

        def next_logits(grown: Step, tree: Tree, level: range) -> tuple[Step, Logits]:
            span = tree.span(slots, level.start)
            if level.start > 0:
                embedded = self.vocabulary.embed(tree.tokens[:, level.start :], target)
                feature = take(grown.feedback, tree.parents[:, level.start :])
                new = self.step(embedded, feature, span, grown.cache)
                grown = new._replace(feedback=jnp.hstack([grown.feedback, new.feedback]))
            return grown, self.vocabulary.logits(grown.final, span.live, target)

        roots = state.roots[sequences.seats]
        grown, proposal = grow(context, next_logits, Step(roots[:, :1], roots[:, 1:], state.cache))
        # A text of one token has no feature yet.
        tree = proposal.tree.cut_at(
            jnp.broadcast_to(sequences.lengths[:, None] < 2, proposal.tree.tokens.shape)
        )
        return proposal._replace(tree=tree), state._replace(cache=grown.cache)
