"""The `Drafter` protocol: a few pure functions, which are traced into the decoding round.

Some public names differ from the field's. `taps` are auxiliary hidden states, or the ids of their
layers. `final` is the hidden state after the last norm. A `seat` is a request slot (vLLM's
`req_index`). `chances` are probabilities. The `root` is a sequence's last token, which the target
has not yet processed.
"""

import json
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from flax import nnx, struct
from jaxtyping import Array, Bool, Float, Int

from specjax.core.arrays import as_chances, take
from specjax.core.noise import Stream, make_keys
from specjax.core.sequences import Sequences
from specjax.core.tree import Tree
from specjax.core.tree_shape import DynamicTree, GrownShape, Shape, TreeShape
from specjax.drafters.lesson import Guesses, Lesson, Teacher
from specjax.models.target import Capacity, States, Target
from specjax.ops.api import Keys, Logits, Picks, Sampler
from specjax.utils.errors import OptionError

# How a drafter was understood, as `doctor` prints it.
Facts = dict[str, str]
# Alternative options: for each likely mistake in reading a checkpoint, the options that undo it.
Suspects = dict[str, dict[str, Any]]


class StaticShapeError(OptionError):
    """A drafter that fills only static shapes was asked for a dynamic tree."""


class Proposal(NamedTuple):
    """A draft tree for each sequence.

    If `probabilities` are given, each node's children were sampled from that node's row without
    replacement, in the order of the tree. Otherwise the drafts count as fixed choices, which is
    always safe.

    `confidences` estimate the probability that each node, and so its whole path, is accepted.
    """

    tree: Tree
    probabilities: Float[Array, "batch nodes vocab"] | None = None
    confidences: Float[Array, "batch nodes"] | None = None

    @property
    def chances(self) -> Float[Array, "batch nodes"]:
        """The probability that each node is accepted if its parent is. 0.5 without confidences."""
        if self.confidences is None:
            return jnp.full(self.tree.tokens.shape, 0.5)
        parent_confidences = take(self.confidences.at[:, 0].set(1), self.tree.parents)
        return as_chances(self.confidences / parent_confidences)


class Checked(NamedTuple):
    """The tree that the target verified in a round, with its logits at rejected nodes too."""

    tree: Tree
    logits: Logits
    path: Int[Array, "batch path"]  # the accepted nodes, padded with the root


class Observation(struct.PyTreeNode):
    """Tokens that the target has just processed and kept, with its hidden states at them.

    Each sequence has `count` of them, from position `start`. Later rows are padding and may hold
    anything, even NaN. At least one token that follows them is already in `context.sequences`.
    """

    tokens: Int[Array, "batch rows"]
    start: Int[Array, "batch"]
    count: Int[Array, "batch"]
    final: States
    taps: tuple[States, ...]
    checked: Checked | None  # only after a round that drafted
    # How many tokens just before `start` passed during a suspension, and will never be observed.
    skipped: Int[Array, "batch"] | int = 0
    # Whether this is a sequence's first observation. Tokens before `start` are a cached prefix.
    begins: Bool[Array, "batch"] | bool = False

    def all_skipped(self, earlier: Int[Array, "batch"]) -> Int[Array, "batch"]:
        """Adds `skipped` to the sequence's `earlier` total.

        A drafter with a KV cache subtracts the total from its positions, so that the cache has no
        gaps.
        """
        return jnp.where(self.begins, 0, earlier + self.skipped)


