"""MTP modules to train: new ones, or copies of those that a checkpoint has."""

from dataclasses import asdict, replace
from functools import partial
from typing import Any

import numpy as np

from specjax.checkpoints.checkpoint import Checkpoint
from specjax.checkpoints.hf_config import HFConfig
from specjax.checkpoints.tensors import Tensors
from specjax.drafters.draft_model import is_model
from specjax.drafters.mtp import loading
from specjax.drafters.mtp.loading import FORMAT_VERSION, HEAD_TOKENS, SECTION, MtpSpec
from specjax.models.loading.build import check_tensors, outline
from specjax.models.mtp_layouts import MAX_MODULES, SPECULATORS, Names
from specjax.training.init.common import (
    Student,
    commonest_tokens,
    new_config,
    new_layer_config,
    new_student,
    teach_copying,
)
from specjax.utils.errors import CheckpointError, OptionError, check_integer, show

_FINE_TUNING_RATE = 2e-4


def mtp_student(
    target: Checkpoint,
    token_counts: np.ndarray,
    seed: int,
    /,
    *,
    modules: int | None = None,
    start: Any = None,
    draft_vocab_size: int | None = None,
    draft_steps: int = 3,
    layer: Any = None,
) -> Student:
    """`start` has the modules to go on from, or is False. The default is the target."""
    source = _source(target, start)
    if source and layer is not None:
        raise OptionError(
            f"layer shapes new modules, but those of {show(source.name)} are to be fine-tuned. "
            "Leave it out, or set start to false."
        )
    old, tensors = loading.read_modules(source, target) if source else (None, {})
    count = (len(old.names) if old else 1) if modules is None else modules
    count = check_integer("modules", count, 1, MAX_MODULES)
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
    pruned = {HEAD_TOKENS: tokens} if len(tokens) < len(token_counts) else {}
    spec = replace(spec, wiring=(old or spec).wiring, tokens=pruned.get(HEAD_TOKENS))
    config = new_config("mtp", "MTPDraftModel", layer, target, count if count > 1 else steps)
    config["num_nextn_predict_layers"] = count
    config[SECTION] = {"format_version": FORMAT_VERSION, **asdict(spec.wiring)}
    made = new_student(config, partial(spec.construct, steps=steps), target, seed, pruned)
    if not (source and old):
        _start_anew(made.weights, spec, target, tokens[token_counts[tokens] > 0])
        return made
    check_tensors(source, tensors, outline(old.construct)[1])
    for number, names in enumerate(spec.names):
        made.weights.update(_copy(old, old.names[min(number, len(old.names) - 1)], tensors, names))
    return made._replace(learning_rate=_FINE_TUNING_RATE)


def _source(target: Checkpoint, start: Any) -> Checkpoint | None:
    if start is None or start is False:
        return loading.find(target, has_weights=True) if start is None else None
    source = Checkpoint(start)
    if not (loading.is_saved(source) or (is_model(source) and loading.find(source, True))):
        raise CheckpointError(f"start must hold MTP modules, but {show(source.name)} has none.")
    return source


def _start_anew(
    weights: dict[str, Any], spec: MtpSpec, target: Checkpoint, seen: np.ndarray
) -> None:
    """The projection turns the token, so that attention can copy it but a tied head not read it."""
    width = spec.config.hidden_size
    for names in spec.names:
        projection = weights[f"{names.projection}.weight"]
        projection[:, :width] = turn = np.linalg.qr(projection[:, :width])[0]
        teach_copying(weights, f"{names.block}.self_attn", spec.config.head_dim, target, seen)
        weights[f"{names.block}.self_attn.v_proj.weight"] @= turn.T


def _copy(old: MtpSpec, theirs: Names, tensors: Tensors, ours: Names) -> dict[str, np.ndarray]:
    renames = [(f"{a}.", f"{b}.") for a, b in zip(theirs, ours, strict=True)][
        ::-1
    ]  # the block last
    copied = {}
    for name, tensor in tensors.items():
        if renamed := [b + name.removeprefix(a) for a, b in renames if name.startswith(a)]:
            copied[renamed[0]] = tensor.read().astype(np.float32)
    if old.state_first:
        name = f"{ours.projection}.weight"
        copied[name] = np.roll(copied[name], old.config.hidden_size, axis=1)
    return copied
