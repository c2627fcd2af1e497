"""Runs the backbone over the anchor and a row of masks, and lets a head choose the tokens."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from specjax.core.arrays import take
from specjax.core.attention_metadata import AttentionMetadata
from specjax.core.tree_shape import DynamicTree, GrownShape, Shape
from specjax.drafters.block.backbone import Backbone
from specjax.drafters.block.dflash import BlockOutput, DFlashHead
from specjax.drafters.block.dialects import MASK_EMBEDDING
from specjax.drafters.block.layout import BlockLayout
from specjax.drafters.block.loss import LossRecipe, draw_anchors
from specjax.drafters.common.features import keep_latest
from specjax.drafters.common.loader import DraftLoader
from specjax.drafters.lesson import Guesses, Lesson, Teacher
from specjax.drafters.protocol import DraftContext, Drafter, Observation, Proposal
from specjax.models.decoder import KVCaches
from specjax.models.layers.build_context import BuildContext
from specjax.models.layers.embedding import capped
from specjax.models.layers.linear import scaled
from specjax.models.target import Capacity, States, Target


class BlockState(NamedTuple):
    cache: KVCaches
    before: Float[Array, "seats embed"]  # the fused taps at the position before each anchor
    skipped: Int[Array, "seats"]


class BlockDrafter(Drafter):
    lookahead = 1  # so that it is shown the position before the anchor, even in a shared prefix

    def __init__(
        self,
        loader: DraftLoader,
        build: BuildContext,
        layout: BlockLayout,
        head: DFlashHead,
        greedy: bool = False,
        recipe: LossRecipe | None = None,
    ) -> None:
        config, depth = loader.config, loader.target_model.depth
        self.layout, self.greedy, self.recipe = layout, greedy, recipe
        self.width = config.hidden_size
        self.max_depth, self.scratch_slots = layout.drafts, layout.block_size
        self.backbone = Backbone(build, config, layout, loader.target_model.hidden_size)
        self.head, self.vocabulary = head, loader.vocabulary(build)
        self.fixed_cost, self.borrows_head = head.parallel, self.vocabulary.head is None
        own_mask = layout.mask_token is None
        self.mask = nnx.data(
            build.weights.vector({MASK_EMBEDDING: self.width}) if own_mask else None
        )
        facts = layout.facts(config.windows) | {"choice of tokens": head.describe()}
        self.load_info = loader.load_info(
            facts, layout.suspects(depth, self.width, not head.fill_in_only)
        )

    @property
    def name(self) -> str:
        return self.head.name

    def taps(self) -> tuple[int, ...]:
        return self.layout.taps

    def default_shapes(self) -> tuple[Shape, ...]:
        sizes = (3, 7, 15, 31)[: 3 + (self.layout.drafts > 7)]
        return tuple(self.dynamic_shape(DynamicTree(nodes)) for nodes in sizes)

    def dynamic_shape(self, tree: DynamicTree) -> Shape:
        depth = min(tree.depth or tree.nodes, self.layout.drafts)
        width = tree.nodes if self.head.parallel or depth == 1 else max(tree.nodes // 4, 2)
        return GrownShape.of(dataclasses.replace(tree, depth=depth), depth, min(width, 8))

    def init_state(self, capacity: Capacity) -> BlockState:
        before = jnp.zeros((capacity.seats, self.width))
        skipped = jnp.zeros(capacity.seats, jnp.int32)
        return BlockState(self.backbone.empty_cache(capacity), before, skipped)

    def _tapped(self, seen: Observation | Lesson) -> tuple[States, ...]:
        pairs = zip(self.layout.taps, seen.taps, strict=True)
        return tuple(seen.final if tap == self.layout.normed_tap else own for tap, own in pairs)

    def observe(self, state: BlockState, seen: Observation, context: DraftContext) -> BlockState:
        sequences, rows = context.sequences, seen.tokens.shape[1]
        skipped = seen.all_skipped(state.skipped[sequences.seats])
        metadata = sequences.attention_metadata(seen.start - skipped, seen.count, rows)
        fused, cache = self.backbone.remember(self._tapped(seen), metadata, state.cache)
        before = keep_latest(state.before, fused, seen, context)
        return BlockState(cache, before, state.skipped.at[sequences.seats].set(skipped))

    def _run(
        self,
        anchors: Int[Array, "batch"],
        metadata: AttentionMetadata,
        cache: KVCaches,
        target: Target | Teacher,
    ) -> tuple[States, KVCaches]:
        """The state from which each draft is read."""
        layout, is_anchor = self.layout, jnp.arange(self.layout.block_size) == 0
        x = self.vocabulary.embed(
            jnp.where(is_anchor, anchors[:, None], layout.mask_token or 0), target
        )
        if self.mask is not None:
            x = jnp.where(is_anchor[:, None], x, self.mask)
        states, cache = self.backbone(scaled(x, layout.embed_scale), metadata, cache)
        return states[:, -layout.drafts :], cache

    def propose(self, state: BlockState, context: DraftContext) -> tuple[Proposal, BlockState]:
        sequences, target, layout = context.sequences, context.target, self.layout
        start, rows = sequences.root_positions - state.skipped[sequences.seats], layout.block_size
        # The whole block runs as in training, since its first rows may read its last.
        metadata = sequences.attention_metadata(start, rows * sequences.active, rows)
        states, cache = self._run(sequences.roots, metadata, state.cache, target)

        drafts = layout.drafts if self.head.reads_whole_block else context.shape.depth
        states, live = states[:, :drafts], metadata.live[:, : min(drafts, layout.drafts)]
        logits = (self.vocabulary.head or target.head)(states, live)
        logits = self.vocabulary.spread(
            capped(scaled(logits, layout.logit_scale), layout.logit_cap)
        )
        before = state.before[sequences.seats]
        block = BlockOutput(
            states, logits, live, sequences.roots, before, start > 0, self.vocabulary, target
        )
        proposal = self.head.propose(block, _at_temperature_0(context) if self.greedy else context)
        if self.greedy:
            proposal = proposal._replace(probabilities=None)
        return proposal, state._replace(cache=cache)

    def loss(self, lesson: Lesson, teacher: Teacher) -> tuple[Array, Guesses]:
        """Blocks at many anchors of each text, which share one pass over its context."""
        assert self.recipe is not None
        teacher, tokens = teacher.narrowed(lesson, self.vocabulary.tokens)
        blocks = draw_anchors(lesson, teacher, tokens, self.layout, self.recipe)
        empty = ((),) * len(self.backbone.layers)
        fused, cache = self.backbone.remember(
            self._tapped(lesson), lesson.attention_metadata(0), empty
        )
        anchors, live = blocks.previous[:, 0], jnp.ones(blocks.labels.shape, bool)
        states, _ = self._run(anchors, blocks.metadata, cache, teacher)

        logits = teacher.replace(logit_cap=None).logits(states)
        before = take(fused, blocks.rows).reshape(len(anchors), -1)
        block = BlockOutput(
            states, logits, live, anchors, before, live[:, 0], self.vocabulary, teacher
        )
        loss, guesses = self.head.loss(block, blocks)
        return loss, blocks.by_row(guesses, lesson)


def _at_temperature_0(context: DraftContext) -> DraftContext:
    sequences = context.sequences
    sampling = sequences.sampling.replace(temperature=0 * sequences.sampling.temperature)
    return dataclasses.replace(
        context, sequences=sequences.replace(sampling=sampling), shares_noise=True
    )
