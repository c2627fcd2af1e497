"""The kinds of checkpoint that hold a drafter. A new one is one file and one line here."""

import copy
import dataclasses
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

from specjax.checkpoints import eagle_dialects
from specjax.checkpoints.checkpoint import Checkpoint
from specjax.checkpoints.tensors import Tensors
from specjax.core.errors import OptionError, check_integer, check_names, show
from specjax.core.platform import Platform
from specjax.core.split import Split
from specjax.drafters import custom, draft_model, eagle, eagle3, parse_head
from specjax.drafters import gemma4_assistant as gemma4
from specjax.drafters.lesson import Student
from specjax.drafters.mtp import loading as mtp
from specjax.drafters.mtp.student import student as mtp_student
from specjax.drafters.protocol import Drafter
from specjax.models.precision import Precision


class Kind(NamedTuple):
    """Of checkpoint. The keyword-only arguments of `load` are its options."""

    name: str
    holds: Callable[[Checkpoint], bool] | None  # None if it is only ever part of its target
    load: Callable[..., Drafter]
    student: Callable[..., Student] | None = None  # an untrained one
    # The tensors that a drafter's config implies beside its target, if it looks like this kind's.
    imagine: Callable[[Checkpoint, Checkpoint], Tensors | None] | None = None
    # The one that a target ships with. The flag is whether its weights can be looked at.
    find: Callable[[Checkpoint, bool], Checkpoint | None] | None = None


# The first that fits a checkpoint loads it.
KINDS = (
    Kind("custom", custom.is_saved, custom.load),
    Kind("mtp", mtp.is_saved, mtp.load, mtp_student, mtp.imagine_saved),
    Kind("mtp", None, mtp.load, imagine=mtp.imagine, find=mtp.find),
    Kind("mtp", None, parse_head.load, imagine=parse_head.imagine, find=parse_head.find),
    Kind("assistant", gemma4.is_assistant, gemma4.load, imagine=gemma4.imagine, find=gemma4.find),
    Kind("eagle3", eagle_dialects.is_eagle3, eagle3.load, eagle3.student, eagle3.imagine),
    Kind("eagle", eagle_dialects.is_eagle, eagle.load, eagle.student, eagle.imagine),
    Kind("draft model", lambda _: True, draft_model.load, imagine=draft_model.imagine),
)
METHODS = {kind.name: kind.student for kind in KINDS if kind.student}
LOADING_OPTIONS = ("dtype", "quantize", "kv_dtype", "lora", "tensor_parallel", "revision")


def options_of(function: Callable[..., Any]) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    return [each.name for each in parameters if each.default is not each.empty]


def find_shipped(model: Checkpoint, has_weights: bool) -> tuple[Checkpoint, Kind] | None:
    found = ((kind.find(model, has_weights), kind) for kind in KINDS if kind.find)
    return next(((draft, kind) for draft, kind in found if draft), None)


def load_checkpoint(
    draft: Checkpoint,
    target: Checkpoint,
    platform: Platform,
    precision: Precision,
    options: dict[str, Any],
    kind: Kind | None = None,
) -> Drafter:
    if not platform.devices.present and not custom.is_saved(draft):
        possible = [kind] if kind else [each for each in KINDS if each.holds]
        tensors = next(
            filter(None, (each.imagine(draft, target) for each in possible if each.imagine))
        )
        draft = copy.copy(draft)  # it may be the target's own
        draft.tensors = tensors
    kind = kind or next(kind for kind in KINDS if kind.holds and kind.holds(draft))
    owner = f"{show(draft.name)}, whose kind is {kind.name!r}"
    check_names(options, (*LOADING_OPTIONS, *options_of(kind.load)), owner)
    own = own_precision(precision, options, platform)
    others = {name: value for name, value in options.items() if name not in LOADING_OPTIONS}
    platform = _with_degree(platform, options.get("tensor_parallel"))
    return kind.load(draft.with_adapter(options.get("lora")), target, platform, own, **others)


def own_precision(precision: Precision, options: dict[str, Any], platform: Platform) -> Precision:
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
