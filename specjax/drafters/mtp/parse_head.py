"""Nemotron Parse's one-token head: two linear layers on the last hidden state and the root."""

from functools import partial

import jax.numpy as jnp
from jaxtyping import Array, Float

from specjax.checkpoints.checkpoint import Checkpoint
from specjax.checkpoints.tensors import Tensors
from specjax.core.tree import Tree
from specjax.core.tree_shape import Shape, TreeShape
from specjax.drafters.common.features import GrowingDrafter, keep_latest, unless_first
from specjax.drafters.growth.drawn import grow
from specjax.drafters.lesson import Guesses, Lesson, Teacher
from specjax.drafters.protocol import DraftContext, Drafter, Observation, Proposal, dynamic_shapes
from specjax.models.config import DecoderConfig
from specjax.models.families.nemotron_parse.model import HEAD_PREFIXES, Parse
from specjax.models.layers.build_context import BuildContext
from specjax.models.layers.linear import Linear
from specjax.models.loading.build import build_abstract, build_from_tensors
from specjax.models.loading.dummy import dummy_tensors
from specjax.models.loading.load import abstract_model
from specjax.models.loading.precision import Precision
from specjax.models.registry import family_of
from specjax.models.target import Capacity, States
from specjax.ops.api import Live, Logits, Platform
from specjax.utils.errors import CheckpointError, show

MODEL_TYPE = "nemotron_parse_head"  # of a head that was saved on its own
FORMAT_VERSION = 1
Latest = Float[Array, "seats embed"]  # the target's final hidden state just before each root


class ParseHead(GrowingDrafter):
    name = "mtp"
    lookahead = 0
    max_depth = 1

    def __init__(self, config: DecoderConfig, build: BuildContext) -> None:
        self.width = config.hidden_size
        self.embed_scale = config.embed_scale
        self.projection, self.head = (
            Linear(build, {f"{prefix}0": self.width}, self.width, ("embed", "embed"), bias=True)
            for prefix in HEAD_PREFIXES
        )

    def default_shapes(self) -> tuple[Shape, ...]:
        return TreeShape.chain(1), *dynamic_shapes(self, 3)

    def init_state(self, capacity: Capacity) -> Latest:
        return jnp.zeros((capacity.seats, self.width))

    def observe(self, latest: Latest, seen: Observation, context: DraftContext) -> Latest:
        return keep_latest(latest, seen.final, seen, context)

    def propose(self, latest: Latest, context: DraftContext) -> tuple[Proposal, Latest]:
        def next_logits(_: None, tree: Tree, level: range) -> tuple[None, Logits]:
            embedded = context.target.embed(tree.tokens)
            final = self._final(embedded, latest[context.sequences.seats, None], tree.live)
            return None, context.target.logits(final, tree.live)

        _, proposal = grow(context, next_logits, None)
        return unless_first(proposal, context), latest

    def loss(self, lesson: Lesson, teacher: Teacher) -> tuple[Array, Guesses]:
        final = self._final(teacher.embed(lesson.following), lesson.final, lesson.scored)
        teacher, tokens = teacher.narrowed(lesson)
        logits = teacher.logits(final)
        return teacher.cross_entropy(logits, lesson, 1), tokens[logits.argmax(axis=-1)][..., None]

    def _final(self, embedded: States, before: States, live: Live) -> States:
        return self.head(self.projection(embedded * self.embed_scale, live, residual=before), live)


def is_saved(checkpoint: Checkpoint) -> bool:
    return checkpoint.config.get("model_type") == MODEL_TYPE


def find(target: Checkpoint, has_weights: bool) -> Checkpoint | None:
    if family_of(target.config).build is not Parse:
        return None
    if has_weights:
        return target if head_tensors(target) else None
    return target if target.config.integer("num_extra_heads", 0, low=0) else None


def head_tensors(checkpoint: Checkpoint) -> Tensors:
    """Returns the tensors of the first extra head, which is the only one that is used."""
    first = tuple(f"{prefix}0." for prefix in HEAD_PREFIXES)
    return {name: tensor for name, tensor in checkpoint.tensors.items() if name.startswith(first)}


def constructor(target: Checkpoint) -> "partial[ParseHead]":
    model, _ = abstract_model(target.config)
    if not isinstance(model, Parse):
        raise CheckpointError(f"This head is for Nemotron Parse, which {show(target.name)} is not.")
    return partial(ParseHead, model.config)


def dummy_weights(draft: Checkpoint, target: Checkpoint) -> Tensors | None:
    if not is_saved(draft) and draft.folder != target.folder:
        return None
    _, specs = build_abstract(constructor(target))
    return dummy_tensors(specs.shapes, target.config)


def load(
    draft: Checkpoint, target: Checkpoint, platform: Platform, precision: Precision, /
) -> Drafter:
    if is_saved(draft):
        draft.config.check_version(FORMAT_VERSION)
    return build_from_tensors(
        constructor(target), draft, head_tensors(draft), platform, precision, "MTP head"
    )
