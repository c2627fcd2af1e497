"""Runs prompts through the batched engine, and records the target's hidden states.

The recorder is given to the engine as its drafter. A drafter is shown the hidden states of every
token as it is computed, so those of an answer need no second pass.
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

# Paged like the KV cache. A token's "kinds" are its final hidden state, and then each tap's.
Pages = Float[Array, "pages slots kinds embed"]


class Recorded(NamedTuple):
    """A finished request, with hidden states for each of its tokens except the answer's last."""

    label: Any  # what the caller submitted with the request
    result: Result
    final: np.ndarray  # [token, embed]
    taps: np.ndarray  # [token, tap, embed]
    has_stop_token: bool  # as the answer's last


class _Recorder(Drafter):
    """A drafter that stores the hidden states that it observes, and never proposes a token."""

    name = "recorder"
    reads_states = False  # a fixed draft length never suspends it, so no states need buffering
    lookahead = 0

    def __init__(self, taps: tuple[int, ...], hidden_size: int) -> None:
        self.layers = taps
        self.hidden_size = hidden_size

    def taps(self) -> tuple[int, ...]:
        return self.layers

    def init_state(self, capacity: Capacity) -> Pages:
        kinds = 1 + len(self.layers)
        return jnp.zeros((capacity.pages, capacity.page_size, kinds, self.hidden_size))

    def observe(self, pages: Pages, seen: Observation, context: DraftContext) -> Pages:
        page_size = pages.shape[1]
        offsets = jnp.arange(seen.tokens.shape[1])
        positions = seen.start[:, None] + offsets
        table_indices = jax.lax.div(positions, jnp.int32(page_size))
        slots = positions - table_indices * page_size
        is_valid = offsets < seen.count[:, None]
        page_ids = take(context.sequences.page_table, table_indices)
        page_ids = jnp.where(is_valid, page_ids, SPARE_PAGE)
        return pages.at[page_ids, slots].set(jnp.stack([seen.final, *seen.taps], axis=2))

    def propose(self, pages: Pages, context: DraftContext) -> tuple[Proposal, Pages]:
        batch_size = len(context.sequences.lengths)
        no_drafts = jnp.full((batch_size, 1), NO_TOKEN)
        return Proposal(context.tree(no_drafts)), pages


class Recording:
    """An engine that returns each answer with its hidden states. `options` are the engine's.

    Each request is submitted with a label of the caller's choice, which comes back with it.
    """

    def __init__(self, target: Checkpoint, taps: tuple[int, ...], **options: Any) -> None:
        model, _ = abstract_model(target.config)
        recorder = _Recorder(taps, model.hidden_size)
        self._engine = Engine(target, drafter=recorder, num_speculative_tokens=1, **options)
        if self._engine.with_core(lambda core: core.hosts.several):
            raise OptionError(
                "Hidden states are recorded on one host. Choose a layout for which its own devices "
                "suffice, and set data_parallel."
            )
        self._labels: dict[RequestState, Any] = {}  # of the unfinished requests

    @property
    def unfinished(self) -> list[tuple[Any, RequestState]]:
        return [(label, request) for request, label in self._labels.items()]

    def wind_up(self) -> None:
        """Ends each unfinished answer at its next token, or at its second if it has none yet."""
        for request in self._labels:
            request.end_soon(min_tokens=2)

    def submit(self, label: Any, request: Request) -> None:
        (state,), _ = self._engine.prepare(request, {}, "a recording")
        self._labels[state] = label
        self._engine.with_core(lambda core: core.add([state]))

    def steps(self, requests: Iterator[tuple[Any, Request]]) -> Iterator[list[Recorded]]:
        """Steps the engine until all requests are done, and yields those that each step finishes.

        The next labelled request is taken from `requests` only when a seat is free for it.
        """
        while True:
            self._fill_seats(requests)
            if not self._labels:
                return
            finished = self._engine.with_core(_step)
            yield [self._take_recorded(request, pages) for request, pages in finished.items()]

    def run(self, requests: Iterator[tuple[Any, Request]]) -> Iterator[Recorded]:
        """Yields the requests in the order in which they finish."""
        return itertools.chain.from_iterable(self.steps(requests))

    def _fill_seats(self, requests: Iterator[tuple[Any, Request]]) -> None:
        while len(self._labels) < self._engine.seats:
            labelled = next(requests, None)
            if labelled is None:
                return
            label, request = labelled
            self.submit(label, request)

    def _take_recorded(self, request: RequestState, pages: np.ndarray) -> Recorded:
        result = succeeded(request.result)
        label = self._labels.pop(request)
        states = pages.reshape(-1, *pages.shape[2:])[: request.length - 1]
        return Recorded(
            label, result, states[:, 0], states[:, 1:], request.detokenizer.has_stop_token
        )


def _step(core: EngineCore) -> dict[RequestState, np.ndarray]:
    """Runs one step, and returns the recorder's pages of each request that it finished."""
    finished = {}

    def read_pages(running: RunningRequest) -> None:
        finished[running.request] = core.runner.read_drafter_pages(running)

    core.step(before_free=read_pages)
    return finished
