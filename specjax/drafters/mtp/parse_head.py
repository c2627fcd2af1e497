"""The one-step head of Nemotron Parse: two products on the last state and the newest token."""

from functools import partial

import jax.numpy as jnp
from jaxtyping import Array, Float

from specjax.checkpoints.checkpoint import Checkpoint
from specjax.checkpoints.tensors import Tensors
from specjax.core.tree import Tree
from specjax.core.tree_shape import DynamicTree, Shape, TreeShape
from specjax.drafters.common.features import GrowingDrafter, keep_latest, unless_first
from specjax.drafters.growth.drawn import grow
from specjax.drafters.protocol import DraftContext, Drafter, Observation, Proposal
from specjax.models.config import DecoderConfig
from specjax.models.families.nemotron_parse.model import HEAD_PREFIXES, Parse
from specjax.models.layers.build_context import BuildContext
from specjax.models.layers.linear import Linear
from specjax.models.loading.build import build_from_tensors, outline
from specjax.models.loading.dummy import dummy_tensors
from specjax.models.loading.load import abstract_model
from specjax.models.loading.precision import Precision
from specjax.models.registry import family_of
from specjax.models.target import Capacity
from specjax.ops.api import Logits, Platform

Latest = Float[Array, "seats embed"]


class ParseHead(GrowingDrafter):
    name, lookahead, max_depth = "mtp", 0, 1

    def __init__(self, config: DecoderConfig, build: BuildContext) -> None:
        self.width, self.embed_scale = config.hidden_size, config.embed_scale
        self.projection, self.head = (
            Linear(build, {f"{prefix}0": self.width}, self.width, ("embed", "embed"), bias=True)
            for prefix in HEAD_PREFIXES
        )

    def default_shapes(self) -> tuple[Shape, ...]:
        return TreeShape.chain(1), self.dynamic_shape(DynamicTree(3))

    def init_state(self, capacity: Capacity) -> Latest:
        return jnp.zeros((capacity.seats, self.width))

    def observe(self, latest: Latest, seen: Observation, context: DraftContext) -> Latest:
        return keep_latest(latest, seen.final, seen, context)

    def propose(self, latest: Latest, context: DraftContext) -> tuple[Proposal, Latest]:
        def next_logits(_: None, tree: Tree, level: range) -> tuple[None, Logits]:
            embedded = context.target.embed(tree.tokens) * self.embed_scale
            x = self.projection(embedded, tree.live, residual=latest[context.sequences.seats, None])
            return None, context.target.logits(self.head(x, tree.live), tree.live)

        return unless_first(grow(context, next_logits, None)[1], context), latest


def find(target: Checkpoint, has_weights: bool) -> Checkpoint | None:
    if family_of(target.config).build is not Parse:
        return None
    has_head = _own(target) if has_weights else target.config.integer("num_extra_heads", 0, low=0)
    return target if has_head else None


def _own(checkpoint: Checkpoint) -> Tensors:
    first = tuple(f"{prefix}0." for prefix in HEAD_PREFIXES)
    return {name: tensor for name, tensor in checkpoint.tensors.items() if name.startswith(first)}


def _builder(target: Checkpoint) -> "partial[ParseHead]":
    return partial(ParseHead, abstract_model(target.config)[0].config)  # type: ignore[attr-defined]


def dummy_weights(draft: Checkpoint, target: Checkpoint) -> Tensors:
    return dummy_tensors(outline(_builder(target))[1].shapes, target.config)


def load(
    draft: Checkpoint, target: Checkpoint, platform: Platform, precision: Precision, /
) -> Drafter:
    return build_from_tensors(_builder(target), draft, _own(draft), platform, precision, "MTP head")
