"""Base classes for drafters that continue from the target's hidden states, as EAGLE does.

A feature is the hidden state that the drafter reads beside a token. For a kept token it comes from
the target. For a drafted node it is the feedback: the drafter's own output at the node's parent.

Slot t of the drafter's KV cache holds the token at t + 1 with the feature at t, and predicts the
token at t + 2. Once the target has processed a token, its slot is written again with the true
feature, so the KV cache always equals that of a fresh prefill.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from specjax.core.arrays import take
from specjax.core.attention_metadata import AttentionMetadata
from specjax.core.tree import Tree
from specjax.core.tree_shape import Shape
from specjax.drafters.common.vocabulary import Vocabulary
from specjax.drafters.growth.drawn import grow
from specjax.drafters.lesson import Guesses, Lesson, Teacher
from specjax.drafters.protocol import DraftContext, Drafter, Observation, Proposal, dynamic_shapes
from specjax.models.target import Capacity, States
from specjax.ops.api import Live, Logits

STEP_DECAY = 0.8  # the weight of each depth's loss, relative to the depth before


class DraftStep(NamedTuple):
    final: States  # the input of the LM head
    feedback: States  # the feature for the next step
    cache: Any


class FeatureState(NamedTuple):
    cache: Any
    roots: Float[Array, "seats 2 embed"]  # the drafter's final state and feedback at each root
    skipped: Int[Array, "seats"]  # how many tokens were never observed, because of suspensions


class GrowingDrafter(Drafter):
    """A drafter that runs a small model once for each level of a tree."""

    def default_shapes(self) -> tuple[Shape, ...]:
        return dynamic_shapes(self, 3, 7, 15)


def unless_first(proposal: Proposal, context: DraftContext) -> Proposal:
    """Drops the drafts for a sequence of one token, which has no hidden state to start from."""
    is_first = jnp.broadcast_to(context.sequences.lengths[:, None] < 2, proposal.tree.tokens.shape)
    return proposal._replace(tree=proposal.tree.cut_at(is_first))


def keep_latest(by_seat: Array, rows: Array, seen: Observation, context: DraftContext) -> Array:
    """Stores each sequence's last observed row at its seat. Sequences without rows keep theirs."""
    seats = context.sequences.seats
    has_rows = jnp.expand_dims(seen.count > 0, range(1, by_seat.ndim))
    latest = take(rows, seen.count - 1)
    return by_seat.at[seats].set(jnp.where(has_rows, latest, by_seat[seats]))


class FeatureDrafter(GrowingDrafter):
    """A drafter with its own KV cache. A subclass defines `feature` and `step`."""

    lookahead = 1
    steps = 1  # how many draft steps the loss unrolls
    # A subclass sets these.
    width: int
    vocabulary: Vocabulary
    layers: Any  # decoder layers, each with a `self_attn`

    @property
    def borrows_head(self) -> bool:  # type: ignore[override]
        return self.vocabulary.head is None

    def feature(self, final: States, taps: tuple[States, ...], live: Live) -> States:
        """Turns the target's hidden states into the drafter's input feature."""
        raise NotImplementedError

    def step(
        self, embedded: States, feature: States, metadata: AttentionMetadata, cache: Any
    ) -> DraftStep:
        """Runs the drafter's layers on embedded tokens and the features before them."""
        raise NotImplementedError

    def init_state(self, capacity: Capacity) -> FeatureState:
        cache = tuple(layer.self_attn.init_kv_cache(capacity) for layer in self.layers)
        roots = jnp.zeros((capacity.seats, 2, self.width))
        return FeatureState(cache, roots, jnp.zeros(capacity.seats, jnp.int32))

    def observe(
        self, state: FeatureState, seen: Observation, context: DraftContext
    ) -> FeatureState:
        sequences = context.sequences
        seats = sequences.seats
        rows = seen.tokens.shape[1]
        skipped = seen.all_skipped(state.skipped[seats])
        metadata = sequences.attention_metadata(seen.start - skipped, seen.count, rows)
        embedded = self.vocabulary.embed(sequences.read(seen.start + 1, rows), context.target)
        feature = self.feature(seen.final, seen.taps, metadata.live)
        final, feedback, cache = self.step(embedded, feature, metadata, state.cache)

        roots = keep_latest(state.roots, jnp.stack([final, feedback], axis=2), seen, context)
        return FeatureState(cache, roots, state.skipped.at[seats].set(skipped))

    def propose(self, state: FeatureState, context: DraftContext) -> tuple[Proposal, FeatureState]:
        sequences = context.sequences
        target = context.target
        behind = 1 + state.skipped[sequences.seats]  # a token's slot is one before its position

        def next_logits(grown: DraftStep, tree: Tree, level: range) -> tuple[DraftStep, Logits]:
            """`grown` has the last level's final states, and the feedback of all nodes so far."""
            metadata = tree.attention_metadata(sequences, level.start, behind)
            if level.start > 0:
                embedded = self.vocabulary.embed(tree.tokens[:, level.start :], target)
                feature = take(grown.feedback, tree.parents[:, level.start :])
                new = self.step(embedded, feature, metadata, grown.cache)
                grown = new._replace(feedback=jnp.hstack([grown.feedback, new.feedback]))
            return grown, self.vocabulary.head_logits(grown.final, metadata.live, target)

        seats = sequences.seats[:, None]
        at_root = DraftStep(state.roots[seats, 0], state.roots[seats, 1], state.cache)
        grown, proposal = grow(context, next_logits, at_root, subset=self.vocabulary.subset)
        return unless_first(proposal, context), state._replace(cache=grown.cache)

    def loss(self, lesson: Lesson, teacher: Teacher) -> tuple[Array, Guesses]:
        """Drafts from every row at once. Each step reads its own feedback and the true token."""
        feature = self.feature(lesson.final, lesson.taps, lesson.attention_metadata(0).live)
        cache = ((),) * len(self.layers)  # the training kernels' KV caches start empty
        finals = []
        for step in range(self.steps):
            embedded = teacher.embed(lesson.ahead(step).following)
            metadata = lesson.attention_metadata(step)
            final, feature, cache = self.step(embedded, feature, metadata, cache)
            finals.append(final)
        return chain_loss(finals, lesson, teacher, self.vocabulary)


def chain_loss(
    finals: list[States], lesson: Lesson, teacher: Teacher, vocabulary: Vocabulary
) -> tuple[Array, Guesses]:
    """Returns the loss and the greedy drafts, from the LM head's input at each depth."""
    teacher, tokens = teacher.narrowed(lesson, vocabulary.tokens)
    # When drafting, a reduced head does not apply the target's logit cap.
    draft_head = teacher if vocabulary.tokens is None else teacher.replace(logit_cap=None)
    loss = jnp.float32(0)
    best_columns = []
    for depth, final in enumerate(finals):
        logits = draft_head.logits(final)
        loss += STEP_DECAY**depth * teacher.cross_entropy(logits, lesson, depth + 1)
        best_columns.append(logits.argmax(axis=-1))
    return loss, tokens[jnp.stack(best_columns, axis=-1)]
