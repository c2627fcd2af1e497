"""Turns the `drafter` option into a drafter."""

import copy
import dataclasses
import inspect
import os
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from specjax.checkpoints.checkpoint import Checkpoint
from specjax.checkpoints.tensors import Tensors
from specjax.core.parallel.tensor_parallel import TensorParallel
from specjax.drafters import cheap_head, custom, draft_model
from specjax.drafters.block import loading as block
from specjax.drafters.block.dflash import DFlashHead
from specjax.drafters.block.dflash2 import DFlash2Head
from specjax.drafters.block.dialects import stated_kind
from specjax.drafters.block.dspark import DSparkHead
from specjax.drafters.block.lilicorr import LiLiCorrHead
from specjax.drafters.common import unsupported
from specjax.drafters.common.draft_files import Ambiguities
from specjax.drafters.composite import Composite
from specjax.drafters.eagle import dialects as eagle_dialects
from specjax.drafters.eagle import eagle, eagle3
from specjax.drafters.mtp import gemma4_assistant as gemma4
from specjax.drafters.mtp import loading as mtp
from specjax.drafters.mtp import parse_head
from specjax.drafters.ngram import NgramDrafter
from specjax.drafters.protocol import Drafter, NoDrafter
from specjax.drafters.readings.choice import Pair, load_best_reading
from specjax.drafters.recycle import Recycle
from specjax.models.loading.precision import Precision
from specjax.models.registry import FAMILIES
from specjax.ops.api import Platform
from specjax.utils.errors import CheckpointError, OptionError, check_integer, check_names, show


class Kind(NamedTuple):
    """Of checkpoint. The keyword-only arguments of `load` are its options."""

    name: str
    holds: Callable[[Checkpoint], bool] | None  # None if it is only ever part of its target
    load: Callable[..., Drafter]
    # The tensors that a drafter's config implies beside its target, if it looks like this kind's.
    dummy_weights: Callable[[Checkpoint, Checkpoint], Tensors | None] | None = None
    # The one that a target ships with. The flag is whether its weights can be looked at.
    find: Callable[[Checkpoint, bool], Checkpoint | None] | None = None
    # The options of `load` that the config leaves open. It takes the user's options last.
    ambiguities: Callable[[Checkpoint, Checkpoint, Mapping[str, Any]], Ambiguities] | None = None


def _block(head: type[DFlashHead]) -> Kind:
    functions: Any = block.holds, block.load, block.dummy_weights
    bound = (partial(function, head) for function in functions)
    return Kind(head.name, *bound)._replace(ambiguities=partial(block.ambiguities, head))


BLOCK_HEADS = DFlashHead, DFlash2Head, LiLiCorrHead, DSparkHead
# The first that fits a checkpoint loads it.
KINDS = (
    Kind("custom", custom.is_saved, custom.load),
    Kind(
        "mtp",
        mtp.is_saved,
        mtp.load,
        mtp.dummy_saved_weights,
        ambiguities=mtp.ambiguities,
    ),
    Kind(
        "mtp",
        None,
        mtp.load,
        dummy_weights=mtp.dummy_weights,
        find=mtp.find,
        ambiguities=mtp.ambiguities,
    ),
    Kind(
        "mtp", None, parse_head.load, dummy_weights=parse_head.dummy_weights, find=parse_head.find
    ),
    Kind(
        "assistant",
        gemma4.is_assistant,
        gemma4.load,
        dummy_weights=gemma4.dummy_weights,
        find=gemma4.find,
        ambiguities=gemma4.ambiguities,
    ),
    *map(_block, BLOCK_HEADS),
    Kind(
        "eagle3",
        eagle_dialects.is_eagle3,
        eagle3.load,
        eagle3.dummy_weights,
        ambiguities=eagle3.ambiguities,
    ),
    Kind(
        "eagle",
        eagle_dialects.is_eagle,
        eagle.load,
        eagle.dummy_weights,
        ambiguities=eagle.ambiguities,
    ),
    Kind(
        "draft model",
        draft_model.is_model,
        draft_model.load,
        dummy_weights=draft_model.dummy_weights,
    ),
)
LOADING_OPTIONS = ("dtype", "quantize", "kv_dtype", "lora", "tensor_parallel", "revision")


