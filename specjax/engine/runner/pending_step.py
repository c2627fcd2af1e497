"""A batch that is on the devices, and how the host reads its results."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from specjax.core.parallel.devices import Fetched
from specjax.engine.outputs.request_state import SequenceOutput
from specjax.engine.outputs.results import TokenLogprob
from specjax.engine.runner.logprobs import PendingLogprobs
from specjax.engine.runner.tracing import PendingTrace
from specjax.engine.scheduling.batch import PhaseSeconds, ScheduledBatch
from specjax.engine.scheduling.kv_cache_manager import RunningRequest


@dataclass
class PendingStep:
    batch: ScheduledBatch
    round_arrays: Fetched | None = None
    logprobs: PendingLogprobs | None = None
    prompt_logprobs: PendingLogprobs | None = None
    trace: PendingTrace | None = None
    # A result of a prefill for the host to wait for, since the next step may take the state.
    prefill_done: Any = None
    launch_seconds: float = 0.0  # without compilation, or the drafter's catching up
    resume_seconds: float = 0.0
    phases: PhaseSeconds | None = None
    # Set if the host paused, compiled or waited for a later program before it read this step.
    time_is_unknown: bool = False
    has_stages_ahead: bool = False  # in a pipeline, until its pass is sent to the last stage

    def read_round(self) -> dict[RunningRequest, SequenceOutput]:
        if self.batch.round is None or self.round_arrays is None:
            return {}
        outputs = {}
        for replica, requests in enumerate(self.batch.round.by_replica):
            tokens, counts, paths, nodes = (
                np.asarray(array)[: len(requests)].tolist() for array in self.round_arrays[replica]
            )
            for row, running in enumerate(requests):
                count = counts[row]
                top_k = running.request.params.logprobs
                own_logprobs = None
                if self.logprobs and top_k is not None:
                    own_logprobs = self.logprobs.read(replica, row, 0, count, top_k)
                traced = None
                if self.trace and running.request.params.trace:
                    is_constrained = running.request.constraint is not None
                    traced = self.trace.read(replica, row, nodes[row], is_constrained)
                outputs[running] = SequenceOutput(
                    tokens[row][:count], nodes[row] - 1, paths[row][1:count], own_logprobs, traced
                )
        return outputs

    def read_prompt_logprobs(self) -> dict[RunningRequest, list[TokenLogprob]]:
        prefill = self.batch.prefill
        if prefill is None or self.prompt_logprobs is None:
            return {}
        found = {}
        for replica, chunks in enumerate(prefill.by_replica):
            for chunk, offset in zip(chunks, prefill.offsets(chunks), strict=True):
                if chunk.wants_logprobs:
                    top_k = chunk.running.request.params.prompt_logprobs or 0
                    found[chunk.running] = self.prompt_logprobs.read(
                        replica, 0, offset, offset + chunk.size, top_k
                    )
        return found
