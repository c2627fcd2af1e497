"""The programs and the steps of an engine on a GPU or a TPU. Nothing is traced or compiled."""

import numpy as np
import pytest

from specjax.core.parallel.hosts import Hosts
from specjax.drafters.protocol import NoDrafter
from specjax.drafters.recycle.drafter import Recycle
from specjax.engine.core import EngineCore
from specjax.engine.inputs.sampling_params import SamplingParams
from specjax.engine.outputs.detokenizer import IncrementalDetokenizer
from specjax.engine.outputs.request_state import RequestState, SequenceOutput
from specjax.engine.policy.planner import Planner
from specjax.engine.runner.pending_step import PendingStep
from specjax.engine.runner.program_keys import Kind, ProgramKey, ProgramKeys
from specjax.engine.scheduling.batch import StepOutput
from specjax.engine.scheduling.buckets import Sizes
from specjax.engine.scheduling.scheduler import Scheduler, SchedulerConfig
from specjax.models.target import Capacity
from tests.support.accelerators import draft_shapes, platform_of

SEQUENCES = 256
PAGE_SIZE = 64


class Card:
    """An engine's core around a runner that accepts no draft, and refuses unlisted programs."""

    def __init__(self, name="cuda", max_model_len=131072, **drafting):
        platform = platform_of(name)
        shapes = draft_shapes(platform, **drafting)
        sizes = Sizes(platform, SEQUENCES, max_model_len, shapes.slots)
        self.programs = list(ProgramKeys(shapes, sizes, image_buckets=(), host_samples=False))
        self.batches = []
        self._max_model_len = max_model_len
        capacity = Capacity(6000, PAGE_SIZE, SEQUENCES + 1)
        config = SchedulerConfig(capacity, sizes, max_idle_pages=0, lookahead=None)
        scheduler = Scheduler(config, Planner(shapes, Hosts()))
        self.core = EngineCore(scheduler, self, Hosts(), overlaps=True)

    def add(self, prompt_tokens, new_tokens):
        prompt = [1] * prompt_tokens
        params = SamplingParams(max_new_tokens=new_tokens)
        detokenizer = IncrementalDetokenizer(None, prompt, params)
        request = RequestState(prompt, params, 0, self._max_model_len, detokenizer)
        self.core.add([request])
        return request

    def run(self):
        while self.core.step():
            pass
        return self.batches

    def launch(self, batch):
        prefill, round = batch
        if round is None:
            key = ProgramKey(Kind.PREFILL, prefill.context, prefill=prefill.shape)
        else:
            key = ProgramKey(Kind.ROUND, round.context, round.size, round.plan.shape)
            if prefill:
                key = key._replace(kind=Kind.MIXED, prefill=prefill.shape)
        assert key in self.programs
        self.batches.append(batch)
        return PendingStep(batch)

    def advance(self):
        return 0.0

    def collect(self, pending, seconds):
        round = pending.batch.round
        requests = round.requests if round else []
        rows = len(requests) * round.plan.shape.size if round else 0
        outputs = dict.fromkeys(requests, SequenceOutput([1], 0, []))
        return StepOutput(outputs, {}, seconds=max(rows, 150))

    def reset(self):
        pass


def prompt_tokens(batch):
    return sum(chunk.size for chunk in batch.prefill.chunks) if batch.prefill else 0


@pytest.mark.parametrize("max_model_len", [2048, 40960, 131072, 262144])
@pytest.mark.parametrize(
    "drafting",
    [{}, {"drafter": Recycle()}, {"drafter": NoDrafter()}, {"nodes": 31}],
    ids=["EAGLE", "recycling", "plain", "a given tree"],
)
def test_an_engine_has_few_programs(drafting, max_model_len):
    programs = Card("cuda", max_model_len, **drafting).programs
    assert len(set(programs)) == len(programs) <= 40
    for name in ("tpu-v6e", "cuda-a100"):
        assert len(Card(name, max_model_len, **drafting).programs) <= 55


@pytest.mark.parametrize("max_model_len", [700, 131072])
def test_a_job_of_chat_prompts_fills_an_h100(max_model_len):
    card = Card(max_model_len=max_model_len)
    random = np.random.default_rng(0)
    for _ in range(1000):
        card.add(int(random.integers(120, 321)), int(random.integers(150, 251)))
    batches = card.run()

    decoding = [len(batch.round.requests) if batch.round else 0 for batch in batches]
    assert decoding.index(SEQUENCES) < 36
    assert np.median(decoding) > 0.95 * SEQUENCES
    # With every seat always in use, the 200,000 tokens would take 782 steps.
    assert len(batches) < 1000
    for batch in batches:
        if batch.prefill and batch.round:
            flat_tokens = (
                batch.round.size * batch.round.plan.shape.size + batch.prefill.shape.tokens
            )
            assert flat_tokens % 128 == 0
        if batch.round and batch.round.size >= 64:
            assert batch.round.context <= 8192


@pytest.mark.parametrize("name", ["cuda", "tpu-v6e"])
def test_a_long_prompt_never_stalls_a_running_answer(name):
    card = Card(name)
    answer = card.add(10, 500)
    card.core.step()
    long = card.add(20_000, 5)
    while not long.tokens:
        before = len(answer.tokens)
        finished = card.core.step()
        assert len(answer.tokens) > before
        assert prompt_tokens(finished.batch) <= 512


def test_a_long_prompt_alone_gets_the_whole_budget():
    card = Card()
    card.add(5001, 0)
    assert list(map(prompt_tokens, card.run())) == [2048, 2048, 904]


def test_a_given_tree_is_not_padded_to_a_full_batch_beside_a_prompt():
    card = Card(nodes=31)
    card.add(10, 20)
    card.core.step()
    card.add(10, 20)
    assert {batch.round.size for batch in card.run() if batch.prefill and batch.round} == {8}
