"""Checks the arguments of `train`, and fills in their defaults."""

import math
from typing import Any

import optax

from specjax.training.loop import warm_up_and_cool_down
from specjax.training.steps import default_optimizer
from specjax.utils.errors import OptionError, check_integer, check_number, show

_OWN_TOKENS = 1_000_000  # where nothing else would end the writing of prompts


def read_limits(prompts: Any, own: Any, tokens: Any, minutes: Any) -> tuple[float, float, float]:
    """The seconds in all, the share of self-written prompts, and the most tokens to answer."""
    seconds = math.inf if minutes is None else 60 * check_number("max_minutes", minutes, 0.01, 1e7)
    share = check_number("own_prompts", float(prompts is None) if own is None else own, 0, 1)
    if prompts is None and share < 1:
        raise OptionError("own_prompts is below 1, but there are no other prompts. Give prompts.")
    if tokens is not None:
        return seconds, share, check_integer("data_tokens", tokens, 1)
    return seconds, share, _OWN_TOKENS if share and minutes is None else math.inf


def read_optimizer(optimizer: Any, learning_rate: Any, usual_rate: float) -> tuple[Any, Any]:
    """With the pace of its updates: the user's own optimiser has its own schedule."""
    if optimizer is None:
        rate = usual_rate if learning_rate is None else learning_rate
        rate = check_number("learning_rate", rate, 1e-9, 10)
        return default_optimizer(rate), warm_up_and_cool_down
    if not isinstance(optimizer, optax.GradientTransformation):
        raise OptionError(
            f"optimizer must be one of optax, such as optax.adam(1e-3), but got {show(optimizer)}."
        )
    if learning_rate is not None:
        raise OptionError("An optimizer has its own learning rate. Leave out learning_rate.")
    return optimizer, lambda step, used: 1.0


def batch_shape(size: Any, length: Any, context: int, devices: list[Any]) -> tuple[int, int]:
    each, usual = (2, 1024) if devices[0].platform == "cpu" else (4, 2048)
    longest = min(context - 1, 2**15)
    length = min(usual, longest) if length is None else length
    length = check_integer("For this model, sequence_length", length, 8, longest)
    size = check_integer("batch_size", each * len(devices) if size is None else size, 1, 4096)
    if size % len(devices):
        raise OptionError(
            f"batch_size must be a multiple of the {len(devices)} devices, but got {size}."
        )
    return size, length
