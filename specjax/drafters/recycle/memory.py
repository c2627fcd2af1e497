"""A hash table on the device, from a context to the tokens that tend to follow it."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int, UInt32

from specjax.core.ranking import best, pool_equals
from specjax.ops.api import Picks

SLOTS = 2**16  # for each kind of context
FOLLOWERS = 4  # the tokens that are kept for each context
WINDOW = 12  # how many of the latest tokens a context can depend on
HEADER = 3  # an entry's words before its followers: the key, the owner and the sightings
# A context's probabilities are a moving average over about this many of its latest sightings.
MAX_SIGHTINGS = 3
# Rows of one pass that have the same context all count, within blocks of this many.
_BLOCK_ROWS = 128
# An odd multiplier for each place of a window.
_MULTIPLIERS = np.cumprod(np.full(WINDOW, 0x9E3779B1, np.uint32), dtype=np.uint32)

ContextKeys = UInt32[Array, "*lead kinds"]


def hash_contexts(windows: Any, kinds: Iterable[range]) -> Any:
    """The key of each kind of context, as a NumPy or a JAX array, whichever `windows` is.

    A window is the tokens that end at some position, latest first. A kind is the places of the
    window that count.
    """
    counts = np.array([np.isin(np.arange(WINDOW), places) for places in kinds])
    terms = windows.astype(np.uint32)[..., None, :] * (_MULTIPLIERS * counts)
    return terms.sum(axis=-1, dtype=np.uint32)


class Memory(NamedTuple):
    """Each kind of context has its own slots, and a new context evicts the one in its slot.

    An entry packs the context's key, its owner, its number of sightings, its followers and the
    bits of their probabilities. If those were separate arrays, XLA would copy some of them to order
    the reads before the writes.

    Two contexts may have one key by chance. So an entry is found only by the owner that wrote it.
    """

    entries: Int[Array, "kinds slots entry"]

    @classmethod
    def empty(cls, kinds: int, slots: int, followers: int) -> "Memory":
        """`slots` must be a power of two. A spare slot is added for the writes of padding rows."""
        return cls(jnp.zeros((kinds, slots + 1, HEADER + 2 * followers), jnp.int32))

    def _slots(self, keys: ContextKeys) -> tuple[Array, Array]:
        """Returns the index of each key's entry, as its kind and its slot."""
        kinds, slots_with_spare, _ = self.entries.shape
        slots = slots_with_spare - 1
        return jnp.arange(kinds), (keys & (slots - 1)).astype(jnp.int32)

    @jax.jit
    def recall(
        self, keys: ContextKeys, owners: UInt32[Array, "*lead"]
    ) -> tuple[Int[Array, "*lead kinds"], Picks]:
        """Returns how often each context was seen, and its followers."""
        found = self.entries[self._slots(keys)]
        has_key = found[..., 0] == keys.view(jnp.int32)
        is_own = found[..., 1] == owners[..., None].view(jnp.int32)
        # Another's entry reads as an empty one, so that none of its tokens can become a candidate.
        found = jnp.where((has_key & is_own)[..., None], found, 0)
        tokens, chances = jnp.split(found[..., HEADER:], 2, axis=-1)
        return found[..., 2], Picks(tokens, chances.view(jnp.float32))

    @jax.jit
    def record(
        self,
        keys: UInt32[Array, "rows kinds"],
        owners: UInt32[Array, "rows"],
        followers: Picks,
        live: Bool[Array, "rows"],
    ) -> "Memory":
        """Averages each row's `followers` into the entries of its contexts."""
        rows = _latest_rows(keys, live)
        is_found = rows >= 0
        rows = jnp.maximum(rows, 0)
        new_tokens = followers.tokens[rows].reshape(*keys.shape, -1)
        new_weights = jnp.where(is_found[..., None], followers.chances[rows], 0)

        old_sightings, old = self.recall(keys, owners)
        old_sightings = jnp.minimum(old_sightings, MAX_SIGHTINGS - 1)[..., None]
        sightings = old_sightings + is_found.sum(axis=-1, keepdims=True)
        tokens = jnp.concatenate([new_tokens, old.tokens], axis=-1)
        weights = [new_weights.reshape(new_tokens.shape), old.chances * old_sightings]
        probs = pool_equals(tokens, jnp.concatenate(weights, axis=-1)) / sightings

        kept = best(probs, old.tokens.shape[-1])
        tokens = jnp.take_along_axis(tokens, kept, -1, mode="clip")
        probs = jnp.take_along_axis(probs, kept, -1, mode="clip")
        names = jnp.stack([keys, jnp.broadcast_to(owners[:, None], keys.shape)], axis=-1)
        entries = [names.view(jnp.int32), sightings, tokens, probs.view(jnp.int32)]
        kinds, slots = self._slots(keys)
        spare_slot = self.entries.shape[1] - 1
        slots = jnp.where(live[..., None], slots, spare_slot)
        return Memory(self.entries.at[kinds, slots].set(jnp.concatenate(entries, axis=-1)))


def _latest_rows(
    keys: UInt32[Array, "rows kinds"], live: Bool[Array, "rows"]
) -> Int[Array, "rows kinds sightings"]:
    """For each context: its own row, then the latest live rows before it that have it too, or -1.

    So the last row with a context, whose entry is the one that stays, speaks for the others.
    """
    rows, kinds = keys.shape
    size = min(rows, _BLOCK_ROWS)
    padding = -rows % size
    own = np.arange(rows + padding, dtype=np.int32).reshape(-1, size, 1)
    keys = jnp.pad(keys, ((0, padding), (0, 0))).reshape(-1, size, kinds)
    live = jnp.pad(live, (0, padding)).reshape(own.shape)

    # The axes are the block, the other row, the row itself and the kind.
    is_same = (keys[:, :, None] == keys[:, None]) & live[:, :, None]
    others = jnp.where(is_same, own[:, :, None], -1)
    found = [jnp.broadcast_to(own, keys.shape)]
    for _ in range(MAX_SIGHTINGS - 1):
        found.append(jnp.where(others < found[-1][:, None], others, -1).max(axis=1))
    return jnp.stack(found, axis=-1).reshape(-1, kinds, MAX_SIGHTINGS)[:rows]
