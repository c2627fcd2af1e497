"""The registry of built-in drafters, and `make_drafter`, which resolves the `drafter` option.

A new drafter takes one entry here: in `KINDS` if it has a checkpoint, and otherwise in `NAMED`.
"""

import copy
import dataclasses
import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from specjax.checkpoints.checkpoint import Checkpoint
from specjax.checkpoints.tensors import Tensors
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
from specjax.drafters.eagle import eagle, eagle3
from specjax.drafters.eagle.dialects import is_eagle, is_eagle3
from specjax.drafters.mtp import gemma4_assistant, parse_head
from specjax.drafters.mtp import loading as mtp
from specjax.drafters.ngram import NgramDrafter
from specjax.drafters.protocol import Drafter, NoDrafter
from specjax.drafters.readings.choice import Pair, load_best_reading
from specjax.drafters.recycle.drafter import Recycle
from specjax.models.loading.precision import Precision
from specjax.models.registry import families
from specjax.ops.api import Platform
from specjax.utils.errors import CheckpointError, OptionError, check_integer, check_names, show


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
MAX_MEMBERS = 8  # of a list of drafters
# The options that every kind of checkpoint takes.
LOADING_OPTIONS = ("dtype", "quantize", "kv_dtype", "lora", "tensor_parallel", "revision")


def options_of(function: Callable[..., Any]) -> list[str]:
    """Returns the names of the function's parameters that have defaults."""
    parameters = inspect.signature(function).parameters.values()
    return [each.name for each in parameters if each.default is not each.empty]


def _find_shipped(model: Checkpoint, has_weights: bool) -> tuple[Checkpoint, DrafterKind] | None:
    """Returns the drafter that `model` ships with, such as its MTP modules."""
    for kind in KINDS:
        draft = kind.find(model, has_weights) if kind.find else None
        if draft:
            return draft, kind
    return None


def _possible_kinds(draft: Checkpoint) -> list[DrafterKind]:
    """Reads only the config, so that a bad drafter is refused before its weights download."""
    unsupported.refuse_by_config(draft)
    stated = stated_kind(draft.config)
    return [kind for kind in KINDS if kind.holds and stated in (None, kind.name)]


def _recognise(draft: Checkpoint, possible: list[DrafterKind]) -> DrafterKind:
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
        f"{', '.join(family.stem for family in families())}."
    )


def _with_dummy_weights(
    draft: Checkpoint, target: Checkpoint, possible: list[DrafterKind]
) -> Checkpoint:
    """Returns a copy of `draft` with the dummy weights of the first kind that its config fits."""
    tensors: Tensors = {}
    for kind in possible:
        found = kind.dummy_weights(draft, target) if kind.dummy_weights else None
        if found:
            tensors = found
            break
    draft = copy.copy(draft)  # the draft may be the target's own checkpoint
    draft.tensors = tensors
    return draft


def _load_checkpoint(
    draft: Checkpoint,
    target: Checkpoint,
    platform: Platform,
    precision: Precision,
    options: dict[str, Any],
    kind: DrafterKind | None = None,
) -> Drafter:
    """Loads a drafter, and measures any options that its config leaves open.

    `platform` and `precision` are the target's. `kind` is recognised unless it is given.
    """
    possible = [kind] if kind else _possible_kinds(draft)
    if not platform.devices.present and not custom.is_saved(draft):
        draft = _with_dummy_weights(draft, target, possible)
    if kind is None:
        kind = _recognise(draft, possible)

    owner = f"{show(draft.name)}, whose kind is {kind.name!r}"
    check_names(options, (*LOADING_OPTIONS, *options_of(kind.load)), owner)
    draft_precision = _draft_precision(precision, options, platform)
    given = {
        name: value
        for name, value in options.items()
        if name not in LOADING_OPTIONS and value is not None
    }
    draft = draft.with_adapter(options.get("lora"))
    draft_platform = _with_tensor_parallel(platform, options.get("tensor_parallel"))
    load = partial(kind.load, draft, target, draft_platform, draft_precision, **given)

    found = kind.ambiguities(draft, target, given) if kind.ambiguities else {}
    ambiguities = {option: values for option, values in found.items() if option not in given}
    if not ambiguities:
        return load()
    pair = Pair(draft, target, platform, precision)
    fixed = draft_precision, sorted(given.items())
    return load_best_reading(load, ambiguities, pair, fixed)


