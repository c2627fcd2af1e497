"""Runs prompts through the batched engine, and keeps the target's hidden states as it goes.

The recorder sits in the drafter's place, so an answer's states cost no second pass.
"""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from specjax.checkpoints.checkpoint import Checkpoint
from specjax.core.arrays import NO_TOKEN, take
from specjax.core.attention_metadata import SPARE_PAGE
from specjax.drafters.protocol import DraftContext, Drafter, Observation, Proposal
from specjax.engine.core import EngineCore
from specjax.engine.engine import Engine
from specjax.engine.inputs.prompts import Request
from specjax.engine.outputs.request_state import RequestState
from specjax.engine.outputs.results import Result, succeeded
from specjax.engine.scheduling.kv_cache_manager import RunningRequest
from specjax.models.loading.load import abstract_model
from specjax.models.target import Capacity
from specjax.utils.errors import OptionError

Pages = Float[Array, "pages slots kinds embed"]


class Recorded(NamedTuple):
    """Row t of the states is that of token t, for all of the prompt and answer but the last."""

    label: Any
    result: Result
    final: np.ndarray
    taps: np.ndarray  # [token, tap, embed]


class _Recorder(Drafter):
    name, reads_states, lookahead = "recorder", False, 0  # it is never suspended

    def __init__(self, taps: tuple[int, ...], width: int) -> None:
        self.wanted, self.width = taps, width

    def taps(self) -> tuple[int, ...]:
        return self.wanted

    def init_state(self, capacity: Capacity) -> Pages:
        return jnp.zeros((capacity.pages, capacity.page_size, 1 + len(self.wanted), self.width))

    def observe(self, pages: Pages, seen: Observation, context: DraftContext) -> Pages:
        rows = jnp.arange(seen.tokens.shape[1])
        positions, page_size = seen.start[:, None] + rows, pages.shape[1]
        entries = jax.lax.div(positions, jnp.int32(page_size))
        slots = positions - entries * page_size
        kept = rows < seen.count[:, None]
        places = jnp.where(kept, take(context.sequences.page_table, entries), SPARE_PAGE), slots
        return pages.at[places].set(jnp.stack([seen.final, *seen.taps], axis=2))

    def propose(self, pages: Pages, context: DraftContext) -> tuple[Proposal, Pages]:
        return Proposal(
            context.tree(jnp.full((len(context.sequences.lengths), 1), NO_TOKEN))
        ), pages


class Recording:
    def __init__(self, target: Checkpoint, taps: tuple[int, ...], **options: Any) -> None:
        recorder = _Recorder(taps, abstract_model(target.config)[0].hidden_size)
        self._engine = Engine(target, drafter=recorder, num_speculative_tokens=1, **options)
        if self._engine.with_core(lambda core: core.hosts.several):
            raise OptionError(
                "Hidden states are recorded on one host. Set data_parallel so that its own devices "
                "suffice."
            )
        self._labels: dict[RequestState, Any] = {}

    @property
    def unfinished(self) -> list[tuple[Any, RequestState]]:
        return [(label, request) for request, label in self._labels.items()]

    def wind_up(self) -> None:
        """Each answer ends at its next token, but no sooner than its second."""
        for request in self._labels:
            request.end_soon(min_tokens=2)

    def submit(self, label: Any, request: Request) -> None:
        (state,), _ = self._engine.prepare(request, {}, "a recording")
        self._labels[state] = label
        self._engine.with_core(lambda core: core.add([state]))

    def steps(self, requests: Iterator[tuple[Any, Request]]) -> Iterator[list[Recorded]]:
        """Yields what each step finishes. It keeps the batch full, and holds no more than that."""
        while True:
            while len(self._labels) < self._engine.seats and (labelled := next(requests, None)):
                self.submit(*labelled)
            if not self._labels:
                return
            finished = self._engine.with_core(_step)
            yield [self._recorded(request, states) for request, states in finished.items()]

    def run(self, requests: Iterator[tuple[Any, Request]]) -> Iterator[Recorded]:
        return itertools.chain.from_iterable(self.steps(requests))

    def _recorded(self, request: RequestState, pages: np.ndarray) -> Recorded:
        result = succeeded(request.result)
        states = pages.reshape(-1, *pages.shape[2:])[: request.length - 1]
        return Recorded(self._labels.pop(request), result, states[:, 0], states[:, 1:])


def _step(core: EngineCore) -> dict[RequestState, np.ndarray]:
    """The recorder's pages of each request that the step finishes."""
    finished = {}

    def read_pages(running: RunningRequest) -> None:
        finished[running.request] = core.runner.read_drafter_pages(running)

    core.step(before_free=read_pages)
    return finished
