"""Estimates the speed of plain decoding in a layout, from the chips' peak figures.

A stage's pass takes as long as its reading of weights or its arithmetic, whichever is longer, plus
its reading of the KV cache and its exchanges. Nothing here has been compared with hardware.
"""

import math
from typing import Any

from specjax.core.arrays import size_in_bytes
from specjax.jobs.compile.chips import Chip
from specjax.ops.platforms.meshes import Layout

_ALL_REDUCES_PER_LAYER = 2
_ACTIVATION_BYTES = 2
# The time of an exchange of a few bytes, within a host or slice and beyond it.
_NEAR_SECONDS = 5e-6
_FAR_SECONDS = 25e-6


def pass_seconds(
    stage: Any, active_weights: float, cache_bytes: float, batch: int, chip: Chip, layout: Layout
) -> float:
    """`stage` has the shapes on one chip, which multiplies a token by `active_weights`."""
    reading = _weight_bytes(stage, batch, layout) / chip.bandwidth
    arithmetic = 2 * batch * active_weights / chip.flops
    exchanges = _exchange_seconds(stage, batch, chip, layout)
    return max(reading, arithmetic) + cache_bytes / chip.bandwidth + exchanges


def _weight_bytes(stage: Any, batch: int, layout: Layout) -> float:
    """All but the experts that no token of the batch chooses, on the busiest chip."""
    whole = size_in_bytes((stage.layers, stage.norm, stage.head))
    idle = whole - stage.bytes_per_pass  # for one token
    if not idle:
        return whole
    experts = stage.config.experts
    share_per_token = stage.config.experts_per_token / experts
    expert_bytes = idle / (1 - share_per_token)
    used = 1 - (1 - share_per_token) ** batch
    if layout.expert_parallel:
        # The most on any chip exceeds the mean by about sqrt(2 ln chips) standard deviations.
        own_experts = experts / layout.tensor_parallel
        variance = used * (1 - used) / own_experts
        used = min(used + math.sqrt(2 * math.log(layout.tensor_parallel) * variance), 1)
    return whole - (1 - used) * expert_bytes


def _exchange_seconds(stage: Any, batch: int, chip: Chip, layout: Layout) -> float:
    shards = layout.tensor_parallel
    size = batch * stage.hidden_size * _ACTIVATION_BYTES

    def seconds(size: float, num_devices: int) -> float:
        if num_devices <= chip.links.group:
            return _NEAR_SECONDS + size / chip.links.near
        return _FAR_SECONDS + size / chip.links.far

    total = 0.0
    if shards > 1:
        all_reduces = _ALL_REDUCES_PER_LAYER * len(stage.own_layers)
        total += all_reduces * seconds(2 * size * (shards - 1) / shards, shards)
    if layout.pipeline_parallel > 1:
        total += seconds(size / shards, layout.num_devices)
    return total
