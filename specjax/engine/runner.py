"""Runs the compiled steps on the devices, and owns the state between them.

All replicas take each step together, each on its own batch.
"""

import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from specjax.core.platform import Platform
from specjax.core.sequences import Sequences
from specjax.decode.round import Outcome, State
from specjax.engine.batch import build_batch, build_page_table
from specjax.engine.generation import Advance
from specjax.engine.menu import Menu
from specjax.engine.pages import Lease
from specjax.engine.policy import Plan, Policy
from specjax.engine.programs import Programs, Rounds


class Batch(NamedTuple):
    by_replica: list[list[Lease]]
    size: int
    context: int


class Runner:
    def __init__(self, programs: Programs, menu: Menu, platform: Platform) -> None:
        self.programs, self.menu, self.platform, self.slots = programs, menu, platform, menu.slots
        self.devices, self.hosts = platform.devices, platform.devices.hosts
        self._rehearsed: set[tuple[int, int]] = set()
        self.reset()

    def reset(self) -> None:
        """Forgets all that is cached or learned; the next step starts afresh."""
        self.policy = Policy(self.menu)
        self._state: State | None = None
        self._resident: tuple[Batch, int, Sequences] | None = None

    @property
    def drafter_state(self) -> Any:
        return self._current_state().drafter

    def prefill_chunk(self, leases: Sequence[Lease]) -> float:
        """Takes at most one lease for each replica, and returns the seconds it took."""
        left = [lease.generation.length - 1 - lease.cached for lease in leases]
        rows, batch = self.programs.chunks.fit(max(left)), self._arrange(leases)._replace(size=1)
        program, state = self.programs.prefill(rows, batch.context), self._current_state()

        began = time.perf_counter()
        start = self._column(batch, lambda lease: lease.cached, np.int32)
        begins = self._column(batch, lambda lease: lease.cached == lease.shared, bool)
        sequences = self._build(build_batch, batch)
        self._state = jax.block_until_ready(program(state, sequences, start, begins))
        for lease, count in zip(leases, left, strict=True):
            lease.cached, lease.prefilled = lease.cached + min(rows, count), count <= rows
        return time.perf_counter() - began

    def run_round(self, leases: Sequence[Lease], queued: bool) -> list[Advance]:
        batch = self._arrange(leases)
        rounds, state = self._ready(batch.size, batch.context), self._current_state()
        fullest = max(batch.by_replica, key=len)  # which sets the pace

        began, pages = time.perf_counter(), sum(len(lease.pages) for lease in leases)
        sequences, plan = self._sequences(batch, pages), self._plan(fullest, batch.size)
        suspended, resuming = plan.shape.size == 1, 0.0
        if rounds.resume and not suspended and any(lease.unobserved for lease in leases):
            missed = self._column(batch, lambda lease: lease.unobserved, np.int32)
            state = jax.block_until_ready(rounds.resume(state, sequences, missed))
            resuming = time.perf_counter() - began
        self._state, sequences, outcome = self._execute(rounds, plan, state, sequences)
        self._resident = batch, pages, sequences
        advances = self._read(batch, outcome, began)

        for lease in leases:
            lease.unobserved = lease.unobserved + 1 if suspended else 0
        if self.hosts.leads:
            paced = [advances[lease] for lease in fullest]
            self.policy.record(paced, paced[0].seconds - resuming, resuming, queued)
        return [advances[lease] for lease in leases]

    def _plan(self, leases: Sequence[Lease], size: int) -> Plan:
        """The policy goes by the clock, so on several hosts only the first may ask it."""
        lengths, shapes = [lease.generation.length for lease in leases], self.menu.for_batch(size)
        if not self.hosts.several or len(shapes) == 1:
            return self.policy.plan(lengths, size)
        choice, costs = 0, np.zeros(size * shapes[-1].size, np.float32)
        if self.hosts.leads:
            plan = self.policy.plan(lengths, size)
            choice = shapes.index(plan.shape)
            if plan.costs is not None:
                costs[: len(plan.costs)] = plan.costs
        choice, costs = self.hosts.broadcast((np.int32(choice), costs))
        blank = self.programs.blank_costs(shapes[choice], size)
        return Plan(shapes[choice], None if blank is None else costs[: len(blank)])

    def _read(self, batch: Batch, outcome: Outcome, began: float) -> dict[Lease, Advance]:
        scored = {
            lease
            for leases in batch.by_replica
            for lease in leases
            if lease.generation.options.logprobs is not None
        }
        fetched = self.devices.fetch(outcome if scored else outcome[:4])
        seconds, advances = time.perf_counter() - began, {}
        for leases, arrays in zip(batch.by_replica, fetched, strict=True):
            tokens, accepted, drafted, paths = (array.tolist() for array in arrays[:4])
            for row, lease in enumerate(leases):
                path = paths[row][: accepted[row] + 1]
                logits = arrays[4][row, path] if lease in scored else None
                advances[lease] = Advance(
                    tokens[row][: len(path)], drafted[row], path[1:], logits, seconds
                )
        return advances

    def _ready(self, size: int, context: int) -> Rounds:
        rounds = self.programs.rounds(size, context)
        if (size, context) not in self._rehearsed:
            with self.programs.preparing():
                self._state = jax.block_until_ready(self._rehearse(rounds, size, context))
            self._rehearsed.add((size, context))
        return rounds

    def _rehearse(self, rounds: Rounds, size: int, context: int) -> State:
        """A program's first run is slow, which would mislead the policy. Padding can have it."""
        state = self._current_state()
        for shape, program in rounds.by_shape.items():
            costs = self._to_all(self.programs.blank_costs(shape, size))
            state, _, _ = program(state, self._padding(size, context), costs)
        if rounds.resume:
            missed = self._to_all(np.zeros(size, np.int32))
            state = rounds.resume(state, self._padding(size, context), missed)
        return state

    def _padding(self, size: int, context: int) -> Sequences:
        return self._to_all(self.programs.blanks(size, context)[1])

    def _execute(
        self, rounds: Rounds, plan: Plan, state: State, sequences: Sequences
    ) -> tuple[State, Sequences, Outcome]:
        return rounds.by_shape[plan.shape](state, sequences, self._to_all(plan.costs))

    def _current_state(self) -> State:
        return self.programs.initial_state()() if self._state is None else self._state

    def _arrange(self, leases: Sequence[Lease]) -> Batch:
        by_replica: list[list[Lease]] = [[] for _ in range(self.devices.replicas)]
        for lease in leases:
            by_replica[lease.replica].append(lease)
        size = self.programs.batches.fit(max(map(len, by_replica)))
        longest = max(lease.generation.length for lease in leases)
        return Batch(by_replica, size, self.programs.contexts.fit(longest + self.slots))

    def _sequences(self, batch: Batch, pages: int) -> Sequences:
        """The batch stays on the devices for as long as its members do."""
        if self._resident is None or self._resident[0] != batch:
            return self._build(build_batch, batch)
        _, pages_before, sequences = self._resident
        if pages == pages_before:
            return sequences
        return sequences.replace(page_table=self._build(build_page_table, batch))

    def _build(self, build: Callable[..., Any], batch: Batch) -> Any:
        sizes = batch.size, batch.context, self.platform.page_size
        return self.devices.spread([build(leases, *sizes) for leases in batch.by_replica])

    def _column(self, batch: Batch, value: Callable[[Lease], Any], dtype: Any) -> Any:
        columns = np.zeros((len(batch.by_replica), batch.size), dtype)
        for column, leases in zip(columns, batch.by_replica, strict=True):
            column[: len(leases)] = list(map(value, leases))
        return self.devices.spread(list(columns))

    def _to_all(self, argument: Any) -> Any:
        return self.devices.spread([argument] * self.devices.replicas)
