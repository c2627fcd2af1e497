"""Lookup and Token Recycling (Luo et al. 2024, arXiv 2408.08696) in one table, with no training.

For endings of several lengths, the table holds what followed them: the tokens of prompts, and the
target's top predictions at every node that it has checked, accepted or not. It lasts as long as
the engine. A node's candidates mix the endings that are found; longer ones, and those from the same
request, weigh more.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int, UInt32

from specjax.core.arrays import NO_TOKEN, any_true, take
from specjax.core.noise import Stream, gumbel_at, make_keys, mix
from specjax.core.ranking import best, pool_equals
from specjax.core.sequences import Sequences
from specjax.core.tree_shape import DynamicTree, GrownShape, Shape
from specjax.drafters.growth.best_first import grow_best_first
from specjax.drafters.protocol import DraftContext, Drafter, Observation, Proposal
from specjax.models.target import Capacity
from specjax.ops.api import Picks

SLOTS, FOLLOWERS = 2**16, 4
# The weights of endings by their length, against 1 for "none of these": those seen in any request,
# and those seen in this one. docs/performance.md says how they were fitted.
SHARED = {1: 0.25, 2: 0.35, 4: 0.7, 12: 3.0}
OWN = {1: 1.0, 2: 1.7, 3: 1.7, 6: 4.5}
# What follows a rejected node often follows the true token at the same position too.
SAME_POSITION = 0.33
WEIGHTS, WINDOW = (*SHARED.values(), *OWN.values(), SAME_POSITION), max(SHARED)
# At accepted nodes, the token that did follow counts this much against the predictions.
TRUTH = 0.4

Windows = Int[Array, "batch rows window"]  # the tokens that end at a node, latest first
ContextKeys = UInt32[Array, "*lead kinds"]
# A context's chances are the mean of about this many of its latest sightings.
MAX_SIGHTINGS = 3


class Memory(NamedTuple):
    """Each kind of context has its own slots. A new context evicts the one in its slot.

    An entry is the context's key, its sightings, its followers and the bits of their chances. In
    separate arrays, XLA would copy some of them to order the reads before the writes.
    """

    entries: Int[Array, "kinds slots entry"]

    @classmethod
    def empty(cls, kinds: int, slots: int, followers: int) -> "Memory":
        """`slots` is a power of two. One more takes the writes of padding rows."""
        return cls(jnp.zeros((kinds, slots + 1, 2 + 2 * followers), jnp.int32))

    def _slots(self, keys: ContextKeys) -> tuple[Array, Array]:
        kinds, slots, _ = self.entries.shape
        return jnp.arange(kinds), (keys & (slots - 2)).astype(jnp.int32)

    def recall(self, keys: ContextKeys) -> tuple[Int[Array, "*lead kinds"], Picks]:
        """How often each context was seen, and its followers."""
        found = self.entries[self._slots(keys)]
        tokens, chances = jnp.split(found[..., 2:], 2, axis=-1)
        sightings = jnp.where(found[..., 0] == keys.view(jnp.int32), found[..., 1], 0)
        return sightings, Picks(tokens, chances.view(jnp.float32))

    def record(self, keys: ContextKeys, followers: Picks, live: Bool[Array, "*lead"]) -> "Memory":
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


class Recycle(Drafter):
    name, fixed_cost, reads_states, lookahead = "recycle", True, False, 0
    borrows_head = False

    def default_shapes(self) -> tuple[Shape, ...]:
        return tuple(self.dynamic_shape(DynamicTree(nodes)) for nodes in (3, 7, 15))

    def dynamic_shape(self, tree: DynamicTree) -> Shape:
        return GrownShape.of(tree, depth=tree.nodes, width=1)

    def init_state(self, capacity: Capacity) -> Memory:
        return Memory.empty(len(WEIGHTS), SLOTS, FOLLOWERS)

    def observe(self, memory: Memory, seen: Observation, context: DraftContext) -> Memory:
        sequences, checked = context.sequences, seen.checked
        if checked is None:
            return _read_text(memory, seen, sequences)

        tree, depths = checked.tree, checked.tree.depths
        positions = seen.start[:, None] + depths
        wanted = depths[..., None] - jnp.arange(WINDOW)  # the depth of each token of each window
        holds = tree.ancestors[:, :, None] & (depths[:, None, None] == wanted[..., None])
        drafted = jnp.where(holds, tree.tokens[:, None, None], 0).sum(axis=-1)
        windows = jnp.where(wanted > 0, drafted, _windows(sequences, positions))

        top = context.top_predictions(checked, FOLLOWERS)
        truth = (
            TRUTH * any_true(checked.path[..., None] == jnp.arange(tree.size), axis=1)[..., None]
        )
        followers = Picks(
            jnp.concatenate(
                [take(sequences.tokens, positions + 1)[..., None], top.tokens], axis=-1
            ),
            jnp.concatenate([truth, (1 - truth) * top.chances], axis=-1),
        )
        return memory.record(_keys(windows, positions, sequences), followers, tree.live)

    def propose(self, memory: Memory, context: DraftContext) -> tuple[Proposal, Memory]:
        sequences = context.sequences

        def expand(above: tuple[Array, Array], token: Array) -> tuple[tuple[Array, Array], Picks]:
            window = jnp.concatenate([token[:, None, None], above[0][..., :-1]], axis=-1)
            position = above[1] + 1
            sightings, (tokens, chances) = memory.recall(_keys(window, position, sequences)[:, 0])
            trust = jnp.where(sightings > 0, jnp.array(WEIGHTS), 0)
            tokens = tokens.reshape(len(token), -1)
            votes = pool_equals(tokens, (trust[..., None] * chances).reshape(tokens.shape))
            others = 1 + trust.sum(axis=1, keepdims=True) - votes.sum(axis=1, keepdims=True)
            if context.shares_noise:
                votes *= _luck(sequences, position + 1, tokens)
            return (window, position), Picks(tokens, votes / (others + votes.sum(1, keepdims=True)))

        before = sequences.root_positions[:, None] - 1
        return grow_best_first(context, expand, (_windows(sequences, before), before)), memory


def _windows(sequences: Sequences, positions: Int[Array, "batch rows"]) -> Windows:
    places = positions[..., None] - jnp.arange(WINDOW)
    return jnp.where(places < 0, NO_TOKEN, take(sequences.tokens, places))


def _keys(
    windows: Windows, positions: Int[Array, "batch rows"], sequences: Sequences
) -> UInt32[Array, "batch rows kinds"]:
    hashed = mix(mix(windows.astype(jnp.uint32)) + jnp.arange(1, WINDOW + 1, dtype=jnp.uint32))
    within = np.arange(WINDOW) < np.array([*SHARED, *OWN])[:, None]
    endings = jnp.where(within, hashed[..., None, :], 0).sum(axis=-1)
    sequence = mix((sequences.seats + 4099 * sequences.prompt_lengths).astype(jnp.uint32))
    own = jnp.concatenate(
        [endings[..., len(SHARED) :], positions[..., None].astype(jnp.uint32)], -1
    )
    return jnp.concatenate([endings[..., : len(SHARED)], mix(own + sequence[:, None, None])], -1)


def _read_text(memory: Memory, seen: Observation, sequences: Sequences) -> Memory:
    start, count, rows = seen.start, seen.count, seen.tokens.shape[1]
    positions = start[:, None] + jnp.arange(rows)
    following = sequences.read(start + 1, rows)[..., None]
    keys = _keys(_windows(sequences, positions), positions, sequences)
    live = jnp.arange(rows) < count[:, None]
    return memory.record(keys, Picks(following, jnp.ones(following.shape)), live)


def _luck(sequences: Sequences, position: Array, tokens: Array) -> Array:
    """The factor by which the target's own noise will favour each token."""
    keys = make_keys(sequences.sampling.seed, Stream.TARGET, position)[:, 0]
    return jnp.where(
        sequences.sampling.temperature[:, None] > 0, jnp.exp(gumbel_at(keys, tokens)), 1
    )
