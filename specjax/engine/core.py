"""The engine core: a scheduler that chooses each step's batch, and a runner that runs it.

It is not thread-safe. An `Engine` gives it to one thread, in core_thread.py.
"""

import gc
import time
from collections import deque
from collections.abc import Callable, Iterable
from typing import NamedTuple

from specjax.core.parallel.hosts import Hosts
from specjax.engine.outputs.request_state import RequestState
from specjax.engine.outputs.results import Piece
from specjax.engine.runner.model_runner import ModelRunner
from specjax.engine.runner.pending_step import PendingStep
from specjax.engine.scheduling.batch import ScheduledBatch, StepOutput
from specjax.engine.scheduling.kv_cache_manager import RunningRequest
from specjax.engine.scheduling.scheduler import Scheduler
from specjax.engine.weights.updates import Update
from specjax.utils.errors import SpecjaxError

# After a longer pause between two steps, the one in flight may have ended long before it is read.
_LONGEST_PAUSE_SECONDS = 0.02


class FinishedStep(NamedTuple):
    batch: ScheduledBatch
    output: StepOutput


class EngineCore:
    """With `overlaps`, each step is launched before the host has read the one before.

    So the devices never wait for the host. This is vLLM's asynchronous scheduling. A pipeline
    always overlaps, and has a further batch in flight for each further stage.
    """

    def __init__(
        self, scheduler: Scheduler, runner: ModelRunner, hosts: Hosts, overlaps: bool
    ) -> None:
        self.scheduler = scheduler
        self.runner = runner
        self.in_flight: deque[PendingStep] = deque()  # oldest first
        self.hosts = hosts
        self._overlaps = overlaps
        # The answers of `add_request` whose last piece has not been taken, by id and by index.
        self.tracked: dict[int, dict[int, RequestState]] = {}
        self.num_request_ids = 0
        self._identities: dict[RequestState, tuple[int, int]] = {}
        self._unreported: dict[RequestState, None] = {}  # tracked answers that have a new piece
        self._changed: dict[RequestState, None] = {}
        self.last_batch: ScheduledBatch | None = None  # after a failure, the one that failed
        self._last_collected_at = 0.0
        self._is_asleep = False

    def add(self, requests: Iterable[RequestState]) -> None:
        """Queues requests that `take_pieces` will not report. The caller reads their state."""
        for request in requests:
            self.scheduler.add(request)

    def add_tracked(self, answers: list[RequestState]) -> int:
        """For the answers of one request, which `take_pieces` will report. Returns its id."""
        request_id = self.num_request_ids
        self.num_request_ids += 1
        self.tracked[request_id] = dict(enumerate(answers))
        for index, request in enumerate(answers):
            self._identities[request] = (request_id, index)
        self.add(answers)
        return request_id

    def abort(self, requests: Iterable[RequestState]) -> None:
        """Those that have ended already are left as they are."""
        for request in requests:
            if request.result is None:
                self.scheduler.remove(request)
                request.finish("abort")
                self._note_change(request)

    def step(
        self, before_free: Callable[[RunningRequest], None] | None = None
    ) -> FinishedStep | None:
        """One pass over the weights; None if there was nothing to run.

        `before_free` is called for each request that ends, while it still has its pages.
        """
        self.check_awake()
        try:
            with self.hosts.connected():
                return self._step(before_free)
        except BaseException:
            self.reset()  # the KV cache was donated, and may be gone
            raise

    def _step(self, before_free: Callable[[RunningRequest], None] | None) -> FinishedStep | None:
        in_flight = self.in_flight
        if in_flight and not in_flight[0].has_stages_ahead:
            # It has been running since the host read the step before.
            idle_seconds = time.perf_counter() - self._last_collected_at
            seconds = idle_seconds if idle_seconds < _LONGEST_PAUSE_SECONDS else 0.0
            in_flight[0].time_is_unknown |= idle_seconds >= _LONGEST_PAUSE_SECONDS
        else:
            seconds = self._launch()
            if not in_flight:
                return None
            while in_flight[0].has_stages_ahead:
                seconds += self._launch()
        if self._overlaps:
            seconds += self._launch()

        current = in_flight.popleft()
        self.last_batch = current.batch
        output = self.runner.collect(current, seconds)
        self._last_collected_at = time.perf_counter()
        for running in self.scheduler.update(current.batch, output):
            self._note_change(running.request)
            if running.request.result:
                if before_free:
                    before_free(running)
                self.scheduler.remove(running.request)
        return FinishedStep(current.batch, output)

    def suspects(self) -> list[RequestState]:
        """The requests of a batch that failed, from the longest, which sized its programs."""
        batch = self.last_batch
        requests = [running.request for running in batch.requests] if batch else []
        return sorted(requests, key=lambda request: -request.length)

    def _launch(self) -> float:
        """Sends the next batch, if there is one, and returns the host's seconds."""
        seconds = 0.0
        self.last_batch = self.scheduler.schedule()
        if self.last_batch:
            self.in_flight.append(self.runner.launch(self.last_batch))
            seconds = self.in_flight[-1].launch_seconds
        return seconds + self.runner.advance()

    def _note_change(self, request: RequestState) -> None:
        self._changed[request] = None
        if request in self._identities:
            self._unreported[request] = None

    def take_changed(self) -> Iterable[RequestState]:
        """The requests that have gained tokens or ended since the last call."""
        changed = self._changed
        self._changed = {}
        return changed

    def take_pieces(self) -> list[Piece]:
        """One for each tracked answer that has gained tokens or ended since the last call."""
        pieces = []
        for request in self._unreported:
            request_id, index = self._identities[request]
            pieces.append(request.take_piece(request_id, index))
            if request.result:
                del self._identities[request]
                del self.tracked[request_id][index]
                if not self.tracked[request_id]:
                    del self.tracked[request_id]
        self._unreported = {}
        return pieces

    def reset(self) -> None:
        """Forgets the prefix cache, and all that the drafter and the policy have learned.

        Unfinished requests are recomputed from their tokens.
        """
        for request in self.scheduler.running:  # a step that failed may have changed any of them
            if request.has_piece:
                self._note_change(request)
        self.in_flight.clear()
        self.scheduler.reset()
        self.runner.reset()

    def warm_up(self, is_cancelled: Callable[[], bool], grammars: bool) -> None:
        """Compiles all programs, and those with which hosts exchange their results."""
        self.check_awake()
        keys = self.runner.programs.compile_all(is_cancelled, grammars)
        self.runner.warm_up_exchanges(keys)
        if self.hosts.several:
            self.scheduler.planner.warm_up(self.scheduler.config.sizes.batches.sizes)

    def update_weights(self, updates: list[Update]) -> None:
        self.reset()  # first, so that the new weights have the KV cache's memory
        with self.hosts.connected():
            self.runner.programs.lowering.weights.update(updates)

    def sleep(self, offloads_weights: bool) -> None:
        """No caller may be waiting for an answer, since nothing would wake the engine for it."""
        unfinished = (*self.scheduler.running, *self.scheduler.waiting)
        if not all(request in self._identities for request in unfinished):
            raise SpecjaxError(
                "The engine cannot sleep while a call or a stream is under way. Let it finish, or "
                "close the stream."
            )
        self.reset()
        if offloads_weights:
            self.runner.programs.lowering.weights.offload()
        self._is_asleep = True
        self.last_batch = None
        gc.collect()  # a cycle of objects that tracing left may still hold an array

    def wake(self) -> None:
        if self._is_asleep:
            self.runner.programs.lowering.weights.restore()
            self.runner.allocate()
            self._is_asleep = False

    def check_awake(self) -> None:
        if self._is_asleep:
            raise SpecjaxError("The engine is asleep. Call wake() first.")
