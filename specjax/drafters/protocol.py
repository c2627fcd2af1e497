"""What a drafter is: a few pure functions, traced into the round."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from flax import nnx, struct
from jaxtyping import Array, Bool, Float, Int

from specjax.core.arrays import as_chances, take
from specjax.core.noise import Stream, make_keys
from specjax.core.sequences import Sequences
from specjax.core.tree import Tree
from specjax.core.tree_shape import DynamicTree, Shape, TreeShape
from specjax.drafters.lesson import Guesses, Lesson, Teacher
from specjax.models.target import Capacity, States, Target
from specjax.ops.api import Keys, Logits, Picks, Sampler
from specjax.utils.errors import OptionError

# How a drafter was understood, as `doctor` prints it.
Facts = dict[str, str]
# Alternative options: for each likely mistake in reading a checkpoint, the options that undo it.
Suspects = dict[str, dict[str, Any]]
import json


class Proposal(NamedTuple):
    """With `probabilities`, each node's children were drawn from its row without replacement, in
    the order of the tree. Without, they count as fixed choices, which is always safe.

    `confidences` estimate the chance that each node, and so its whole path, is accepted.
    """

    tree: Tree
    probabilities: Float[Array, "batch nodes vocab"] | None = None
    confidences: Float[Array, "batch nodes"] | None = None

    @property
    def chances(self) -> Float[Array, "batch nodes"]:
        """That a node is accepted if its parent is; a half where the drafter does not say."""
        if self.confidences is None:
            return jnp.full(self.tree.tokens.shape, 0.5)
        chances = self.confidences / take(self.confidences.at[:, 0].set(1), self.tree.parents)
        return as_chances(chances)


class Checked(NamedTuple):
    """All that the target computed in a round, at rejected nodes too."""

    tree: Tree
    logits: Logits
    path: Int[Array, "batch path"]  # the accepted nodes, padded with the root


class Observation(struct.PyTreeNode):
    """`count` tokens from position `start` that the target has just processed and kept.

    The tokens that follow them, at least one, are already in the context's sequences. Later rows
    are padding, and may hold anything.
    """

    tokens: Int[Array, "batch rows"]
    start: Int[Array, "batch"]
    count: Int[Array, "batch"]
    final: States
    taps: tuple[States, ...]
    checked: Checked | None  # only after a round that drafted
    # Tokens just before `start` that passed while the drafter was suspended, and are never shown.
    skipped: Int[Array, "batch"] | int = 0
    # Whether these are the first rows shown of a sequence. Any before them are a shared prefix.
    begins: Bool[Array, "batch"] | bool = False

    def all_skipped(self, earlier: Int[Array, "batch"]) -> Int[Array, "batch"]:
        """The running total, by which a drafter with a cache closes its gaps."""
        return jnp.where(self.begins, 0, earlier + self.skipped)


@dataclass(frozen=True)
class DraftContext:
    """What the round lends a drafter for one call."""

    sequences: Sequences
    shape: Shape
    target: Target
    target_cache: Any
    sampler: Sampler
    shares_noise: bool
    least_chance: float = 0.0  # the round would trim a node that is less likely

    def tree(self, drafts: Int[Array, "batch _"]) -> Tree:
        """The shape's tree with these tokens after its root. Trailing `NO_TOKEN`s are left out."""
        if not isinstance(self.shape, TreeShape):
            raise OptionError("context.tree fills static shapes only. Build a Tree for this one.")
        batch, size = len(self.sequences.lengths), self.shape.size
        if drafts.shape != (batch, size - 1):
            raise OptionError(
                f"The drafter must give tokens of shape {(batch, size - 1)}, which is (batch, "
                f"context.shape.size - 1), but gave {drafts.shape}."
            )
        tokens = jnp.concatenate([self.sequences.roots[:, None], drafts.astype(jnp.int32)], axis=1)
        parents = jnp.broadcast_to(jnp.array(self.shape.parents, jnp.int32), tokens.shape)
        return Tree.trimmed(tokens, parents, self.sequences.active)

    def top_predictions(self, checked: Checked, count: int) -> Picks:
        """The target's likeliest tokens after each live node, before any sampling option."""
        greedy = jnp.zeros(len(checked.logits))
        keys = jnp.zeros((*checked.tree.tokens.shape, 2), jnp.uint32)
        tokens, chances = self.sampler.pick(checked.logits, checked.tree.live, greedy, keys, count)
        return Picks(tokens, as_chances(chances))

    def keys(self, tree: Tree, first: int) -> Keys:
        """Noise with which to draw the children of the nodes from `first` on.

        Where the acceptance rule allows, it is the target's own, so that the two tend to agree.
        """
        seeds, lengths = self.sequences.sampling.seed, self.sequences.lengths[:, None]
        if self.shares_noise:
            return make_keys(seeds, Stream.TARGET, lengths + tree.depths[:, first:])
        return make_keys(seeds, Stream.DRAFT, lengths, jnp.arange(first, tree.size))


