"""What generation returns."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypedDict

from specjax.utils.errors import SpecjaxError

FinishReason = Literal["stop", "length", "abort", "error"]


class FunctionCall(TypedDict):
    name: str
    arguments: dict[str, Any]


class ToolCall(TypedDict):
    """In the form that a chat's message holds it."""

    type: Literal["function"]
    function: FunctionCall


@dataclass(frozen=True)
class TokenLogprob:
    """A token's log-probability, and those of the likeliest tokens in its place."""

    logprob: float
    top: dict[int, float]  # by token id, likeliest first


@dataclass
class Stats:
    """Times leave out compilation. A step counts in full for each of its requests."""

    rounds: int = 0
    drafted: int = 0
    accepted: int = 0  # drafts that are in the output
    accepted_by_depth: list[int] = field(default_factory=list)
    tokens_per_round: float = 0.0
    shared_tokens: int = 0  # of the prompt, found in the prefix cache
    prefill_seconds: float = 0.0
    decode_seconds: float = 0.0

    def count_accepted(self, drafts: int) -> None:
        """Counts a round that accepted that many."""
        self.accepted += drafts
        by_depth = self.accepted_by_depth
        while len(by_depth) < drafts:
            by_depth.append(0)
        for depth in range(drafts):
            by_depth[depth] += 1


def acceptance_by_depth(stats: Sequence[Stats]) -> list[float]:
    """The shares of rounds that accepted at least 1, 2, ... drafts."""
    depths = itertools.zip_longest(*(each.accepted_by_depth for each in stats), fillvalue=0)
    return [sum(counts) / sum(each.rounds for each in stats) for counts in depths]


@dataclass(frozen=True)
class TracedRound:
    """One round's tree. The first four lists have an entry for each node. Node 0 is the root."""

    tokens: list[int]
    parents: list[int]
    confidences: list[float] | None  # the drafter's, that the node's whole path is accepted
    probabilities: list[float]  # the target's, of the node's token after its parent
    path: list[int]  # the drafted nodes that are in the answer
    new_tokens: list[int]  # those of `path`, and then the target's own unless the answer had ended
    new_probabilities: list[float] | None  # the target's, of those; None if nothing was drafted


@dataclass(frozen=True)
class Result:
    """One whole answer."""

    text: str  # without the stop string or stop token
    token_ids: list[int]  # new tokens only, a stop token included
    prompt_token_ids: list[int]
    finish_reason: FinishReason
    logprobs: list[TokenLogprob] | None
    seed: int
    stats: Stats
    error: str | None = None  # why, when `finish_reason` is "error"
    prompt_logprobs: list[TokenLogprob | None] | None = None  # None for the first token
    content: str = ""  # the text without its reasoning and its tool calls
    reasoning: str | None = None
    tool_calls: list[ToolCall] = field(default_factory=list)
    trace: list[TracedRound] | None = None


@dataclass(slots=True)
class Piece:
    """The next part of an answer. The parts add up to the result, which the last one carries."""

    text: str
    token_ids: list[int]
    drafted: list[tuple[int, int]]  # the (start, end) of each stretch of `text` that was drafted
    result: Result | None = None
    logprobs: list[TokenLogprob] | None = None  # of `token_ids`
    request_id: int | None = None  # as `add_request` returned it
    index: int = 0  # which of the request's `n` answers it belongs to


def succeeded(result: Result | None) -> Result:
    """For jobs that cannot go on without every answer."""
    if result is None or result.error:
        raise SpecjaxError(f"A prompt failed. {result and result.error}")
    return result
