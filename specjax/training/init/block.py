"""Initialises a block drafter, in speculators' format or, for LiLiCorr, in ModelOpt's."""

import math
from collections.abc import Mapping, Sequence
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
from specjax.ops.training.anchored import AnchoredKernels
from specjax.training.init.block_heads import HEAD_INITIALISERS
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

# The config of each new head. These are the keys that the `config` option may change.
_HEAD_CONFIGS: dict[str, dict[str, Any]] = {
    "dflash": {},
    "dflash2": {
        "conv_kernel_size": 2,
        "conv_group_size": 16,
        "selector_rank": 256,
        "selector_top_k": 16,
    },
    "lilicorr": {
        "conv_kernel_size": 2,
        "conv_group_size": 16,
        "lilicorr_candidate_topk": 8,
        "lilicorr_hidden_size": 256,
        "lilicorr_num_layers": 2,
        "lilicorr_num_heads": 8,
        "lilicorr_mlp_ratio": 2,
        "lilicorr_factor_dim": 256,
        "lilicorr_logit_scale": 8,
        "lilicorr_vector_eps": 1e-4,
    },
    "dspark": {
        "markov_rank": 256,
        "markov_head_type": "vanilla",
        "enable_confidence_head": True,
        "confidence_head_with_markov": True,
    },
}


def block_student(
    head: type[DFlashHead],
    target: Checkpoint,
    token_counts: np.ndarray,
    seed: int,
    /,
    *,
    block_size: int = 8,
    layers: int = 2,
    layer: Mapping[str, Any] | None = None,
    taps: Sequence[int] | None = None,
    anchor_first: bool | None = None,
    sliding_window: int | None = None,
    mask_token_id: int | None = None,
    draft_vocab_size: int | None = None,
    config: Mapping[str, Any] | None = None,
    anchors: int | None = None,
    distil: bool = True,
    l1_weight: float = 0,
    position_weights: str = "fixed",
) -> Student:
    """Returns a new block drafter with the given `head`. docs/training.md has the options."""
    target_model, _ = abstract_model(target.config)
    vocab_size = len(token_counts)
    # Other programs can load the heads that rescore candidates only with the whole vocabulary.
    if draft_vocab_size is None and head.name in ("dflash2", "lilicorr"):
        draft_vocab_size = vocab_size
    tokens = commonest_tokens(token_counts, draft_vocab_size)
    is_reduced = len(tokens) < vocab_size
    if mask_token_id is None:  # the last of the rarest tokens
        mask_token_id = vocab_size - 1 - int(token_counts[::-1].argmin())

    block_config = _head_config(head, config, target_model.hidden_size)
    if anchor_first is not None:
        block_config["sample_from_anchor"] = check_flag("anchor_first", anchor_first)
    block_config["block_size"] = check_integer("block_size", block_size, 2, MAX_BLOCK_SIZE)
    block_config["mask_token_id"] = check_integer("mask_token_id", mask_token_id, 0, vocab_size - 1)
    block_config["draft_vocab_size"] = len(tokens)
    depth = target_model.depth
    taps = default_taps(depth) if taps is None else check_layers("taps", taps, depth)
    decoder = _decoder_config(target, layer, layers, sliding_window)
    saved_config = _checkpoint_config(head, decoder, block_config, taps, target)

    files = describe_block(HFConfig(saved_config, "the new drafter"), head.defaults)
    loader = BlockLoader(replace(files, vocabulary=tokens if is_reduced else None), target)
    recipe = LossRecipe(
        anchors=None if anchors is None else check_integer("anchors", anchors, 1),
        distil=check_flag("distil", distil),
        l1_weight=check_number("l1_weight", l1_weight, 0, 1),
        dpace=check_choice("position_weights", position_weights, ("fixed", "dpace")) == "dpace",
    )
    construct = loader.with_stored_names(loader.constructor(head, {}, {}, recipe=recipe))
    constants = reduced_head(target, tokens) if is_reduced else {}
    student = new_student(saved_config, construct, target, seed, constants, AnchoredKernels())
    _init_backbone(student.weights, loader.config)
    if initialise := HEAD_INITIALISERS.get(head.name):
        initialise(student.weights, block_config, np.random.default_rng([seed, 1]))
    return student._replace(calibrate=partial(_scales, target, len(loader.config.windows)))


def _head_config(
    head: type[DFlashHead], overrides: Mapping[str, Any] | None, hidden_size: int
) -> dict[str, Any]:
    """Returns the head's usual config, with the user's `config` option applied."""
    if overrides is None:
        overrides = {}
    if not isinstance(overrides, Mapping):
        raise OptionError(f"config must be a dictionary, but got {show(overrides)}.")
    usual = _HEAD_CONFIGS[head.name]
    if overrides and not usual:
        raise OptionError(f"The method {head.name!r} has no head to configure. Leave out config.")
    check_names(overrides, sorted(usual), f"the config of {head.name!r}")

    config = {"sample_from_anchor": head.name == "dspark", **usual}
    if "conv_group_size" in config:
        config["conv_group_size"] = math.gcd(config["conv_group_size"], hidden_size)
    config |= {key: value for key, value in overrides.items() if value is not None}
    if config.get("markov_rank") == 0:
        config["confidence_head_with_markov"] = False
    return config


