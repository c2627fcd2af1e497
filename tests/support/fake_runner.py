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


@dataclasses.dataclass
class _Pass:
    pending: PendingStep
    spans: list  # of each sequence: its request, its text with any drafts, and the nodes' range
    texts: dict  # by replica and seat, once the pass has ended
    stage: int = 0


class FakeRunner:
    """Runs batches in the order in which devices would, through one stage or several.

    An earlier stage of a pipeline commits a round's slots only after later batches have passed.
    """

    def __init__(self, stages=1, recurrent=False):
        self.batches = []
        self._stages = stages
        self._recurrent = recurrent
        self.reset()

    def reset(self):
        # For each stage, by replica, page and offset: the text up to that token.
        self._slots = [{} for _ in range(self._stages)]
        self._texts = {}  # by replica and seat
        self._passes = []
        self._ended = []

    def launch(self, batch):
        self.batches.append(batch)
        chunks = batch.prefill.chunks if batch.prefill else []
        decoding = batch.round.requests if batch.round else []
        seats = [(each.replica, each.seat) for each in (*decoding, *(c.running for c in chunks))]
        assert len(set(seats)) == len(seats)

        new = _Pass(PendingStep(batch, round_arrays={}, has_stages_ahead=True), [], {})
        for chunk in chunks:
            running = chunk.running
            text = running.request.prompt + running.request.tokens
            assert len(text) < batch.prefill.context
            new.texts[running.replica, running.seat] = text
            new.spans.append((running, text, range(chunk.start, chunk.start + chunk.size)))
        for running in decoding:
            new.pending.round_arrays[running] = self._decode(running, batch.round, new)
        self._passes.append(new)
        return new.pending

    def _decode(self, running, round, new):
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
        new.spans.append((running, text + tokens[:-1] + rejected, range(root, root + size)))
        new.texts[running.replica, running.seat] = text + tokens
        return SequenceOutput(tokens, size - 1, list(range(1, len(tokens))))

    def advance(self):
        for ended in self._ended:
            for slots in self._slots[:-1]:
                slots |= self._writes(ended, deferred=True)
        for each in self._passes:
            self._run_stage(each)
        self._ended = [each for each in self._passes if each.stage == self._stages]
        self._passes = [each for each in self._passes if each.stage < self._stages]
        return 0.0

    def _run_stage(self, current):
        """Within a pass, no sequence may read what another writes."""
        slots = self._slots[current.stage]
        for running, text, nodes in current.spans:
            for position in range(nodes.start):
                assert slots[_slot(running, position)] == text[: position + 1]
        slots |= self._writes(current, deferred=False)
        current.stage += 1
        deferred = self._writes(current, deferred=True)
        if current.stage < self._stages:
            slots |= dict.fromkeys(deferred)
        else:
            slots |= deferred
            self._texts |= current.texts
            current.pending.has_stages_ahead = False

    def _writes(self, current, deferred):
        """A recurrent layer's commit also holds back the chunks that share a pass with drafts."""
        round = current.pending.batch.round
        has_drafts = round is not None and round.plan.shape.size > 1
        return {
            _slot(running, position): text[: position + 1]
            for running, text, nodes in current.spans
            if deferred == (has_drafts and (self._recurrent or running in round.requests))
            for position in nodes
        }

    def collect(self, pending, seconds):
        assert not pending.has_stages_ahead
        return StepOutput(pending.round_arrays, {}, seconds=1.0)


def _slot(running, position):
    return running.replica, running.pages[position // PAGE_SIZE], position % PAGE_SIZE


def as_pipeline(platform, stages):
    earlier = (platform.devices,) * (stages - 1)
    overlaps = platform.overlaps or stages > 1
    return dataclasses.replace(platform, earlier_stages=earlier, overlaps=overlaps)


def fake_core(
    seats=4,
    pages=100,
    replicas=1,
    shapes=(CHAIN,),
    drafter_has_pages=False,
    stages=1,
    recurrent=False,
    **platform_fields,
):
    fields = {"chunk_buckets": (BUDGET,), "context_buckets": (24,), "skips_padding": True}
    platform = dataclasses.replace(choose_platform("reference"), **fields | platform_fields)
    platform = as_pipeline(platform, stages)
    draft_shapes = DraftShapes(shapes)
    config = SchedulerConfig(
        Capacity(pages + 1, PAGE_SIZE, seats + 1),
        Sizes(platform, seats, MAX_LENGTH, draft_shapes.slots),
        max_idle_pages=pages,
        replicas=replicas,
        lookahead=None if recurrent else 0,
        drafter_has_pages=drafter_has_pages,
        recurrent=recurrent,
    )
    scheduler = Scheduler(config, Planner(draft_shapes, Hosts()))
    return EngineCore(scheduler, FakeRunner(stages, recurrent), Hosts(), platform.overlaps)


def run(core, requests=()):
    """Steps until all has ended, and returns the batches of those steps."""
    before = len(core.runner.batches)
    core.add(requests)
    while core.step():
        assert len(core.runner.batches) < before + 2000
    return core.runner.batches[before:]
