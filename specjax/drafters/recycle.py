"""N-gram lookup and Token Recycling (Luo et al. 2024, arXiv 2408.08696), with no training.

A hash table on the device maps contexts, mostly n-grams of several lengths, to the tokens that
followed them. It learns from prompts, and from the target's top predictions at every verified node,
accepted or not. It lasts as long as the engine.

A node's candidates are a weighted vote of the contexts that are found. Longer n-grams weigh more,
and so do those from the same request.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int, UInt32

from specjax.core.arrays import NO_TOKEN, any_true, take
from specjax.core.noise import Stream, gumbel_at, make_keys, mix
from specjax.core.ranking import best, pool_equals
from specjax.core.sequences import Sequences
from specjax.core.tree import Tree
from specjax.core.tree_shape import DynamicTree, GrownShape, Shape
from specjax.drafters.growth.best_first import grow_best_first
from specjax.drafters.protocol import DraftContext, Drafter, Observation, Proposal
from specjax.models.target import Capacity
from specjax.ops.api import Picks

SLOTS = 2**16  # for each kind of context
FOLLOWERS = 4  # the tokens that are kept for each context
# The vote of an n-gram by its length, against 1 for "none of these". docs/performance.md says how
# the weights were fitted.
SHARED = {1: 0.25, 2: 0.35, 4: 0.7, 12: 3.0}  # for n-grams seen in any request
OWN = {1: 1.0, 2: 1.7, 3: 1.7, 6: 4.5}  # for n-grams seen in the same request
# The position is a context too: what follows a rejected node often follows the true token there.
SAME_POSITION = 0.33
WEIGHTS = (*SHARED.values(), *OWN.values(), SAME_POSITION)  # of each kind of context
WINDOW = max(SHARED)
# At an accepted node, the weight of the token that did follow. The predictions share the rest.
TRUTH = 0.4

Windows = Int[Array, "batch rows window"]  # the tokens that end at a node, latest first
ContextKeys = UInt32[Array, "*lead kinds"]
# A context's probabilities are a moving average over about this many of its latest sightings.
MAX_SIGHTINGS = 3


class Memory(NamedTuple):
    """A hash table from a context to the tokens that tend to follow it.

    Each kind of context has its own slots, and a new context evicts the one in its slot.

    An entry packs the context's key, its number of sightings, its followers and the bits of their
    probabilities. If those were separate arrays, XLA would copy some of them to order the reads
    before the writes.
    """

    entries: Int[Array, "kinds slots entry"]

    @classmethod
    def empty(cls, kinds: int, slots: int, followers: int) -> "Memory":
        """`slots` must be a power of two. A spare slot is added for the writes of padding rows."""
        return cls(jnp.zeros((kinds, slots + 1, 2 + 2 * followers), jnp.int32))

    def _slots(self, keys: ContextKeys) -> tuple[Array, Array]:
        """Returns the index of each key's entry, as its kind and its slot."""
        kinds, slots_with_spare, _ = self.entries.shape
        slots = slots_with_spare - 1
        return jnp.arange(kinds), (keys & (slots - 1)).astype(jnp.int32)

    @jax.jit
    def recall(self, keys: ContextKeys) -> tuple[Int[Array, "*lead kinds"], Picks]:
        """Returns how often each context was seen, and its followers."""
        found = self.entries[self._slots(keys)]
        tokens, chances = jnp.split(found[..., 2:], 2, axis=-1)
        sightings = jnp.where(found[..., 0] == keys.view(jnp.int32), found[..., 1], 0)
        return sightings, Picks(tokens, chances.view(jnp.float32))

    @jax.jit
    def record(self, keys: ContextKeys, followers: Picks, live: Bool[Array, "*lead"]) -> "Memory":
        """Averages `followers` into the entries. Of rows that share a context, only one counts."""
        sightings, old = self.recall(keys)
        sightings = jnp.minimum(sightings + 1, MAX_SIGHTINGS)[..., None]
        new_share = 1 / sightings
        shape = (*keys.shape, followers.tokens.shape[-1])
        new_tokens = jnp.broadcast_to(followers.tokens[..., None, :], shape)
        tokens = jnp.concatenate([new_tokens, old.tokens], axis=-1)
        weights = [followers.chances[..., None, :] * new_share, old.chances * (1 - new_share)]
        probs = pool_equals(tokens, jnp.concatenate(weights, axis=-1))

        kept = best(probs, old.tokens.shape[-1])
        tokens = jnp.take_along_axis(tokens, kept, -1, mode="clip")
        probs = jnp.take_along_axis(probs, kept, -1, mode="clip")
        entries = [keys[..., None].view(jnp.int32), sightings, tokens, probs.view(jnp.int32)]
        kinds, slots = self._slots(keys)
        spare_slot = self.entries.shape[1] - 1
        slots = jnp.where(live[..., None], slots, spare_slot)
        return Memory(self.entries.at[kinds, slots].set(jnp.concatenate(entries, axis=-1)))


