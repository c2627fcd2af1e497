"""DFlash, in which each draft is chosen alone. The other heads build on it."""

from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from specjax.core.noise import Stream, make_keys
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

LossAndDrafts = tuple[
    Float[Array, ""], Int[Array, "blocks drafts"]
]  # a loss, and the greedy drafts


class BlockOutput(NamedTuple):
    """What the backbone made of a block, with a row for each draft."""

    states: States
    logits: Logits
    live: Live
    anchors: Int[Array, "batch"]
    before: Float[Array, "batch embed"]  # the fused taps at the position before the anchor
    has_before: Bool[Array, "batch"]
    vocabulary: Vocabulary
    target: Target | Teacher

    def as_chain(self) -> Tree:
        """Stands for the nodes whose children the rows score, before those are chosen."""
        parents = jnp.maximum(jnp.arange(self.live.shape[1]) - 1, 0)
        tokens, parents = jnp.broadcast_arrays(self.anchors[:, None], parents)
        return Tree(tokens, parents, self.live.sum(axis=1, dtype=jnp.int32))

    def target_keys(self, context: DraftContext) -> Keys:
        """The noise with which the target will draw each position's token."""
        sequences = context.sequences
        positions = sequences.lengths[:, None] + jnp.arange(self.live.shape[1])
        return make_keys(sequences.sampling.seed, Stream.TARGET, positions)


def needs_probabilities(context: DraftContext) -> bool:
    """Whether the rule will ask what each token was drawn from. Otherwise it is a fixed choice."""
    return isinstance(context.shape, TreeShape) and not context.shares_noise


class DFlashHead(nnx.Module):
    """Turns a block into a tree. The keyword-only arguments of a head are its options."""

    name = "dflash"
    defaults: ClassVar[Mapping[str, Any]] = {}  # for what a config leaves out
    usual: ClassVar[Mapping[str, Any]] = {}  # the config of a new one
    parallel = True  # whether all its products are made before a token is chosen
    reads_whole_block = False
    fill_in_only = False

    def __init__(self, build: BuildContext, loader: DraftLoader, layout: BlockLayout) -> None:
        pass

    @classmethod
    def adjust(cls, layout: BlockLayout, loader: DraftLoader) -> BlockLayout:
        """The layout that it needs of the backbone."""
        return layout

    @staticmethod
    def start(weights: dict[str, np.ndarray], random: np.random.Generator) -> None:
        """Changes those of a new one's random weights that must start otherwise."""

    def describe(self) -> str:
        return "each row's own"

    def propose(self, block: BlockOutput, context: DraftContext) -> Proposal:
        shape, sequences, sampler = context.shape, context.sequences, context.sampler

        def next_logits(depth: int, tree: Tree, level: range) -> tuple[int, Logits]:
            return depth + 1, block.logits[:, depth, None].repeat(len(level), axis=1)

        if needs_probabilities(context):
            return grow(context, next_logits, 0)[1]
        scores = sampler.score(block.logits, block.as_chain(), sequences)
        temperature, keys = sequences.sampling.temperature, block.target_keys(context)
        tokens, chances = sampler.pick(scores, block.live, temperature, keys, shape.width)
        return grow_through(context, tokens, chances[:, :, None])

    def loss(self, block: BlockOutput, blocks: AnchorBatch) -> LossAndDrafts:
        return blocks.fit(block.logits)[0], blocks.tokens[block.logits.argmax(axis=-1)]
