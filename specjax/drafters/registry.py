"""The registry of built-in drafters.

A new drafter takes one entry here: in `KINDS` if it has a checkpoint, and otherwise in `NAMED`.
"""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from specjax.checkpoints.checkpoint import Checkpoint
from specjax.checkpoints.tensors import Tensors
from specjax.drafters import custom, draft_model
from specjax.drafters.block import loading as block
from specjax.drafters.block.dflash import DFlashHead
from specjax.drafters.block.dflash2 import DFlash2Head
from specjax.drafters.block.dspark import DSparkHead
from specjax.drafters.block.lilicorr import LiLiCorrHead
from specjax.drafters.common.draft_files import Ambiguities
from specjax.drafters.eagle import eagle, eagle3
from specjax.drafters.eagle.dialects import is_eagle, is_eagle3
from specjax.drafters.mtp import gemma4_assistant, parse_head
from specjax.drafters.mtp import loading as mtp
from specjax.drafters.ngram import NgramDrafter
from specjax.drafters.protocol import Drafter, NoDrafter
from specjax.drafters.recycle.drafter import Recycle
from specjax.utils.errors import check_names


class DrafterKind(NamedTuple):
    """A kind of drafter checkpoint, with the functions that recognise and load it."""

    name: str
    # Whether a checkpoint is of this kind. None for a drafter that is only ever part of its target.
    holds: Callable[[Checkpoint], bool] | None
    # Takes the draft, target, platform and precision. Its keyword-only arguments are options.
    load: Callable[..., Drafter]
    # Returns the dummy weights that the draft's config implies, or None if it is of another kind.
    dummy_weights: Callable[[Checkpoint, Checkpoint], Tensors | None] | None = None
    # Returns the drafter that a target ships with. Also takes whether the target has real weights.
    find: Callable[[Checkpoint, bool], Checkpoint | None] | None = None
    # Returns the options that the config leaves open. Takes the draft, target and user's options.
    ambiguities: Callable[[Checkpoint, Checkpoint, Mapping[str, Any]], Ambiguities] | None = None


def _block_kind(head: type[DFlashHead]) -> DrafterKind:
    return DrafterKind(
        head.name,
        holds=partial(block.holds, head),
        load=partial(block.load, head),
        dummy_weights=partial(block.dummy_weights, head),
        ambiguities=partial(block.ambiguities, head),
    )


BLOCK_HEADS = DFlashHead, DFlash2Head, LiLiCorrHead, DSparkHead
# A checkpoint is loaded by the first kind that holds it.
KINDS = (
    DrafterKind("custom", holds=custom.is_saved, load=custom.load),
    DrafterKind(
        "mtp",
        holds=mtp.is_saved,
        load=mtp.load,
        dummy_weights=mtp.dummy_saved_weights,
        ambiguities=mtp.ambiguities,
    ),
    DrafterKind(
        "mtp",
        holds=None,
        load=mtp.load,
        dummy_weights=mtp.dummy_weights,
        find=mtp.find,
        ambiguities=mtp.ambiguities,
    ),
    DrafterKind(
        "mtp",
        holds=parse_head.is_saved,
        load=parse_head.load,
        dummy_weights=parse_head.dummy_weights,
        find=parse_head.find,
    ),
    DrafterKind(
        "assistant",
        holds=gemma4_assistant.is_assistant,
        load=gemma4_assistant.load,
        dummy_weights=gemma4_assistant.dummy_weights,
        find=gemma4_assistant.find,
        ambiguities=gemma4_assistant.ambiguities,
    ),
    *(_block_kind(head) for head in BLOCK_HEADS),
    DrafterKind(
        "eagle3",
        holds=is_eagle3,
        load=eagle3.load,
        dummy_weights=eagle3.dummy_weights,
        ambiguities=eagle3.ambiguities,
    ),
    DrafterKind(
        "eagle",
        holds=is_eagle,
        load=eagle.load,
        dummy_weights=eagle.dummy_weights,
        ambiguities=eagle.ambiguities,
    ),
    DrafterKind(
        "draft model",
        holds=draft_model.is_model,
        load=draft_model.load,
        dummy_weights=draft_model.dummy_weights,
    ),
)


def _ngram(
    target: Checkpoint, prompt_lookup_min: int | None = None, prompt_lookup_max: int | None = None
) -> Drafter:
    return NgramDrafter(prompt_lookup_min, prompt_lookup_max)


# Drafters without a checkpoint, by name. Each is made from the target, and then its options.
NAMED: dict[str, Callable[..., Drafter]] = {
    "auto": Recycle.for_checkpoint,  # unless the target ships with a drafter
    "recycle": Recycle.for_checkpoint,
    "ngram": _ngram,
    "none": lambda target: NoDrafter(),
}
SHIPPED = "mtp"  # the name of whichever drafter the target ships with
# The options that every kind of checkpoint takes.
LOADING_OPTIONS = ("dtype", "quantize", "kv_dtype", "lora", "tensor_parallel", "revision")


def options_of(function: Callable[..., Any]) -> list[str]:
    """Returns the names of the function's parameters that have defaults."""
    parameters = inspect.signature(function).parameters.values()
    return [each.name for each in parameters if each.default is not each.empty]


def find_shipped(model: Checkpoint, has_weights: bool) -> tuple[Checkpoint, DrafterKind] | None:
    """Returns the drafter that `model` ships with, such as its MTP modules."""
    for kind in KINDS:
        draft = kind.find(model, has_weights) if kind.find else None
        if draft:
            return draft, kind
    return None


def check_named(name: str, options: dict[str, Any]) -> None:
    check_names(options, options_of(NAMED[name]), f"the drafter {name!r}")