class Recycle(Drafter):
    name = "recycle"
    fixed_cost = True
    reads_states = False
    lookahead = 0
    borrows_head = False

    def default_shapes(self) -> tuple[Shape, ...]:
        return tuple(self.dynamic_shape(DynamicTree(nodes)) for nodes in (3, 7, 15))

    def dynamic_shape(self, tree: DynamicTree) -> Shape:
        return GrownShape.of(tree, depth=tree.nodes, width=1)

    def init_state(self, capacity: Capacity) -> Memory:
        return Memory.empty(len(WEIGHTS), SLOTS, FOLLOWERS)

    def observe(self, memory: Memory, seen: Observation, context: DraftContext) -> Memory:
        sequences = context.sequences
        checked = seen.checked
        if checked is None:
            return _record_text(memory, seen, sequences)

        tree = checked.tree
        positions = seen.start[:, None] + tree.depths
        windows = _tree_windows(tree, positions, sequences)

        predicted = context.top_predictions(checked, FOLLOWERS)
        is_accepted = any_true(checked.path[..., None] == jnp.arange(tree.size), axis=1)
        true_token = take(sequences.tokens, positions + 1)[..., None]
        true_weight = TRUTH * is_accepted[..., None]
        followers = Picks(
            jnp.concatenate([true_token, predicted.tokens], axis=-1),
            jnp.concatenate([true_weight, (1 - true_weight) * predicted.chances], axis=-1),
        )
        return memory.record(_keys(windows, positions, sequences), followers, tree.live)

    def propose(self, memory: Memory, context: DraftContext) -> tuple[Proposal, Memory]:
        sequences = context.sequences

        def expand(parent: tuple[Array, Array], token: Array) -> tuple[tuple[Array, Array], Picks]:
            parent_window, parent_position = parent
            window = jnp.concatenate([token[:, None, None], parent_window[..., :-1]], axis=-1)
            position = parent_position + 1
            sightings, followers = memory.recall(_keys(window, position, sequences)[:, 0])

            weights = jnp.where(sightings > 0, jnp.array(WEIGHTS), 0)
            tokens = followers.tokens.reshape(len(token), -1)
            votes = (weights[..., None] * followers.chances).reshape(tokens.shape)
            votes = pool_equals(tokens, votes)
            # The vote for all the tokens that are no candidates.
            others = 1 + weights.sum(axis=1, keepdims=True) - votes.sum(axis=1, keepdims=True)
            if context.shares_noise:
                votes *= _noise_factors(sequences, position + 1, tokens)
            probs = votes / (others + votes.sum(axis=1, keepdims=True))
            return (window, position), Picks(tokens, probs)

        position = sequences.root_positions[:, None] - 1
        before_root = _windows(sequences, position), position
        return grow_best_first(context, expand, before_root), memory


def _windows(sequences: Sequences, positions: Int[Array, "batch rows"]) -> Windows:
    places = positions[..., None] - jnp.arange(WINDOW)
    return jnp.where(places < 0, NO_TOKEN, take(sequences.tokens, places))


def _tree_windows(tree: Tree, positions: Int[Array, "batch rows"], sequences: Sequences) -> Windows:
    """A node's window has its drafted ancestors, and then the sequence from the root backwards."""
    depths = tree.depths
    window_depths = depths[..., None] - jnp.arange(WINDOW)
    # [b, node, i, other] is whether `other` is the token at place i of the node's window.
    is_source = tree.ancestors[:, :, None] & (depths[:, None, None] == window_depths[..., None])
    drafted = jnp.where(is_source, tree.tokens[:, None, None], 0).sum(axis=-1)
    return jnp.where(window_depths > 0, drafted, _windows(sequences, positions))


def _keys(
    windows: Windows, positions: Int[Array, "batch rows"], sequences: Sequences
) -> UInt32[Array, "batch rows kinds"]:
    """Hashes each kind of context, in the order of `WEIGHTS`."""
    hashed = mix(mix(windows.astype(jnp.uint32)) + jnp.arange(1, WINDOW + 1, dtype=jnp.uint32))
    in_ngram = np.arange(WINDOW) < np.array([*SHARED, *OWN])[:, None]
    ngrams = jnp.where(in_ngram, hashed[..., None, :], 0).sum(axis=-1)
    shared = ngrams[..., : len(SHARED)]
    own = jnp.concatenate(
        [ngrams[..., len(SHARED) :], positions[..., None].astype(jnp.uint32)], axis=-1
    )
    # The prompt's length tells a request from most of those that had its seat before.
    request = mix((sequences.seats + 4099 * sequences.prompt_lengths).astype(jnp.uint32))
    return jnp.concatenate([shared, mix(own + request[:, None, None])], axis=-1)


def _record_text(memory: Memory, seen: Observation, sequences: Sequences) -> Memory:
    """Records the token that followed each observed one. No predictions come with a prompt."""
    rows = seen.tokens.shape[1]
    positions = seen.start[:, None] + jnp.arange(rows)
    following = sequences.read(seen.start + 1, rows)[..., None]
    keys = _keys(_windows(sequences, positions), positions, sequences)
    live = jnp.arange(rows) < seen.count[:, None]
    return memory.record(keys, Picks(following, jnp.ones(following.shape)), live)


def _noise_factors(sequences: Sequences, position: Array, tokens: Array) -> Array:
    """Returns the factor by which the target's Gumbel noise at `position` favours each token."""
    keys = make_keys(sequences.sampling.seed, Stream.TARGET, position)[:, 0]
    is_sampled = sequences.sampling.temperature[:, None] > 0
    return jnp.where(is_sampled, jnp.exp(gumbel_at(keys, tokens)), 1)
