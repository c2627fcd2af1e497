"""Runs the compiled steps on the device, and owns the state between them."""

import time
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from specjax.core.sequences import Sequences
from specjax.decode.round import State
from specjax.engine.batch import build_batch
from specjax.engine.generation import Advance
from specjax.engine.pages import Lease
from specjax.engine.programs import Programs


class Runner:
    def __init__(self, programs: Programs, device: Any, page_size: int, nodes: int) -> None:
        self.programs, self.nodes = programs, nodes
        self._device, self._page_size = device, page_size
        self.reset()

    def reset(self) -> None:
        """Forgets everything on the device; the next step starts from an empty cache."""
        self._state: State | None = None
        self._resident: tuple[Any, Sequences] | None = None

    def prefill_chunk(self, lease: Lease) -> float:
        """Returns the seconds it took."""
        generation = lease.generation
        left = generation.length - 1 - lease.cached
        rows, context = self.programs.chunks.fit(left), self._context_for([lease])
        program, state = self.programs.prefill(rows, context), self._current_state()

        began = time.perf_counter()
        start = np.array([lease.cached], np.int32)
        self._state = jax.block_until_ready(program(state, self._batch([lease], 1, context), start))
        lease.cached, lease.prefilled = lease.cached + min(rows, left), left <= rows
        return time.perf_counter() - began

    def run_round(self, leases: Sequence[Lease]) -> list[Advance]:
        size, context = self.programs.batches.fit(len(leases)), self._context_for(leases)
        program, state = self.programs.round(size, context), self._current_state()

        began = time.perf_counter()
        self._state, sequences, outcome = program(state, self._batch(leases, size, context))
        self._resident = (tuple(leases), context), sequences
        tokens, accepted, drafted = (np.asarray(array).tolist() for array in outcome[:3])
        seconds = time.perf_counter() - began

        advances = []
        for row, lease in enumerate(leases):
            count, logits = accepted[row] + 1, None
            if lease.generation.options.logprobs is not None:
                logits = np.asarray(outcome.logits)[row, np.asarray(outcome.path)[row, :count]]
            advances.append(Advance(tokens[row][:count], drafted[row], logits, seconds))
        return advances

    def _context_for(self, leases: Sequence[Lease]) -> int:
        longest = max(lease.generation.length for lease in leases)
        return self.programs.contexts.fit(longest + self.nodes)

    def _current_state(self) -> State:
        return self.programs.initial_state()() if self._state is None else self._state

    def _batch(self, leases: Sequence[Lease], size: int, context: int) -> Sequences:
        """The batch stays on the device for as long as its members do."""
        key = tuple(leases), context
        if self._resident is None or self._resident[0] != key:
            batch = build_batch(leases, size, context, self._page_size)
            self._resident = key, jax.device_put(batch, self._device, may_alias=False)
        return self._resident[1]
