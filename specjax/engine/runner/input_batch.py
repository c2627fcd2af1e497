"""Lays one replica's part of a scheduled batch out as the arrays that a program takes."""

import hashlib
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from specjax.core.arrays import MASKED, NO_TOKEN
from specjax.core.attention_metadata import SPARE_PAGE
from specjax.core.sequences import MAX_BIASED_TOKENS, MAX_STOP_IDS, Sampling, Sequences
from specjax.decode.prefill import PrefillInputs
from specjax.decode.sequence_table import SPARE_SEAT, RoundRows
from specjax.engine.outputs.request_state import RequestState
from specjax.engine.scheduling.batch import Chunk
from specjax.engine.scheduling.kv_cache_manager import RunningRequest
from specjax.models.target import ImageEmbeddings


def round_rows(requests: Sequence[RunningRequest], size: int, entries: int) -> RoundRows:
    """Padded to `size`. Of each page table, only the last `entries` are sent."""
    first_entries = [max(len(running.pages) - entries, 0) for running in requests]
    last_pages = []
    for running in requests:
        last_pages += running.pages[-entries:]
        if len(running.pages) < entries:
            last_pages += [SPARE_PAGE] * (entries - len(running.pages))
    return RoundRows(
        seats=column([running.seat for running in requests], size, SPARE_SEAT),
        first_entries=column(first_entries, size, 0),
        last_pages=column(last_pages, size * entries, SPARE_PAGE).reshape(size, entries),
    )


def prefill_inputs(
    chunks: Sequence[Chunk],
    size: int,
    context: int,
    page_size: int,
    images: ImageEmbeddings | None,
) -> PrefillInputs:
    requests = [chunk.running for chunk in chunks]
    return PrefillInputs(
        sequences=build_sequences(requests, size, context, page_size),
        max_lengths=column([running.request.max_length for running in requests], size, 0),
        start=column([chunk.start for chunk in chunks], size, 0),
        size=column([chunk.size for chunk in chunks], size, 0),
        begins=column([chunk.is_first for chunk in chunks], size, False, bool),
        images=images,
    )


def build_sequences(
    running: Sequence[RunningRequest], size: int, context: int, page_size: int
) -> Sequences:
    """Padded to `size` sequences of `context` tokens."""
    requests = [each.request for each in running]
    pages = -(-context // page_size)
    return Sequences(
        tokens=_table([each.prompt + each.tokens for each in requests], size, context, 0),
        lengths=column([each.length for each in requests], size, 0),
        prompt_lengths=column([len(each.prompt) for each in requests], size, 0),
        seats=column([each.seat for each in running], size, SPARE_SEAT),
        page_table=_table([each.pages[:pages] for each in running], size, pages, SPARE_PAGE),
        sampling=_build_sampling(requests, size),
        salts=_table([_hashed(each.params.cache_salt) for each in requests], size, 2, 0, np.uint32),
    )


def _hashed(salt: str | None) -> list[int]:
    if salt is None:
        return [0, 0]
    digest = hashlib.sha256(ascii(salt).encode()).digest()
    return np.frombuffer(digest, "<u4", count=2).tolist()


def _build_sampling(requests: Sequence[RequestState], size: int) -> Sampling:
    """Padding rows have the values that ask the sampler for no work."""
    params = [request.params for request in requests]

    def floats(values: Iterable[float], filler: float) -> Any:
        return column(list(values), size, filler, np.float32)

    seeds = [(request.seed % 2**32, request.seed >> 32) for request in requests]
    min_lengths = [min(request.params.min_length, request.max_length) for request in requests]
    bias_ids = [[*each.logit_bias, *each.begin_suppress_tokens] for each in params]
    biases = [
        [*each.logit_bias.values()] + [MASKED] * len(each.begin_suppress_tokens) for each in params
    ]
    return Sampling(
        seed=_table(seeds, size, 2, 0, np.uint32),
        temperature=floats((each.temperature for each in params), 0),
        top_k=column([each.top_k for each in params], size, 0),
        top_p=floats((each.top_p for each in params), 1),
        min_p=floats((each.min_p for each in params), 0),
        repetition_penalty=floats((each.repetition_penalty for each in params), 1),
        frequency_penalty=floats((each.frequency_penalty for each in params), 0),
        presence_penalty=floats((each.presence_penalty for each in params), 0),
        min_length=column(min_lengths, size, 0),
        stop_ids=_table([each.stop_token_ids for each in params], size, MAX_STOP_IDS, NO_TOKEN),
        bias_ids=_table(bias_ids, size, MAX_BIASED_TOKENS, NO_TOKEN),
        bias=_table(biases, size, MAX_BIASED_TOKENS, 0, np.float32),
        lasting_biases=column([len(each.logit_bias) for each in params], size, 0),
    )


def column(values: Sequence[Any], size: int, filler: float, dtype: Any = np.int32) -> Any:
    return np.array([*values, *[filler] * (size - len(values))], dtype)


def _table(
    rows: Sequence[Sequence[Any]], size: int, width: int, filler: int, dtype: Any = np.int32
) -> Any:
    array = np.full((size, width), filler, dtype)
    for index, row in enumerate(rows):
        array[index, : len(row)] = row
    return array
