"""Steps an engine by hand, and measures where its decoding time goes."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import jax

from specjax.core.parallel.devices import Program
from specjax.core.sequences import Sequences
from specjax.core.tree_shape import Shape
from specjax.decode.round import RoundOutput, State, observe, propose, verify
from specjax.engine.engine import Engine
from specjax.engine.outputs.request_state import RequestState, SequenceOutput
from specjax.engine.policy.policy import Plan
from specjax.engine.runner.lowering import Lowered, Step
from specjax.engine.runner.model_runner import ModelRunner
from specjax.engine.runner.programs import Rounds
from specjax.engine.scheduling.cache_sizing import bytes_per_page
from specjax.engine.scheduling.kv_cache_manager import RunningRequest

# One round in this many runs as three programs, to time its stages. More would slow the whole.
STAGED_EVERY = 23


@dataclass
class Tally:
    """One answer's share of the rounds that it was in."""

    seconds: float = 0.0  # host work included
    bytes_read: float = 0.0  # the target's weights, and the cache
    staged_seconds: float = 0.0
    draft_seconds: float = 0.0  # of `staged_seconds`


class _StagingRunner(ModelRunner):
    rounds_run = 0
    last: list[RunningRequest]
    last_stages: tuple[float, float]  # seconds in the drafter, and in all

    def run_round(
        self, leases: Sequence[RunningRequest], queued: bool
    ) -> dict[RunningRequest, SequenceOutput]:
        self.last, self.last_stages = list(leases), (0.0, 0.0)
        return super().run_round(leases, queued)

    def _rehearse(self, rounds: Rounds, size: int, context: int) -> State:
        state = super()._rehearse(rounds, size, context)
        for shape in rounds.by_shape:
            if shape.size > 1:
                plan = Plan(shape, self.programs.blank_costs(shape, size))
                state, _, _ = self._in_stages(plan, state, self._padding(size, context))
        self.last_stages = 0.0, 0.0
        return state

    def _compile_stages(self, shape: Shape, size: int, context: int) -> list[Program]:
        programs, method = self.programs, self.programs.method(shape)
        blanks = partial(programs.blanks, size, context)

        @cache
        def draft() -> Lowered:
            return programs.lower(partial(propose, method), blanks(), donated=(1,))

        @cache
        def check() -> Lowered:
            arguments = *blanks(), draft().results[1], programs.blank_costs(shape, size)
            return programs.lower(partial(verify, method), arguments, donated=(1, 2))

        def learn() -> Lowered:
            arguments = *blanks(), check().results[3]
            return programs.lower(partial(observe, method), arguments, donated=(1,))

        name = f"context{context}-batch{size}-shape{self.menu.shapes.index(shape)}"
        stages = draft, check, learn
        return programs.get(None, [Step(f"{each.__name__}-{name}", each) for each in stages])

    def _execute(
        self, rounds: Rounds, plan: Plan, state: State, sequences: Sequences
    ) -> tuple[State, Sequences, RoundOutput]:
        self.rounds_run += 1
        if self.rounds_run % STAGED_EVERY != 2:
            return super()._execute(rounds, plan, state, sequences)
        jax.block_until_ready(state)  # a round may be under way
        if plan.shape.size > 1:
            return self._in_stages(plan, state, sequences)
        began = time.perf_counter()
        results = jax.block_until_ready(super()._execute(rounds, plan, state, sequences))
        self.last_stages = 0.0, time.perf_counter() - began
        return results

    def _in_stages(
        self, plan: Plan, state: State, sequences: Sequences
    ) -> tuple[State, Sequences, RoundOutput]:
        rows, context = sequences.tokens.shape
        size = rows // (self.devices.replicas * self.devices.tp_size)
        draft, check, learn = self._compile_stages(plan.shape, size, context)
        costs, times = self._to_all(plan.costs), [time.perf_counter()]

        def timed(results: Any) -> Any:
            jax.block_until_ready(results)
            times.append(time.perf_counter())
            return results

        state, proposal = timed(draft(state, sequences))
        state, sequences, outcome, seen = timed(check(state, sequences, proposal, costs))
        state = timed(learn(state, sequences, seen))
        self.last_stages = times[1] - times[0] + times[3] - times[2], times[3] - times[0]
        return state, sequences, outcome


class Meter:
    """Takes over an engine."""

    def __init__(self, engine: Engine) -> None:
        self.engine, self._scheduler = engine, engine._scheduler
        usual = self._scheduler.runner
        self._runner = _StagingRunner(usual.programs, usual.menu, usual.platform)
        self._scheduler.runner = self._runner
        models, page_size = usual.programs.models, usual.platform.page_size
        self._weight_bytes = models.target.bytes_per_pass
        self._token_bytes = bytes_per_page(models, page_size) / page_size
        self._tallies: dict[RequestState, Tally] = {}

    @property
    def compile_seconds(self) -> float:
        return self._runner.programs.compile_seconds

    @property
    def progress(self) -> int:
        """Tokens generated for the latest submission."""
        return sum(len(generation.tokens) for generation in self._tallies)

    @property
    def busy(self) -> bool:
        return bool(self._scheduler.waiting or self._scheduler.running)

    def forget(self) -> None:
        """Drops cached prefixes, and what the drafter and the policy have learned."""
        self._scheduler.start_over()

    def submit(self, prompts: list[Any], **options: Any) -> dict[RequestState, Tally]:
        generations, _ = self.engine._prepare(prompts, options, "bench")
        self._tallies = {generation: Tally() for generation in generations}
        self._scheduler.submit(generations)
        return self._tallies

    def step(self) -> None:
        runner, compiling = self._runner, self.compile_seconds
        runner.last, began = [], time.perf_counter()
        self._scheduler.step()
        seconds = time.perf_counter() - began - (self.compile_seconds - compiling)
        for lease in runner.last:
            tally, share = self._tallies[lease.generation], 1 / len(runner.last)
            tally.seconds += share * seconds
            tally.bytes_read += (
                share * self._weight_bytes + lease.generation.length * self._token_bytes
            )
            tally.draft_seconds += share * runner.last_stages[0]
            tally.staged_seconds += share * runner.last_stages[1]
