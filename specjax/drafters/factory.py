"""Builds the drafter that the `drafter` option names."""

import os
from collections.abc import Sequence
from typing import Any

from specjax.checkpoints.checkpoint import Checkpoint
from specjax.drafters import cheap_head, custom
from specjax.drafters.choice import MAX_MEMBERS, Draft
from specjax.drafters.composite import Composite
from specjax.drafters.loading import load_checkpoint, precision_of_draft
from specjax.drafters.protocol import Drafter, NoDrafter
from specjax.drafters.registry import (
    NAMED,
    SHIPPED,
    check_named,
    find_shipped,
)
from specjax.models.loading.precision import Precision
from specjax.ops.api import Platform
from specjax.utils.errors import CheckpointError, OptionError, show


def make_drafter(
    choice: object,
    target: Checkpoint,
    platform: Platform,
    precision: Precision,
    may_quantize: bool = False,
) -> Drafter:
    """Builds the drafter that the `drafter` option names, for `target`.

    `may_quantize` says that the acceptance rule gives the same tokens whatever is drafted.
    """
    if isinstance(choice, Drafter):
        return choice
    if isinstance(choice, list | tuple):
        return _make_composite(choice, target, platform, precision, may_quantize)
    if choice is None or isinstance(choice, str | os.PathLike):
        choice = Draft("none" if choice is None else choice)
    if not isinstance(choice, Draft):
        raise OptionError(
            "drafter must be None, a name, a hub id, a folder, a Draft, an instance of Drafter or "
            f"a list of these, but got {show(choice)}."
        )
    options = dict(choice.options)
    head_options = {name: options.pop(name) for name in cheap_head.OPTIONS if name in options}
    defaults = {}
    is_free = may_quantize and options.get("dtype") is None
    if is_free and _drafts_in_int8(target, platform, precision):
        defaults = {"quantize": "int8"}
    drafter = _make(choice.source, options, target, platform, precision, defaults)
    # A user's drafter may not use the head at all, although by default it says that it does.
    is_built_in = type(drafter).__module__.startswith("specjax.")
    if defaults and (defaults | options)["quantize"] and is_built_in and drafter.borrows_head:
        head_options.setdefault("head_quantize", "int8")
    head_precision = precision_of_draft(precision, {}, platform)
    return cheap_head.attach(drafter, target, platform, head_precision, **head_options)


def _drafts_in_int8(target: Checkpoint, platform: Platform, precision: Precision) -> bool:
    """Whether a drafter is quantised by default, as it is where that cannot change an answer.

    A target in float32 keeps its drafter exact too, so that drafts can be compared with another
    library's. One that the user quantises passes its format on.
    """
    if not platform.exact or platform.device.platform != "cpu":
        return False
    dtype = precision.dtype or target.config.get("dtype") or target.config.get("torch_dtype")
    return precision.quantize is None and dtype in ("bfloat16", "float16")


def _make_composite(
    choices: Sequence[object],
    target: Checkpoint,
    platform: Platform,
    precision: Precision,
    may_quantize: bool,
) -> Drafter:
    is_nested = any(isinstance(choice, list | tuple) for choice in choices)
    if is_nested or not 0 < len(choices) <= MAX_MEMBERS:
        raise OptionError(
            f"A list of drafters must be flat and have 1 to {MAX_MEMBERS}, but got {show(choices)}."
        )
    drafters = [
        make_drafter(choice, target, platform, precision, may_quantize) for choice in choices
    ]
    members = [drafter for drafter in drafters if not isinstance(drafter, NoDrafter)]
    if not members:
        return drafters[0]
    return members[0] if len(members) == 1 else Composite(members)


def _original(target: Checkpoint, options: dict[str, Any]) -> tuple[Checkpoint, dict[str, Any]]:
    """Returns the model whose shipped drafter is wanted, and the options that remain."""
    rest = dict(options)
    name = rest.pop("original", None)
    revision = rest.pop("revision", None)
    if name is None and revision is not None:
        raise OptionError("Here revision is that of original, which is not given. Give both.")
    original = target if name is None else Checkpoint(name, revision, target.max_length)
    return original, rest


def _make(
    source: str | os.PathLike[str],
    options: dict[str, Any],
    target: Checkpoint,
    platform: Platform,
    precision: Precision,
    defaults: dict[str, Any],
) -> Drafter:
    """`defaults` are options for a drafter that has a checkpoint."""
    if source == "auto" and target.own_drafter:
        return load_checkpoint(target.own_drafter, target, platform, precision, defaults | options)
    if source in ("auto", SHIPPED):
        original, rest = _original(target, options)
        if shipped := find_shipped(original, has_weights=platform.devices.present):
            draft, kind = shipped
            return load_checkpoint(draft, target, platform, precision, defaults | rest, kind)
        if source == SHIPPED or original is not target:
            raise CheckpointError(
                f"{show(original.name)} has no multi-token-prediction module or head among its "
                "tensors, nor (as Gemma 4 would) an '-assistant' beside it. If it is a fine-tune "
                "that has lost them, name the model that it came from: Draft('mtp', original=...). "
                "Otherwise use drafter='auto'."
            )
    if source in NAMED:
        check_named(str(source), options)
        return NAMED[str(source)](target, **options)
    if custom.names_a_class(source):
        return custom.make(str(source), target, options)
    if isinstance(source, str) and "/" not in source and not os.path.exists(source):
        names = ", ".join(map(repr, (*NAMED, SHIPPED)))
        raise OptionError(
            f"The drafter {show(source)} is not a folder, not a hub id such as 'owner/name', not "
            f"a class such as 'module:Class', and not one of {names}."
        )
    draft = Checkpoint(source, options.get("revision"), target.max_length)
    return load_checkpoint(draft, target, platform, precision, defaults | options)
