"""Steps an engine by hand, and measures where its decoding time goes."""

import time
from dataclasses import dataclass
from typing import Any

from specjax.engine.core import EngineCore, FinishedStep
from specjax.engine.engine import Engine
from specjax.engine.outputs.request_state import RequestState
from specjax.engine.scheduling.cache_sizing import bytes_per_page

# One round in this many runs as three programs, to time its phases. More would slow the whole.
PHASED_EVERY = 23


@dataclass
class Tally:
    """One answer's share of the rounds that it was in."""

    seconds: float = 0.0  # host work included
    bytes_read: float = 0.0  # the target's weights, and the KV cache
    phased_seconds: float = 0.0
    draft_seconds: float = 0.0  # of `phased_seconds`


class Profiler:
    """The engine should serve no one else."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._tallies: dict[RequestState, Tally] = {}
        engine.with_core(self._attach)

    def _attach(self, core: EngineCore) -> None:
        core.runner.time_phases_every = PHASED_EVERY
        core.scheduler.prefills_first = True  # so that a round's time is only its own
        lowering = core.runner.programs.lowering
        page_size = lowering.capacity.page_size
        stages = lowering.stage_models
        self._weight_bytes = sum(models.target.bytes_per_pass for models in stages)
        self._token_bytes = sum(bytes_per_page(models, page_size) for models in stages) / page_size

    @property
    def compile_seconds(self) -> float:
        return self.engine.with_core(lambda core: core.runner.programs.compile_seconds)

    @property
    def progress(self) -> int:
        """Tokens generated for the latest submission."""
        return sum(len(request.tokens) for request in self._tallies)

    @property
    def is_busy(self) -> bool:
        return any(request.result is None for request in self._tallies)

    def reset(self) -> None:
        """Drops cached prefixes, and what the drafter and the policy have learned."""
        self.engine.with_core(EngineCore.reset)

    def submit(self, prompts: list[Any], **options: Any) -> dict[RequestState, Tally]:
        requests, _ = self.engine.prepare(prompts, options, "bench")
        self._tallies = {request: Tally() for request in requests}
        self.engine.with_core(lambda core: core.add(requests))
        return self._tallies

    def run_for(self, tokens: int) -> None:
        """Steps until that many more tokens have come, or every answer has ended."""
        goal = self.progress + tokens

        def run(core: EngineCore) -> None:
            while self.is_busy and self.progress < goal:
                self._timed_step(core)

        self.engine.with_core(run)

    def _timed_step(self, core: EngineCore) -> None:
        programs = core.runner.programs
        compile_seconds = programs.compile_seconds
        began = time.perf_counter()
        step = core.step()
        seconds = time.perf_counter() - began - (programs.compile_seconds - compile_seconds)
        if step and step.batch.round:
            self._share_out(step, seconds)

    def _share_out(self, step: FinishedStep, seconds: float) -> None:
        # A round that was launched early may hold answers of the last submission.
        requests = [each.request for each in step.output.sequences if each.request in self._tallies]
        for request in requests:
            share = 1 / len(requests)
            tally = self._tallies[request]
            tally.seconds += share * seconds
            tally.bytes_read += share * self._weight_bytes + request.length * self._token_bytes
            if phases := step.output.phases:
                tally.draft_seconds += share * phases.drafter
                tally.phased_seconds += share * phases.total
