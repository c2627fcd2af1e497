"""The sampler of the Pallas back ends."""

from typing import Any

from specjax.ops.api import Sampler
from specjax.ops.pallas.trials import Trials
from specjax.ops.reference.sampling import XlaSampler


def sampler_for(family: str, trials: Trials, interpret: Any) -> Sampler:
    """`family` is "hopper", "triton" or "tpu". `interpret` is its interpreter's parameters."""
    return XlaSampler(branches=True)
