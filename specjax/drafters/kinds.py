"""The kinds of checkpoint that hold a drafter. A new one is one file and one line here."""

import copy
import dataclasses
import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from specjax.checkpoints.checkpoint import Checkpoint
from specjax.checkpoints.tensors import Tensors
from specjax.core.parallel.tensor_parallel import TensorParallel
from specjax.drafters import custom, draft_model
from specjax.drafters.block import loading as block
from specjax.drafters.block.dflash import Head
from specjax.drafters.block.dflash2 import Selector
from specjax.drafters.block.dialects import stated_kind
from specjax.drafters.block.dspark import Spark
from specjax.drafters.block.lilicorr import Lattice
from specjax.drafters.block.student import student as block_student
from specjax.drafters.common import unsupported as look_alikes
from specjax.drafters.common.draft_files import Ambiguities
from specjax.drafters.eagle import dialects as eagle_dialects
from specjax.drafters.eagle import eagle, eagle3
from specjax.drafters.lesson import Student
from specjax.drafters.mtp import gemma4_assistant as gemma4
from specjax.drafters.mtp import loading as mtp
from specjax.drafters.mtp import parse_head
from specjax.drafters.mtp.student import student as mtp_student
from specjax.drafters.protocol import Drafter
from specjax.drafters.readings.choice import Pair, load_best_reading
from specjax.models.loading.precision import Precision
from specjax.models.registry import FAMILIES
from specjax.ops.api import Platform
from specjax.utils.errors import CheckpointError, OptionError, check_integer, check_names, show


class Kind(NamedTuple):
    """Of checkpoint. The keyword-only arguments of `load` are its options."""

    name: str
    holds: Callable[[Checkpoint], bool] | None  # None if it is only ever part of its target
    load: Callable[..., Drafter]
    student: Callable[..., Student] | None = None  # an untrained one
    # The tensors that a drafter's config implies beside its target, if it looks like this kind's.
    dummy_weights: Callable[[Checkpoint, Checkpoint], Tensors | None] | None = None
    # The one that a target ships with. The flag is whether its weights can be looked at.
    find: Callable[[Checkpoint, bool], Checkpoint | None] | None = None
    # The options of `load` that the config leaves open. It takes the user's options last.
    ambiguities: Callable[[Checkpoint, Checkpoint, Mapping[str, Any]], Ambiguities] | None = None


def _block(head: type[Head]) -> Kind:
    functions: Any = block.holds, block.load, block_student, block.dummy_weights
    bound = (partial(function, head) for function in functions)
    return Kind(head.name, *bound)._replace(ambiguities=partial(block.ambiguities, head))


# The first that fits a checkpoint loads it.
KINDS = (
    Kind("custom", custom.is_saved, custom.load),
    Kind(
        "mtp",
        mtp.is_saved,
        mtp.load,
        mtp_student,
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
    *map(_block, (Head, Selector, Lattice, Spark)),
    Kind(
        "eagle3",
        eagle_dialects.is_eagle3,
        eagle3.load,
        eagle3.student,
        eagle3.dummy_weights,
        ambiguities=eagle3.ambiguities,
    ),
    Kind(
        "eagle",
        eagle_dialects.is_eagle,
        eagle.load,
        eagle.student,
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
METHODS = {kind.name: kind.student for kind in KINDS if kind.student}
LOADING_OPTIONS = ("dtype", "quantize", "kv_dtype", "lora", "tensor_parallel", "revision")


def options_of(function: Callable[..., Any]) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    return [each.name for each in parameters if each.default is not each.empty]


def find_shipped(model: Checkpoint, has_weights: bool) -> tuple[Checkpoint, Kind] | None:
    found = ((kind.find(model, has_weights), kind) for kind in KINDS if kind.find)
    return next(((draft, kind) for draft, kind in found if draft), None)


def _possible_kinds(draft: Checkpoint) -> list[Kind]:
    """By the config alone, so that a refusal comes before a download."""
    look_alikes.refuse_by_config(draft)
    stated = stated_kind(draft.config)
    return [kind for kind in KINDS if kind.holds and stated in (None, kind.name)]


def _recognise(draft: Checkpoint, possible: list[Kind]) -> Kind:
    if possible and not custom.is_saved(draft):
        look_alikes.refuse_by_tensors(draft)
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
        imagined = (each.dummy_weights(draft, target) for each in possible if each.dummy_weights)
        draft = copy.copy(draft)  # it may be the target's own
        draft.tensors = next(filter(None, imagined), {})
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
