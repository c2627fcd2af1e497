"""Computes one row of a benchmark's figures, from a cell's answers and plain decoding's."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from specjax.engine.outputs.results import Result, acceptance_by_depth
from specjax.jobs.bench.profiler import Tally


class Answer(NamedTuple):
    result: Result
    tally: Tally


def _rate(answers: Sequence[Answer]) -> float:
    """Tokens per second of decoding."""
    tokens = sum(len(answer.result.token_ids) for answer in answers)
    return tokens / sum(answer.tally.seconds for answer in answers)


def summarise(
    answers: Sequence[Answer], plain: Sequence[Answer], bandwidth: float
) -> dict[str, Any]:
    """`plain` has the answers without a drafter. docs/bench.md defines each figure."""
    results = [answer.result for answer in answers]
    tallies = [answer.tally for answer in answers]
    pairs = list(zip(answers, plain, strict=True))
    tokens = sum(len(result.token_ids) for result in results)
    rounds = sum(result.stats.rounds for result in results)
    speedups = [_rate([answer]) / _rate([baseline]) for answer, baseline in pairs]
    low, high = np.quantile(speedups, (0.25, 0.75))
    seconds = sum(tally.seconds for tally in tallies)
    # Only some rounds are run in stages and timed by stage. Drafting's share of those is applied
    # to the whole time.
    staged_seconds = sum(tally.staged_seconds for tally in tallies)
    drafting = None
    if staged_seconds:
        drafting = seconds * sum(tally.draft_seconds for tally in tallies) / staged_seconds
    return {
        "prompts": len(answers),
        "tokens": tokens,
        "tokens_per_second": tokens / seconds,
        "speedup": _rate(answers) / _rate(plain),
        "speedup_low": float(low),
        "speedup_high": float(high),
        "tokens_per_round": tokens / rounds,
        "drafts_per_round": sum(result.stats.drafted for result in results) / rounds,
        "acceptance_by_depth": acceptance_by_depth([result.stats for result in results]),
        "prefill_seconds": sum(result.stats.prefill_seconds for result in results),
        "decode_seconds": seconds,
        "draft_seconds": drafting,
        "verify_seconds": None if drafting is None else seconds - drafting,
        "bandwidth_share": sum(tally.bytes_read for tally in tallies) / seconds / bandwidth,
        "same_as_plain": sum(
            1 for answer, baseline in pairs if answer.result.token_ids == baseline.result.token_ids
        ),
    }
