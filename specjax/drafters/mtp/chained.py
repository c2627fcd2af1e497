"""A module for each depth, each with its own cache.

Module m (from 1) reads the token at t with what module m - 1 made of the token at t - 1, and keeps
that in slot t - m. Only committed tokens are kept, so a rejection leaves nothing to repair: a
round's tokens pass through each module once, and each module's last output waits for the next.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from specjax.core.arrays import take
from specjax.core.tree import Tree
from specjax.drafters.common.features import chain_loss, keep_latest
from specjax.drafters.growth.drawn import grow
from specjax.drafters.lesson import Guesses, Lesson, Teacher
from specjax.drafters.mtp.single import Mtp
from specjax.drafters.protocol import DraftContext, Observation, Proposal
from specjax.models.target import Capacity, States
from specjax.ops.api import Logits


class ChainedState(NamedTuple):
    cache: Any
    roots: Float[Array, "seats outputs embed"]  # the first final state, then each module's feedback
    skipped: Int[Array, "seats"]
    first: Int[Array, "seats"]  # the first slot that is the sequence's to write


class ChainedMtp(Mtp):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.lookahead = self.max_depth = len(self.layers)

    def init_state(self, capacity: Capacity) -> Any:
        cache, _, zeros = super().init_state(capacity)
        roots = jnp.zeros((capacity.seats, 1 + len(self.layers), self.width))
        return ChainedState(cache, roots, zeros, zeros)

    def observe(self, state: Any, seen: Observation, context: DraftContext) -> Any:
        sequences, seats, rows = context.sequences, context.sequences.seats, seen.tokens.shape[1]
        skipped = seen.all_skipped(state.skipped[seats])
        first = jnp.where(seen.begins, seen.start, state.first[seats])
        embedded = self.vocabulary.embed(sequences.read(seen.start + 1, rows), context.target)
        feature = self.feature(seen.final, seen.taps, jnp.arange(rows) < seen.count[:, None])

        kv_caches: list[Any] = []
        outputs: list[States] = []
        for behind, (module, kv_cache) in enumerate(zip(self.layers, state.cache, strict=True)):
            # Rows before the first slot lie before the text, or in a prefix that is shared.
            start = seen.start - skipped - behind
            early = jnp.clip(first - start, 0, seen.count)
            metadata = sequences.attention_metadata(
                jnp.maximum(start, first), seen.count - early, rows
            )
            new = module.step(
                _shifted(embedded, early), _shifted(feature, early), metadata, kv_cache
            )
            feedback = _shifted(new.feedback, -early)
            kv_caches.append(new.cache)
            outputs += [feedback] if behind else [new.final, feedback]
            feature = jnp.hstack([state.roots[seats, 1 + behind, None], feedback[:, :-1]])

        roots = keep_latest(state.roots, jnp.stack(outputs, axis=2), seen, context)
        return ChainedState(
            tuple(kv_caches),
            roots,
            state.skipped.at[seats].set(skipped),
            state.first.at[seats].set(first),
        )

    def propose(self, state: Any, context: DraftContext) -> tuple[Proposal, Any]:
        sequences, target = context.sequences, context.target
        roots, kv_caches = state.roots[sequences.seats], list(state.cache)
        skipped = state.skipped[sequences.seats]
        lengths = sequences.lengths - skipped

        def next_logits(carry: tuple[int, States], tree: Tree, level: range) -> tuple[Any, Logits]:
            """Each module reads all the drafts so far, and its last level is scored."""
            behind, feedback = carry
            final = roots[:, :1]
            if behind:
                metadata = tree.attention_metadata(sequences, first=1, behind=skipped + 1 + behind)
                embedded = self.vocabulary.embed(tree.tokens[:, 1:], target)
                feature = take(feedback, tree.parents[:, 1:])
                final, new, kv_caches[behind] = self.layers[behind].step(
                    embedded, feature, metadata, kv_caches[behind]
                )
                final = final[:, level.start - 1 :]
                feedback = jnp.hstack([roots[:, 1 + behind, None], new])
            logits = self.vocabulary.logits(final, tree.live[:, level.start :], target)
            return (behind + 1, feedback), logits

        _, proposal = grow(context, next_logits, (0, roots[:, 1:2]))
        # In a text of m tokens, module m has no slot for the root.
        tree = proposal.tree.cut_at(proposal.tree.depths >= lengths[:, None])
        return proposal._replace(tree=tree), state._replace(cache=tuple(kv_caches))

    def loss(self, lesson: Lesson, teacher: Teacher) -> tuple[Array, Guesses]:
        metadata, finals = lesson.attention_metadata(0), []
        feature = self.feature(lesson.final, lesson.taps, metadata.live)
        for ahead, module in enumerate(self.layers):
            embedded = teacher.embed(lesson.ahead(ahead).following)
            final, feature, _ = module.step(embedded, feature, metadata, ())
            finals.append(final)
        return chain_loss(finals, lesson, teacher, self.vocabulary)


def _shifted(rows: States, by: Int[Array, "batch"]) -> States:
    return take(rows, by[:, None] + jnp.arange(rows.shape[1]))
