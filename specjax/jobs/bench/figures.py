"""Computes a row of a benchmark's figures, from a cell's answers and plain decoding's."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from specjax.engine.outputs.results import Result, acceptance_by_depth
from specjax.jobs.bench.profiler import Tally

_RESAMPLES = 2000


@dataclass
class Answer:
    """One engine's answers to the turns of one prompt."""

    results: list[Result] = field(default_factory=list)
    tallies: list[Tally] = field(default_factory=list)
    logprob: float | None = None  # the target's, of all their tokens; measured for a lossy rule

    @property
    def token_ids(self) -> list[list[int]]:
        return [result.token_ids for result in self.results]

    @property
    def tokens(self) -> int:
        return sum(map(len, self.token_ids))

    @property
    def rounds(self) -> int:
        return sum(result.stats.rounds for result in self.results)

    @property
    def decode_seconds(self) -> float:
        return sum(tally.seconds for tally in self.tallies)

    @property
    def prefill_seconds(self) -> float:
        return sum(result.stats.prefill_seconds for result in self.results)


def _column(answers: Sequence[Answer], name: str) -> np.ndarray:
    return np.array([getattr(answer, name) for answer in answers], float)


def _mean_logprob(answers: Sequence[Answer]) -> float:
    return float(_column(answers, "logprob").sum() / _column(answers, "tokens").sum())


def _mean_rate_with_prefill(answers: Sequence[Answer]) -> float:
    seconds = _column(answers, "decode_seconds") + _column(answers, "prefill_seconds")
    return float((_column(answers, "tokens") / seconds).mean())


def _bootstrap(answers: Sequence[Answer], plain: Sequence[Answer]) -> dict[str, float | None]:
    """95% intervals, from resampling the prompts. Both engines get the same resamples."""
    count = len(answers)
    random = np.random.default_rng(0)
    columns = [
        *(_column(answers, name) for name in ("tokens", "rounds", "decode_seconds")),
        *(_column(plain, name) for name in ("tokens", "decode_seconds")),
    ]
    table = np.stack(columns, axis=1)
    totals = [table[random.integers(count, size=count)].sum(axis=0) for _ in range(_RESAMPLES)]
    tokens, rounds, seconds, plain_tokens, plain_seconds = np.transpose(totals)
    samples = {
        "speedup": (tokens / seconds) / (plain_tokens / plain_seconds),
        "tokens_per_round": tokens / rounds,
    }
    return {
        f"{name}_ci_{end}": float(np.quantile(values, share)) if count > 1 else None
        for name, values in samples.items()
        for end, share in (("low", 0.025), ("high", 0.975))
    }


def of_prompt(answer: Answer, plain: Answer) -> dict[str, Any]:
    rate = answer.tokens / answer.decode_seconds
    return {
        "turns": len(answer.results),
        "tokens": answer.tokens,
        "rounds": answer.rounds,
        "tokens_per_round": answer.tokens / answer.rounds,
        "tokens_per_second": rate,
        "speedup": rate / (plain.tokens / plain.decode_seconds),
        "prefill_seconds": answer.prefill_seconds,
        "decode_seconds": answer.decode_seconds,
        "same_as_plain": answer.token_ids == plain.token_ids,
        "mean_logprob": None if answer.logprob is None else _mean_logprob([answer]),
    }


def summarise(
    answers: Sequence[Answer], plain: Sequence[Answer], bandwidth: float
) -> dict[str, Any]:
    """`plain` has the answers without a drafter. docs/bench.md defines each figure."""
    stats = [result.stats for answer in answers for result in answer.results]
    tallies = [tally for answer in answers for tally in answer.tallies]
    by_prompt = [of_prompt(*pair) for pair in zip(answers, plain, strict=True)]
    low, high = np.quantile([each["speedup"] for each in by_prompt], (0.25, 0.75))
    tokens = sum(answer.tokens for answer in answers)
    rounds = sum(answer.rounds for answer in answers)
    seconds = sum(answer.decode_seconds for answer in answers)
    plain_rate = sum(each.tokens for each in plain) / sum(each.decode_seconds for each in plain)
    # Only some rounds are run in phases and timed by phase. Drafting's share of those is applied
    # to the whole time.
    phased_seconds = sum(tally.phased_seconds for tally in tallies)
    drafting = None
    if phased_seconds:
        drafting = seconds * sum(tally.draft_seconds for tally in tallies) / phased_seconds
    is_priced = answers[0].logprob is not None
    return {
        "prompts": len(answers),
        "tokens": tokens,
        "tokens_per_second": tokens / seconds,
        "speedup": tokens / seconds / plain_rate,
        "speedup_low": float(low),
        "speedup_high": float(high),
        "leaderboard_speedup": _mean_rate_with_prefill(answers) / _mean_rate_with_prefill(plain),
        "tokens_per_round": tokens / rounds,
        **_bootstrap(answers, plain),
        "drafts_per_round": sum(each.drafted for each in stats) / rounds,
        "acceptance_by_depth": acceptance_by_depth(stats),
        "prefill_seconds": sum(answer.prefill_seconds for answer in answers),
        "decode_seconds": seconds,
        "draft_seconds": drafting,
        "verify_seconds": None if drafting is None else seconds - drafting,
        "bandwidth_share": sum(tally.bytes_read for tally in tallies) / seconds / bandwidth,
        "same_as_plain": sum(each["same_as_plain"] for each in by_prompt),
        "mean_logprob": _mean_logprob(answers) if is_priced else None,
        "plain_mean_logprob": _mean_logprob(plain) if is_priced else None,
    }
