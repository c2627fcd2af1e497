"""Runs scheduled batches on the devices, and owns the state between them.

All replicas take each step together, each on its own part of the batch. `launch` does not wait for
the devices, so the next step can be launched before this one is collected.
"""

import time
from typing import Any

import jax
import numpy as np

from specjax.decode.constraints import Constraints
from specjax.decode.prefill import PrefillInputs
from specjax.decode.round import Drafted, RoundInputs, RoundOutput
from specjax.decode.state import DeviceState
from specjax.engine.policy.policy import Plan
from specjax.engine.runner import fetches, logprobs, phases
from specjax.engine.runner.constrained_batch import constrain, max_nodes
from specjax.engine.runner.input_batch import column, prefill_inputs, round_rows
from specjax.engine.runner.multimodal import ImageEncoder
from specjax.engine.runner.pending_step import PendingStep
from specjax.engine.runner.program_keys import (
    Kind,
    Phase,
    ProgramKey,
    pass_key,
    prompt_logprobs_key,
)
from specjax.engine.runner.programs import Programs
from specjax.engine.runner.tracing import PendingTrace
from specjax.engine.scheduling.batch import (
    PhaseSeconds,
    ScheduledBatch,
    ScheduledPrefill,
    ScheduledRound,
    StepOutput,
)
from specjax.engine.scheduling.kv_cache_manager import RunningRequest

_PHASES = (Phase.DRAFT, Phase.VERIFY, Phase.OBSERVE)
_PhasedResults = tuple[DeviceState, Drafted, RoundOutput]


