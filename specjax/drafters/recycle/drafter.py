"""N-gram lookup and Token Recycling (Luo et al. 2024, arXiv 2408.08696), with no training.

A hash table on the device maps contexts, mostly n-grams of several lengths, to the tokens that
followed them. It learns from prompts, and from the target's top predictions at every verified node,
accepted or not. It lasts as long as the engine, and each `cache_salt` has entries of its own. A
second table, the seed, never changes.

A node's candidates are a weighted vote of the contexts that are found. Longer n-grams weigh more,
and so do those from the same request. Since the likeliest node is added first, a long match becomes
a deep spine with recycled branches beside it, as in Goose (arXiv 2604.02047).
"""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Int, UInt32

from specjax.checkpoints.checkpoint import Checkpoint
from specjax.core.arrays import NO_TOKEN, any_true, take
from specjax.core.noise import Stream, gumbel_at, make_keys, mix
from specjax.core.ranking import pool_equals
from specjax.core.sequences import Sequences
from specjax.core.tree import Tree
from specjax.core.tree_shape import DynamicTree, GrownShape, Shape
from specjax.drafters.growth.best_first import grow_best_first
from specjax.drafters.protocol import DraftContext, Drafter, Observation, Proposal
from specjax.drafters.recycle.memory import FOLLOWERS, SLOTS, WINDOW, Memory, hash_contexts
from specjax.drafters.recycle.seed import SEEDED, seed_entries
from specjax.models.target import Capacity
from specjax.ops.api import Picks
from specjax.utils.errors import check_flag

# The vote of each kind of context, against 1 for "none of these". A kind is the places that count
# among the latest tokens, from 0 for the last. docs/performance.md says how the votes were fitted.
SHARED = {range(1): 0.2, range(2): 0.3, range(4): 2.2, range(12): 2.2}  # in any request of the salt
# These were seen in the same request. The last finds a copy again after one token was changed.
OWN = {range(1): 1.4, range(2): 2.3, range(3): 1.7, range(6): 5.3, range(1, 3): 0.3}
# The position is a context too: what follows a rejected node often follows the true token there.
SAME_POSITION = 0.12
WEIGHTS = (*SHARED.values(), *OWN.values(), SAME_POSITION)
# At an accepted node, the weight of the token that did follow. The predictions share the rest.
TRUTH = 0.4

Windows = Int[Array, "batch rows window"]  # the tokens that end at a node, latest first


class Recycle(Drafter):
    name = "recycle"
    fixed_cost = True
    reads_states = False
    lookahead = 0
    borrows_head = False

    def __init__(self, seed: np.ndarray | None = None) -> None:
        """`seed` is the entries of the table that never changes."""
        self.seed = nnx.data(None if seed is None else Memory(jax.device_put(seed)))

    @classmethod
    def for_checkpoint(cls, target: Checkpoint, seeded: object = True) -> "Recycle":
        check_flag("seeded", seeded)
        return cls(seed_entries(target.tokenizer) if seeded and target.tokenizer else None)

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
        # A greedy sequence never takes one of the unlikely tokens that are left out.
        is_greedy = sequences.sampling.temperature[:, None, None] == 0
        total = jnp.maximum(predicted.chances.sum(axis=-1, keepdims=True), 1e-9)
        shares = predicted.chances / jnp.where(is_greedy, total, 1)
        followers = Picks(
            jnp.concatenate([true_token, predicted.tokens], axis=-1),
            jnp.concatenate([true_weight, (1 - true_weight) * shares], axis=-1),
        )
        keys = _keys(windows, positions, sequences)
        return _record(memory, keys, followers, tree.live, sequences)

    def propose(self, memory: Memory, context: DraftContext) -> tuple[Proposal, Memory]:
        sequences = context.sequences

        def expand(parent: tuple[Array, Array], token: Array) -> tuple[tuple[Array, Array], Picks]:
            parent_window, parent_position = parent
            window = jnp.concatenate([token[:, None, None], parent_window[..., :-1]], axis=-1)
            position = parent_position + 1
            weights, followers = self._recall(memory, window, position, sequences)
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

    def _recall(
        self, memory: Memory, window: Windows, position: Array, sequences: Sequences
    ) -> tuple[Array, Picks]:
        """The weight of each of one node's contexts, or 0 if it is unknown, and its followers."""
        owners = _owners(sequences)
        found = memory.recall(_keys(window, position, sequences)[:, 0], owners)
        weights = WEIGHTS
        if self.seed is not None:
            in_seed = self.seed.recall(hash_contexts(window[:, 0], SEEDED), jnp.zeros_like(owners))
            found = jax.tree.map(lambda *parts: jnp.concatenate(parts, axis=1), found, in_seed)
            weights += tuple(SEEDED.values())
        sightings, followers = found
        return jnp.where(sightings > 0, jnp.array(weights), 0), followers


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
    shared = hash_contexts(windows, SHARED)
    position = positions[..., None].astype(jnp.uint32)
    own = jnp.concatenate([hash_contexts(windows, OWN), position], axis=-1)
    # The prompt's length tells a request from most of those that had its seat before.
    request = mix((sequences.seats + 4099 * sequences.prompt_lengths).astype(jnp.uint32))
    keys = jnp.concatenate([shared, own + request[:, None, None]], axis=-1)
    # Half of the salt moves the keys, so that two salts do not compete for a common context's slot.
    return keys + sequences.salts[:, 0, None, None]


def _owners(sequences: Sequences) -> UInt32[Array, "batch"]:
    return sequences.salts[:, 1]


def _record_text(memory: Memory, seen: Observation, sequences: Sequences) -> Memory:
    """Records the token that followed each observed one. No predictions come with a prompt."""
    rows = seen.tokens.shape[1]
    positions = seen.start[:, None] + jnp.arange(rows)
    following = sequences.read(seen.start + 1, rows)[..., None]
    keys = _keys(_windows(sequences, positions), positions, sequences)
    live = jnp.arange(rows) < seen.count[:, None]
    return _record(memory, keys, Picks(following, jnp.ones(following.shape)), live, sequences)


def _record(
    memory: Memory, keys: Array, followers: Picks, live: Array, sequences: Sequences
) -> Memory:
    """Takes the rows of the whole batch together, so that its sequences learn from each other."""
    owners = jnp.broadcast_to(_owners(sequences)[:, None], live.shape)
    by_row = keys, owners, followers, live
    flat = jax.tree.map(lambda array: jax.lax.collapse(array, 0, 2), by_row)
    return memory.record(*flat)


def _noise_factors(sequences: Sequences, position: Array, tokens: Array) -> Array:
    """Returns the factor by which the target's Gumbel noise at `position` favours each token."""
    keys = make_keys(sequences.sampling.seed, Stream.TARGET, position)[:, 0]
    is_sampled = sequences.sampling.temperature[:, None] > 0
    return jnp.where(is_sampled, jnp.exp(gumbel_at(keys, tokens)), 1)
