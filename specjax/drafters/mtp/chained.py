"""MTP with one module for each draft depth, each with its own KV cache.

Module m, counted from 1, reads the token at position t with module m - 1's output for the token at
t - 1. It writes slot t - m.

`observe` passes only kept tokens through the modules, once each, so a rejection leaves nothing to
repair. Each module's last output is stored by seat, as the next module's input for the next token.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from specjax.core.arrays import take
from specjax.core.tree import Tree
from specjax.drafters.common.features import chain_loss, keep_latest
from specjax.drafters.common.vocabulary import Vocabulary
from specjax.drafters.growth.drawn import grow
from specjax.drafters.lesson import Guesses, Lesson, Teacher
from specjax.drafters.mtp.single import Mtp, MtpModule
from specjax.drafters.protocol import DraftContext, Observation, Proposal
from specjax.models.target import Capacity, States
from specjax.ops.api import Logits


class ChainedState(NamedTuple):
    cache: Any
    # At each root: the first module's final state, and then each module's feedback.
    roots: Float[Array, "seats outputs embed"]
    skipped: Int[Array, "seats"]  # how many tokens were never observed, because of suspensions
    first: Int[Array, "seats"]  # the first slot after the sequence's cached prefix


class ChainedMtp(Mtp):
    def __init__(
        self,
        modules: Sequence[MtpModule],
        vocabulary: Vocabulary,
        width: int,
        target_depth: int,
        steps: int,
    ) -> None:
        super().__init__(modules, vocabulary, width, target_depth, steps)
        self.lookahead = len(modules)
        self.max_depth = len(modules)

    def init_state(self, capacity: Capacity) -> Any:
        return ChainedState(
            cache=super().init_state(capacity).cache,
            roots=jnp.zeros((capacity.seats, 1 + len(self.layers), self.width)),
            skipped=jnp.zeros(capacity.seats, jnp.int32),
            first=jnp.zeros(capacity.seats, jnp.int32),
        )

    def observe(self, state: Any, seen: Observation, context: DraftContext) -> Any:
        sequences = context.sequences
        seats = sequences.seats
        rows = seen.tokens.shape[1]
        skipped = seen.all_skipped(state.skipped[seats])
        first = jnp.where(seen.begins, seen.start, state.first[seats])
        embedded = self.vocabulary.embed(sequences.read(seen.start + 1, rows), context.target)
        feature = self.feature(seen.final, seen.taps, jnp.arange(rows) < seen.count[:, None])

        kv_caches: list[Any] = []
        outputs: list[States] = []
        for index, (module, kv_cache) in enumerate(zip(self.layers, state.cache, strict=True)):
            # Each module writes one slot further back. Rows whose slots would lie before the text
            # or in the cached prefix are dropped.
            start = seen.start - skipped - index
            dropped = jnp.clip(first - start, 0, seen.count)
            metadata = sequences.attention_metadata(
                jnp.maximum(start, first), seen.count - dropped, rows
            )
            step = module.step(
                _shifted(embedded, dropped), _shifted(feature, dropped), metadata, kv_cache
            )
            kv_caches.append(step.cache)
            feedback = _shifted(step.feedback, -dropped)
            if index == 0:
                outputs.append(step.final)
            outputs.append(feedback)
            # The next module reads this one's output for the token before.
            feature = jnp.hstack([state.roots[seats, 1 + index, None], feedback[:, :-1]])

        roots = keep_latest(state.roots, jnp.stack(outputs, axis=2), seen, context)
        return ChainedState(
            tuple(kv_caches),
            roots,
            state.skipped.at[seats].set(skipped),
            state.first.at[seats].set(first),
        )

    def propose(self, state: Any, context: DraftContext) -> tuple[Proposal, Any]:
        sequences = context.sequences
        target = context.target
        roots = state.roots[sequences.seats]
        kv_caches = list(state.cache)
        skipped = state.skipped[sequences.seats]
        lengths = sequences.lengths - skipped

        def next_logits(carry: tuple[int, States], tree: Tree, level: range) -> tuple[Any, Logits]:
            """Runs the module of this depth on all drafts so far, and scores the last level."""
            depth, feedback = carry
            if depth == 0:
                final = roots[:, :1]
            else:
                metadata = tree.attention_metadata(sequences, first=1, behind=skipped + 1 + depth)
                embedded = self.vocabulary.embed(tree.tokens[:, 1:], target)
                feature = take(feedback, tree.parents[:, 1:])
                step = self.layers[depth].step(embedded, feature, metadata, kv_caches[depth])
                kv_caches[depth] = step.cache
                final = step.final[:, level.start - 1 :]
                feedback = jnp.hstack([roots[:, 1 + depth, None], step.feedback])
            logits = self.vocabulary.logits(final, tree.live[:, level.start :], target)
            return (depth + 1, feedback), logits

        _, proposal = grow(context, next_logits, (0, roots[:, 1:2]))
        # In a text of m tokens, module m has no slot for the root.
        tree = proposal.tree.cut_at(proposal.tree.depths >= lengths[:, None])
        return proposal._replace(tree=tree), state._replace(cache=tuple(kv_caches))

    def loss(self, lesson: Lesson, teacher: Teacher) -> tuple[Array, Guesses]:
        metadata = lesson.attention_metadata(0)
        finals = []
        feature = self.feature(lesson.final, lesson.taps, metadata.live)
        for ahead, module in enumerate(self.layers):
            embedded = teacher.embed(lesson.ahead(ahead).following)
            final, feature, _ = module.step(embedded, feature, metadata, ())
            finals.append(final)
        return chain_loss(finals, lesson, teacher, self.vocabulary)


def _shifted(rows: States, by: Int[Array, "batch"]) -> States:
    """Moves each sequence's rows `by` places towards the front."""
    return take(rows, by[:, None] + jnp.arange(rows.shape[1]))
