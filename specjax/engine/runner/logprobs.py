"""Runs the programs of decode/logprobs.py for the requests that ask, and reads their results."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import numpy as np

from specjax.core.arrays import MASKED, NO_TOKEN
from specjax.core.parallel.devices import Devices, Fetched, Program
from specjax.core.tree import Tree
from specjax.core.tree_shape import Shape
from specjax.decode.logprobs import TOP_K_PER_CALL, Cursor, LogprobRequests
from specjax.decode.round import RoundOutput
from specjax.decode.sequence_table import SPARE_SEAT, SequenceTable
from specjax.engine.outputs.results import TokenLogprob
from specjax.engine.runner import fetches
from specjax.engine.runner.input_batch import column
from specjax.engine.scheduling.batch import ScheduledPrefill, ScheduledRound
from specjax.engine.scheduling.kv_cache_manager import RunningRequest


class PendingLogprobs:
    """Calls `program(cursor)` until it has given `top_k` alternatives, without waiting for it."""

    def __init__(
        self, program: Program, rows: tuple[int, int], top_k: int, devices: Devices
    ) -> None:
        cursor = devices.shard_inputs([_first_cursor(rows)] * devices.replicas)
        self._calls: list[Fetched] = []
        for _ in range(max(-(-top_k // TOP_K_PER_CALL), 1)):
            found = program(cursor)
            cursor = found.cursor
            self._calls.append(devices.fetch(fetches.of_logprobs(found)))
        self._on_host: dict[int, tuple[np.ndarray, ...]] = {}

    def read(self, replica: int, row: int, start: int, end: int, top_k: int) -> list[TokenLogprob]:
        """Those of one row, from column `start` to `end`."""
        if replica not in self._on_host:
            all_chosen, *tops = zip(*(call[replica] for call in self._calls), strict=True)
            joined = (np.concatenate(list(map(np.asarray, parts)), axis=-1) for parts in tops)
            self._on_host[replica] = np.asarray(all_chosen[-1]), *joined
        chosen, tokens, logprobs = (array[row, start:end] for array in self._on_host[replica])
        entries = []
        for own, top_tokens, top_logprobs in zip(
            chosen.tolist(), tokens[:, :top_k].tolist(), logprobs[:, :top_k].tolist(), strict=True
        ):
            # Tokens that are banned or filtered out are no alternatives.
            pairs = zip(top_tokens, top_logprobs, strict=True)
            entries.append(
                TokenLogprob(own, {t: value for t, value in pairs if value > MASKED / 2})
            )
        return entries


def launch_for_round(
    program: Program,
    round: ScheduledRound,
    table: SequenceTable,
    output: RoundOutput,
    devices: Devices,
) -> PendingLogprobs:
    requests = devices.shard_inputs([_requests(own, round.size) for own in round.by_replica])
    top_k = max(running.request.params.logprobs or 0 for running in round.requests)
    rows = (round.size, round.plan.shape.depth + 1)
    return PendingLogprobs(partial(program, table, output, requests), rows, top_k, devices)


def launch_for_prompts(
    program: Program, prefill: ScheduledPrefill, final: jax.Array, devices: Devices
) -> PendingLogprobs:
    rows = (1, prefill.shape.tokens)
    by_replica = []
    for chunks in prefill.by_replica:
        next_tokens = np.full(rows, NO_TOKEN, np.int32)
        for chunk, offset in zip(chunks, prefill.offsets(chunks), strict=True):
            if chunk.wants_logprobs:
                following = chunk.running.request.tokens_between(
                    chunk.start + 1, chunk.start + 1 + chunk.size
                )
                num_known = len(chunk.running.request.prompt_logprobs) - chunk.start - 1
                first = min(max(num_known, 0), chunk.size)
                next_tokens[0, offset + first : offset + chunk.size] = following[first:]
        by_replica.append(next_tokens)
    top_k = max(chunk.running.request.params.prompt_logprobs or 0 for chunk in prefill.chunks)
    bound = partial(program, final, devices.shard_inputs(by_replica))
    return PendingLogprobs(bound, rows, top_k, devices)


def dummy_round_inputs(batch: int, shape: Shape, vocab_size: int) -> tuple[Any, ...]:
    def integers(*sizes: int) -> Any:
        return jax.ShapeDtypeStruct((batch, *sizes), np.int32)

    path = integers(shape.depth + 1)
    tree = Tree(integers(shape.size), integers(shape.size), integers())
    logits: Any = jax.ShapeDtypeStruct((batch, shape.size, vocab_size), np.float32)
    output = RoundOutput(path, integers(), path, tree, logits)
    return output, _requests([], batch), _first_cursor(path.shape)


def dummy_prompt_inputs(tokens: int, hidden_size: int) -> tuple[Any, ...]:
    final = jax.ShapeDtypeStruct((1, tokens, hidden_size), np.float32)
    return final, np.zeros((1, tokens), np.int32), _first_cursor((1, tokens))


def _requests(running: Sequence[RunningRequest], size: int) -> LogprobRequests:
    requests = [each.request for each in running]
    wanted = [request.params.logprobs is not None for request in requests]
    is_processed = [request.params.logprobs_mode == "processed" for request in requests]
    return LogprobRequests(
        seats=column([each.seat for each in running], size, SPARE_SEAT),
        wanted=column(wanted, size, False, bool),
        processed=column(np.logical_and(wanted, is_processed).tolist(), size, False, bool),
        forced_positions=column([request.forced_position for request in requests], size, -1),
        forced_tokens=column([each.params.forced_eos_token_id or 0 for each in requests], size, 0),
    )


def _first_cursor(rows: tuple[int, ...]) -> Cursor:
    """Before every token."""
    score: Any = np.full(rows, np.finfo(np.float32).max, np.float32)
    token: Any = np.full(rows, -1, np.int32)
    return Cursor(score, token)
