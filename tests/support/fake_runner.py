"""A runner without a device. Its KV cache holds texts, so a page that is wrong is noticed."""

import dataclasses
import zlib

from specjax.core.parallel.hosts import Hosts
from specjax.core.tree_shape import TreeShape
from specjax.engine.core import EngineCore
from specjax.engine.inputs.sampling_params import SamplingParams
from specjax.engine.outputs.detokenizer import IncrementalDetokenizer
from specjax.engine.outputs.request_state import RequestState, SequenceOutput
from specjax.engine.policy.draft_shapes import DraftShapes
from specjax.engine.policy.planner import Planner
from specjax.engine.runner.pending_step import PendingStep
from specjax.engine.scheduling.batch import StepOutput
from specjax.engine.scheduling.buckets import Sizes
from specjax.engine.scheduling.scheduler import Scheduler, SchedulerConfig
from specjax.models.target import Capacity
from specjax.ops.platforms.select import choose_platform

PAGE_SIZE = 4
MAX_LENGTH = 60
BUDGET = 16
VOCAB = 5
CHAIN = TreeShape.chain(2)


def next_token(text):
    return zlib.crc32(bytes(text)) % VOCAB


def make_request(prompt, max_new_tokens=8, stop_token_ids=()):
    params = SamplingParams(max_new_tokens=max_new_tokens, stop_token_ids=stop_token_ids)
    detokenizer = IncrementalDetokenizer(None, prompt, params)
    return RequestState(list(prompt), params, 0, MAX_LENGTH, detokenizer)


def expected_answer(request):
    text = list(request.prompt)
    while len(text) < request.max_length:
        text.append(next_token(text))
        if text[-1] in request.params.stop_token_ids:
            break
    return text[len(request.prompt) :]


class FakeRunner:
    """Runs a batch at its launch, as a device would in the order of launches."""

    def __init__(self):
        self.batches = []
        self.reset()

    def reset(self):
        self._slots = {}  # by replica, page and offset: the text up to that token
        self._texts = {}  # by replica and seat

    def launch(self, batch):
        self.batches.append(batch)
        chunks = batch.prefill.chunks if batch.prefill else []
        decoding = batch.round.requests if batch.round else []
        seats = [(each.replica, each.seat) for each in (*decoding, *(c.running for c in chunks))]
        assert len(set(seats)) == len(seats)

        # Within a pass, no sequence may read what another writes.
        writes = {}
        for chunk in chunks:
            request = chunk.running.request
            text = request.prompt + request.tokens
            assert len(text) < batch.prefill.context
            self._texts[chunk.running.replica, chunk.running.seat] = text
            writes |= self._pass(chunk.running, text, chunk.start, chunk.start + chunk.size)
        outputs = {each: self._decode(each, batch.round, writes) for each in decoding}
        self._slots |= writes
        return PendingStep(batch, round_arrays=outputs)

    def _decode(self, running, round, writes):
        text = self._texts[running.replica, running.seat]
        if len(text) >= running.request.max_length:
            return SequenceOutput([], -1, [])
        root = len(text) - 1
        size = round.plan.shape.size
        assert root + size <= round.context
        tokens = []
        for _ in range(1 + len(text) % size):
            tokens.append(next_token(text + tokens))
        rejected = [VOCAB] * (size - len(tokens))
        writes |= self._pass(running, text + tokens[:-1] + rejected, root, root + size)
        text += tokens
        return SequenceOutput(tokens, size - 1, list(range(1, len(tokens))))

    def _pass(self, running, text, start, end):
        def slot(position):
            return running.replica, running.pages[position // PAGE_SIZE], position % PAGE_SIZE

        for position in range(start):
            assert self._slots[slot(position)] == text[: position + 1]
        return {slot(position): text[: position + 1] for position in range(start, end)}

    def advance(self):
        return 0.0

    def collect(self, pending, seconds):
        return StepOutput(pending.round_arrays, {}, seconds=1.0)


def fake_core(
    seats=4, pages=100, replicas=1, shapes=(CHAIN,), drafter_has_pages=False, **platform_fields
):
    fields = {"chunk_buckets": (BUDGET,), "context_buckets": (24,), "skips_padding": True}
    platform = dataclasses.replace(choose_platform("reference"), **fields | platform_fields)
    draft_shapes = DraftShapes(shapes)
    config = SchedulerConfig(
        Capacity(pages + 1, PAGE_SIZE, seats + 1),
        Sizes(platform, seats, MAX_LENGTH, draft_shapes.slots),
        max_idle_pages=pages,
        replicas=replicas,
        drafter_has_pages=drafter_has_pages,
    )
    scheduler = Scheduler(config, Planner(draft_shapes, Hosts()))
    return EngineCore(scheduler, FakeRunner(), Hosts(), platform.overlaps)


def run(core, requests=()):
    """Steps until all has ended, and returns the batches of those steps."""
    before = len(core.runner.batches)
    core.add(requests)
    while core.step():
        assert len(core.runner.batches) < before + 2000
    return core.runner.batches[before:]