@dataclass(frozen=True)
class DraftContext:
    """What a drafter may read during one call of `observe` or `propose`."""

    sequences: Sequences
    shape: Shape
    target: Target
    target_cache: Any
    sampler: Sampler
    shares_noise: bool  # whether drafts may be sampled with the target's own Gumbel noise
    least_chance: float = 0.0  # the round would trim a node that is less likely
    unrolls_loops: bool = False  # whether a loop would make the device wait for the host

    def tree(self, drafts: Int[Array, "batch _"]) -> Tree:
        """Builds the shape's tree with `drafts` after the root, without trailing `NO_TOKEN`s."""
        if not isinstance(self.shape, TreeShape):
            raise StaticShapeError(
                "This drafter has no scores to grow a DynamicTree by, as context.tree fills static "
                "shapes only. Give a static tree or num_speculative_tokens, or draft with grow."
            )
        batch = len(self.sequences.lengths)
        size = self.shape.size
        if drafts.shape != (batch, size - 1):
            raise OptionError(
                f"The drafter must give tokens of shape {(batch, size - 1)}, which is (batch, "
                f"context.shape.size - 1), but gave {drafts.shape}."
            )
        tokens = jnp.concatenate([self.sequences.roots[:, None], drafts.astype(jnp.int32)], axis=1)
        parents = jnp.broadcast_to(jnp.array(self.shape.parents, jnp.int32), tokens.shape)
        return Tree.trimmed(tokens, parents, self.sequences.active)

    def top_predictions(self, checked: Checked, count: int) -> Picks:
        """Returns the target's top tokens after each live node, ignoring sampling params."""
        greedy = jnp.zeros(len(checked.logits))
        keys = jnp.zeros((*checked.tree.tokens.shape, 2), jnp.uint32)
        tokens, chances = self.sampler.pick(checked.logits, checked.tree.live, greedy, keys, count)
        return Picks(tokens, as_chances(chances))

    def keys(self, tree: Tree, first: int) -> Keys:
        """Returns the random keys with which to sample children for the nodes from `first` on.

        Where the acceptance rule allows it, they are the target's keys, so that the drafter and
        the target tend to sample the same token.
        """
        seeds = self.sequences.sampling.seed
        lengths = self.sequences.lengths[:, None]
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
    """Proposes draft tokens. Bad drafts cost speed, but never change the target's output.

    Attributes that hold arrays are weights, and never change. Whatever changes is in the state: a
    pytree of fixed shapes, in which an array may be indexed by seat, by page, or not at all.
    """

    # Whether a larger draft costs the drafter next to nothing more.
    fixed_cost = False
    # Whether `observe` uses the target's hidden states. If not, a suspension buffers none.
    reads_states = True
    # The paged state in the slot of position t depends only on the tokens up to t + `lookahead`.
    # Stating it turns prefix caching on, and `observe` then starts after the cached prefix.
    lookahead: int | None = None
    # The longest chain of tokens that the drafter can propose.
    max_depth: int | None = None
    # How many slots of its pages `propose` writes, from the root's on, if the tree may have fewer.
    scratch_slots = 0
    # Whether the drafter calls `context.target.logits`, which a cheaper LM head may then replace.
    borrows_head = True
    # Set when a checkpoint with an ambiguous config is loaded.
    measurements: tuple[Measurement, ...] = ()
    # Set by the built-in drafters that are read from a checkpoint.
    load_info = LoadInfo()

    @classmethod
    def for_target(cls, target: Target, **options: Any) -> Self:
        """Builds a drafter that was named by its class. `target` has sizes, but no weights."""
        return cls(**options)

    @property
    def name(self) -> str:
        return type(self).__name__

    def taps(self) -> tuple[int, ...]:
        """Returns the ids of the target's layers whose input hidden states `observe` needs."""
        return ()

    def default_shapes(self) -> tuple[Shape, ...]:
        """Returns the draft shapes that the engine chooses among. Each extends the one before."""
        lengths = sorted({min(length, self.max_depth or length) for length in (1, 3, 6)})
        return tuple(map(TreeShape.chain, lengths))

    def dynamic_shape(self, tree: DynamicTree) -> Shape | None:
        """Returns how to grow a dynamic tree, or None if the drafter cannot score candidates.

        The default suits a drafter that uses `grow`, and so runs once for each level. Depth
        follows the logarithm of the nodes: it is 2, 4 and 5 at 3, 7 and 15, and at most 8.
        """
        default_depth = tree.nodes.bit_length()
        if tree.nodes > 3:
            default_depth = min(default_depth + 1, 8)
        depth = min(tree.depth or default_depth, self.max_depth or tree.nodes)
        width = max(tree.nodes // 4, 2) if depth > 1 else tree.nodes
        return GrownShape.of(replace(tree, depth=depth), depth, width)

    @property
    def states_dynamic_trees(self) -> bool:
        """Whether it is known to grow them. Of any other drafter, only tracing would show that."""
        has_own_bounds = type(self).dynamic_shape is not Drafter.dynamic_shape
        return has_own_bounds or any(isinstance(each, GrownShape) for each in self.default_shapes())

    def init_state(self, capacity: Capacity) -> Any:
        return None

    def observe(self, state: Any, seen: Observation, context: DraftContext) -> Any:
        """Updates the state after each prefill chunk, each round and each suspension.

        A batch may hold the chunks of several prompts, each with its own seat. A chunk may start
        and end at any position, and may be a single token. Padding sequences have a `count` and a
        length of 0, and share the spare seat 0 and the spare page.

        `seen.begins` marks a new sequence. Its `start` is 0, or the end of its cached prefix if
        the drafter states a `lookahead`. The token before the root is never in that prefix.

        Prefix caching covers answers as well as prompts. A page is shared once its tokens, and
        `lookahead` more, have been observed without a gap. So a drafter with a `lookahead` must:

        - leave the same paged state however the tokens were split into chunks and rounds, which
          means overwriting whatever `propose` wrote in their slots;
        - never write a slot more than `lookahead` before `start`, nor one in the cached prefix.
        """
        return state

    def propose(self, state: Any, context: DraftContext) -> tuple[Proposal, Any]:
        """Returns a tree with the size of `context.shape` and no greater depth, and the state."""
        raise OptionError(f"{type(self).__name__} must define propose(state, context).")

    def loss(self, lesson: Lesson, teacher: Teacher) -> tuple[Float[Array, ""], Guesses]:
        """Returns the training loss, and the greedy chain that would be drafted after each row."""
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


def dynamic_shapes(drafter: Drafter, *nodes: int) -> tuple[Shape, ...]:
    """Returns the drafter's dynamic trees of these sizes, as `default_shapes` may."""
    shapes = (drafter.dynamic_shape(DynamicTree(count)) for count in nodes)
    return tuple(shape for shape in shapes if shape is not None)


class NoDrafter(Drafter):
    """Plain decoding: the tree has only its root."""

    name = "none"
    reads_states = False
    borrows_head = False

    def propose(self, state: None, context: DraftContext) -> tuple[Proposal, None]:
        nothing = jnp.zeros((len(context.sequences.lengths), 0), jnp.int32)
        return Proposal(context.tree(nothing)), state
