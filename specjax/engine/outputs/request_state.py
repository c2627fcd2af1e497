"""One answer in the making: it takes each round's tokens, and decides when to stop."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from specjax.core.arrays import NO_TOKEN
from specjax.engine.inputs.images import ImageInput
from specjax.engine.inputs.sampling_params import SamplingParams
from specjax.engine.outputs.detokenizer import IncrementalDetokenizer
from specjax.engine.outputs.results import (
    FinishReason,
    Piece,
    Result,
    Stats,
    TokenLogprob,
    TracedRound,
)
from specjax.engine.structured.constraint import Constraint
from specjax.engine.structured.parser import AnswerParser, ParsedAnswer

_NOT_FINITE = (
    "The model's logits were not finite. If it runs in float16, try dtype='bfloat16'; "
    "otherwise its weights may be damaged. An acceptance rule of your own may also have returned "
    "a node or token that does not exist."
)


class SequenceOutput(NamedTuple):
    """What a round gave one sequence."""

    tokens: list[int]  # the accepted drafts, then the target's own token
    drafted: int
    nodes: list[int]  # the numbers of the accepted drafts in their tree
    logprobs: list[TokenLogprob] | None = None
    traced: TracedRound | None = None  # without its path and new tokens, which an ending may cut

    def first(self, count: int) -> "SequenceOutput":
        """As if the round had given no more than `count` tokens."""
        logprobs = self.logprobs and self.logprobs[:count]
        nodes = self.nodes[: count - 1]
        return self._replace(tokens=self.tokens[:count], nodes=nodes, logprobs=logprobs)


class RequestState:
    def __init__(
        self,
        prompt: list[int],
        params: SamplingParams,
        seed: int,
        max_model_len: int,
        detokenizer: IncrementalDetokenizer,
        image: ImageInput | None = None,
        constraint: Constraint | None = None,
        parser: AnswerParser | None = None,
    ) -> None:
        self.prompt = prompt
        self.params = params
        self.seed = seed
        self.image = image
        self.detokenizer = detokenizer
        self.constraint = constraint
        self.parser = parser
        self.max_length = max_model_len
        if params.max_new_tokens is not None:
            self.max_length = min(len(prompt) + params.max_new_tokens, max_model_len)
        # Where the generation config's `forced_eos_token_id` replaces the sampled token.
        self.forced_position = -1
        if params.forced_eos_token_id is not None and params.max_new_tokens:
            self.forced_position = len(prompt) + params.max_new_tokens - 1

        self.tokens: list[int] = []
        self.length = len(prompt)  # with the answer
        self.logprobs: list[TokenLogprob] = []
        self.prompt_logprobs: list[TokenLogprob | None] = [None]
        self.stats = Stats()
        self.trace: list[TracedRound] | None = [] if params.trace else None
        self.result: Result | None = None
        self._given_tokens = 0  # in pieces
        # A round with none of these tokens, that stays short of `max_length`, is an ordinary one.
        self._ending_tokens = frozenset((NO_TOKEN, *params.stop_token_ids))

    @property
    def wants_prompt_logprobs(self) -> bool:
        """Whether some are still missing."""
        is_asked = self.params.prompt_logprobs is not None
        return is_asked and len(self.prompt_logprobs) < len(self.prompt)

    def num_forced_tokens(self) -> int:
        """How many of the next tokens its grammar leaves no choice about."""
        return self.constraint.num_forced_tokens(self.tokens) if self.constraint else 0

    def skip_prompt_logprobs(self, count: int) -> None:
        """The first `count` tokens get None, and so may come from the prefix cache."""
        self.prompt_logprobs = [None] * count

    def tokens_between(self, start: int, end: int) -> list[int]:
        """Of the prompt and the answer together."""
        offset = len(self.prompt)
        return self.prompt[start:end] + self.tokens[max(start - offset, 0) : max(end - offset, 0)]

    def add_prompt_logprobs(self, start: int, logprobs: Sequence[TokenLogprob]) -> None:
        """Takes those from position `start`. A recomputed prompt repeats some."""
        new = logprobs[len(self.prompt_logprobs) - start : len(self.prompt) - start]
        for entry in new:
            if not math.isfinite(entry.logprob):
                self.finish("error", _NOT_FINITE)
                return
            self.prompt_logprobs.append(entry)

    def advance(self, output: SequenceOutput, seconds: float) -> None:
        """Takes a round's tokens, as far as plain decoding would have gone."""
        if self.constraint and self.constraint.error:
            self.finish("error", self.constraint.error)
            return
        tokens = output.tokens
        before = len(self.tokens)
        reason = None
        is_ordinary = (
            self.length + len(tokens) < self.max_length
            and self._ending_tokens.isdisjoint(tokens)
            and self.detokenizer.add_ordinary(tokens)
        )
        if is_ordinary:
            self.tokens += tokens
            self.length += len(tokens)
            self.logprobs += output.logprobs or ()
            accepted = len(tokens) - 1
        else:
            reason, accepted = self._append_one_by_one(output)

        stats = self.stats
        stats.rounds += 1
        stats.drafted += output.drafted
        stats.decode_seconds += seconds
        if accepted:
            stats.count_accepted(accepted)
            self.detokenizer.mark_drafted(before, before + accepted)
        if output.traced and self.trace is not None:
            self.trace.append(
                _as_kept(output.traced, output.nodes[:accepted], self.tokens[before:])
            )
        if reason:
            self.finish(reason, _NOT_FINITE if reason == "error" else None)

    def _append_one_by_one(self, output: SequenceOutput) -> tuple[FinishReason | None, int]:
        """Returns why the answer ended, if it did, and how many drafts it kept."""
        accepted = 0
        for depth, sampled in enumerate(output.tokens):
            if sampled == NO_TOKEN:
                return "error", accepted
            token = sampled
            logprob = output.logprobs[depth] if output.logprobs else None
            forced = self.params.forced_eos_token_id
            if forced is not None and self.length == self.forced_position:
                token = forced
                if logprob and self.params.logprobs_mode == "processed":
                    logprob = TokenLogprob(0.0, {forced: 0.0} if self.params.logprobs else {})
            if logprob:
                self.logprobs.append(logprob)
            if depth < len(output.tokens) - 1 and token == sampled:
                accepted += 1
            if reason := self._append(token):
                return reason, accepted
        return None, accepted

    def _append(self, token: int) -> FinishReason | None:
        may_stop = len(self.tokens) >= self.params.min_new_tokens
        is_stop_token = token in self.params.stop_token_ids
        position = self.length
        self.tokens.append(token)
        self.length += 1
        at_stop_string = self.detokenizer.add(token, may_stop, is_stop_token)
        if (at_stop_string or is_stop_token) and position != self.forced_position:
            return "stop"
        return "length" if self.length >= self.max_length else None

    def end_soon(self, min_tokens: int) -> None:
        """Ends the answer at its next token, or when it has `min_tokens`."""
        length = max(self.length + 1, len(self.prompt) + min_tokens)
        self.max_length = min(self.max_length, length)

    def finish(self, reason: FinishReason, error: str | None = None) -> None:
        tokens_per_round = len(self.tokens) / max(self.stats.rounds, 1)
        text = self.detokenizer.close()
        parsed = ParsedAnswer(text, None, [])
        if self.parser and not error:
            parsed = self.parser.parse(self.tokens, self.detokenizer)
        if self.constraint:
            self.constraint.release()
        self.result = Result(
            text=text,
            token_ids=list(self.tokens),
            prompt_token_ids=list(self.prompt),
            finish_reason=reason,
            logprobs=None if self.params.logprobs is None else self.logprobs,
            seed=self.seed,
            stats=dataclasses.replace(self.stats, tokens_per_round=tokens_per_round),
            error=error,
            prompt_logprobs=None if self.params.prompt_logprobs is None else self.prompt_logprobs,
            trace=self.trace,
            **parsed._asdict(),
        )

    @property
    def has_piece(self) -> bool:
        return len(self.tokens) > self._given_tokens or self.result is not None

    def take_piece(self, request_id: int | None = None, index: int = 0) -> Piece:
        """All that has come since the last piece."""
        first_token = self._given_tokens
        self._given_tokens = len(self.tokens)
        text, drafted = self.detokenizer.take_ready_text()
        logprobs = None if self.params.logprobs is None else self.logprobs[first_token:]
        return Piece(
            text, self.tokens[first_token:], drafted, self.result, logprobs, request_id, index
        )

    def progress(self) -> dict[str, Any]:
        """As JSON, for `restore`."""
        progress = {"tokens": self.tokens, "logprobs": _as_json(self.logprobs)}
        if self.params.prompt_logprobs is not None:
            progress["prompt_logprobs"] = _as_json(self.prompt_logprobs)
        return progress

    def restore(self, progress: Mapping[str, Any]) -> None:
        """Takes up where an earlier process left off."""
        self.logprobs = _from_json(progress["logprobs"])
        self.prompt_logprobs = [None, *_from_json(progress.get("prompt_logprobs", ()))]
        for token in progress["tokens"]:
            if reason := self._append(token):
                self.finish(reason)
        self._given_tokens = len(self.tokens)


def _as_kept(traced: TracedRound, path: list[int], new_tokens: list[int]) -> TracedRound:
    probabilities = traced.new_probabilities and traced.new_probabilities[: len(new_tokens)]
    return dataclasses.replace(
        traced, path=path, new_tokens=new_tokens, new_probabilities=probabilities
    )


def _as_json(logprobs: Sequence[TokenLogprob | None]) -> list[Any]:
    return [[each.logprob, list(each.top.items())] for each in logprobs if each]


def _from_json(stored: Sequence[Any]) -> list[TokenLogprob]:
    return [TokenLogprob(logprob, dict(top)) for logprob, top in stored]
