"""DFlash's head, which chooses each draft independently. The other heads extend it."""

from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from specjax.core.noise import Stream, make_keys
from specjax.core.sequences import Sequences
from specjax.core.tree import Tree
from specjax.core.tree_shape import TreeShape
from specjax.drafters.block.layout import BlockLayout
from specjax.drafters.block.loss import AnchorBatch
from specjax.drafters.common.loader import DraftLoader
from specjax.drafters.common.vocabulary import Vocabulary
from specjax.drafters.growth.drawn import grow
from specjax.drafters.growth.lattice import grow_through
from specjax.drafters.lesson import Teacher
from specjax.drafters.protocol import DraftContext, Proposal
from specjax.models.layers.build_context import BuildContext
from specjax.models.target import States, Target
from specjax.ops.api import Keys, Live, Logits

LossAndDrafts = tuple[Float[Array, ""], Int[Array, "blocks drafts"]]  # the drafts are greedy


class BlockOutput(NamedTuple):
    """The backbone's output for a block, with one row for each draft position."""

    states: States
    logits: Logits
    live: Live
    anchors: Int[Array, "batch"]
    before: Float[Array, "batch embed"]  # the fused taps at the position before the anchor
    has_before: Bool[Array, "batch"]
    vocabulary: Vocabulary
    target: Target | Teacher

    def as_chain(self) -> Tree:
        """Returns a placeholder chain with a node for each row, since `Sampler.score` needs a tree.

        The drafts are not chosen yet, so every node holds the anchor.
        """
        parents = jnp.maximum(jnp.arange(self.live.shape[1]) - 1, 0)
        tokens, parents = jnp.broadcast_arrays(self.anchors[:, None], parents)
        return Tree(tokens, parents, self.live.sum(axis=1, dtype=jnp.int32))

    def target_keys(self, context: DraftContext) -> Keys:
        """Returns the random keys with which the target will sample each position's token."""
        sequences = context.sequences
        positions = sequences.lengths[:, None] + jnp.arange(self.live.shape[1])
        return make_keys(sequences.sampling.seed, Stream.TARGET, positions)


def needs_probabilities(context: DraftContext) -> bool:
    """Whether the acceptance rule uses draft probabilities. If not, drafts are fixed choices."""
    return isinstance(context.shape, TreeShape) and not context.shares_noise


def at_temperature_0(sequences: Sequences) -> Sequences:
    temperature = jnp.zeros_like(sequences.sampling.temperature)
    return sequences.replace(sampling=sequences.sampling.replace(temperature=temperature))


class DFlashHead(nnx.Module):
    """Turns a block's output into a tree. A head's keyword-only arguments are its options."""

    name = "dflash"
    defaults: ClassVar[Mapping[str, Any]] = {}  # for the keys that a config leaves out
    parallel = True  # whether all matrix products run before any token is chosen
    reads_whole_block = False  # whether the head needs every position, even for a shallow tree
    fill_in_only = False  # whether the anchor's own row cannot give a draft

    def __init__(self, build: BuildContext, loader: DraftLoader, layout: BlockLayout) -> None:
        pass

    @classmethod
    def adjust(cls, layout: BlockLayout, loader: DraftLoader) -> BlockLayout:
        """Returns `layout` with any changes that this head needs, or refuses it."""
        return layout

    def describe(self) -> str:
        """Says how tokens are chosen, for `doctor`."""
        return "each row's own"

    def propose(self, block: BlockOutput, context: DraftContext) -> Proposal:
        def next_logits(depth: int, tree: Tree, level: range) -> tuple[int, Logits]:
            return depth + 1, block.logits[:, depth, None].repeat(len(level), axis=1)

        if needs_probabilities(context):
            _, proposal = grow(context, next_logits, 0)
            return proposal
        sampler = context.sampler
        scores = sampler.score(block.logits, block.as_chain(), context.sequences)
        temperature = context.sequences.sampling.temperature
        keys = block.target_keys(context)
        tokens, probs = sampler.pick(scores, block.live, temperature, keys, context.shape.width)
        return grow_through(context, tokens, probs[:, :, None])

    def loss(self, block: BlockOutput, batch: AnchorBatch) -> LossAndDrafts:
        loss, _ = batch.fit(block.logits)
        return loss, batch.tokens[block.logits.argmax(axis=-1)]
