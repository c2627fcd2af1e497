"""Runs the compiled steps on the devices, and owns the state between them.

All replicas take each step together, each on its own batch.
"""

import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from specjax.core.parallel.devices import Fetched
from specjax.core.sequences import Sequences
from specjax.core.tree_shape import Shape
from specjax.decode.round import RoundOutput, State
from specjax.engine.outputs.request_state import SequenceOutput
from specjax.engine.policy.draft_shapes import DraftShapes
from specjax.engine.policy.policy import Plan, Policy
from specjax.engine.runner.input_batch import build_batch, build_page_table
from specjax.engine.runner.multimodal import pictured
from specjax.engine.runner.programs import Programs, Rounds
from specjax.engine.scheduling.kv_cache_manager import RunningRequest
from specjax.ops.api import Platform

# An exchange between hosts waits for the round that is under way, so they are rare.
_ROUNDS_PER_AGREEMENT = 8


class Batch(NamedTuple):
    by_replica: list[list[RunningRequest]]
    size: int
    context: int

    @property
    def leases(self) -> list[RunningRequest]:
        return [lease for leases in self.by_replica for lease in leases]

    @property
    def fullest(self) -> list[RunningRequest]:
        """The replica's that sets the pace."""
        return max(self.by_replica, key=len)


class PendingStep(NamedTuple):
    """A round that has been sent to the devices."""

    batch: Batch
    shape: Shape
    results: Fetched
    resuming: float  # the seconds that waking the drafter took
    timed: bool = True  # whether the wait for it tells its cost


def _wants_logits(lease: RunningRequest) -> bool:
    return lease.generation.options.logprobs is not None


