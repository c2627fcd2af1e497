"""Stands in for a suspended drafter, and keeps what that will need to catch up."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from specjax.core.sequences import Sequences
from specjax.drafters.protocol import DraftContext, Drafter, NoDrafter, Observation
from specjax.models.target import Capacity, Target

# Reading more than this would cost more than the drafts can earn. A power of two.
CATCH_UP_TOKENS = 32

# The target's final state and taps at each sequence's latest positions, as a ring.
Backlog = Float[Array, "seats latest kinds embed"] | None


class HiddenStateBuffer(NoDrafter):
    def __init__(self, drafter: Drafter, target: Target) -> None:
        self.wanted, self.width = tuple(drafter.taps()), target.hidden_size
        self.reads_states = drafter.reads_states

    def taps(self) -> tuple[int, ...]:
        return self.wanted

    def init_state(self, capacity: Capacity) -> Backlog:
        return self._blank(capacity.seats) if self.reads_states else None

    def _blank(self, sequences: int) -> Array:
        return jnp.zeros((sequences, CATCH_UP_TOKENS, 1 + len(self.wanted), self.width))

    def observe(self, backlog: Backlog, seen: Observation, context: DraftContext) -> Backlog:
        if backlog is None:
            return None
        states = jnp.concatenate([seen.final, *seen.taps], axis=1)
        return backlog.at[context.sequences.seats, seen.start & (CATCH_UP_TOKENS - 1)].set(states)

    def recall(
        self, backlog: Backlog, sequences: Sequences, missed: Int[Array, "batch"]
    ) -> Observation:
        count = jnp.minimum(missed, CATCH_UP_TOKENS)
        start = sequences.root_positions - count
        places = (start[:, None] + jnp.arange(CATCH_UP_TOKENS)) & (CATCH_UP_TOKENS - 1)
        states = (
            self._blank(len(start))
            if backlog is None
            else backlog[sequences.seats[:, None], places]
        )
        final, *taps = jnp.unstack(states, axis=2)
        tokens = sequences.read(start, CATCH_UP_TOKENS)
        return Observation(tokens, start, count, final, tuple(taps), None, missed - count)
