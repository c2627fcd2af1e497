"""First weights for the heads of block drafters, with which each chooses as its backbone does."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from specjax.drafters.block.dflash2 import CODEBOOKS
from specjax.drafters.block.dspark import CONFIDENCE

Weights = dict[str, np.ndarray]  # changed in place
Initialiser = Callable[[Weights, Mapping[str, Any], np.random.Generator], None]

_SMALL = 0.02
_ZIPF_EXPONENT = 1.5  # with which a candidate's first probability falls with its rank


def _init_dflash2(weights: Weights, config: Mapping[str, Any], random: np.random.Generator) -> None:
    predecessors, successors = (weights[name] for name in CODEBOOKS)
    predecessors[:] = random.normal(0, _SMALL, predecessors.shape)
    successors[:] = 0


def _init_dspark(weights: Weights, config: Mapping[str, Any], random: np.random.Generator) -> None:
    for name, values in weights.items():
        if name.startswith(("markov_head.markov_w1", f"{CONFIDENCE}.weight")):
            values[:] = random.normal(0, _SMALL, values.shape)
        elif name.startswith("markov_head.markov_w2"):
            values[:] = 0


def _init_lilicorr(
    weights: Weights, config: Mapping[str, Any], random: np.random.Generator
) -> None:
    """Makes a candidate's score depend on its rank alone.

    LiLiCorr does not add the backbone's logits to its scores, which are cosines. So a rank becomes
    an angle in the first two channels, and passes unchanged to the vector that enters a candidate.
    Every vector that leaves one has the angle 0.
    """
    prefix = "lilicorr."
    own = {name.removeprefix(prefix): weights[name] for name in weights if name.startswith(prefix)}
    silent = ("token_proj", "pass_hidden_proj", "down_proj", "out_proj", "out_head")
    for name, values in own.items():
        if name.removesuffix(".weight").endswith(silent):
            values[:] = 0
    for name in ("slot_embedding", "relative_slot_bias", "in_head.weight"):
        own[name][:] = random.normal(0, _SMALL, own[name].shape)
    own["out_head.bias"][0] = 1
    own["anchor_out_head.bias"][0] = 1

    ranks = own["rank_embedding"][0, 0, 0]
    count, width = ranks.shape
    drops = _ZIPF_EXPONENT * np.log1p(np.arange(count)) / config["lilicorr_logit_scale"]
    angles = np.arccos(np.maximum(1 - drops, 0))
    ranks[:] = 0
    ranks[:, :2] = width**0.5 * np.stack([np.cos(angles), np.sin(angles)], axis=1)[:, :width]
    # The inputs are the candidate, the anchor and their product.
    factor_inputs = own["factor_input_proj.weight"]
    factor_inputs[:, width:] *= 0.1
    for passing in (factor_inputs, own["in_head.weight"]):
        passing[:2] = np.eye(*passing[:2].shape)


HEAD_INITIALISERS: dict[str, Initialiser] = {
    "dflash2": _init_dflash2,
    "dspark": _init_dspark,
    "lilicorr": _init_lilicorr,
}