def _draft_precision(
    precision: Precision, options: dict[str, Any], platform: Platform
) -> Precision:
    """Returns the target's `precision`, overridden by the drafter's `options`."""
    own = Precision.from_options(precision.as_options() | options)
    if own.dtype is None and platform.device.platform == "tpu":  # TPUs cannot multiply float16
        return dataclasses.replace(own, dtype="bfloat16")
    return own


def _with_tensor_parallel(platform: Platform, degree: Any) -> Platform:
    if degree is None:
        return platform
    tp_size = platform.devices.tp_size
    if tp_size % check_integer("A drafter's tensor_parallel", degree, 1):
        raise OptionError(
            f"A drafter's tensor_parallel must divide the engine's, which is {tp_size}, but got "
            f"{degree}."
        )
    tp = dataclasses.replace(platform.tp, degree=int(degree))
    platform.devices.connect(tp)
    return dataclasses.replace(platform, tp=tp)


def _check_named(name: str, options: dict[str, Any]) -> None:
    check_names(options, options_of(NAMED[name]), f"the drafter {name!r}")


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
        self.source = source
        self.options = options
        if source == "auto" or custom.names_a_class(source):
            return  # the options cannot be checked until the drafter's kind or class is known
        if source in NAMED:
            _check_named(str(source), options)
            return
        of_any_kind = dict.fromkeys(name for kind in KINDS for name in options_of(kind.load))
        known = (*LOADING_OPTIONS, *cheap_head.OPTIONS, "original", *of_any_kind)
        check_names(options, known, "a drafter's checkpoint")
        Precision.from_options(options)  # raises for a bad value

    def __repr__(self) -> str:
        options = "".join(f", {name}={value!r}" for name, value in self.options.items())
        return f"Draft({self.source!r}{options})"


DrafterChoice = str | os.PathLike[str] | Draft | Drafter | None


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
    head_precision = _draft_precision(precision, {}, platform)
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


def identify(choice: Any, target: Checkpoint) -> Any:
    """Returns a value that identifies a `drafter` option, so that a resumed job can compare it.

    A checkpoint is identified by its contents, and not by its path.
    """
    if isinstance(choice, list | tuple):
        return [identify(each, target) for each in choice]
    if isinstance(choice, Draft):
        source = identify(choice.source, target)
        return [source, choice.options] if choice.options else source
    if choice == "auto" and target.own_drafter:
        return target.own_drafter.digest()
    names_a_folder = isinstance(choice, str) and choice not in NAMED and os.path.isdir(choice)
    if names_a_folder or isinstance(choice, os.PathLike):
        return Checkpoint(choice).digest()
    return "none" if choice is None else getattr(choice, "name", choice)


def named_checkpoint(draft: Draft) -> Checkpoint | None:
    """Returns the checkpoint that the source names. A built-in name or a bare class names none."""
    source: Any = draft.source
    if custom.names_a_class(source):
        source = source.partition("@")[2]
    if not source or source in (*NAMED, SHIPPED):
        return None
    return Checkpoint(source, draft.options.get("revision"))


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
        return _load_checkpoint(target.own_drafter, target, platform, precision, defaults | options)
    if source in ("auto", SHIPPED):
        original, rest = _original(target, options)
        if shipped := _find_shipped(original, has_weights=platform.devices.present):
            draft, kind = shipped
            return _load_checkpoint(draft, target, platform, precision, defaults | rest, kind)
        if source == SHIPPED or original is not target:
            raise CheckpointError(
                f"{show(original.name)} has no multi-token-prediction module or head among its "
                "tensors, nor (as Gemma 4 would) an '-assistant' beside it. If it is a fine-tune "
                "that has lost them, name the model that it came from: Draft('mtp', original=...). "
                "Otherwise use drafter='auto'."
            )
    if source in NAMED:
        _check_named(str(source), options)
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
    return _load_checkpoint(draft, target, platform, precision, defaults | options)
