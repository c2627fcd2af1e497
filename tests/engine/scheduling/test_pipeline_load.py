"""How busy the scheduler keeps a pipeline of H100s, in a simulation that compiles nothing."""

from collections import deque

import numpy as np
import pytest

from specjax.core.parallel.hosts import Hosts
from specjax.core.tree_shape import TreeShape
from specjax.engine.core import EngineCore
from specjax.engine.inputs.sampling_params import SamplingParams
from specjax.engine.outputs.detokenizer import IncrementalDetokenizer
from specjax.engine.outputs.request_state import RequestState, SequenceOutput
from specjax.engine.policy.draft_shapes import PLAIN, DraftShapes
from specjax.engine.policy.planner import Planner
from specjax.engine.runner.pending_step import PendingStep
from specjax.engine.scheduling.batch import StepOutput
from specjax.engine.scheduling.buckets import Sizes
from specjax.engine.scheduling.scheduler import Scheduler, SchedulerConfig
from specjax.models.target import Capacity
from tests.support.accelerators import platform_of
from tests.support.fake_runner import as_pipeline

MAX_LENGTH = 4096
FREE_ROWS = 150  # up to which a pass takes as long as reading the weights
CONTEXT_TOKENS_PER_ROW = 5000  # whose keys and values take as long to read as one row takes


class SimulatedStages:
    """Equal stages that keep step, so each step lasts as long as the heaviest batch in it."""

    def __init__(self, stages):
        self.busy = 0.0
        self.elapsed = 0.0
        self._in_stages = deque([None] * stages, maxlen=stages)  # the first stage's comes first
        self._launched = None
        self._random = np.random.default_rng(0)

    def launch(self, batch):
        rows = sum(chunk.size for chunk in batch.prefill.chunks) if batch.prefill else 0
        decoding = batch.round.requests if batch.round else []
        rows += len(decoding) * batch.round.plan.shape.size if batch.round else 0
        context = sum(running.request.length for running in decoding)
        cost = max(rows, FREE_ROWS) + context / CONTEXT_TOKENS_PER_ROW
        self._launched = PendingStep(batch, has_stages_ahead=True), cost
        return self._launched[0]

    def advance(self):
        self._in_stages.appendleft(self._launched)
        self._launched = None
        costs = [each[1] for each in self._in_stages if each]
        self.busy += sum(costs) / len(self._in_stages)
        self.elapsed += max(costs, default=0)
        if last := self._in_stages[-1]:
            last[0].has_stages_ahead = False
        return 0.0

    def collect(self, pending, seconds):
        round = pending.batch.round
        outputs = {}
        for running in round.requests if round else ():
            count = int(self._random.integers(1, round.plan.shape.size + 1))
            outputs[running] = SequenceOutput([1] * count, count - 1, list(range(1, count)))
        return StepOutput(outputs, {}, seconds=1.0)


def simulate(stages, shape, prompt, answer, requests, seats):
    """Lengths vary from a half to one and a half times those given. Start and end count too."""
    sizes = Sizes(as_pipeline(platform_of("cuda"), stages), seats, MAX_LENGTH, shape.size)
    capacity = Capacity(seats * MAX_LENGTH // 64, 64, seats + 1)
    config = SchedulerConfig(capacity, sizes, max_idle_pages=0, lookahead=None)
    runner = SimulatedStages(stages)
    scheduler = Scheduler(config, Planner(DraftShapes((shape,)), Hosts()))
    core = EngineCore(scheduler, runner, Hosts(), overlaps=True)
    random = np.random.default_rng(0)
    for _ in range(requests):
        tokens = [1] * int(prompt * random.uniform(0.5, 1.5))
        params = SamplingParams(max_new_tokens=int(answer * random.uniform(0.5, 1.5)))
        detokenizer = IncrementalDetokenizer(None, tokens, params)
        core.add([RequestState(tokens, params, 0, MAX_LENGTH, detokenizer)])
    while core.step():
        pass
    return runner


@pytest.mark.parametrize(
    ("stages", "shape", "prompt", "answer", "requests", "seats"),
    [
        pytest.param(2, PLAIN, 220, 200, 3000, 512, marks=pytest.mark.long),
        (4, TreeShape.chain(3), 220, 200, 2000, 256),
        (4, PLAIN, 2000, 60, 1000, 256),
        pytest.param(4, PLAIN, 1000, 300, 1500, 256, marks=pytest.mark.long),
        pytest.param(8, PLAIN, 220, 200, 4000, 512, marks=[pytest.mark.long, pytest.mark.soak]),
    ],
    ids=["chat", "chat with drafts", "summaries", "long prompts", "eight stages"],
)
def test_a_long_job_keeps_the_stages_busy(stages, shape, prompt, answer, requests, seats):
    runner = simulate(stages, shape, prompt, answer, requests, seats)
    print(f"The stages are {runner.busy / runner.elapsed:.0%} busy.")
    assert runner.busy / runner.elapsed >= 0.85
