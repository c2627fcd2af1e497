"""A new block drafter: in the layout of speculators, or for LiLiCorr in that of ModelOpt."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from specjax.checkpoints.checkpoint import Checkpoint
from specjax.checkpoints.hf_config import HFConfig
from specjax.drafters.block.dflash import DFlashHead
from specjax.drafters.block.dialects import ARCHITECTURES, describe_block
from specjax.drafters.block.layout import MAX_BLOCK_SIZE
from specjax.drafters.block.loading import BlockLoader
from specjax.drafters.block.loss import LossRecipe
from specjax.drafters.eagle.layout import default_taps
from specjax.drafters.lesson import Lesson
from specjax.models.config import DecoderConfig
from specjax.models.loading.load import abstract_model, stored_tables
from specjax.ops.training import anchored
from specjax.training.init.common import (
    Student,
    commonest_tokens,
    new_config,
    new_layer_config,
    new_student,
    reduced_head,
)
from specjax.utils.errors import (
    OptionError,
    check_choice,
    check_flag,
    check_integer,
    check_layers,
    check_names,
    check_number,
    show,
)


def block_student(
    head: type[DFlashHead],
    target: Checkpoint,
    token_counts: np.ndarray,
    seed: int,
    /,
    *,
    block_size: int = 8,
    layers: int = 2,
    layer: Any = None,
    taps: Any = None,
    anchor_first: bool | None = None,
    sliding_window: int | None = None,
    mask_token_id: int | None = None,
    draft_vocab_size: int | None = None,
    config: Any = None,
    anchors: int | None = None,
    distil: bool = True,
    l1_weight: float = 0,
    position_weights: str = "fixed",
) -> Student:
    target_model, whole = abstract_model(target.config)[0], len(token_counts)
    # Other programs read the heads that choose among candidates only with the whole vocabulary.
    usual_size = whole if head.name in ("dflash2", "lilicorr") else None
    tokens = commonest_tokens(
        token_counts, usual_size if draft_vocab_size is None else draft_vocab_size
    )
    unused = whole - 1 - int(token_counts[::-1].argmin())
    own = {"sample_from_anchor": False, **head.usual}
    if "conv_group_size" in own:
        own["conv_group_size"] = math.gcd(own["conv_group_size"], target_model.hidden_size)
    own |= _changes(head, config)
    if own.get("markov_rank") == 0:
        own["confidence_head_with_markov"] = False
    if anchor_first is not None:
        own["sample_from_anchor"] = check_flag("anchor_first", anchor_first)
    own |= {
        "block_size": check_integer("block_size", block_size, 2, MAX_BLOCK_SIZE),
        "mask_token_id": check_integer(
            "mask_token_id", unused if mask_token_id is None else mask_token_id, 0, whole - 1
        ),
        "draft_vocab_size": len(tokens),
    }
    taps = (
        default_taps(target_model.depth)
        if taps is None
        else check_layers("taps", taps, target_model.depth)
    )
    saved = _config(head, _decoder(target, layer, layers, sliding_window), own, taps, target)

    files = describe_block(HFConfig(saved, "the new drafter"), head.defaults)
    loader = BlockLoader(replace(files, vocabulary=tokens if len(tokens) < whole else None), target)
    recipe = LossRecipe(
        None if anchors is None else check_integer("anchors", anchors, 1),
        check_flag("distil", distil),
        check_number("l1_weight", l1_weight, 0, 1),
        check_choice("position_weights", position_weights, ("fixed", "dpace")) == "dpace",
    )
    construct = loader.as_spelled(loader.builder(head, {}, {}, recipe=recipe))
    constants = reduced_head(target, tokens) if len(tokens) < whole else {}
    made = new_student(saved, construct, target, seed, constants, anchored)
    _start_backbone(made.weights, loader.config)
    head.start(made.weights, np.random.default_rng([seed, 1]))
    return made._replace(calibrate=partial(_units, target, len(loader.config.windows)))


def _changes(head: type[DFlashHead], config: Any) -> Mapping[str, Any]:
    if not isinstance(config, Mapping | None):
        raise OptionError(f"config must be a dictionary, but got {show(config)}.")
    known = head.usual.keys() - {"sample_from_anchor"}
    if config and not known:
        raise OptionError(f"The method {head.name!r} has no head to configure. Leave out config.")
    check_names(config or {}, sorted(known), f"the config of {head.name!r}")
    return {key: value for key, value in (config or {}).items() if value is not None}


def _decoder(target: Checkpoint, layer: Any, layers: Any, window: Any) -> dict[str, Any]:
    count = check_integer("layers", layers, 1, 64)
    decoder = new_layer_config(target, layer) | {"model_type": "qwen3", "attention_bias": True}
    if window is not None:
        decoder |= {
            "sliding_window": check_integer("sliding_window", window, 1),
            "use_sliding_window": True,
        }
    kind = "full_attention" if window is None else "sliding_attention"
    return decoder | {"num_hidden_layers": count, "layer_types": [kind] * count}


def _config(
    head: type[DFlashHead],
    decoder: dict[str, Any],
    own: dict[str, Any],
    taps: tuple[int, ...],
    target: Checkpoint,
) -> dict[str, Any]:
    architecture = ARCHITECTURES[head.name]
    if head.name != "lilicorr":
        drafts = own["block_size"] - (not own["sample_from_anchor"])
        shared = new_config(head.name, architecture, decoder, target, drafts)
        return (
            shared
            | own
            | {"aux_hidden_state_layer_ids": list(taps), "sliding_window_non_causal": True}
        )
    section = own | {"projector_type": head.name, "lilicorr_enabled": True, "causal": False}
    return decoder | {
        "architectures": [architecture],
        "block_size": own["block_size"],
        "num_target_layers": abstract_model(target.config)[0].depth,
        "eagle_aux_hidden_state_layer_ids": list(taps),
        "dflash_config": section | {"target_layer_ids": [tap - 1 for tap in taps]},
    }


def _start_backbone(weights: dict[str, np.ndarray], config: DecoderConfig) -> None:
    for name, values in weights.items():
        if "_conv." in name:
            values[:] = 0
        if name.endswith("base_kernel"):
            values[:, 0] = 1
    for index in range(len(config.windows)):
        _look_back(weights, f"layers.{index}.self_attn", config)


def _look_back(weights: dict[str, np.ndarray], name: str, config: DecoderConfig) -> None:
    """Makes two thirds of the heads attend one to three positions back, through their biases.

    A row can see the target's latest state, which tells most, in no other way.
    """
    frequencies, heads = np.array(config.rope.frequencies), -(-2 * config.heads // 3)
    fast = frequencies > 0.01
    size = 1.5 * fast * (config.head_dim / max(fast.sum(), 1)) ** 0.5
    queries, keys = (weights[f"{name}.{n}_proj.bias"].reshape(-1, 2, len(fast)) for n in "qk")
    for head in range(heads):
        turns = (1 + 3 * head // heads) * frequencies
        queries[head] = size * np.cos(turns), -size * np.sin(turns)
        keys[head * config.kv_heads // config.heads, 0] = size
    weights[f"{name}.q_norm.weight"] *= 2


def _units(target: Checkpoint, layers: int, lesson: Lesson) -> dict[str, np.ndarray]:
    """Taps have no norms of their own, and a branch's output must not drown the small embedding."""
    rows = np.asarray(lesson.scored & (lesson.positions > 0))  # a first token's states are outliers
    taps = np.concatenate(lesson.taps, axis=-1)[rows].astype(np.float32)
    sizes = np.sqrt((taps**2).sum(axis=0) / max(len(taps), 1)) + 1e-6
    sizes = np.maximum(sizes, 1e-3 * np.median(sizes))
    embedded = stored_tables(target)[0].rows(np.unique(lesson.tokens)).read().astype(np.float32)
    branch = np.float32(np.clip(2 * np.sqrt((embedded**2).mean()), 0.01, 1))
    names = [
        f"layers.{n}.{part}"
        for n in range(layers)
        for part in ("self_attn.o_proj", "mlp.down_proj")
    ]
    units = {f"{name}.weight": np.asarray(branch) for name in names[:-1]}
    return units | {"fc.weight": (np.median(sizes) / sizes).astype(np.float32)}
