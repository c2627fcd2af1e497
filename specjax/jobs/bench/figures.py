"""From the answers of one cell, and of plain decoding beside it, to a row of figures."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from specjax.engine.outputs.results import Result, acceptance_by_depth
from specjax.jobs.bench.profiler import Tally


class Answer(NamedTuple):
    result: Result
    tally: Tally


def _rate(answers: Sequence[Answer]) -> float:
    tokens = sum(len(answer.result.token_ids) for answer in answers)
    return tokens / sum(answer.tally.seconds for answer in answers)


def summarise(
    answers: Sequence[Answer], plain: Sequence[Answer], bandwidth: float
) -> dict[str, Any]:
    """docs/bench.md defines each figure."""

    def total(name: str) -> float:
        return sum(getattr(answer.tally, name) for answer in answers)

    results, pairs = [answer.result for answer in answers], list(zip(answers, plain, strict=True))
    tokens, rounds = sum(len(r.token_ids) for r in results), sum(r.stats.rounds for r in results)
    low, high = np.quantile(
        [_rate([ours]) / _rate([theirs]) for ours, theirs in pairs], (0.25, 0.75)
    )
    seconds, staged = total("seconds"), total("staged_seconds")
    drafting = seconds * total("draft_seconds") / staged if staged else None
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
        "bandwidth_share": total("bytes_read") / seconds / bandwidth,
        "same_as_plain": sum(a.result.token_ids == b.result.token_ids for a, b in pairs),
    }
