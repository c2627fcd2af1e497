"""The options of a request: their checks, and their defaults from a checkpoint."""

import dataclasses
import math
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from specjax.checkpoints.settings import Settings
from specjax.core.arrays import MASKED
from specjax.core.errors import (
    CheckpointError,
    OptionError,
    check_flag,
    check_integer,
    check_names,
    check_number,
    is_number,
    show,
)
from specjax.core.sequences import MAX_BIASED_TOKENS, MAX_STOP_IDS
from specjax.engine.images import check_images

MAX_SAMPLES = 65536
# A lower temperature is greedy, as in vLLM; dividing by it would overflow.
MIN_TEMPERATURE = 1e-5
# Settings of transformers that change an answer, with the values at which they do not.
_UNREAD_SETTINGS = {
    **dict.fromkeys(("num_beams", "typical_p"), 1),
    **dict.fromkeys(("no_repeat_ngram_size", "epsilon_cutoff", "eta_cutoff", "sequence_bias"), 0),
    **dict.fromkeys(("suppress_tokens", "begin_suppress_tokens", "bad_words_ids"), 0),
}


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
    return tuple(_text(f"Each of {name}", text) for text in as_list(value))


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
    logprobs: int | None = _option(None, check_integer, low=0)
    n: int = _option(1, check_integer, low=1, high=MAX_SAMPLES)
    chat: bool = _option(False, check_flag)
    chat_template: str | None = _option(None, _text)
    chat_template_kwargs: Mapping[str, Any] = _option({}, _variables)
    images: tuple[Any, ...] = _option((), check_images)


_CHECKS = {option.name: option.metadata["check"] for option in dataclasses.fields(Options)}
OPTION_NAMES = tuple(_CHECKS)


def check_options(given: Mapping[str, Any], owner: str) -> dict[str, Any]:
    """The options that are set, each checked on its own. None means unset."""
    if "do_sample" in given:
        raise OptionError("There is no do_sample: a temperature above 0 samples, and 0 is greedy.")
    check_names(given, OPTION_NAMES, owner)
    return {name: _CHECKS[name](name, value) for name, value in given.items() if value is not None}


def checkpoint_defaults(config: Settings) -> dict[str, Any]:
    """Reads generation_config.json. As in transformers, only `do_sample` turns sampling on."""
    names = ("max_new_tokens", "min_new_tokens", "top_k", "top_p", "min_p", "repetition_penalty")
    defaults = {name: config.get(name) for name in names} | {"stop": config.get("stop_strings")}
    if unread := [
        name for name, off in _UNREAD_SETTINGS.items() if (config.get(name) or off) != off
    ]:
        warnings.warn(
            f"{config.origin} sets {', '.join(unread)}, which specjax does not apply.", stacklevel=2
        )
    if config.flag("do_sample"):
        defaults["temperature"] = config.get("temperature", 1.0)
    try:
        return check_options(defaults, config.origin)
    except OptionError as error:
        raise CheckpointError(f"In {config.origin}: {error}") from error


def settle_options(
    defaults: Mapping[str, Any],
    given: Mapping[str, Any],
    eos_ids: frozenset[int],
    special_ids: Mapping[str, int],
    vocab_size: int,
) -> Options:
    """Checks the options against each other and the model, and adds its EOS to the stop ids."""
    options = Options(**{**defaults, **given})
    least, most = options.min_new_tokens, options.max_new_tokens
    if most is not None and least > most:
        if "min_new_tokens" in given and "max_new_tokens" in given:
            raise OptionError(f"min_new_tokens={least} exceeds max_new_tokens={most}. Lower it.")
        if "min_new_tokens" in given:
            options = dataclasses.replace(options, max_new_tokens=least)
    for name in ("stop_token_ids", "logit_bias"):
        for token in getattr(options, name):
            check_integer(f"For this vocabulary, each id in {name}", token, 0, vocab_size - 1)
    check_integer("For this vocabulary, logprobs", options.logprobs or 0, 0, vocab_size)

    stop_ids = {*options.stop_token_ids, *(() if options.ignore_eos else eos_ids)}
    if options.skip_special_tokens:  # they never reach the text in which stop strings are sought
        stop_ids |= {special_ids[text] for text in options.stop if text in special_ids}
    if len(stop_ids) > MAX_STOP_IDS:
        raise OptionError(
            f"There are {len(stop_ids)} stop token ids, but the limit is {MAX_STOP_IDS}."
        )
    top_k = options.top_k if 0 < options.top_k < vocab_size else 0
    return dataclasses.replace(options, top_k=top_k, stop_token_ids=tuple(sorted(stop_ids)))
