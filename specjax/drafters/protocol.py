"""What a drafter is: three pure functions, traced into the round."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from specjax.core.arrays import NO_TOKEN
from specjax.core.errors import OptionError
from specjax.core.noise import Stream, make_keys
from specjax.core.platform import Keys, Sampler
from specjax.core.sequences import Sequences
from specjax.core.shape import TreeShape
from specjax.core.tree import Tree
from specjax.models.target import Capacity, States, Target


class Proposal(NamedTuple):
    """With `probabilities`, each node's children were drawn from its row without replacement, in
    the order of the tree. Without, they count as fixed choices, which is always safe.
    """

    tree: Tree
    probabilities: Float[Array, "batch nodes vocab"] | None = None


@dataclass(frozen=True)
class Observation:
    """`count` tokens from position `start` that the target has just processed and kept.

    The tokens that follow them, at least one, are already in the context's sequences.
    """

    tokens: Int[Array, "batch rows"]
    start: Int[Array, "batch"]
    count: Int[Array, "batch"]
    final: States
    taps: tuple[States, ...]


@dataclass(frozen=True)
class DraftContext:
    """What the round lends a drafter for one call."""

    sequences: Sequences
    shape: TreeShape
    target: Target
    target_cache: Any
    sampler: Sampler
    shares_noise: bool

    def tree(self, drafts: Int[Array, "batch _"]) -> Tree:
        """The shape's tree with these tokens after its root. Trailing `NO_TOKEN`s are left out."""
        batch, size = len(self.sequences.lengths), self.shape.size
        if drafts.shape != (batch, size - 1):
            raise OptionError(
                f"The drafter must give tokens of shape {(batch, size - 1)}, which is (batch, "
                f"context.shape.size - 1), but gave {drafts.shape}."
            )
        tokens = jnp.concatenate([self.sequences.roots[:, None], drafts.astype(jnp.int32)], axis=1)
        present = tokens != NO_TOKEN
        count = jnp.max(jnp.where(present, jnp.arange(1, size + 1), 0), axis=1)
        parents = jnp.broadcast_to(jnp.array(self.shape.parents, jnp.int32), tokens.shape)
        return Tree(jnp.where(present, tokens, 0), parents, count * self.sequences.active)

    def keys(self, tree: Tree, first: int) -> Keys:
        """Noise with which to draw the children of the nodes from `first` on.

        Where the acceptance rule allows, it is the target's own, so that the two tend to agree.
        """
        seeds, lengths = self.sequences.sampling.seed, self.sequences.lengths[:, None]
        if self.shares_noise:
            return make_keys(seeds, Stream.TARGET, lengths + tree.depths[:, first:])
        return make_keys(seeds, Stream.DRAFT, lengths, jnp.arange(first, tree.size))


class Drafter(nnx.Module):
    """Proposes tokens. However bad they are, the output is the target's; only speed is at stake.

    Attributes that hold arrays are weights, and never change. All that changes is in the state:
    a pytree of fixed shapes, in which an array may be indexed by seat, by page, or not at all.
    """

    def taps(self) -> tuple[int, ...]:
        """The target's layers whose input `observe` wants."""
        return ()

    def default_shape(self) -> TreeShape:
        return TreeShape.chain(4)

    def init_state(self, capacity: Capacity) -> Any:
        return None

    def observe(self, state: Any, seen: Observation, context: DraftContext) -> Any:
        """Called after each chunk of a prompt and each round. A `start` of 0 is a new sequence."""
        return state

    def propose(self, state: Any, context: DraftContext) -> tuple[Proposal, Any]:
        """A tree of the size of `context.shape`, and no deeper."""
        raise OptionError(f"{type(self).__name__} must define propose(state, context).")


class NoDrafter(Drafter):
    """Plain decoding: the tree of one node."""

    def default_shape(self) -> TreeShape:
        return TreeShape.chain(0)

    def propose(self, state: None, context: DraftContext) -> tuple[Proposal, None]:
        nothing = jnp.zeros((len(context.sequences.lengths), 0), jnp.int32)
        return Proposal(context.tree(nothing)), state
