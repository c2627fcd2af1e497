"""Resolves a request's options against each other, the model and its generation config."""

import dataclasses
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from specjax.core.arrays import MASKED
from specjax.core.sequences import MAX_BIASED_TOKENS, MAX_STOP_IDS
from specjax.engine.inputs.generation_config import GenerationConfig
from specjax.engine.inputs.options import Options
from specjax.utils.errors import OptionError, check_integer


@dataclass(frozen=True)
class SamplingParams(Options):
    """`stop_token_ids` includes the model's EOS tokens, and `logit_bias` its suppressed ones."""

    min_length: int = 0  # of the prompt and the answer, below which stop tokens are banned
    begin_suppress_tokens: tuple[int, ...] = ()  # banned as the answer's first token
    forced_eos_token_id: int | None = None  # the last token of an answer of max_new_tokens


def merge_options(defaults: Mapping[str, Any], given: Mapping[str, Any]) -> Options:
    """A `min_new_tokens` that is given raises a default `max_new_tokens` that is below it."""
    options = Options(**{**defaults, **given})
    least = options.min_new_tokens
    most = options.max_new_tokens
    if most is None or least <= most or "min_new_tokens" not in given:
        return options
    if "max_new_tokens" in given:
        raise OptionError(f"min_new_tokens={least} exceeds max_new_tokens={most}. Lower it.")
    return dataclasses.replace(options, max_new_tokens=least)


def resolve_params(
    options: Options,
    config: GenerationConfig,
    eos_ids: Collection[int],
    prompt_length: int,
    vocab_size: int,
) -> SamplingParams:
    config.refuse_unsupported(options.temperature > 0, prompt_length)
    for name in ("stop_token_ids", "logit_bias"):
        for token in getattr(options, name):
            check_integer(f"For this vocabulary, each id in {name}", token, 0, vocab_size - 1)
    check_integer("For this vocabulary, logprobs", options.logprobs or 0, 0, vocab_size)
    prompt_logprobs = options.prompt_logprobs or 0
    check_integer("For this vocabulary, prompt_logprobs", prompt_logprobs, 0, vocab_size)

    def in_vocabulary(tokens: Collection[int]) -> set[int]:
        return {token for token in tokens if 0 <= token < vocab_size}

    stop_ids = set(options.stop_token_ids)
    if not options.ignore_eos:
        stop_ids |= in_vocabulary(eos_ids)
    min_length = max(prompt_length + options.min_new_tokens, config.min_length)
    suppressed = dict.fromkeys(in_vocabulary(config.suppress_tokens), MASKED)
    forced = config.forced_eos_token_id
    if forced is not None and (options.ignore_eos or not 0 <= forced < vocab_size):
        forced = None

    resolved: dict[str, Any] = {
        "top_k": options.top_k if 0 < options.top_k < vocab_size else 0,
        "stop_token_ids": tuple(sorted(stop_ids)),
        "logit_bias": {**options.logit_bias, **suppressed},
        "images": (),  # they have been read, and are large
        "min_length": min_length,
        "begin_suppress_tokens": tuple(sorted(in_vocabulary(config.begin_suppress_tokens))),
        "forced_eos_token_id": forced,
    }
    params = SamplingParams(**vars(options) | resolved)
    _check_limits(params)
    _check_a_token_is_left(params, prompt_length, vocab_size)
    return params


def _check_limits(params: SamplingParams) -> None:
    if len(params.stop_token_ids) > MAX_STOP_IDS:
        raise OptionError(
            f"There are {len(params.stop_token_ids)} stop token ids, but the limit is "
            f"{MAX_STOP_IDS}."
        )
    count = len(params.logit_bias) + len(params.begin_suppress_tokens)
    if count > MAX_BIASED_TOKENS:
        raise OptionError(
            f"logit_bias and the checkpoint's suppress_tokens and begin_suppress_tokens name "
            f"{count:,} tokens, but the limit is {MAX_BIASED_TOKENS:,}. Bias fewer, or unset "
            "those, as in generation_config={'suppress_tokens': None}."
        )


def _check_a_token_is_left(params: SamplingParams, prompt_length: int, vocab_size: int) -> None:
    """Looks at the answer's first token, since no later one has more bans."""
    banned = {token for token, bias in params.logit_bias.items() if bias <= MASKED}
    banned.update(params.begin_suppress_tokens)
    if prompt_length < params.min_length:
        banned.update(params.stop_token_ids)
    if len(banned) == vocab_size:
        raise OptionError(
            "Every token is banned, by logit_bias, by the checkpoint's suppressed tokens, or as a "
            "stop token before the minimum length. Allow at least one."
        )
