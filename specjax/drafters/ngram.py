"""Prompt lookup (Saxena 2023): drafts what followed an earlier copy of the latest n-gram."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from specjax.core.arrays import NO_TOKEN, take
from specjax.core.sequences import Sequences
from specjax.core.tree import Tree
from specjax.core.tree_shape import DynamicTree, GrownShape, Shape, TreeShape
from specjax.drafters.growth.levels import grow_by_levels
from specjax.drafters.protocol import DraftContext, Drafter, Proposal
from specjax.ops.api import Picks
from specjax.utils.errors import OptionError, check_integer

MAX_LOOKUP = 64

# For each node and position in the text: how many tokens before the position match the node's last.
Matches = Int[Array, "batch _ context"]


class Level(NamedTuple):
    """The match lengths of one level of the tree."""

    matches: Matches
    start: int  # the index of the level's first node


@jax.jit
def _extend(matches: Matches, history: Array, tokens: Int[Array, "batch rows"]) -> Matches:
    """Updates the match lengths for one more token after each node."""
    longer = jnp.where(history[:, None] == tokens[..., None], matches + 1, 0)
    return jnp.pad(longer[..., :-1], ((0, 0), (0, 0), (1, 0)))


class NgramDrafter(Drafter):
    """Continues the longest match, or the latest of equals. Siblings continue other matches.

    Each drafted token extends the match, so a loop in the text is continued past its last copy.
    """

    name = "ngram"
    fixed_cost = True
    reads_states = False
    borrows_head = False

    def __init__(
        self, prompt_lookup_min: int | None = None, prompt_lookup_max: int | None = None
    ) -> None:
        low = 2 if prompt_lookup_min is None else prompt_lookup_min
        low = check_integer("prompt_lookup_min", low, 1, MAX_LOOKUP)
        high = max(low, 5) if prompt_lookup_max is None else prompt_lookup_max
        high = check_integer("prompt_lookup_max", high, 1, MAX_LOOKUP)
        if prompt_lookup_min is not None and low > high:
            raise OptionError(f"prompt_lookup_min={low} exceeds prompt_lookup_max={high}.")
        self.shortest = min(low, high)
        self.longest = high

    def default_shapes(self) -> tuple[Shape, ...]:
        return tuple(map(TreeShape.chain, (2, 5, 11)))

    def dynamic_shape(self, tree: DynamicTree) -> Shape:
        return GrownShape.of(tree, depth=12, width=2)

    def propose(self, state: None, context: DraftContext) -> tuple[Proposal, None]:
        sequences = context.sequences

        def expand(
            parent_level: Level, tree: Tree, level: range, fanout: int
        ) -> tuple[Level, Picks]:
            inherited = take(
                parent_level.matches, tree.parents[:, level.start :] - parent_level.start
            )
            matches = _extend(inherited, sequences.tokens, tree.tokens[:, level.start :])
            return Level(matches, level.start), self._continuations(matches, sequences, fanout)

        before_root = Level(self._matches_before_root(sequences), 0)
        _, proposal = grow_by_levels(context, expand, before_root)
        return proposal, state

    def _matches_before_root(self, sequences: Sequences) -> Matches:
        matches = jnp.zeros_like(sequences.tokens)[:, None]
        for back in range(self.longest - 1, 0, -1):
            place = sequences.root_positions[:, None] - back
            token = jnp.where(place < 0, NO_TOKEN, take(sequences.tokens, place))
            matches = _extend(matches, sequences.tokens, token)
        return matches

    def _continuations(self, matches: Matches, sequences: Sequences, fanout: int) -> Picks:
        """Returns the `fanout` distinct tokens that follow each node's best matches."""
        width = matches.shape[-1]
        places = jnp.arange(width)
        usable = (matches >= self.shortest) & (places < sequences.lengths[:, None, None])
        tokens = []
        probs = []
        for rank in range(fanout):
            # One number orders the matches by their length, and then by their position.
            best = jnp.max(jnp.where(usable, matches * width + places, 0), axis=-1)
            length = jax.lax.div(best, jnp.int32(width))
            place = best - width * length
            token = jnp.where(best > 0, take(sequences.tokens, place), NO_TOKEN)
            tokens.append(token)
            # A rough estimate is enough, since the engine calibrates confidences.
            probs.append(length / (length + 2) / 4 ** min(rank, 8))
            usable &= sequences.tokens[:, None] != token[..., None]
        return Picks(jnp.stack(tokens, axis=-1), jnp.stack(probs, axis=-1))
