"""Runs batches through the stages of a pipeline, with a batch in each stage at a time.

`launch` drafts and embeds a batch on the last stage. Each `advance` then does three things:

1. It reports the pass that ended last, to the hosts and to the earlier stages.
2. It hands every pass to its next stage.
3. Each stage runs the pass that it has received.

Only the first two make the stages wait for each other. They follow the last stage's drafting, so
that the others can compute beside it.
"""

import time
from dataclasses import dataclass, field
from typing import Any, cast

import jax

from specjax.core.parallel.message import Message
from specjax.core.parallel.pipeline import StageMesh
from specjax.decode.pipeline import Uncommitted
from specjax.decode.round import Drafted, RoundOutput
from specjax.engine.runner.model_runner import ModelRunner
from specjax.engine.runner.pending_step import PendingStep
from specjax.engine.runner.program_keys import Kind, Phase, ProgramKey, pass_key
from specjax.engine.runner.programs import Programs
from specjax.engine.runner.tracing import PendingTrace
from specjax.engine.scheduling.batch import ScheduledPrefill, ScheduledRound


@dataclass
class _Pass:
    """A prefill, a round or both, on the way through the stages."""

    pending: PendingStep
    prefill: ScheduledPrefill | None
    round: ScheduledRound | None
    drafted: Drafted | None
    kept_inputs: list[Any]  # on the last stage, for the program that finishes the pass
    message: Message
    stage: int = 0  # the next to run it
    uncommitted: list[Uncommitted] = field(default_factory=list)  # of each stage so far
    # These two are the last stage's results, for the round and for the prefill.
    output: RoundOutput | None = None
    final: Any = None

    @property
    def key(self) -> ProgramKey:
        return pass_key(self.prefill, self.round)


class PipelineRunner(ModelRunner):
    """It times no phases, since a stage's time is hidden among the others'."""

    def __init__(self, programs: Programs) -> None:
        super().__init__(programs)
        self._stages = cast(tuple[StageMesh, ...], self._platform.stages)
        self._has_run: set[tuple[ProgramKey, int]] = set()

    def reset(self) -> None:
        super().reset()
        self._caches: list[Any] = []  # of the earlier stages
        self._passes: list[_Pass] = []  # oldest first
        self._ended: list[_Pass] = []  # not yet reported

    @property
    def caches(self) -> list[Any]:
        for stage in range(len(self._caches), len(self._stages) - 1):
            self._caches.append(self.programs[ProgramKey(Kind.STATE, stage=stage)]())
        return self._caches

    def allocate(self) -> None:
        jax.block_until_ready((self.state, self.caches))

    def warm_up_exchanges(self, keys: list[ProgramKey]) -> None:
        super().warm_up_exchanges(keys)
        *earlier, last = self._stages

        def exchange(shapes: Any, source: StageMesh, destination: StageMesh) -> None:
            jax.block_until_ready(destination.receive(source.zeros_like(shapes), source))

        for key in keys:
            results = self.programs.result_shapes[key]
            if key.phase == Phase.EMBED:
                exchange(results, last, earlier[0])
            elif key.phase == Phase.LAYERS:
                exchange(results[1], earlier[key.stage], self._stages[key.stage + 1])
            elif key.phase == Phase.FINISH and key.has_drafts:
                for stage in earlier:
                    exchange(results[1].path, last, stage)

    def _launch_prefill(self, prefill: ScheduledPrefill, pending: PendingStep) -> None:
        self._begin(pending, prefill, None)

    def _launch_round(self, round: ScheduledRound, pending: PendingStep) -> None:
        self.programs.compile_rounds(round.size, round.context, round.is_constrained)
        self._begin(pending, None, round)

    def _launch_mixed(
        self, prefill: ScheduledPrefill, round: ScheduledRound, pending: PendingStep
    ) -> None:
        self._begin(pending, prefill, round)

    def _begin(
        self, pending: PendingStep, prefill: ScheduledPrefill | None, round: ScheduledRound | None
    ) -> None:
        key = pass_key(prefill, round)
        if prefill:
            self.programs.compile_pass(key)
        drafted = None
        verified = None  # a grammar replaces the drafter's trees
        kept_inputs: list[Any] = []
        if round and round.is_constrained:
            self._state, drafted, constraints = self._draft_constrained(round)
            verified = drafted._replace(tree=constraints.tree)
            kept_inputs = [drafted, constraints]
        elif round:
            draft = self.programs[key.drafting()]
            self._state, drafted = draft(self.state, self._round_inputs(round))
            verified = drafted
            kept_inputs = [drafted]
        chunks = None
        if prefill:
            chunks = self._prefill_inputs(prefill)
            kept_inputs.append(chunks)
        message = self.programs[key._replace(phase=Phase.EMBED)](verified, chunks)
        self._passes.append(_Pass(pending, prefill, round, drafted, kept_inputs, message))
        pending.has_stages_ahead = True

    def advance(self) -> float:
        began = time.perf_counter()
        compile_seconds = self.programs.compile_seconds
        self._note_unusual_times()
        for each in self._ended:
            self._report(each)
        for each in self._passes:
            source = self._stages[each.stage - 1]  # the first stage receives from the last
            each.message = self._stages[each.stage].receive(each.message, source)
        last = len(self._stages) - 1
        for each in self._passes:
            if each.stage < last:
                self._run_layers(each)
            else:
                self._finish(each)
            each.stage += 1
        self._ended = [each for each in self._passes if each.stage > last]
        self._passes = [each for each in self._passes if each.stage <= last]
        return time.perf_counter() - began - (self.programs.compile_seconds - compile_seconds)

    def _note_unusual_times(self) -> None:
        """The stages keep step, so a prefill or a program's slow first run delays every batch."""
        runs = {(each.key, each.stage) for each in self._passes}
        if any(each.prefill for each in self._passes) or not runs <= self._has_run:
            for each in self._passes:
                each.pending.time_is_unknown = True
        self._has_run |= runs

    def _run_layers(self, current: _Pass) -> None:
        stage = current.stage
        program = self.programs[current.key._replace(phase=Phase.LAYERS, stage=stage)]
        cache, current.message, uncommitted = program(self.caches[stage], current.message)
        self._caches[stage] = cache
        if current.key.has_drafts:
            current.uncommitted.append(uncommitted)

    def _finish(self, current: _Pass) -> None:
        is_constrained = current.round and current.round.is_constrained
        phase = Phase.FINISH_CONSTRAINED if is_constrained else Phase.FINISH
        program = self.programs[current.key._replace(phase=phase)]
        self._state, *results = program(self.state, current.message, *current.kept_inputs)
        if current.round:
            current.output = results[0]
        if current.prefill:
            current.final = results[-1]
        current.pending.has_stages_ahead = False

    def _report(self, ended: _Pass) -> None:
        pending = ended.pending
        if ended.prefill:
            self._launch_prompt_logprobs(ended.prefill, ended.final, pending)
            pending.prefill_done = ended.final
        if ended.round is None or ended.output is None:
            return
        self._fetch_round(ended.round, ended.output, pending)
        if ended.round.is_traced:
            drafted = ended.drafted if ended.key.has_drafts else None
            pending.trace = PendingTrace(
                self.programs, self._devices, ended.round, drafted, ended.output
            )
        for stage, uncommitted in enumerate(ended.uncommitted):
            path = self._stages[stage].receive(ended.output.path, self._stages[-1])
            commit = self.programs[ended.key._replace(phase=Phase.COMMIT_LAYERS, stage=stage)]
            self._caches[stage] = commit(self._caches[stage], uncommitted, path)
