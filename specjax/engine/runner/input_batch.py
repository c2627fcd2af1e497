"""Lays running generations out as the arrays of a device batch."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np

from specjax.core.arrays import MASKED, NO_TOKEN
from specjax.core.attention_metadata import SPARE_PAGE
from specjax.core.sequences import MAX_BIASED_TOKENS, MAX_STOP_IDS, Sampling, Sequences
from specjax.engine.scheduling.kv_cache_manager import SPARE_SEAT, RunningRequest


def build_batch(
    leases: Sequence[RunningRequest], size: int, context: int, page_size: int
) -> Sequences:
    """Padded to `size` sequences of `context` tokens. The padding asks for no sampling work."""

    def column(values: Iterable[Any], filler: float, dtype: Any = np.int32) -> Any:
        return np.array([*values, *[filler] * (size - len(leases))], dtype)

    table = partial(_table, size)
    generations = [lease.generation for lease in leases]
    options = [generation.options for generation in generations]

    def floats(name: str, filler: float) -> Any:
        return column((getattr(each, name) for each in options), filler, np.float32)

    min_lengths = (min(g.options.min_length, g.max_length) for g in generations)
    bias_ids = ([*each.logit_bias, *each.begin_suppress_tokens] for each in options)
    biases = ([*o.logit_bias.values(), *[MASKED] * len(o.begin_suppress_tokens)] for o in options)
    sampling = Sampling(
        seed=table(((g.seed % 2**32, g.seed >> 32) for g in generations), 2, 0, np.uint32),
        temperature=floats("temperature", 0),
        top_k=column((each.top_k for each in options), 0),
        top_p=floats("top_p", 1),
        min_p=floats("min_p", 0),
        repetition_penalty=floats("repetition_penalty", 1),
        frequency_penalty=floats("frequency_penalty", 0),
        presence_penalty=floats("presence_penalty", 0),
        min_length=column(min_lengths, 0),
        stop_ids=table((each.stop_token_ids for each in options), MAX_STOP_IDS, NO_TOKEN),
        bias_ids=table(bias_ids, MAX_BIASED_TOKENS, NO_TOKEN),
        bias=table(biases, MAX_BIASED_TOKENS, 0, np.float32),
        lasting_biases=column((len(each.logit_bias) for each in options), 0),
    )
    return Sequences(
        tokens=table((g.prompt + g.tokens for g in generations), context, 0),
        lengths=column((g.length for g in generations), 0),
        prompt_lengths=column((len(g.prompt) for g in generations), 0),
        seats=column((lease.seat for lease in leases), SPARE_SEAT),
        page_table=build_page_table(leases, size, context, page_size),
        sampling=sampling,
    )


def build_page_table(
    leases: Sequence[RunningRequest], size: int, context: int, page_size: int
) -> Any:
    return _table(size, (lease.pages for lease in leases), -(-context // page_size), SPARE_PAGE)


def _table(
    size: int, rows: Iterable[Sequence[Any]], width: int, filler: int, dtype: Any = np.int32
) -> Any:
    array = np.full((size, width), filler, dtype)
    for target, row in zip(array, rows, strict=False):
        target[: len(row)] = row[:width]
    return array
