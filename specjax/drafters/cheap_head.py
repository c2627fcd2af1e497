"""Lends a drafter a pruned or int8 copy of the target's head, in place of the head itself."""

import dataclasses
from typing import Any

import numpy as np

from specjax.checkpoints.checkpoint import Checkpoint
from specjax.checkpoints.tensors import HEAD
from specjax.core.tree_shape import DynamicTree, Shape
from specjax.drafters import guard
from specjax.drafters.common.vocabulary import Vocabulary
from specjax.drafters.protocol import DraftContext, Drafter, Observation, Proposal
from specjax.models.layers.build_context import BuildContext
from specjax.models.loading.build import build_from_tensors
from specjax.models.loading.load import abstract_model, stored_tables
from specjax.models.loading.precision import Precision
from specjax.models.target import Capacity, States, Target
from specjax.ops.api import Live, Logits, Platform
from specjax.utils.errors import OptionError, check_choice, check_integer, is_integer, show

OPTIONS = "head_tokens", "head_quantize"


@dataclasses.dataclass(frozen=True)
class _TargetWithCopy:
    """Stands in for the target, with the cheap copy in place of its head."""

    target: Target
    copy: Vocabulary

    def __getattr__(self, name: str) -> Any:
        return getattr(self.target, name)

    def head(self, final: States, live: Live) -> Logits:
        return self.copy.spread(self.copy.head(final, live))

    def logits(self, final: States, live: Live) -> Logits:
        return self.copy.logits(final, live, self.target)


class WithCheapHead(Drafter):
    """Wraps a drafter that uses the target's head, and has it use the copy."""

    borrows_head = False

    def __init__(self, drafter: Drafter, copy: Vocabulary, title: str) -> None:
        self.drafter = drafter
        self.copy = copy
        self.title = title
        self.fixed_cost = drafter.fixed_cost
        self.reads_states = drafter.reads_states
        self.lookahead = guard.lookahead_of(drafter)
        self.max_depth = drafter.max_depth
        self.scratch_slots = drafter.scratch_slots
        self.measurements = drafter.measurements

    @property
    def name(self) -> str:
        return self.drafter.name

    def taps(self) -> tuple[int, ...]:
        return self.drafter.taps()

    def default_shapes(self) -> tuple[Shape, ...]:
        return guard.shapes_of(self.drafter)

    @property
    def states_dynamic_trees(self) -> bool:
        return self.drafter.states_dynamic_trees

    def dynamic_shape(self, tree: DynamicTree) -> Shape | None:
        return self.drafter.dynamic_shape(tree)

    def init_state(self, capacity: Capacity) -> Any:
        return self.drafter.init_state(capacity)

    def observe(self, state: Any, seen: Observation, context: DraftContext) -> Any:
        return guard.observe(self.drafter, state, seen, self._lend(context))

    def propose(self, state: Any, context: DraftContext) -> tuple[Proposal, Any]:
        return guard.propose_unrepaired(self.drafter, state, self._lend(context))

    def describe(self) -> dict[str, str]:
        return self.drafter.describe() | {"head": self.title}

    def suspects(self) -> dict[str, dict[str, Any]]:
        return self.drafter.suspects()

    def _lend(self, context: DraftContext) -> DraftContext:
        lent: Any = _TargetWithCopy(context.target, self.copy)
        return dataclasses.replace(context, target=lent)


def attach(
    drafter: Drafter,
    target: Checkpoint,
    platform: Platform,
    precision: Precision,
    *,
    head_tokens: Any = None,
    head_quantize: str | None = None,
) -> Drafter:
    """Wraps the drafter if either option asks for a copy of the head."""
    if head_tokens is None and head_quantize is None:
        return drafter
    if not drafter.borrows_head:
        raise OptionError(
            f"The drafter {drafter.name} does not use the target's head, so head_tokens and "
            "head_quantize do not apply. quantize='int8' shrinks a head of its own."
        )
    if head_quantize is not None:
        check_choice("head_quantize", head_quantize, ("int8",))
        precision = dataclasses.replace(precision, quantize=head_quantize)
    head = stored_tables(target)[1]
    size, width = head.shape
    cap = abstract_model(target.config)[0].logit_cap
    tokens = None if head_tokens is None else _read_tokens(head_tokens, target, size)

    def make_copy(build: BuildContext) -> Vocabulary:
        return Vocabulary(build, size, width, own_head=True, tokens=tokens, cap=cap)

    tensors = {HEAD: head if tokens is None else head.rows(tokens)}
    copy = build_from_tensors(make_copy, target, tensors, platform, precision, "head")
    title = f"a copy of {tensors[HEAD].shape[0]} tokens"
    if precision.quant:
        title += f", in {precision.quant.name}"
    return WithCheapHead(drafter, copy, title)


def _read_tokens(given: Any, target: Checkpoint, size: int) -> np.ndarray:
    """The token ids that `head_tokens` names. A number n means the first n and the special ones.

    Tokenizers number their merges by frequency, so the first ids are the commonest.
    """
    if is_integer(given):
        special = target.tokenizer.special_ids().values() if target.tokenizer else ()
        first = range(check_integer("For this model, head_tokens", given, 1, size))
        given = [*first, *(token for token in special if token < size)]
    if not isinstance(given, list | tuple | range | np.ndarray) or not len(given):
        raise OptionError(
            f"head_tokens must be a number of tokens or their ids, but got {show(given)}."
        )
    name = "For this model, each of head_tokens"
    return np.unique([check_integer(name, token, 0, size - 1) for token in given]).astype(np.int32)
