"""What the scheduler gives the runner for one step, and what comes back."""

import itertools
from typing import NamedTuple

from specjax.decode.prefill import PrefillShape
from specjax.engine.outputs.request_state import SequenceOutput
from specjax.engine.outputs.results import TokenLogprob
from specjax.engine.policy.policy import Plan
from specjax.engine.scheduling.kv_cache_manager import RunningRequest


class Chunk(NamedTuple):
    """`size` tokens of a prompt, from position `start`."""

    running: RunningRequest
    start: int
    size: int
    is_first: bool
    is_last: bool
    wants_logprobs: bool


class ScheduledPrefill(NamedTuple):
    by_replica: list[list[Chunk]]
    shape: PrefillShape
    context: int

    @property
    def chunks(self) -> list[Chunk]:
        return [chunk for chunks in self.by_replica for chunk in chunks]

    def offsets(self, chunks: list[Chunk]) -> list[int]:
        """Where each of a replica's chunks begins among its flat tokens; see core/packing.py."""
        if self.shape.tokens == self.shape.chunks * self.shape.rows:
            return [index * self.shape.rows for index in range(len(chunks))]
        return [0, *itertools.accumulate(chunk.size for chunk in chunks)][:-1]


class ScheduledRound(NamedTuple):
    by_replica: list[list[RunningRequest]]
    size: int  # the bucket that each replica's batch is padded to
    context: int
    plan: Plan
    # The tokens that the drafter must first catch up on, for the requests that have any.
    missed_tokens: dict[RunningRequest, int]
    # The most nodes for a request that follows a grammar; 0 if there is no such request.
    max_constrained_nodes: int = 0

    @property
    def is_constrained(self) -> bool:
        """Such a round has a pass of its own."""
        return self.max_constrained_nodes > 0

    @property
    def is_traced(self) -> bool:
        """Such a round has a pass of its own too."""
        return any(each.request.params.trace for own in self.by_replica for each in own)

    @property
    def requests(self) -> list[RunningRequest]:
        return [running for requests in self.by_replica for running in requests]


class ScheduledBatch(NamedTuple):
    """Chunks of prompts, a round, or both."""

    prefill: ScheduledPrefill | None
    round: ScheduledRound | None

    @property
    def requests(self) -> list[RunningRequest]:
        prefilling = [chunk.running for chunk in self.prefill.chunks] if self.prefill else []
        return prefilling + (self.round.requests if self.round else [])


class PhaseSeconds(NamedTuple):
    """Of a round that was run in phases."""

    drafter: float
    total: float


class StepOutput(NamedTuple):
    sequences: dict[RunningRequest, SequenceOutput]
    # For each chunk that wants them, the log-probability of the token after each of its tokens.
    prompt_logprobs: dict[RunningRequest, list[TokenLogprob]]
    seconds: float = 0.0  # without compilation
    resume_seconds: float = 0.0  # the drafter's time to catch up, which is not in `seconds`
    shows_cost: bool = True  # False if the host was busy elsewhere, so that `seconds` is unsure
    phases: PhaseSeconds | None = None
