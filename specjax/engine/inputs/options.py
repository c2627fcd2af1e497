"""The options of a request: what each may be."""

import dataclasses
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from functools import partial
from typing import Any

import numpy as np

from specjax.core.arrays import MASKED
from specjax.core.sequences import MAX_BIASED_TOKENS
from specjax.engine.inputs.chat.messages import check_tools
from specjax.engine.inputs.images import check_images
from specjax.utils.errors import (
    OptionError,
    check_flag,
    check_integer,
    check_names,
    check_number,
    is_number,
    show,
)

MAX_SAMPLES = 65536
MAX_LOGPROBS = 1024
MAX_STOP_STRINGS = 256
MAX_STOP_CHARACTERS = 1024
# A lower temperature is greedy, as in vLLM; dividing by it would overflow.
MIN_TEMPERATURE = 1e-5


def _text(name: str, value: Any) -> str:
    if not isinstance(value, str) or not value:
        raise OptionError(f"{name} must be a string that is not empty, but got {show(value)}.")
    return value


def _temperature(name: str, value: Any) -> float:
    temperature = check_number(name, value, 0, 1e6)
    return temperature if temperature >= MIN_TEMPERATURE else 0.0


def _top_p(name: str, value: Any) -> float:
    if not is_number(value) or not 0 < value <= 1:
        raise OptionError(f"{name} must be above 0 and at most 1, but got {show(value)}.")
    return float(value)


def as_list(value: Any) -> list[Any]:
    """One value stands for a list of it."""
    if isinstance(value, np.ndarray):
        value = value.tolist()
    return list(value) if isinstance(value, list | tuple | set | frozenset | range) else [value]


def _stop_strings(name: str, value: Any) -> tuple[str, ...]:
    texts = as_list(value)
    if len(texts) > MAX_STOP_STRINGS:
        raise OptionError(
            f"{name} must have at most {MAX_STOP_STRINGS} strings, but has {len(texts):,}."
        )
    for text in texts:
        is_long = len(_text(f"Each of {name}", text)) > MAX_STOP_CHARACTERS
        if is_long or re.search("[\ud800-\udfff]", text):
            raise OptionError(
                f"Each of {name} must be valid Unicode of at most {MAX_STOP_CHARACTERS:,} "
                f"characters, but got {show(text)}."
            )
    return tuple(texts)


def _date(name: str, value: Any) -> str:
    try:
        return datetime.fromisoformat(str(value)).isoformat()
    except ValueError:
        raise OptionError(
            f"{name} must be a date such as '2026-01-31', with or without a time, but got "
            f"{show(value)}."
        ) from None


def _token_ids(name: str, value: Any) -> tuple[int, ...]:
    return tuple(check_integer(f"Each of {name}", token, 0) for token in as_list(value))


def _logit_bias(name: str, value: Any) -> dict[int, float]:
    if not isinstance(value, Mapping) or len(value) > MAX_BIASED_TOKENS:
        raise OptionError(
            f"{name} must map at most {MAX_BIASED_TOKENS} token ids to numbers, "
            f"but got {show(value)}."
        )
    biases = {}
    for token, bias in value.items():
        if isinstance(token, str) and token.isdecimal() and len(token) < 10:  # as JSON writes keys
            token = int(token)
        banned = is_number(bias) and bias <= MASKED
        biases[check_integer(f"Each key of {name}", token, 0)] = (
            MASKED if banned else check_number(f"Each value of {name}", bias, -math.inf, 1e30)
        )
    return biases


def _variables(name: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
        raise OptionError(f"{name} must be a dictionary with string keys, but got {show(value)}.")
    return dict(value)


def _option(default: Any, check: Callable[..., Any], **bounds: float) -> Any:
    return field(default_factory=lambda: default, metadata={"check": partial(check, **bounds)})


@dataclass(frozen=True)
class Options:
    """docs/usage.md says what each one means."""

    max_new_tokens: int | None = _option(None, check_integer, low=1)
    min_new_tokens: int = _option(0, check_integer, low=0)
    temperature: float = _option(0.0, _temperature)
    top_k: int = _option(0, check_integer, low=-1)
    top_p: float = _option(1.0, _top_p)
    min_p: float = _option(0.0, check_number, low=0, high=1)
    repetition_penalty: float = _option(1.0, check_number, low=1e-3, high=1e3)
    frequency_penalty: float = _option(0.0, check_number, low=-2, high=2)
    presence_penalty: float = _option(0.0, check_number, low=-2, high=2)
    logit_bias: Mapping[int, float] = _option({}, _logit_bias)
    stop: tuple[str, ...] = _option((), _stop_strings)
    stop_token_ids: tuple[int, ...] = _option((), _token_ids)
    ignore_eos: bool = _option(False, check_flag)
    skip_special_tokens: bool = _option(True, check_flag)
    seed: int | None = _option(None, check_integer, low=0, high=2**64 - 1)
    logprobs: int | None = _option(None, check_integer, low=0, high=MAX_LOGPROBS)
    n: int = _option(1, check_integer, low=1, high=MAX_SAMPLES)
    chat: bool = _option(False, check_flag)
    chat_template: str | None = _option(None, _text)
    chat_template_kwargs: Mapping[str, Any] = _option({}, _variables)
    tools: tuple[dict[str, Any], ...] = _option((), check_tools)
    parse_special_tokens: bool = _option(False, check_flag)
    template_date: str | None = _option(None, _date)
    generation_config: Mapping[str, Any] = _option({}, _variables)
    images: tuple[Any, ...] = _option((), check_images)


_CHECKS = {option.name: option.metadata["check"] for option in dataclasses.fields(Options)}
OPTION_NAMES = tuple(_CHECKS)
# Those that decide how a prompt becomes tokens.
PROMPT_OPTIONS = (
    *("chat", "chat_template", "chat_template_kwargs", "tools"),
    *("parse_special_tokens", "template_date"),
)


def check_options(given: Mapping[str, Any], owner: str) -> dict[str, Any]:
    """The options that are set, each checked on its own. None means unset."""
    if "do_sample" in given:
        raise OptionError("There is no do_sample: a temperature above 0 samples, and 0 is greedy.")
    check_names(given, OPTION_NAMES, owner)
    return {name: _CHECKS[name](name, value) for name, value in given.items() if value is not None}
