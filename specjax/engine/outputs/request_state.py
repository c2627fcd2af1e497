"""One answer in the making: it takes each round's tokens and decides when to stop."""

import bisect
import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from specjax.core.arrays import NO_TOKEN
from specjax.engine.inputs.images import ImageInput
from specjax.engine.inputs.sampling_params import SamplingParams
from specjax.engine.outputs.detokenizer import IncrementalDetokenizer
from specjax.engine.outputs.results import FinishReason, Result, Stats, TokenLogprob

_NOT_FINITE = (
    "The model's logits were not finite. If it runs in float16, try dtype='bfloat16'; "
    "otherwise its weights may be damaged."
)


class SequenceOutput(NamedTuple):
    """What a round gave one sequence."""

    tokens: list[int]  # the accepted drafts, then the target's own token
    drafted: int
    nodes: list[int]  # the numbers of the accepted drafts in their tree
    logits: np.ndarray | None  # a row per token, if log-probabilities are wanted
    seconds: float


def _logprob(logits: np.ndarray, token: int, alternatives: int) -> TokenLogprob:
    shifted = logits - logits.max()
    logprobs = shifted - np.log(np.exp(shifted).sum())
    best = np.argpartition(-logprobs, max(alternatives - 1, 0))[:alternatives]
    ranked = sorted(map(int, best), key=lambda other: (-logprobs[other], other))
    return TokenLogprob(float(logprobs[token]), {other: float(logprobs[other]) for other in ranked})


class RequestState:
    def __init__(
        self,
        prompt: list[int],
        options: SamplingParams,
        seed: int,
        max_model_len: int,
        text: IncrementalDetokenizer,
        picture: ImageInput | None = None,
    ) -> None:
        self.prompt, self.options, self.seed, self.picture = prompt, options, seed, picture
        self.max_length = min(
            len(prompt) + (options.max_new_tokens or max_model_len), max_model_len
        )
        self.tokens: list[int] = []
        self.stats = Stats()
        self.result: Result | None = None
        self.cancelled = False
        self._drafted: list[tuple[int, int]] = []  # each accepted draft's place in the text
        self._logprobs: list[TokenLogprob] = []
        self.text = text

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.tokens)

    @property
    def over(self) -> bool:
        return self.cancelled or self.result is not None

    def advance(self, step: SequenceOutput) -> None:
        """Takes the tokens one by one, so that it ends where plain decoding would."""
        self.stats.rounds += 1
        self.stats.drafted += step.drafted
        self.stats.decode_seconds += step.seconds
        for index, token in enumerate(step.tokens):
            if token == NO_TOKEN:
                return self.finish("error", _NOT_FINITE)
            is_draft, before = index < len(step.tokens) - 1, self.text.length
            if (forced := self._forced_token()) is not None:
                is_draft = is_draft and token == forced
                token = forced
            if is_draft:
                self._count_draft(index)
            if step.logits is not None:
                self._logprobs.append(
                    _logprob(step.logits[index], token, self.options.logprobs or 0)
                )
            reason = self._append(token)
            if is_draft:
                self._drafted.append((before, self.text.length))
            if reason:
                return self.finish(reason)
        return None

    def progress(self) -> dict[str, Any]:
        """As JSON, for `recall`."""
        scores = [[each.logprob, list(each.top.items())] for each in self._logprobs]
        return {"tokens": self.tokens, "logprobs": scores}

    def recall(self, progress: Mapping[str, Any]) -> None:
        """Takes up where an earlier process left off."""
        self._logprobs = [TokenLogprob(own, dict(top)) for own, top in progress["logprobs"]]
        for token in progress["tokens"]:
            if reason := self._append(token):
                self.finish(reason)

    def _forced_token(self) -> int | None:
        is_last = len(self.tokens) + 1 == self.options.max_new_tokens
        return self.options.forced_eos_token_id if is_last else None

    def _count_draft(self, depth: int) -> None:
        by_depth = self.stats.accepted_by_depth
        by_depth += [0] * (depth == len(by_depth))
        by_depth[depth] += 1
        self.stats.accepted += 1

    def drafted_text(self, start: int, end: int) -> list[tuple[int, int]]:
        """The drafted stretches of the text from `start` to `end`, counted from `start`."""
        recent = self._drafted[bisect.bisect(self._drafted, start, key=max) :]
        clipped = [(max(a, start) - start, min(b, end) - start) for a, b in recent]
        return [(a, b) for a, b in clipped if a < b]

    def _append(self, token: int) -> FinishReason | None:
        may_stop = len(self.tokens) >= self.options.min_new_tokens
        is_stop_token = token in self.options.stop_token_ids
        is_forced = self._forced_token() is not None
        self.tokens.append(token)
        at_stop_string = self.text.add(token, may_stop, is_stop_token)
        if (at_stop_string or is_stop_token) and not is_forced:
            return "stop"
        return "length" if self.length >= self.max_length else None

    def finish(self, reason: FinishReason, error: str | None = None) -> None:
        per_round = len(self.tokens) / max(self.stats.rounds, 1)
        self.result = Result(
            text=self.text.close(),
            token_ids=list(self.tokens),
            prompt_token_ids=list(self.prompt),
            finish_reason=reason,
            logprobs=None if self.options.logprobs is None else self._logprobs,
            seed=self.seed,
            stats=dataclasses.replace(self.stats, tokens_per_round=per_round),
            error=error,
        )
