"""The block drafter: runs the backbone on the anchor and mask tokens, then a head on that."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from specjax.core.arrays import take
from specjax.core.attention_metadata import AttentionMetadata
from specjax.core.tree_shape import DynamicTree, GrownShape, Shape
from specjax.drafters.block.backbone import Backbone
from specjax.drafters.block.dflash import BlockOutput, DFlashHead, at_temperature_0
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
    skipped: Int[Array, "seats"]  # how many tokens were never observed, because of suspensions


class BlockDrafter(Drafter):
    lookahead = 1  # so that the position before the anchor is never part of a cached prefix

    def __init__(
        self,
        loader: DraftLoader,
        build: BuildContext,
        layout: BlockLayout,
        head: DFlashHead,
        greedy: bool = False,
        recipe: LossRecipe | None = None,
    ) -> None:
        config = loader.config
        target_model = loader.target_model
        self.layout = layout
        self.greedy = greedy
        self.recipe = recipe
        self.width = config.hidden_size
        self.backbone = Backbone(build, config, layout, target_model.hidden_size)
        self.head = head
        self.vocabulary = loader.vocabulary(build)
        mask = None
        if layout.mask_token is None:
            mask = build.weights.vector({MASK_EMBEDDING: self.width})
        self.mask = nnx.data(mask)

        self.max_depth = layout.drafts
        self.scratch_slots = layout.block_size
        self.fixed_cost = head.parallel
        self.borrows_head = self.vocabulary.head is None
        facts = layout.facts(config.windows) | {"choice of tokens": head.describe()}
        self.load_info = loader.load_info(
            facts,
            layout.suspects(target_model.depth, self.width, either_layout=not head.fill_in_only),
        )

    @property
    def name(self) -> str:
        return self.head.name

    def taps(self) -> tuple[int, ...]:
        return self.layout.taps

    def default_shapes(self) -> tuple[Shape, ...]:
        sizes = (3, 7, 15, 31) if self.layout.drafts > 7 else (3, 7, 15)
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
        """Returns the taps, with the final hidden state for one that is read after the norm."""
        pairs = zip(self.layout.taps, seen.taps, strict=True)
        return tuple(seen.final if tap == self.layout.normed_tap else own for tap, own in pairs)

    def observe(self, state: BlockState, seen: Observation, context: DraftContext) -> BlockState:
        sequences = context.sequences
        rows = seen.tokens.shape[1]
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
        """Runs the backbone on each anchor's block. Returns the hidden state of each draft."""
        layout = self.layout
        is_anchor = jnp.arange(layout.block_size) == 0
        mask_token = 0 if layout.mask_token is None else layout.mask_token
        x = self.vocabulary.embed(jnp.where(is_anchor, anchors[:, None], mask_token), target)
        if self.mask is not None:
            x = jnp.where(is_anchor[:, None], x, self.mask)
        states, cache = self.backbone(scaled(x, layout.embed_scale), metadata, cache)
        return states[:, -layout.drafts :], cache

    def propose(self, state: BlockState, context: DraftContext) -> tuple[Proposal, BlockState]:
        sequences = context.sequences
        target = context.target
        layout = self.layout
        start = sequences.root_positions - state.skipped[sequences.seats]
        # The whole block runs even for a shallow tree, since attention may be bidirectional.
        rows = layout.block_size
        metadata = sequences.attention_metadata(start, rows * sequences.active, rows)
        states, cache = self._run(sequences.roots, metadata, state.cache, target)

        drafts = layout.drafts if self.head.reads_whole_block else context.shape.depth
        states = states[:, :drafts]
        live = metadata.live[:, : min(drafts, layout.drafts)]
        lm_head = target.head if self.vocabulary.head is None else self.vocabulary.head
        logits = capped(scaled(lm_head(states, live), layout.logit_scale), layout.logit_cap)
        block = BlockOutput(
            states=states,
            logits=self.vocabulary.spread(logits),
            live=live,
            anchors=sequences.roots,
            before=state.before[sequences.seats],
            has_before=start > 0,
            vocabulary=self.vocabulary,
            target=target,
        )
        if self.greedy:
            greedy_context = dataclasses.replace(
                context, sequences=at_temperature_0(sequences), shares_noise=True
            )
            proposal = self.head.propose(block, greedy_context)._replace(probabilities=None)
        else:
            proposal = self.head.propose(block, context)
        return proposal, state._replace(cache=cache)

    def loss(self, lesson: Lesson, teacher: Teacher) -> tuple[Array, Guesses]:
        """Drafts blocks at many anchors of each text, which share the text's KV cache."""
        assert self.recipe is not None
        teacher, tokens = teacher.narrowed(lesson, self.vocabulary.tokens)
        batch = draw_anchors(lesson, teacher, tokens, self.layout, self.recipe)
        empty = ((),) * len(self.backbone.layers)
        fused, cache = self.backbone.remember(
            self._tapped(lesson), lesson.attention_metadata(0), empty
        )
        anchors = batch.previous[:, 0]
        live = jnp.ones(batch.labels.shape, bool)
        states, _ = self._run(anchors, batch.metadata, cache, teacher)

        block = BlockOutput(
            states=states,
            logits=teacher.replace(logit_cap=None).logits(states),
            live=live,
            anchors=anchors,
            before=take(fused, batch.rows).reshape(len(anchors), -1),
            has_before=live[:, 0],
            vocabulary=self.vocabulary,
            target=teacher,
        )
        loss, guesses = self.head.loss(block, batch)
        return loss, batch.by_row(guesses, lesson)
