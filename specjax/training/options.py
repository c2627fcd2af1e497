"""Checks the arguments of `train`, and fills in their defaults."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import optax

from specjax.training.loop import warm_up_and_cool_down
from specjax.training.steps import default_optimizer
from specjax.utils.errors import OptionError, check_integer, check_number, show

_OWN_TOKENS = 1_000_000  # limits the data if the target writes prompts and no other limit is given


class Limits(NamedTuple):
    seconds: float  # for the data and the training together
    own_share: float  # of the prompts, that the target writes itself
    tokens: float  # the most scored tokens in the corpus


def read_limits(
    prompts: object, own_prompts: float | None, data_tokens: int | None, max_minutes: float | None
) -> Limits:
    seconds = math.inf
    if max_minutes is not None:
        seconds = 60 * check_number("max_minutes", max_minutes, 0.01, 1e7)
    if own_prompts is None:
        own_prompts = 1.0 if prompts is None else 0.0
    own_share = check_number("own_prompts", own_prompts, 0, 1)
    if prompts is None and own_share < 1:
        raise OptionError("own_prompts is below 1, but there are no other prompts. Give prompts.")
    tokens = math.inf
    if data_tokens is not None:
        tokens = check_integer("data_tokens", data_tokens, 1)
    elif own_share > 0 and max_minutes is None:
        tokens = _OWN_TOKENS
    return Limits(seconds, own_share, tokens)


def read_optimizer(
    optimizer: optax.GradientTransformation | None, learning_rate: float | None, usual_rate: float
) -> tuple[optax.GradientTransformation, Callable[[int, float], float]]:
    """Returns the optimiser, and the schedule that scales its updates.

    A user's optimiser has its own schedule, so its updates are left as they are.
    """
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


def batch_shape(
    size: int | None, length: int | None, context: int, devices: list[Any]
) -> tuple[int, int]:
    """Returns the batch size and the sequence length, for a model of this `context` length."""
    on_cpu = devices[0].platform == "cpu"
    longest = min(context - 1, 2**15)
    if length is None:
        length = min(1024 if on_cpu else 2048, longest)
    length = check_integer("For this model, sequence_length", length, 8, longest)
    if size is None:
        size = (2 if on_cpu else 4) * len(devices)
    size = check_integer("batch_size", size, 1, 4096)
    if size % len(devices):
        raise OptionError(
            f"batch_size must be a multiple of the {len(devices)} devices, but got {size}."
        )
    return size, length