class ModelRunner:
    """If `time_phases_every` is set, one round in that many runs in phases that are timed."""

    def __init__(self, programs: Programs) -> None:
        self.programs = programs
        self.time_phases_every: int | None = None
        self._lowering = programs.lowering
        self._platform = programs.lowering.platform
        self._devices = self._platform.devices
        self._images = ImageEncoder(self._lowering.abstract_target, self._devices)
        self._warmed_up: set[tuple[int, int, bool]] = set()
        self._rounds = 0
        self.reset()

    def reset(self) -> None:
        """Drops the KV cache and the drafter's state. The next step starts afresh."""
        self._state: DeviceState | None = None
        self._last_launched: PendingStep | None = None

    @property
    def state(self) -> DeviceState:
        if self._state is None:
            self._state = self.programs[ProgramKey(Kind.STATE)]()
        return self._state

    def allocate(self) -> None:
        """Takes the state's memory now, and not at the next step."""
        jax.block_until_ready(self.state)

    def warm_up_exchanges(self, keys: list[ProgramKey]) -> None:
        """Compiles the small programs with which hosts share the results of these programs."""
        devices: Any = self._devices
        if not devices.hosts.several:
            return
        for key in keys:
            if fetched := fetches.of_program(key, self.programs.result_shapes[key]):
                jax.block_until_ready(devices.fetch(devices.zeros_like(fetched)))

    def read_drafter_pages(self, running: RunningRequest) -> np.ndarray:
        """A request's pages of a drafter's state that is one array of pages."""
        # Reading them compiles, so their number is rounded up to a power of two.
        count = len(running.pages)
        padded = np.resize(running.pages, 1 << (count - 1).bit_length())
        return self._devices.read(self.state.drafter, running.replica, padded)[:count]

    def launch(self, batch: ScheduledBatch) -> PendingStep:
        pending = PendingStep(batch)
        began = time.perf_counter()
        compile_seconds = self.programs.compile_seconds
        if batch.round and batch.round.missed_tokens:
            pending.resume_seconds = self._resume_drafter(batch.round)

        may_mix = self._lowering.sizes.mixes_prefill
        round = batch.round
        if batch.prefill and round and may_mix and not (round.is_constrained or round.is_traced):
            self._launch_mixed(batch.prefill, round, pending)
        else:
            if batch.prefill:
                self._launch_prefill(batch.prefill, pending)
            if batch.round:
                self._launch_round(batch.round, pending)

        paused = self.programs.compile_seconds - compile_seconds + pending.resume_seconds
        pending.launch_seconds = time.perf_counter() - began - paused
        if self._last_launched and (paused or pending.phases):
            self._last_launched.time_is_unknown = True
        self._last_launched = pending
        return pending

    def advance(self) -> float:
        """Moves a pipeline's batches on by a stage, and returns the host's seconds.

        The core calls it at each turn, with or without a new batch. Without a pipeline there is
        nothing to do, since `launch` has sent the batch all the way.
        """
        return 0.0

    def collect(self, pending: PendingStep, earlier_seconds: float) -> StepOutput:
        """Waits for a step. `earlier_seconds` of its time have passed already."""
        began = time.perf_counter()
        jax.block_until_ready(pending.prefill_done)
        sequences = pending.read_round()
        prompt_logprobs = pending.read_prompt_logprobs()
        seconds = earlier_seconds + time.perf_counter() - began
        shows_cost = not pending.time_is_unknown
        if self._last_launched is pending:
            self._last_launched = None
        return StepOutput(
            sequences, prompt_logprobs, seconds, pending.resume_seconds, shows_cost, pending.phases
        )

    def _launch_prefill(self, prefill: ScheduledPrefill, pending: PendingStep) -> None:
        program = self.programs[pass_key(prefill, None)]
        self._state, final = program(self.state, self._prefill_inputs(prefill))
        pending.prefill_done = final
        self._launch_prompt_logprobs(prefill, final, pending)

    def _launch_round(self, round: ScheduledRound, pending: PendingStep) -> None:
        self._warm_up(round.size, round.context, round.is_constrained)
        key = pass_key(None, round)
        # Timing starts at an engine's second round, since its first is often slow.
        is_timed = self.time_phases_every and (self._rounds - 1) % self.time_phases_every == 0
        self._rounds += 1
        is_traced = round.is_traced
        drafted = None
        if round.is_constrained:
            self._state, drafted, output = self._run_constrained_round(round)
        elif is_traced and round.plan.shape.size > 1:
            self._state, drafted, output = self._run_traced_round(key, self._round_inputs(round))
        elif is_timed:
            inputs = self._round_inputs(round)
            self._state, output, pending.phases = self._run_timed_round(key, inputs)
        else:
            self._state, output = self._run_round(key, self.state, self._round_inputs(round))
        self._fetch_round(round, output, pending)
        if is_traced:
            pending.trace = PendingTrace(self.programs, self._devices, round, drafted, output)

    def _launch_mixed(
        self, prefill: ScheduledPrefill, round: ScheduledRound, pending: PendingStep
    ) -> None:
        key = pass_key(prefill, round)
        inputs = self._round_inputs(round)
        chunks = self._prefill_inputs(prefill)
        self._state, output, final = self.programs[key](self.state, inputs, chunks)
        self._fetch_round(round, output, pending)
        self._launch_prompt_logprobs(prefill, final, pending)

    def _run_round(
        self, key: ProgramKey, state: DeviceState, inputs: RoundInputs
    ) -> tuple[DeviceState, RoundOutput]:
        """Runs `decode_round` of decode/round.py."""
        if self._platform.sampling_host is None:
            return self.programs[key](state, inputs)
        state, _, output = self._run_with_host_rule(key._replace(phase=Phase.SCORE), state, inputs)
        return state, output

    def _run_traced_round(self, key: ProgramKey, inputs: RoundInputs) -> _PhasedResults:
        """In phases, since the whole round does not return what was drafted."""
        if self._platform.sampling_host is not None:
            return self._run_with_host_rule(key._replace(phase=Phase.SCORE), self.state, inputs)
        draft, verify, observe = (self.programs[key._replace(phase=s)] for s in _PHASES)
        state, drafted = draft(self.state, inputs)
        state, committed, output = verify(state, drafted)
        return observe(state, committed), drafted, output

    def _run_constrained_round(self, round: ScheduledRound) -> _PhasedResults:
        key = pass_key(None, round)
        state, drafted, constraints = self._draft_constrained(round)
        if self._platform.sampling_host is None:
            verify = self.programs[key._replace(phase=Phase.VERIFY_CONSTRAINED)]
            state, output = verify(state, drafted, constraints)
            return state, drafted, output
        key = key._replace(phase=Phase.SCORE_CONSTRAINED)
        return self._run_with_host_rule(key, state, drafted, constraints)

    def _draft_constrained(self, round: ScheduledRound) -> tuple[DeviceState, Drafted, Constraints]:
        """The host waits for the drafts, since the masks depend on them."""
        shape = round.plan.shape
        key = pass_key(None, round).drafting(Phase.DRAFT_CONSTRAINED)
        limits = self._devices.shard_inputs([max_nodes(own, round) for own in round.by_replica])
        inputs = self._round_inputs(round)._replace(max_nodes=limits)
        state, drafted = self.programs[key](self.state, inputs)

        trees = self._devices.fetch(fetches.of_drafts(drafted.tree))
        vocab_size = self._lowering.abstract_target.vocab_size
        constraints = self._devices.shard_inputs(
            [
                constrain(own, drafts, shape, round.max_constrained_nodes, vocab_size)
                for own, drafts in zip(round.by_replica, trees, strict=True)
            ]
        )
        return state, drafted, constraints

    def _run_with_host_rule(
        self, key: ProgramKey, state: DeviceState, *inputs: Any
    ) -> _PhasedResults:
        """`key` is that of the phase that scores."""
        first_half = self.programs[key]
        second_half = self.programs[key._replace(phase=Phase.COMMIT)]
        host_rule = self.programs.host_rule(key)
        return phases.run_with_host_rule(
            first_half, host_rule, second_half, self._devices, state, *inputs
        )

    def _run_timed_round(
        self, key: ProgramKey, inputs: RoundInputs
    ) -> tuple[DeviceState, RoundOutput, PhaseSeconds]:
        if key.shape and key.shape.size > 1:
            draft, verify, observe = (self.programs[key._replace(phase=s)] for s in _PHASES)
            return phases.run_timed(draft, verify, observe, self.state, inputs)
        (state, output), seconds = phases.timed(
            lambda state: self._run_round(key, state, inputs), self.state
        )
        return state, output, PhaseSeconds(drafter=0.0, total=seconds)

    def _resume_drafter(self, round: ScheduledRound) -> float:
        """Returns the seconds that it took, which the policy counts as the cost of a suspension."""
        program = self.programs[ProgramKey(Kind.RESUME, round.context, round.size)]
        missed = [
            column([round.missed_tokens.get(running, 0) for running in own], round.size, 0)
            for own in round.by_replica
        ]
        inputs = (self._round_inputs(round).rows, self._devices.shard_inputs(missed))
        self._state, seconds = phases.timed(program, self.state, *inputs)
        return seconds

    def _warm_up(self, batch: int, context: int, is_constrained: bool) -> None:
        """Compiles all of a batch's programs, and runs each once on a batch of padding.

        So their slow first runs are left out of the policy's timings.
        """
        if (batch, context, is_constrained) in self._warmed_up:
            return
        programs = self.programs
        shapes = self._lowering.shapes.for_batch(batch)
        with programs.counted_as_compilation():
            programs.compile_rounds(batch, context, is_constrained)
            for shape in shapes:
                key = ProgramKey(Kind.ROUND, context, batch, shape)
                padding = self._to_all_replicas(self._lowering.dummy_inputs(key))
                if is_constrained:
                    self._state, _, _ = self._run_constrained_round(self._empty_round(key))
                    continue
                self._state, _ = self._run_round(key, self.state, padding)
                if self.time_phases_every:
                    self._state, _, _ = self._run_timed_round(key, padding)
            if len(shapes) > 1:
                missed = self._to_all_replicas(np.zeros(batch, np.int32))
                resume = programs[ProgramKey(Kind.RESUME, context, batch)]
                self._state = resume(self.state, padding.rows, missed)
            jax.block_until_ready(self._state)
        self._warmed_up.add((batch, context, is_constrained))

    def _empty_round(self, key: ProgramKey) -> ScheduledRound:
        assert key.shape
        costs: Any = self._lowering.dummy_inputs(key).costs
        by_replica: list[list[RunningRequest]] = [[]] * self._devices.replicas
        return ScheduledRound(by_replica, key.batch, key.context, Plan(key.shape, costs), {}, 1)

    def _round_inputs(self, round: ScheduledRound) -> RoundInputs:
        entries = self._lowering.page_table_entries
        costs: Any = round.plan.costs
        return self._devices.shard_inputs(
            [RoundInputs(round_rows(own, round.size, entries), costs) for own in round.by_replica]
        )

    def _prefill_inputs(self, prefill: ScheduledPrefill) -> PrefillInputs:
        images = self._images.embeddings_for(
            prefill, lambda patches: self.programs[ProgramKey(Kind.ENCODER, patches=patches)]
        )
        page_size = self._platform.page_size
        return self._devices.shard_inputs(
            [
                prefill_inputs(chunks, prefill.shape.chunks, prefill.context, page_size, own_images)
                for chunks, own_images in zip(prefill.by_replica, images, strict=True)
            ]
        )

    def _to_all_replicas(self, inputs: Any) -> Any:
        return self._devices.shard_inputs([inputs] * self._devices.replicas)

    def _fetch_round(
        self, round: ScheduledRound, output: RoundOutput, pending: PendingStep
    ) -> None:
        pending.round_arrays = self._devices.fetch(fetches.of_round(output))
        if any(running.request.params.logprobs is not None for running in round.requests):
            key = ProgramKey(Kind.LOGPROBS, batch=round.size, shape=round.plan.shape)
            pending.logprobs = logprobs.launch_for_round(
                self.programs[key], round, self.state.sequences, output, self._devices
            )

    def _launch_prompt_logprobs(
        self, prefill: ScheduledPrefill, final: jax.Array, pending: PendingStep
    ) -> None:
        if any(chunk.wants_logprobs for chunk in prefill.chunks):
            program = self.programs[prompt_logprobs_key(prefill.shape)]
            pending.prompt_logprobs = logprobs.launch_for_prompts(
                program, prefill, final, self._devices
            )
