"""Initialises EAGLE and EAGLE-3 drafters."""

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
    teach_copying,
)
from specjax.utils.errors import check_flag, check_integer


def eagle_student(
    target: Checkpoint,
    token_counts: np.ndarray,
    seed: int,
    /,
    *,
    layer: Any = None,
) -> Student:
    """In the original layout, without the bias that vLLM would drop."""
    config = new_layer_config(target, layer)
    config |= {"architectures": ["LlamaForCausalLM"], "bias": False}
    files = DraftFiles("original", HFConfig(config, "the new drafter"), {})
    construct = partial(Eagle, EagleLoader(files, target))
    return new_student(config, construct, target, seed, {})


def eagle3_student(
    target: Checkpoint,
    token_counts: np.ndarray,
    seed: int,
    /,
    *,
    draft_vocab_size: int | None = None,
    draft_steps: int = 3,
    taps: Any = None,
    layer: Any = None,
    store_head: bool = True,
) -> Student:
    """In the layout of speculators. Its head is the target's rows for the commonest tokens."""
    target_model, _ = abstract_model(target.config)
    whole, steps = target_model.vocab_size, check_integer("draft_steps", draft_steps, 1, 16)
    size = len(tokens := commonest_tokens(token_counts, draft_vocab_size))

    layer = new_layer_config(target, layer)
    config = speculators_config(layer, target, size, steps)
    hf_config = flatten_config(HFConfig(config, "the new drafter"))
    files = DraftFiles("speculators", hf_config, {}, vocabulary=tokens if size < whole else None)
    wiring = read_wiring(files, target_model.depth, taps, {})
    config["eagle_aux_hidden_state_layer_ids"] = list(wiring.taps)

    constants = reduced_head(target, tokens, check_flag("store_head", store_head))
    if store_head:
        # Without it, speculators takes the target's only if its unset memory holds a NaN.
        constants["embed_tokens.weight"] = stored_tables(target)[0].read()
    construct = partial(Eagle3, wiring, EagleLoader(files, target), steps=steps)
    made = new_student(config, construct, target, seed, constants)
    seen = tokens[token_counts[tokens] > 0]
    teach_copying(made.weights, "layers.0.self_attn", layer["head_dim"], target, seen)
    return made


def speculators_config(
    layer: dict[str, Any], target: Checkpoint, draft_vocab_size: int, draft_tokens: int
) -> dict[str, Any]:
    """Every optional norm is on: residual streams differ widely in scale between layers."""
    return {
        **new_config("eagle3", "Eagle3DraftModel", layer, target, draft_tokens),
        "draft_vocab_size": draft_vocab_size,
        "tie_word_embeddings": False,
        **dict.fromkeys(("fc_norm", "norm_before_residual", "norm_output"), True),
    }
