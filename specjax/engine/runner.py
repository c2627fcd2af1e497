"""Runs the compiled steps on the device, and owns the state between them."""

import time
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from specjax.core.platform import Platform
from specjax.core.sequences import Sequences
from specjax.decode.round import Outcome, State
from specjax.engine.batch import build_batch
from specjax.engine.generation import Advance
from specjax.engine.menu import Menu
from specjax.engine.pages import Lease
from specjax.engine.policy import Plan, Policy
from specjax.engine.programs import Programs, Rounds


class Runner:
    def __init__(self, programs: Programs, menu: Menu, platform: Platform) -> None:
        self.programs, self.menu, self.platform, self.slots = programs, menu, platform, menu.slots
        self._rehearsed: set[tuple[int, int]] = set()
        self.reset()

    def reset(self) -> None:
        """Forgets all that is cached or learned; the next step starts afresh."""
        self.policy = Policy(self.menu)
        self._state: State | None = None
        self._resident: tuple[Any, Sequences] | None = None

    @property
    def drafter_state(self) -> Any:
        return self._current_state().drafter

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

    def run_round(self, leases: Sequence[Lease], queued: bool) -> list[Advance]:
        size, context = self.programs.batches.fit(len(leases)), self._context_for(leases)
        rounds = self.programs.rounds(size, context)
        if (size, context) not in self._rehearsed:
            with self.programs.preparing():
                self._state = jax.block_until_ready(self._rehearse(rounds, size, context))
            self._rehearsed.add((size, context))
        state = self._current_state()

        began, sequences = time.perf_counter(), self._batch(leases, size, context)
        plan = self.policy.plan([lease.generation.length for lease in leases], size)
        suspended, resuming = plan.shape.size == 1, 0.0
        if rounds.resume and not suspended and any(lease.unobserved for lease in leases):
            missed = [lease.unobserved for lease in leases] + [0] * (size - len(leases))
            state = jax.block_until_ready(
                rounds.resume(state, sequences, np.array(missed, np.int32))
            )
            resuming = time.perf_counter() - began
        self._state, sequences, outcome = self._execute(rounds, plan, state, sequences)
        self._resident = (tuple(leases), size, context), sequences
        tokens, accepted, drafted, paths = (np.asarray(array).tolist() for array in outcome[:4])
        seconds = time.perf_counter() - began

        advances = []
        for row, lease in enumerate(leases):
            path, logits = paths[row][: accepted[row] + 1], None
            lease.unobserved = lease.unobserved + 1 if suspended else 0
            if lease.generation.options.logprobs is not None:
                logits = np.asarray(outcome.logits)[row, path]
            advances.append(
                Advance(tokens[row][: len(path)], drafted[row], path[1:], logits, seconds)
            )
        self.policy.record(advances, seconds - resuming, resuming, queued)
        return advances

    def _rehearse(self, rounds: Rounds, size: int, context: int) -> State:
        """A program's first run is slow, which would mislead the policy. Padding can have it."""
        state = self._current_state()
        for shape, program in rounds.by_shape.items():
            costs = self.programs.blank_costs(shape, size)
            state, _, _ = program(state, self._padding(size, context), costs)
        if rounds.resume:
            state = rounds.resume(state, self._padding(size, context), np.zeros(size, np.int32))
        return state

    def _padding(self, size: int, context: int) -> Sequences:
        _, batch = self.programs.blanks(size, context)
        return jax.device_put(batch, self.platform.device, may_alias=False)

    def _execute(
        self, rounds: Rounds, plan: Plan, state: State, sequences: Sequences
    ) -> tuple[State, Sequences, Outcome]:
        return rounds.by_shape[plan.shape](state, sequences, plan.costs)

    def _context_for(self, leases: Sequence[Lease]) -> int:
        longest = max(lease.generation.length for lease in leases)
        return self.programs.contexts.fit(longest + self.slots)

    def _current_state(self) -> State:
        return self.programs.initial_state()() if self._state is None else self._state

    def _batch(self, leases: Sequence[Lease], size: int, context: int) -> Sequences:
        """The batch stays on the device for as long as its members do."""
        key = tuple(leases), size, context
        if self._resident is None or self._resident[0] != key:
            batch = build_batch(leases, size, context, self.platform.page_size)
            self._resident = key, jax.device_put(batch, self.platform.device, may_alias=False)
        return self._resident[1]
