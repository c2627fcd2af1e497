"""The base of drafters that continue from the target's hidden states, with a cache of their own.

Slot t of the cache holds the token at t + 1 with the feature at t, and predicts the token at t + 2.
A drafted node has its parent's feedback for a feature. Once the target has read a token, its slot
is written again with the true feature, so the cache is always that of a fresh prefill.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from specjax.core.arrays import take
from specjax.core.attention_metadata import AttentionMetadata
from specjax.core.tree import Tree
from specjax.core.tree_shape import DynamicTree, GrownShape, Shape
from specjax.drafters.common.vocabulary import Vocabulary
from specjax.drafters.growth.drawn import grow
from specjax.drafters.lesson import Guesses, Lesson, Teacher
from specjax.drafters.protocol import DraftContext, Drafter, Observation, Proposal
from specjax.models.target import Capacity, States
from specjax.ops.api import Live, Logits

STEP_DECAY = 0.8


class DraftStep(NamedTuple):
    final: States  # what the head reads
    feedback: States
    cache: Any


class FeatureState(NamedTuple):
    cache: Any
    roots: Float[Array, "seats 2 embed"]  # the final state and the feedback at each root
    skipped: Int[Array, "seats"]


class GrowingDrafter(Drafter):
    """Runs a small model for each level of a tree."""

    def default_shapes(self) -> tuple[Shape, ...]:
        return tuple(self.dynamic_shape(DynamicTree(nodes)) for nodes in (3, 7, 15))

    def dynamic_shape(self, tree: DynamicTree) -> Shape:
        usual = min(tree.nodes.bit_length() + (tree.nodes > 3), 8)
        depth = min(tree.depth or usual, self.max_depth or tree.nodes)
        width = max(tree.nodes // 4, 2) if depth > 1 else tree.nodes
        return GrownShape.of(replace(tree, depth=depth), depth, width)


def unless_first(proposal: Proposal, context: DraftContext) -> Proposal:
    """A text of one token has no feature yet."""
    is_first = jnp.broadcast_to(context.sequences.lengths[:, None] < 2, proposal.tree.tokens.shape)
    return proposal._replace(tree=proposal.tree.cut_at(is_first))


def keep_latest(held: Array, rows: Array, seen: Observation, context: DraftContext) -> Array:
    """`held` with each seat's entry replaced by the last of its live `rows`, if it has any."""
    seats, has_rows = context.sequences.seats, jnp.expand_dims(seen.count > 0, range(1, held.ndim))
    return held.at[seats].set(jnp.where(has_rows, take(rows, seen.count - 1), held[seats]))


class FeatureDrafter(GrowingDrafter):
    """A subclass gives `feature` and `step`, and sets these attributes."""

    lookahead = 1
    steps = 1  # the length of the drafts that its loss covers
    width: int
    vocabulary: Vocabulary
    layers: Any  # each with its `self_attn`

    @property
    def borrows_head(self) -> bool:  # type: ignore[override]
        return self.vocabulary.head is None

    def feature(self, final: States, taps: tuple[States, ...], live: Live) -> States:
        raise NotImplementedError

    def step(
        self, embedded: States, feature: States, metadata: AttentionMetadata, cache: Any
    ) -> DraftStep:
        raise NotImplementedError

    def init_state(self, capacity: Capacity) -> FeatureState:
        cache = tuple(layer.self_attn.init_kv_cache(capacity) for layer in self.layers)
        roots = jnp.zeros((capacity.seats, 2, self.width))
        return FeatureState(cache, roots, jnp.zeros(capacity.seats, jnp.int32))

    def observe(
        self, state: FeatureState, seen: Observation, context: DraftContext
    ) -> FeatureState:
        sequences, seats, rows = context.sequences, context.sequences.seats, seen.tokens.shape[1]
        skipped = seen.all_skipped(state.skipped[seats])
        metadata = sequences.attention_metadata(seen.start - skipped, seen.count, rows)
        embedded = self.vocabulary.embed(sequences.read(seen.start + 1, rows), context.target)
        feature = self.feature(seen.final, seen.taps, metadata.live)
        final, feedback, cache = self.step(embedded, feature, metadata, state.cache)

        roots = keep_latest(state.roots, jnp.stack([final, feedback], axis=2), seen, context)
        return FeatureState(cache, roots, state.skipped.at[seats].set(skipped))

    def propose(self, state: FeatureState, context: DraftContext) -> tuple[Proposal, FeatureState]:
        sequences, target = context.sequences, context.target
        behind = 1 + state.skipped[sequences.seats]

        def next_logits(grown: DraftStep, tree: Tree, level: range) -> tuple[DraftStep, Logits]:
            metadata = tree.attention_metadata(sequences, level.start, behind)
            if level.start > 0:
                embedded = self.vocabulary.embed(tree.tokens[:, level.start :], target)
                feature = take(grown.feedback, tree.parents[:, level.start :])
                new = self.step(embedded, feature, metadata, grown.cache)
                grown = new._replace(feedback=jnp.hstack([grown.feedback, new.feedback]))
            return grown, self.vocabulary.logits(grown.final, metadata.live, target)

        roots = state.roots[sequences.seats]
        grown, proposal = grow(
            context, next_logits, DraftStep(roots[:, :1], roots[:, 1:], state.cache)
        )
        return unless_first(proposal, context), state._replace(cache=grown.cache)

    def loss(self, lesson: Lesson, teacher: Teacher) -> tuple[Array, Guesses]:
        """Drafts from every row at once, on its own feedback and the text's tokens."""
        feature = self.feature(lesson.final, lesson.taps, lesson.attention_metadata(0).live)
        cache, finals = ((),) * len(self.layers), []
        for step in range(self.steps):
            embedded = teacher.embed(lesson.ahead(step).following)
            final, feature, cache = self.step(
                embedded, feature, lesson.attention_metadata(step), cache
            )
            finals.append(final)
        return chain_loss(finals, lesson, teacher, self.vocabulary)


def chain_loss(
    finals: list[States], lesson: Lesson, teacher: Teacher, vocabulary: Vocabulary
) -> tuple[Array, Guesses]:
    """`finals` has what the head reads for each depth."""
    teacher, tokens = teacher.narrowed(lesson, vocabulary.tokens)
    loss, rows = jnp.float32(0), []
    own = teacher if vocabulary.tokens is None else teacher.replace(logit_cap=None)  # as it drafts
    for depth, logits in enumerate(map(own.logits, finals)):
        loss += STEP_DECAY**depth * teacher.cross_entropy(logits, lesson, depth + 1)
        rows.append(logits.argmax(axis=-1))
    return loss, tokens[jnp.stack(rows, axis=-1)]
