"""Initialises MTP modules: new ones, or copies of those that a checkpoint has."""

import os
from collections.abc import Mapping
from dataclasses import asdict, replace
from functools import partial
from typing import Any, Literal

import numpy as np

from specjax.checkpoints.checkpoint import Checkpoint
from specjax.checkpoints.hf_config import HFConfig
from specjax.checkpoints.tensors import Tensors
from specjax.drafters.draft_model import is_model
from specjax.drafters.mtp import loading
from specjax.drafters.mtp.loading import FORMAT_VERSION, HEAD_TOKENS, SECTION, MtpSpec
from specjax.models.loading.build import build_abstract, check_tensors
from specjax.models.loading.load import abstract_model
from specjax.models.mtp_layouts import MAX_MODULES, SPECULATORS, Names
from specjax.training.init.common import (
    FINE_TUNING_RATE,
    Student,
    commonest_tokens,
    new_config,
    new_layer_config,
    new_student,
)
from specjax.training.init.copying import init_copying_heads
from specjax.training.init.parse_head import parse_head_student
from specjax.utils.errors import CheckpointError, OptionError, check_integer, show

Start = str | os.PathLike[str] | Literal[False] | None


def mtp_student(
    target: Checkpoint,
    token_counts: np.ndarray,
    seed: int,
    /,
    *,
    modules: int | None = None,
    start: Start = None,
    draft_vocab_size: int | None = None,
    draft_steps: int = 3,
    layer: Mapping[str, Any] | None = None,
) -> Student:
    """Returns MTP modules to train, in speculators' format.

    `start` names a checkpoint whose modules are fine-tuned, or is False for new modules. By default
    the target's own are fine-tuned, if it has any.
    """
    if abstract_model(target.config)[0].vision:
        if modules not in (None, 1) or layer is not None or draft_vocab_size is not None:
            raise OptionError("This model's head has one form. Its only option is start.")
        return parse_head_student(target, seed, start)
    source = _source(target, start)
    if source and layer is not None:
        raise OptionError(
            f"layer shapes new modules, but those of {show(source.name)} are to be fine-tuned. "
            "Leave it out, or set start to false."
        )
    old, tensors = loading.read_modules(source, target) if source else (None, {})
    if modules is None:
        modules = len(old.names) if old else 1
    count = check_integer("modules", modules, 1, MAX_MODULES)
    steps = check_integer("draft_steps", draft_steps, 1, 16)
    if source:
        stated = loading.layer_hf_config(source)
        layer = stated.section("text_config").values or stated.values
    else:
        layer = new_layer_config(target, layer)
    if draft_vocab_size is None and old:
        draft_vocab_size = len(token_counts if old.tokens is None else old.tokens)
    tokens = commonest_tokens(token_counts, draft_vocab_size)

    spec = loading.describe_modules(HFConfig(layer, "the new drafter"), SPECULATORS, count, target)
    constants = {}
    if len(tokens) < len(token_counts):
        constants[HEAD_TOKENS] = tokens
        spec = replace(spec, tokens=tokens)
    if old:
        spec = replace(spec, wiring=old.wiring)
    config = new_config("mtp", "MTPDraftModel", layer, target, count if count > 1 else steps)
    config["num_nextn_predict_layers"] = count
    config[SECTION] = {"format_version": FORMAT_VERSION, **asdict(spec.wiring)}
    student = new_student(config, partial(spec.construct, steps=steps), target, seed, constants)
    if not (source and old):
        _init_new_modules(student.weights, spec, target, tokens[token_counts[tokens] > 0])
        return student
    _, old_specs = build_abstract(old.construct)
    check_tensors(source, tensors, old_specs)
    for number, names in enumerate(spec.names):
        old_names = old.names[min(number, len(old.names) - 1)]  # further modules copy the last
        student.weights.update(_copy(old, old_names, tensors, names))
    return student._replace(learning_rate=FINE_TUNING_RATE)


def _source(target: Checkpoint, start: Start) -> Checkpoint | None:
    """Returns the checkpoint whose modules are to be fine-tuned, if there is one."""
    if start is False:
        return None
    if start is None:
        return loading.find(target, has_weights=True)
    source = Checkpoint(start)
    has_modules = loading.is_saved(source) or (
        is_model(source) and loading.find(source, has_weights=True)
    )
    if not has_modules:
        raise CheckpointError(f"start must hold MTP modules, but {show(source.name)} has none.")
    return source


def _init_new_modules(
    weights: dict[str, Any], spec: MtpSpec, target: Checkpoint, seen: np.ndarray
) -> None:
    """Makes the projection rotate the token's embedding, and attention undo the rotation.

    Attention can then copy tokens, while a tied LM head does not predict the input token itself.
    """
    width = spec.config.hidden_size
    for names in spec.names:
        projection = weights[f"{names.projection}.weight"]
        rotation, _ = np.linalg.qr(projection[:, :width])
        projection[:, :width] = rotation
        init_copying_heads(weights, f"{names.block}.self_attn", spec.config.head_dim, target, seen)
        weights[f"{names.block}.self_attn.v_proj.weight"] @= rotation.T


def _copy(old: MtpSpec, theirs: Names, tensors: Tensors, ours: Names) -> dict[str, np.ndarray]:
    """Returns the tensors of the module `theirs`, under the names of the module `ours`."""
    # The block's name may be a prefix of the other parts' names, so it is tried last.
    renames = list(zip(theirs, ours, strict=True))[::-1]
    copied = {}
    for name, tensor in tensors.items():
        for old_part, new_part in renames:
            if name.startswith(f"{old_part}."):
                copied[new_part + name.removeprefix(old_part)] = tensor.read().astype(np.float32)
                break
    if old.state_first:  # speculators' format has the token first
        name = f"{ours.projection}.weight"
        copied[name] = np.roll(copied[name], old.config.hidden_size, axis=1)
    return copied