def options_of(function: Callable[..., Any]) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    return [each.name for each in parameters if each.default is not each.empty]


def find_shipped(model: Checkpoint, has_weights: bool) -> tuple[Checkpoint, Kind] | None:
    found = ((kind.find(model, has_weights), kind) for kind in KINDS if kind.find)
    return next(((draft, kind) for draft, kind in found if draft), None)


def _possible_kinds(draft: Checkpoint) -> list[Kind]:
    """By the config alone, so that a refusal comes before a download."""
    unsupported.refuse_by_config(draft)
    stated = stated_kind(draft.config)
    return [kind for kind in KINDS if kind.holds and stated in (None, kind.name)]


def _recognise(draft: Checkpoint, possible: list[Kind]) -> Kind:
    if possible and not custom.is_saved(draft):
        unsupported.refuse_by_tensors(draft)
    for kind in possible:
        if kind.holds and kind.holds(draft):
            return kind
    named = stated_kind(draft.config) or draft.config.architecture or draft.config.get("model_type")
    known = ", ".join(dict.fromkeys(kind.name for kind in KINDS))
    raise CheckpointError(
        f"{show(draft.name)} is no drafter that specjax knows: its config is of the type "
        f"{show(named)}. The known kinds are {known}. A draft model must be one of "
        f"{', '.join(family.stem for family in FAMILIES)}."
    )


def load_checkpoint(
    draft: Checkpoint,
    target: Checkpoint,
    platform: Platform,
    precision: Precision,
    options: dict[str, Any],
    kind: Kind | None = None,
) -> Drafter:
    possible = [kind] if kind else _possible_kinds(draft)
    # Without weights, or with quantised ones that are not worth a download, the config tells.
    if (draft.is_quantised or not platform.devices.present) and not custom.is_saved(draft):
        dummies = (each.dummy_weights(draft, target) for each in possible if each.dummy_weights)
        draft = copy.copy(draft)  # it may be the target's own
        draft.tensors = next(filter(None, dummies), {})
    kind = kind or _recognise(draft, possible)
    draft.refuse_if_quantised()
    owner = f"{show(draft.name)}, whose kind is {kind.name!r}"
    check_names(options, (*LOADING_OPTIONS, *options_of(kind.load)), owner)
    own = own_precision(precision, options, platform)
    given = {
        name: value
        for name, value in options.items()
        if name not in LOADING_OPTIONS and value is not None
    }
    draft = draft.with_adapter(options.get("lora"))
    own_platform = _with_degree(platform, options.get("tensor_parallel"))
    load = partial(kind.load, draft, target, own_platform, own, **given)
    found = kind.ambiguities(draft, target, given) if kind.ambiguities else {}
    ambiguities = {option: values for option, values in found.items() if option not in given}
    if not ambiguities:
        return load()
    pair = Pair(draft, target, platform, precision)
    return load_best_reading(load, ambiguities, pair, fixed=(own, sorted(given.items())))


def own_precision(precision: Precision, options: dict[str, Any], platform: Platform) -> Precision:
    own = Precision.from_options(precision.as_options() | options)
    if own.dtype is None and platform.device.platform == "tpu":  # which has no float16 products
        return dataclasses.replace(own, dtype="bfloat16")
    return own


def _with_degree(platform: Platform, degree: Any) -> Platform:
    if degree is None:
        return platform
    width = platform.devices.tp_size
    if width % check_integer("A drafter's tensor_parallel", degree, 1):
        raise OptionError(
            f"A drafter's tensor_parallel must divide the engine's, which is {width}, but got "
            f"{degree}."
        )
    return dataclasses.replace(platform, tp=TensorParallel(int(degree), width))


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
