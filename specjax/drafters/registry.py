"""Turns the `drafter` option into a drafter. A new one is one file and one line here."""

import copy
import dataclasses
import inspect
import os
from collections.abc import Callable
from typing import Any, NamedTuple

from specjax.checkpoints import eagle_dialects
from specjax.checkpoints.checkpoint import Checkpoint
from specjax.checkpoints.tensors import StoredTensor
from specjax.core.errors import CheckpointError, OptionError, check_integer, check_names, show
from specjax.core.platform import Platform
from specjax.core.split import Split
from specjax.drafters import cheap_head, custom, draft_model, eagle, eagle3, parse_head
from specjax.drafters import gemma4_assistant as assistant
from specjax.drafters.composite import Composite
from specjax.drafters.lesson import Student
from specjax.drafters.mtp import loading as mtp
from specjax.drafters.mtp.student import student as mtp_student
from specjax.drafters.ngram import NgramDrafter
from specjax.drafters.protocol import Drafter, NoDrafter
from specjax.drafters.recycle import Recycle
from specjax.models.precision import Precision


class Kind(NamedTuple):
    """Of checkpoint. The keyword-only arguments of `load` are its options."""

    name: str
    holds: Callable[[Checkpoint], bool]
    load: Callable[..., Drafter]
    student: Callable[..., Student] | None = None  # an untrained one
    # The tensors that a drafter's config implies beside its target, if it looks like this kind's.
    imagine: Callable[[Checkpoint, Checkpoint], dict[str, StoredTensor] | None] | None = None
    # The one that a target ships with. The flag is whether its weights can be looked at.
    find: Callable[[Checkpoint, bool], Checkpoint | None] | None = None


MAX_MEMBERS = 8
# Drafters without weights, by name. Their arguments are their options.
NAMED: dict[str, type[Drafter]] = {
    "auto": Recycle,
    "recycle": Recycle,
    "ngram": NgramDrafter,
    "none": NoDrafter,
}
# The first that fits a checkpoint loads it.
KINDS = (
    Kind("custom", custom.is_saved, custom.load),
    Kind("mtp", mtp.is_saved, mtp.load, mtp_student, mtp.imagine, mtp.find),
    Kind("mtp", lambda _: False, parse_head.load, None, parse_head.imagine, parse_head.find),
    Kind(
        "assistant", assistant.is_assistant, assistant.load, None, assistant.imagine, assistant.find
    ),
    Kind("eagle3", eagle_dialects.is_eagle3, eagle3.load, eagle3.student, eagle3.imagine),
    Kind("eagle", eagle_dialects.is_eagle, eagle.load, eagle.student, eagle.imagine),
    Kind("draft model", lambda _: True, draft_model.load, imagine=draft_model.imagine),
)
SHIPPED = "mtp"  # the name of whichever drafter the target ships with
METHODS = {kind.name: kind.student for kind in KINDS if kind.student}
_LOADING_OPTIONS = ("dtype", "quantize", "kv_dtype", "lora", "tensor_parallel", "revision")


def options_of(function: Callable[..., Any]) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    return [each.name for each in parameters if each.default is not each.empty]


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
                options, (*_LOADING_OPTIONS, *cheap_head.OPTIONS, *known), "a drafter's checkpoint"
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
    return cheap_head.attach(made_one, target, platform, _own(precision, {}, platform), **head)


def identify(choice: Any, target: Checkpoint) -> Any:
    """Tells choices apart: checkpoints by their contents, wherever they lie."""
    if isinstance(choice, list | tuple):
        return [identify(each, target) for each in choice]
    if isinstance(choice, Draft):
        return (
            [identify(choice.source, target), choice.options]
            if choice.options
            else identify(choice.source, target)
        )
    if choice == "auto" and target.own_drafter:
        return target.own_drafter.digest()
    if isinstance(choice, os.PathLike) or (
        isinstance(choice, str) and choice not in NAMED and os.path.isdir(choice)
    ):
        return Checkpoint(choice).digest()
    return "none" if choice is None else getattr(choice, "name", choice)


def _shipped(target: Checkpoint, platform: Platform) -> tuple[Checkpoint, Kind] | None:
    found = ((kind.find(target, platform.devices.present), kind) for kind in KINDS if kind.find)
    return next(((draft, kind) for draft, kind in found if draft), None)


def _make(
    source: Any,
    options: dict[str, Any],
    target: Checkpoint,
    platform: Platform,
    precision: Precision,
) -> Drafter:
    if source == "auto" and target.own_drafter:
        return _load(target.own_drafter, target, platform, precision, options)
    if source in ("auto", SHIPPED) and (shipped := _shipped(target, platform)):
        return _load(shipped[0], target, platform, precision, options, shipped[1])
    if source == SHIPPED:
        raise CheckpointError(
            f"{show(target.name)} has no multi-token-prediction module, head or assistant. If it "
            "was converted or fine-tuned, they may have been dropped. Use drafter='auto', the "
            "original checkpoint, or `specjax train --method mtp`."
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
    return _load(draft, target, platform, precision, options)


def _load(
    draft: Checkpoint,
    target: Checkpoint,
    platform: Platform,
    precision: Precision,
    options: dict[str, Any],
    kind: Kind | None = None,
) -> Drafter:
    if not platform.devices.present and not custom.is_saved(draft):
        guesses = (
            each.imagine(draft, target) for each in ([kind] if kind else KINDS) if each.imagine
        )
        tensors = next(filter(None, guesses))
        draft = copy.copy(draft)  # it may be the target's own
        draft.tensors = tensors
    kind = kind or next(kind for kind in KINDS if kind.holds(draft))
    owner = f"{show(draft.name)}, whose kind is {kind.name!r}"
    check_names(options, (*_LOADING_OPTIONS, *options_of(kind.load)), owner)
    own = _own(precision, options, platform)
    others = {name: value for name, value in options.items() if name not in _LOADING_OPTIONS}
    platform = _with_degree(platform, options.get("tensor_parallel"))
    return kind.load(draft.with_adapter(options.get("lora")), target, platform, own, **others)


def _own(precision: Precision, options: dict[str, Any], platform: Platform) -> Precision:
    own = Precision.from_options(precision.as_options() | options)
    if own.dtype is None and platform.device.platform == "tpu":  # which has no float16 products
        return dataclasses.replace(own, dtype="bfloat16")
    return own


def _with_degree(platform: Platform, degree: Any) -> Platform:
    if degree is None:
        return platform
    width = platform.devices.width
    if width % check_integer("A drafter's tensor_parallel", degree, 1):
        raise OptionError(
            f"A drafter's tensor_parallel must divide the engine's, which is {width}, but got "
            f"{degree}."
        )
    return dataclasses.replace(platform, split=Split(int(degree), width))
