"""Recognises the kind of a drafter's checkpoint, and loads it in the precision that was asked."""

import copy
import dataclasses
from functools import partial
from typing import Any

from specjax.checkpoints.checkpoint import Checkpoint
from specjax.checkpoints.tensors import Tensors
from specjax.drafters import custom
from specjax.drafters.block.dialects import stated_kind
from specjax.drafters.common import unsupported
from specjax.drafters.protocol import Drafter
from specjax.drafters.readings.choice import Pair, load_best_reading
from specjax.drafters.registry import (
    KINDS,
    LOADING_OPTIONS,
    DrafterKind,
    options_of,
)
from specjax.models.loading.precision import Precision
from specjax.models.registry import families
from specjax.ops.api import Platform
from specjax.utils.errors import CheckpointError, OptionError, check_integer, check_names, show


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


def load_checkpoint(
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
    draft_precision = precision_of_draft(precision, options, platform)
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


def precision_of_draft(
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
