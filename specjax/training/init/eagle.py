"""Initialises EAGLE and EAGLE-3 drafters."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from specjax.checkpoints.checkpoint import Checkpoint
from specjax.checkpoints.hf_config import HFConfig
from specjax.drafters.common.draft_files import DraftFiles, flatten_config
from specjax.drafters.eagle.eagle import Eagle
from specjax.drafters.eagle.eagle3 import Eagle3
from specjax.drafters.eagle.layout import read_wiring
from specjax.drafters.eagle.loading import EagleLoader
from specjax.models.loading.load import abstract_model, stored_tables
from specjax.training.init.common import (
    Student,
    commonest_tokens,
    new_config,
    new_layer_config,
    new_student,
    reduced_head,
)
from specjax.training.init.copying import init_copying_heads, start_as_induction_head
from specjax.utils.errors import check_flag, check_integer


def eagle_student(
    target: Checkpoint,
    token_counts: np.ndarray,
    seed: int,
    /,
    *,
    layer: Mapping[str, Any] | None = None,
) -> Student:
    """Returns a new EAGLE in the original format, without the bias that vLLM would drop."""
    config = new_layer_config(target, layer)
    config |= {"architectures": ["LlamaForCausalLM"], "bias": False}
    files = DraftFiles("original", HFConfig(config, "the new drafter"), {})
    construct = partial(Eagle, EagleLoader(files, target))
    return new_student(config, construct, target, seed, constants={})


def eagle3_student(
    target: Checkpoint,
    token_counts: np.ndarray,
    seed: int,
    /,
    *,
    draft_vocab_size: int | None = None,
    draft_steps: int = 3,
    taps: Sequence[int] | None = None,
    layer: Mapping[str, Any] | None = None,
    store_head: bool = True,
) -> Student:
    """Returns a new EAGLE-3 in speculators' format.

    Its LM head is frozen: the target's rows for the commonest tokens.
    """
    target_model, _ = abstract_model(target.config)
    steps = check_integer("draft_steps", draft_steps, 1, 16)
    tokens = commonest_tokens(token_counts, draft_vocab_size)
    vocabulary = tokens if len(tokens) < target_model.vocab_size else None

    layer_config = new_layer_config(target, layer)
    config = _eagle3_config(layer_config, target, len(tokens), steps)
    hf_config = flatten_config(HFConfig(config, "the new drafter"))
    files = DraftFiles("speculators", hf_config, {}, vocabulary=vocabulary)
    wiring = read_wiring(files, target_model.depth, taps, flags={})
    config["eagle_aux_hidden_state_layer_ids"] = list(wiring.taps)

    constants = reduced_head(target, tokens, check_flag("store_head", store_head))
    if store_head:
        # If the embedding is missing, speculators copies the target's only when its own
        # uninitialised memory happens to hold a NaN.
        embedding, _ = stored_tables(target)
        constants["embed_tokens.weight"] = embedding.read()
    loader = EagleLoader(files, target)
    construct = partial(Eagle3, wiring, loader, steps=steps)
    student = new_student(config, construct, target, seed, constants)
    seen = tokens[token_counts[tokens] > 0]
    init_copying_heads(
        student.weights, "layers.0.self_attn", layer_config["head_dim"], target, seen
    )
    if 0 in wiring.taps:
        weights = {"fc": student.weights["fc.weight"]}
        for name in ("q_proj", "k_proj"):
            weights[name] = student.weights[f"layers.0.self_attn.{name}.weight"]
        embedded = stored_tables(target)[0].rows(seen).read()
        start_as_induction_head(weights, loader.config.rope.frequencies, embedded)
    return student


def _eagle3_config(
    layer: dict[str, Any], target: Checkpoint, draft_vocab_size: int, draft_tokens: int
) -> dict[str, Any]:
    """Turns every optional norm on, since hidden states differ widely in scale between layers."""
    return {
        **new_config("eagle3", "Eagle3DraftModel", layer, target, draft_tokens),
        "draft_vocab_size": draft_vocab_size,
        "tie_word_embeddings": False,
        "fc_norm": True,
        "norm_before_residual": True,
        "norm_output": True,
    }