class Measurement(NamedTuple):
    """An option that a drafter's config left open, and the value that scoring chose for it."""

    option: str
    value: Any
    summary: str


@dataclass(frozen=True)
class LoadInfo:
    """How a drafter's checkpoint was read.

    Both fields are JSON, because a module's static attributes must be hashable.
    """

    facts_json: str = "{}"
    suspects_json: str = "{}"

    @classmethod
    def of(cls, facts: Facts, suspects: Suspects) -> "LoadInfo":
        return cls(json.dumps(facts), json.dumps(suspects))


class Drafter(nnx.Module):
    """Proposes tokens. However bad they are, the output is the target's; only speed is at stake.

    Attributes that hold arrays are weights, and never change. All that changes is in the state:
    a pytree of fixed shapes, in which an array may be indexed by seat, by page, or not at all.
    """

    # Whether a larger draft costs the drafter next to nothing more.
    fixed_cost = False
    # Whether `observe` uses the target's states. If not, none are kept for it during a suspension.
    reads_states = True
    # How many tokens after a slot its paged state depends on. Stating it lets prompts share the
    # pages of a prefix, which `observe` is then not shown again.
    lookahead: int | None = None
    # The most tokens in a row that it can draft.
    max_depth: int | None = None
    # How many slots from the root's on it writes in its own pages, if that may exceed the tree.
    scratch_slots = 0
    # Whether it scores tokens with `context.target.logits`, which a cheaper copy may then serve.
    borrows_head = True
    # Set when a checkpoint with an ambiguous config is loaded.
    measurements: tuple[Measurement, ...] = ()
    # Set by the built-in drafters that are read from a checkpoint.
    load_info = LoadInfo()

    @classmethod
    def for_target(cls, target: Target, **options: Any) -> Self:
        """Makes one from its class's name. `target` has sizes, but no weights."""
        return cls(**options)

    @property
    def name(self) -> str:
        return type(self).__name__

    def taps(self) -> tuple[int, ...]:
        """The target's layers whose input `observe` wants."""
        return ()

    def default_shapes(self) -> tuple[Shape, ...]:
        """What the engine chooses among, each an extension of the one before."""
        lengths = sorted({min(length, self.max_depth or length) for length in (1, 3, 6)})
        return tuple(map(TreeShape.chain, lengths))

    def dynamic_shape(self, tree: DynamicTree) -> Shape | None:
        """None if the drafter has no scores to grow a tree by."""
        return None

    def init_state(self, capacity: Capacity) -> Any:
        return None

    def observe(self, state: Any, seen: Observation, context: DraftContext) -> Any:
        """Called after each chunk of a prompt, each round and each suspension.

        `seen.begins` marks a new sequence, which without a `lookahead` has a `start` of 0.
        """
        return state

    def propose(self, state: Any, context: DraftContext) -> tuple[Proposal, Any]:
        """A tree of the size of `context.shape`, and no deeper."""
        raise OptionError(f"{type(self).__name__} must define propose(state, context).")

    def loss(self, lesson: Lesson, teacher: Teacher) -> tuple[Float[Array, ""], Guesses]:
        """What training minimises, and the chain that it would draft after each row."""
        raise OptionError(f"{type(self).__name__} must define loss(lesson, teacher) to be trained.")

    def describe(self) -> Facts:
        """Returns how the drafter was understood, for `doctor` to print."""
        measured = {f"measured {each.option}": each.summary for each in self.measurements}
        return {"kind": self.name} | measured | json.loads(self.load_info.facts_json)

    def suspects(self) -> Suspects:
        """Returns alternative options for `doctor` to try.

        Each key names a usual mistake in reading the checkpoint, and its options undo the mistake.
        """
        return json.loads(self.load_info.suspects_json)


class NoDrafter(Drafter):
    """Plain decoding: the tree of one node."""

    name, reads_states = "none", False

    def propose(self, state: None, context: DraftContext) -> tuple[Proposal, None]:
        nothing = jnp.zeros((len(context.sequences.lengths), 0), jnp.int32)
        return Proposal(context.tree(nothing)), state