def _decoder_config(
    target: Checkpoint, layer: Mapping[str, Any] | None, layers: int, window: int | None
) -> dict[str, Any]:
    count = check_integer("layers", layers, 1, 64)
    decoder = new_layer_config(target, layer) | {"model_type": "qwen3", "attention_bias": True}
    if window is not None:
        decoder |= {
            "sliding_window": check_integer("sliding_window", window, 1),
            "use_sliding_window": True,
        }
    kind = "full_attention" if window is None else "sliding_attention"
    return decoder | {"num_hidden_layers": count, "layer_types": [kind] * count}


def _checkpoint_config(
    head: type[DFlashHead],
    decoder: dict[str, Any],
    block_config: dict[str, Any],
    taps: tuple[int, ...],
    target: Checkpoint,
) -> dict[str, Any]:
    architecture = ARCHITECTURES[head.name]
    if head.name != "lilicorr":
        drafts = block_config["block_size"]
        if not block_config["sample_from_anchor"]:
            drafts -= 1
        return {
            **new_config(head.name, architecture, decoder, target, drafts),
            **block_config,
            "aux_hidden_state_layer_ids": list(taps),
            "sliding_window_non_causal": True,
        }
    section = block_config | {
        "projector_type": head.name,
        "lilicorr_enabled": True,
        "causal": False,
    }
    return decoder | {
        "architectures": [architecture],
        "block_size": block_config["block_size"],
        "num_target_layers": abstract_model(target.config)[0].depth,
        "eagle_aux_hidden_state_layer_ids": list(taps),
        "dflash_config": section | {"target_layer_ids": [tap - 1 for tap in taps]},
    }


def _init_backbone(weights: dict[str, np.ndarray], config: DecoderConfig) -> None:
    """Starts each convolution as the identity, and some attention heads as local ones."""
    for name, values in weights.items():
        if "_conv." in name:
            values[:] = 0
        if name.endswith("base_kernel"):
            values[:, 0] = 1
    for index in range(len(config.windows)):
        _init_local_heads(weights, f"layers.{index}.self_attn", config)


def _init_local_heads(weights: dict[str, np.ndarray], name: str, config: DecoderConfig) -> None:
    """Makes two thirds of the heads attend one to three positions back, through their biases.

    The target's latest hidden states tell most about the next tokens, and a block can see them
    only through attention.
    """
    frequencies = np.array(config.rope.frequencies)
    local_heads = math.ceil(2 * config.heads / 3)
    is_fast = frequencies > 0.01  # only these channels tell neighbouring positions apart
    amplitude = 1.5 * is_fast * (config.head_dim / max(is_fast.sum(), 1)) ** 0.5
    queries = weights[f"{name}.q_proj.bias"].reshape(-1, 2, len(frequencies))
    keys = weights[f"{name}.k_proj.bias"].reshape(-1, 2, len(frequencies))
    for head in range(local_heads):
        distance = 1 + 3 * head // local_heads
        angles = distance * frequencies
        queries[head] = amplitude * np.cos(angles), -amplitude * np.sin(angles)
        keys[head * config.kv_heads // config.heads, 0] = amplitude
    weights[f"{name}.q_norm.weight"] *= 2


def _scales(target: Checkpoint, layers: int, lesson: Lesson) -> dict[str, np.ndarray]:
    """Returns fixed factors for `fc` and for the outputs of the residual branches.

    The taps have no norms, so `fc` evens out the sizes of their channels. The branches are scaled
    to the size of the embedding, which they would otherwise swamp.
    """
    rows = np.asarray(lesson.scored & (lesson.positions > 0))  # a first token's states are outliers
    taps = np.concatenate(lesson.taps, axis=-1)[rows].astype(np.float32)
    channel_rms = np.sqrt((taps**2).sum(axis=0) / max(len(taps), 1)) + 1e-6
    channel_rms = np.maximum(channel_rms, 1e-3 * np.median(channel_rms))

    embedding, _ = stored_tables(target)
    embedded = embedding.rows(np.unique(lesson.tokens)).read().astype(np.float32)
    branch_scale = np.float32(np.clip(2 * np.sqrt((embedded**2).mean()), 0.01, 1))
    branches = [
        f"layers.{n}.{part}"
        for n in range(layers)
        for part in ("self_attn.o_proj", "mlp.down_proj")
    ]
    # The last branch, which only the final norm follows, is left unscaled.
    scales = {f"{name}.weight": np.asarray(branch_scale) for name in branches[:-1]}
    scales["fc.weight"] = (np.median(channel_rms) / channel_rms).astype(np.float32)
    return scales
