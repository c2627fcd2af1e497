"""Splits a model's layers into the stages of a pipeline."""

import numpy as np

from specjax.core.arrays import size_in_bytes
from specjax.models.decoder import Decoder
from specjax.models.target import Target
from specjax.utils.errors import OptionError


def split_layers(model: Target, num_stages: int) -> list[range]:
    """The stages get about equal numbers of weights. The last counts all that is no layer."""
    if num_stages == 1:
        return [range(model.depth)]
    if not isinstance(model, Decoder):
        raise OptionError("Only a family that is built on Decoder runs with pipeline_parallel.")
    if num_stages > model.last_cut + 1:
        shares_cache = model.last_cut + 1 < model.depth
        reason = " Layers that share a KV cache must share a stage." if shares_cache else ""
        raise OptionError(
            f"This model's {model.depth} layers make at most {model.last_cut + 1} stages, but "
            f"pipeline_parallel is {num_stages}. Lower it.{reason}"
        )
    sizes_before = np.cumsum([0, *map(size_in_bytes, model.layers)])
    cuts = [model.depth]
    unassigned = size_in_bytes(model)
    for earlier_stages in range(num_stages - 1, 0, -1):
        wanted = unassigned * earlier_stages / (earlier_stages + 1)
        nearest = int(np.abs(sizes_before - wanted).argmin())
        cut = max(min(nearest, cuts[0] - 1, model.last_cut), earlier_stages)
        cuts.insert(0, cut)
        unassigned = sizes_before[cut]
    return [range(start, stop) for start, stop in zip([0, *cuts], cuts, strict=False)]
