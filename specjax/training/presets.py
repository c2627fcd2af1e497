"""The method options with which a short run on a CPU gets furthest.

The methods' own defaults follow the published drafters, which had days on accelerators.
"""

from collections.abc import Mapping
from typing import Any

from specjax.checkpoints.checkpoint import Checkpoint
from specjax.drafters.eagle.layout import LEAST_DEPTH, default_taps
from specjax.models.loading.load import abstract_model
from specjax.training.init.common import new_layer_config

_LEAST_VOCABULARY = 16384
_SMALL_HEADS: dict[str, dict[str, Any]] = {
    "dflash": {},
    "dflash2": {"selector_rank": 32, "selector_top_k": 8},
    "lilicorr": {
        "lilicorr_hidden_size": 32,
        "lilicorr_factor_dim": 32,
        "lilicorr_num_layers": 1,
        "lilicorr_num_heads": 2,
    },
    "dspark": {"markov_rank": 64},
}


def cpu_preset(method: object, target: Checkpoint) -> dict[str, Any]:
    if method != "eagle3" and not (isinstance(method, str) and method in _SMALL_HEADS):
        return {}
    model, _ = abstract_model(target.config)
    usual = new_layer_config(target, None)
    layer = {
        "intermediate_size": min(usual["intermediate_size"], 2 * model.hidden_size),
        # To copy from a long prompt, a layer needs many keys, and channels that RoPE hardly turns.
        "num_key_value_heads": usual["num_attention_heads"],
        "rope_theta": 1e7,
    }
    if method != "eagle3":
        return {"layers": 1, "block_size": 4, "layer": layer, "config": _SMALL_HEADS[str(method)]}
    preset: dict[str, Any] = {"draft_steps": 2, "layer": layer}
    if model.depth >= LEAST_DEPTH:
        # Tap 0 is the embedding, with which the drafter starts as an induction head.
        preset["taps"] = [0, *default_taps(model.depth)[1:]]
    if _LEAST_VOCABULARY < model.vocab_size <= 2**16:
        preset["draft_vocab_size"] = _LEAST_VOCABULARY
    return preset


def with_preset(options: Mapping[str, Any], preset: Mapping[str, Any]) -> dict[str, Any]:
    """The user's `options` win, and within a dictionary key by key."""
    merged = {**preset, **options}
    for name, usual in preset.items():
        if isinstance(usual, Mapping) and isinstance(merged[name], Mapping):
            merged[name] = {**usual, **merged[name]}
    return merged
