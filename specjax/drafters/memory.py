"""A hash table on the device: for each context, the tokens that tend to follow it."""

import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Int, UInt32

from specjax.core.ranking import best, pool_equals
from specjax.ops.api import Picks

Keys = UInt32[Array, "*lead kinds"]
# A context's chances are the mean of about this many of its latest sightings.
MAX_SIGHTINGS = 3


class Memory(struct.PyTreeNode):
    """Each kind of context has its own slots. A new context evicts the one in its slot.

    An entry is the context's key, its sightings, its followers and the bits of their chances. In
    separate arrays, XLA would copy some of them to order the reads before the writes.
    """

    entries: Int[Array, "kinds slots entry"]

    @classmethod
    def empty(cls, kinds: int, slots: int, followers: int) -> "Memory":
        """`slots` is a power of two. One more takes the writes of padding rows."""
        return cls(jnp.zeros((kinds, slots + 1, 2 + 2 * followers), jnp.int32))

    def _slots(self, keys: Keys) -> tuple[Array, Array]:
        kinds, slots, _ = self.entries.shape
        return jnp.arange(kinds), (keys & (slots - 2)).astype(jnp.int32)

    def recall(self, keys: Keys) -> tuple[Int[Array, "*lead kinds"], Picks]:
        """How often each context was seen, and its followers."""
        found = self.entries[self._slots(keys)]
        tokens, chances = jnp.split(found[..., 2:], 2, axis=-1)
        sightings = jnp.where(found[..., 0] == keys.view(jnp.int32), found[..., 1], 0)
        return sightings, Picks(tokens, chances.view(jnp.float32))

    def record(self, keys: Keys, followers: Picks, live: Bool[Array, "*lead"]) -> "Memory":
        """Of rows that share a context, only one counts."""
        sightings, old = self.recall(keys)
        sightings = jnp.minimum(sightings + 1, MAX_SIGHTINGS)[..., None]
        share, shape = 1 / sightings, (*keys.shape, followers.tokens.shape[-1])
        new_tokens = jnp.broadcast_to(followers.tokens[..., None, :], shape)
        tokens = jnp.concatenate([new_tokens, old.tokens], axis=-1)
        weights = [followers.chances[..., None, :] * share, old.chances * (1 - share)]
        chances = pool_equals(tokens, jnp.concatenate(weights, axis=-1))

        kept = best(chances, old.tokens.shape[-1])
        tokens, chances = (
            jnp.take_along_axis(each, kept, -1, mode="clip") for each in (tokens, chances)
        )
        entries = [keys[..., None].view(jnp.int32), sightings, tokens, chances.view(jnp.int32)]
        kinds, slots = self._slots(keys)
        slots = jnp.where(live[..., None], slots, self.entries.shape[1] - 1)
        return Memory(self.entries.at[kinds, slots].set(jnp.concatenate(entries, axis=-1)))
