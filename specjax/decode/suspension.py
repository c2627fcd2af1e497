"""While the engine decodes without its drafter, keeps what the drafter will need to catch up."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from specjax.core.sequences import Sequences
from specjax.drafters.protocol import DraftContext, Drafter, NoDrafter, Observation
from specjax.models.target import Capacity, Target

# A drafter that resumes reads at most this many tokens: more would cost more than its drafts can
# earn. A power of two.
CATCH_UP_TOKENS = 32

# The target's final state and taps at each sequence's latest positions, as a ring.
BufferedStates = Float[Array, "seats latest kinds embed"] | None


class HiddenStateBuffer(NoDrafter):
    """Takes the place of a suspended drafter. It has the drafter's taps, but no weights."""

    def __init__(self, drafter: Drafter, target: Target) -> None:
        self.tapped_layers = tuple(drafter.taps())
        self.hidden_size = target.hidden_size
        self.reads_states = drafter.reads_states

    def taps(self) -> tuple[int, ...]:
        return self.tapped_layers

    def init_state(self, capacity: Capacity) -> BufferedStates:
        return self._zeros(capacity.seats) if self.reads_states else None

    def _zeros(self, sequences: int) -> Array:
        kinds = 1 + len(self.tapped_layers)
        return jnp.zeros((sequences, CATCH_UP_TOKENS, kinds, self.hidden_size))

    def observe(
        self, buffered: BufferedStates, seen: Observation, context: DraftContext
    ) -> BufferedStates:
        """Takes the one token of a plain round."""
        if buffered is None:
            return None
        states = jnp.concatenate([seen.final, *seen.taps], axis=1)
        return buffered.at[context.sequences.seats, _ring_index(seen.start)].set(states)

    def recall(
        self, buffered: BufferedStates, sequences: Sequences, missed: Int[Array, "batch"]
    ) -> Observation:
        """The latest of the `missed` tokens, as the drafter would have observed them."""
        count = jnp.minimum(missed, CATCH_UP_TOKENS)
        start = sequences.root_positions - count
        if buffered is None:
            states = self._zeros(len(start))
        else:
            positions = start[:, None] + jnp.arange(CATCH_UP_TOKENS)
            states = buffered[sequences.seats[:, None], _ring_index(positions)]
        final, *taps = jnp.unstack(states, axis=2)
        tokens = sequences.read(start, CATCH_UP_TOKENS)
        return Observation(
            tokens, start, count, final, tuple(taps), checked=None, skipped=missed - count
        )


def _ring_index(positions: Array) -> Array:
    return positions & (CATCH_UP_TOKENS - 1)