class ModelRunner:
    def __init__(self, programs: Programs, menu: DraftShapes, platform: Platform) -> None:
        self.programs, self.menu, self.platform, self.slots = programs, menu, platform, menu.slots
        self.devices, self.hosts = platform.devices, platform.devices.hosts
        self._rehearsed: set[tuple[int, int]] = set()
        self.reset()

    def reset(self) -> None:
        """Forgets all that is cached or learned; the next step starts afresh."""
        self.policy = Policy(self.menu)
        self._state: State | None = None
        self._resident: tuple[Batch, int, Sequences] | None = None
        self._flight: PendingStep | None = None
        self._agreed: list[
            tuple[int, Plan]
        ] = []  # for the next rounds, if the batch keeps its size

    @property
    def drafter_state(self) -> Any:
        return self._current_state().drafter

    def prefill_chunk(self, leases: Sequence[RunningRequest]) -> float:
        """Takes at most one lease for each replica, and returns the seconds it took."""
        left = [lease.generation.length - 1 - lease.cached for lease in leases]
        rows, context = self.programs.sizes.prefill(max(left), self._most_slots(leases))
        batch = self._arrange(leases)._replace(size=1, context=context)
        program, state = self.programs.prefill(rows, context), self._current_state()

        self._flight = self._flight and self._flight._replace(timed=False)
        began, compiling = time.perf_counter(), self.programs.compile_seconds
        image = pictured(self.programs, self.devices, leases, rows)
        began += self.programs.compile_seconds - compiling
        start = self._column(batch, lambda lease: lease.cached, np.int32)
        begins = self._column(batch, lambda lease: lease.cached == lease.shared, bool)
        sequences = self._build(build_batch, batch)
        self._state = jax.block_until_ready(program(state, sequences, start, begins, image))
        for lease, count in zip(leases, left, strict=True):
            lease.cached, lease.prefilled = lease.cached + min(rows, count), count <= rows
        return time.perf_counter() - began

    def run_round(
        self, leases: Sequence[RunningRequest], queued: bool
    ) -> dict[RunningRequest, SequenceOutput]:
        """The results of the next round. If that was sent early, it may lack the newest leases.

        Where the platform overlaps, the round after it is sent first, for as long as the batch
        stays the same. So the devices never wait for the host between tokens.
        """
        batch = self._arrange(leases)
        rounds, began = self._ready(batch.size, batch.context), time.perf_counter()
        flight = self._flight or self._send(batch, rounds)
        goes_on = self.platform.overlaps and flight.batch == batch
        goes_on = goes_on and all(self._can_run_ahead(lease, batch) for lease in leases)
        self._flight = self._send(batch, rounds) if goes_on else None
        advances = self._read(flight, began)

        if self.hosts.leads and flight.timed:
            paced = [advances[lease] for lease in flight.batch.fullest]
            seconds = max(paced[0].seconds - flight.resuming, paced[0].seconds / 10)
            self.policy.record(paced, seconds, flight.resuming, queued, flight.shape)
        return {lease: advances[lease] for lease in leases if lease in advances}

    def slots_needed(self, length: int) -> int:
        """In the cache, for the rounds that may be under way."""
        room = self.slots * (1 + self.platform.overlaps)
        return min(length + room, self.programs.sizes.contexts.sizes[-1])

    def _most_slots(self, leases: Sequence[RunningRequest]) -> int:
        return self.slots_needed(max(lease.generation.length for lease in leases))

    def _can_run_ahead(self, lease: RunningRequest, batch: Batch) -> bool:
        length = lease.generation.length
        return length + 1 < lease.generation.max_length and length + 2 * self.slots <= batch.context

    def _send(self, batch: Batch, rounds: Rounds) -> PendingStep:
        state, leases = self._current_state(), batch.leases
        began, pages = time.perf_counter(), sum(len(lease.pages) for lease in leases)
        sequences, plan = self._sequences(batch, pages), self._plan(batch.fullest, batch.size)
        suspended, resuming = plan.shape.size == 1, 0.0
        if rounds.resume and not suspended and any(lease.unobserved for lease in leases):
            missed = self._column(batch, lambda lease: lease.unobserved, np.int32)
            state = jax.block_until_ready(rounds.resume(state, sequences, missed))
            resuming = time.perf_counter() - began
        self._state, sequences, outcome = self._execute(rounds, plan, state, sequences)
        self._resident = batch, pages, sequences
        for lease in leases:
            lease.unobserved = lease.unobserved + 1 if suspended else 0
        scored = any(map(_wants_logits, leases))
        return PendingStep(batch, plan.shape, self.devices.fetch(outcome[: 4 + scored]), resuming)

    def _plan(self, leases: Sequence[RunningRequest], size: int) -> Plan:
        """The policy goes by the clock, so on several hosts only the first may ask it."""
        lengths, shapes = [lease.generation.length for lease in leases], self.menu.for_batch(size)
        if not self.hosts.several or len(shapes) == 1:
            return self.policy.plan(lengths, size)
        if not self._agreed or self._agreed[-1][0] != size:
            self._agreed = [(size, self._agree(lengths, size))] * _ROUNDS_PER_AGREEMENT
        return self._agreed.pop()[1]

    def _agree(self, lengths: list[int], size: int) -> Plan:
        shapes = self.menu.for_batch(size)
        choice, costs = 0, np.zeros(size * shapes[-1].size, np.float32)
        if self.hosts.leads:
            plan = self.policy.plan(lengths, size)
            choice = shapes.index(plan.shape)
            if plan.costs is not None:
                costs[: len(plan.costs)] = plan.costs
        choice, costs = self.hosts.broadcast((np.int32(choice), costs))
        blank = self.programs.blank_costs(shapes[choice], size)
        return Plan(shapes[choice], None if blank is None else costs[: len(blank)])

    def _read(self, flight: PendingStep, began: float) -> dict[RunningRequest, SequenceOutput]:
        fetched = [list(map(np.asarray, arrays)) for arrays in flight.results]
        seconds, advances = time.perf_counter() - began, {}
        for leases, arrays in zip(flight.batch.by_replica, fetched, strict=True):
            tokens, accepted, drafted, paths = (array.tolist() for array in arrays[:4])
            for row, lease in enumerate(leases):
                path = paths[row][: accepted[row] + 1]
                logits = arrays[4][row, path] if _wants_logits(lease) else None
                advances[lease] = SequenceOutput(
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
    ) -> tuple[State, Sequences, RoundOutput]:
        return rounds.by_shape[plan.shape](state, sequences, self._to_all(plan.costs))

    def _current_state(self) -> State:
        return self.programs.initial_state()() if self._state is None else self._state

    def _arrange(self, leases: Sequence[RunningRequest]) -> Batch:
        by_replica: list[list[RunningRequest]] = [[] for _ in range(self.devices.replicas)]
        for lease in leases:
            by_replica[lease.replica].append(lease)
        sizes = self.programs.sizes
        size = sizes.batches.fit(max(map(len, by_replica)))
        return Batch(by_replica, size, sizes.contexts.fit(self._most_slots(leases)))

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
        return self.devices.shard_inputs([build(leases, *sizes) for leases in batch.by_replica])

    def _column(self, batch: Batch, value: Callable[[RunningRequest], Any], dtype: Any) -> Any:
        columns = np.zeros((len(batch.by_replica), batch.size), dtype)
        for column, leases in zip(columns, batch.by_replica, strict=True):
            column[: len(leases)] = list(map(value, leases))
        return self.devices.shard_inputs(list(columns))

    def _to_all(self, argument: Any) -> Any:
        return self.devices.shard_inputs([argument] * self.devices.replicas)
