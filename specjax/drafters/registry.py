"""Turns the `drafter` option into a drafter."""

import os
from typing import Any

from specjax.checkpoints.checkpoint import Checkpoint
from specjax.drafters import cheap_head, custom
from specjax.drafters.composite import Composite
from specjax.drafters.kinds import (
    KINDS,
    LOADING_OPTIONS,
    find_shipped,
    load_checkpoint,
    options_of,
    own_precision,
)
from specjax.drafters.ngram import NgramDrafter
from specjax.drafters.protocol import Drafter, NoDrafter
from specjax.drafters.recycle import Recycle
from specjax.models.loading.precision import Precision
from specjax.ops.api import Platform
from specjax.utils.errors import CheckpointError, OptionError, check_names, show

MAX_MEMBERS = 8
# Drafters without weights, by name. Their arguments are their options.
NAMED: dict[str, type[Drafter]] = {
    "auto": Recycle,
    "recycle": Recycle,
    "ngram": NgramDrafter,
    "none": NoDrafter,
}
SHIPPED = "mtp"  # the name of whichever drafter the target ships with


def _check_named(name: str, options: dict[str, Any]) -> None:
    check_names(options, options_of(NAMED[name].__init__), f"the drafter {name!r}")


class Draft:
    """A drafter's source with options of its own.

    A checkpoint takes `revision` and `lora`; and `dtype`, `quantize`, `kv_dtype` and
    `tensor_parallel`, which unless given are the engine's. docs/drafters.md has the others.
    """

    def __init__(self, source: str | os.PathLike[str], /, **options: Any) -> None:
        if not isinstance(source, str | os.PathLike):
            raise OptionError(
                f"A Draft's source is a name, hub id or folder, but got {show(source)}."
            )
        self.source, self.options = source, options
        if source in NAMED and source != "auto":  # which may turn out to be a checkpoint
            _check_named(str(source), options)
        elif source not in NAMED and not custom.names_a_class(source):
            known = dict.fromkeys(name for kind in KINDS for name in options_of(kind.load))
            check_names(
                options,
                (*LOADING_OPTIONS, *cheap_head.OPTIONS, "original", *known),
                "a drafter's checkpoint",
            )
            Precision.from_options(options)

    def __repr__(self) -> str:
        options = "".join(f", {name}={value!r}" for name, value in self.options.items())
        return f"Draft({self.source!r}{options})"


DrafterChoice = str | os.PathLike[str] | Draft | Drafter | None


def make_drafter(
    choice: object, target: Checkpoint, platform: Platform, precision: Precision
) -> Drafter:
    if isinstance(choice, Drafter):
        return choice
    if isinstance(choice, list | tuple):
        if not 0 < len(choice) <= MAX_MEMBERS or any(isinstance(c, list | tuple) for c in choice):
            raise OptionError(
                f"A list of drafters must be flat and have 1 to {MAX_MEMBERS}, "
                f"but got {show(choice)}."
            )
        made = [make_drafter(each, target, platform, precision) for each in choice]
        members = [member for member in made if not isinstance(member, NoDrafter)] or made[:1]
        return members[0] if len(members) == 1 else Composite(members)
    if choice is None or isinstance(choice, str | os.PathLike):
        choice = Draft("none" if choice is None else choice)
    if not isinstance(choice, Draft):
        raise OptionError(
            "drafter must be None, a name, a hub id, a folder, a Draft, an instance of Drafter or "
            f"a list of these, but got {show(choice)}."
        )
    options = dict(choice.options)
    head = {name: options.pop(name) for name in cheap_head.OPTIONS if name in options}
    made_one = _make(choice.source, options, target, platform, precision)
    return cheap_head.attach(
        made_one, target, platform, own_precision(precision, {}, platform), **head
    )


def identify(choice: Any, target: Checkpoint) -> Any:
    """Tells choices apart: checkpoints by their contents, wherever they lie."""
    if isinstance(choice, list | tuple):
        return [identify(each, target) for each in choice]
    if isinstance(choice, Draft):
        source = identify(choice.source, target)
        return [source, choice.options] if choice.options else source
    if choice == "auto" and target.own_drafter:
        return target.own_drafter.digest()
    if isinstance(choice, os.PathLike) or (
        isinstance(choice, str) and choice not in NAMED and os.path.isdir(choice)
    ):
        return Checkpoint(choice).digest()
    return "none" if choice is None else getattr(choice, "name", choice)


def _original(target: Checkpoint, options: dict[str, Any]) -> tuple[Checkpoint, dict[str, Any]]:
    """The model whose drafter is wanted, and the options that are left."""
    rest = dict(options)
    name, revision = rest.pop("original", None), rest.pop("revision", None)
    if name is None and revision is not None:
        raise OptionError("Here revision is that of original, which is not given. Give both.")
    return target if name is None else Checkpoint(name, revision, target.max_length), rest


def _make(
    source: Any,
    options: dict[str, Any],
    target: Checkpoint,
    platform: Platform,
    precision: Precision,
) -> Drafter:
    if source == "auto" and target.own_drafter:
        return load_checkpoint(target.own_drafter, target, platform, precision, options)
    if source in ("auto", SHIPPED):
        original, rest = _original(target, options)
        if found := find_shipped(original, platform.devices.present):
            return load_checkpoint(found[0], target, platform, precision, rest, found[1])
        if source == SHIPPED or original is not target:
            raise CheckpointError(
                f"{show(original.name)} has no multi-token-prediction module or head among its "
                "tensors, nor (as Gemma 4 would) an '-assistant' beside it. If it is a fine-tune "
                "that has lost them, name the model that it came from: Draft('mtp', original=...). "
                "Otherwise use drafter='auto'."
            )
    if source in NAMED:
        _check_named(str(source), options)
        return NAMED[str(source)](**options)
    if custom.names_a_class(source):
        return custom.make(str(source), target, options)
    if isinstance(source, str) and "/" not in source and not os.path.exists(source):
        names = ", ".join(map(repr, (*NAMED, SHIPPED)))
        raise OptionError(
            f"The drafter {show(source)} is not a folder, not a hub id such as 'owner/name', not "
            f"a class such as 'module:Class', and not one of {names}."
        )
    draft = Checkpoint(source, options.get("revision"), target.max_length)
    return load_checkpoint(draft, target, platform, precision, options)
