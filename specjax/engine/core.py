"""The engine core: a scheduler that chooses each step's batch, and a runner that runs it.

It is not thread-safe. An `Engine` gives it to one thread, in core_thread.py.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from specjax.core.parallel.hosts import Hosts
from specjax.engine.outputs.request_state import RequestState
from specjax.engine.outputs.results import Piece
from specjax.engine.runner.model_runner import ModelRunner, PendingStep
from specjax.engine.scheduling.batch import ScheduledBatch, StepOutput
from specjax.engine.scheduling.kv_cache_manager import RunningRequest
from specjax.engine.scheduling.scheduler import Scheduler


class FinishedStep(NamedTuple):
    batch: ScheduledBatch
    output: StepOutput


class EngineCore:
    """With `overlaps`, each step is launched before the host has read the one before.

    So the devices never wait for the host. This is vLLM's asynchronous scheduling.
    """

    def __init__(
        self, scheduler: Scheduler, runner: ModelRunner, hosts: Hosts, overlaps: bool
    ) -> None:
        self.scheduler = scheduler
        self.runner = runner
        self.pending: PendingStep | None = None
        self.hosts = hosts
        self._overlaps = overlaps
        # The answers of `add_request` whose last piece has not been taken, by id and by index.
        self.tracked: dict[int, dict[int, RequestState]] = {}
        self.num_request_ids = 0
        self._identities: dict[RequestState, tuple[int, int]] = {}
        self._changed: dict[RequestState, None] = {}

    def add(self, requests: Iterable[RequestState]) -> None:
        """For requests whose owner watches them itself."""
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
        try:
            with self.hosts.connected():
                return self._step(before_free)
        except BaseException:
            self.reset()  # the KV cache was donated, and may be gone
            raise

    def _step(self, before_free: Callable[[RunningRequest], None] | None) -> FinishedStep | None:
        current = self.pending
        seconds = 0.0
        if current is None:
            current = self._launch()
            if current is None:
                return None
            seconds += current.launch_seconds
        self.pending = self._launch() if self._overlaps else None
        if self.pending:
            seconds += self.pending.launch_seconds

        output = self.runner.collect(current, seconds)
        for running in self.scheduler.update(current.batch, output):
            self._note_change(running.request)
            if running.request.result:
                if before_free:
                    before_free(running)
                self.scheduler.remove(running.request)
        return FinishedStep(current.batch, output)

    def _launch(self) -> PendingStep | None:
        batch = self.scheduler.schedule()
        return self.runner.launch(batch) if batch else None

    def _note_change(self, request: RequestState) -> None:
        if request in self._identities:
            self._changed[request] = None

    def take_pieces(self) -> list[Piece]:
        """One for each tracked answer that has gained tokens or ended since the last call."""
        pieces = []
        for request in self._changed:
            request_id, index = self._identities[request]
            pieces.append(request.take_piece(request_id, index))
            if request.result:
                del self._identities[request]
                del self.tracked[request_id][index]
                if not self.tracked[request_id]:
                    del self.tracked[request_id]
        self._changed = {}
        return pieces

    def reset(self) -> None:
        """Forgets the prefix cache, and all that the drafter and the policy have learned.

        Unfinished requests are recomputed from their tokens.
        """
        for request in self.scheduler.running:  # a step that failed may have changed any of them
            if request.has_piece:
                self._note_change(request)
        self.pending = None
        self.scheduler.reset()
        self.runner.reset()
