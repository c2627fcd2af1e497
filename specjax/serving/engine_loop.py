"""Steps the engine core for as long as the server runs, in the thread that owns the core."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from specjax.engine.core import EngineCore
from specjax.engine.outputs.request_state import RequestState
from specjax.engine.outputs.results import Piece
from specjax.serving.errors import RequestError, internal_error
from specjax.serving.metrics import Metrics
from specjax.serving.orders import Action, Order, Orders
from specjax.serving.outbox import Delivery, Outbox
from specjax.serving.submissions import Preparer, Submission
from specjax.utils.errors import SpecjaxError

logger = logging.getLogger("specjax")

Mail = list[tuple[Outbox, Delivery]]


@dataclass(eq=False)
class Job:
    """The answers of one HTTP request. Only the first host has an outbox for them."""

    number: int
    answers: list[RequestState]
    outbox: Outbox | None = None
    write_events: Callable[[Piece], bytes] | None = None  # if it is a stream
    arrived_at: float = field(default_factory=time.perf_counter)
    begun: set[int] = field(default_factory=set)  # the indices of answers that have had a piece
    ended: int = 0


class EngineLoop:
    """`post` takes each step's mail to the event loop."""

    def __init__(
        self, orders: Orders, preparer: Preparer, metrics: Metrics, post: Callable[[Mail], None]
    ) -> None:
        self._orders = orders
        self._preparer = preparer
        self._metrics = metrics
        self._post = post
        self._jobs: dict[int, Job] = {}
        self._owners: dict[RequestState, tuple[Job, int]] = {}  # with the index in the job
        self._mail: Mail = []
        self.is_idle = True
        self.is_abandoned = False  # ends it at once, whatever the other hosts do

    def run(self, core: EngineCore) -> None:
        while not self.is_abandoned:
            for order in self._orders.take(self.is_idle):
                if order.action == Action.EXIT:
                    return
                if order.action == Action.ADD:
                    self._add(core, order)
                elif job := self._jobs.get(order.number):
                    core.abort(job.answers)
            self._step(core)
            # A job that fails aborts its other answers, which changes those.
            while changed := list(core.take_changed()):
                for answer in changed:
                    self._report(core, answer)
            self._metrics.note_load(core.scheduler)
            if self._mail:
                self._post(self._mail)
                self._mail = []

    def _add(self, core: EngineCore, order: Order) -> None:
        job = order.job or self._prepare(order)
        if not all(core.hosts.gather(job is not None)):
            if job:
                self._send(job, Delivery(is_last=True, error=internal_error()))
            return
        assert job
        self._jobs[job.number] = job
        for index, answer in enumerate(job.answers):
            self._owners[answer] = job, index
        core.add(job.answers)

    def _prepare(self, order: Order) -> Job | None:
        submission = Submission(*order.submission)
        try:
            return Job(order.number, self._preparer.prepare(submission, submission.read()))
        except SpecjaxError as error:
            logger.warning("This process refused a request that process 0 took: %s", error)
            return None

    def _step(self, core: EngineCore) -> None:
        """A failure goes to one request, and all others are recomputed."""
        try:
            self.is_idle = core.step() is None
        except Exception:
            if core.hosts.several:  # the others cannot know how far this one came
                raise
            logger.exception("A step failed")
            self.is_idle = False
            suspects = [each for each in core.suspects() if each in self._owners]
            jobs = [self._owners[suspects[0]][0]] if suspects else list(self._jobs.values())
            for job in jobs:
                self._fail(core, job, internal_error())

    def _report(self, core: EngineCore, answer: RequestState) -> None:
        if answer not in self._owners:
            return
        job, index = self._owners[answer]
        piece = answer.take_piece(index=index)
        seconds = time.perf_counter() - job.arrived_at
        result = piece.result
        is_aborted = result is not None and result.finish_reason == "abort"
        if index not in job.begun and not is_aborted:
            job.begun.add(index)
            self._metrics.count_start(len(answer.prompt), seconds)
        self._metrics.count_piece(piece, seconds)
        if result:
            del self._owners[answer]
            job.ended += 1
        is_last = job.ended == len(job.answers)
        if is_last:
            del self._jobs[job.number]

        if result and result.error:
            has_bad_grammar = answer.constraint and answer.constraint.error
            self._fail(core, job, RequestError(400 if has_bad_grammar else 500, result.error))
        elif not is_aborted:
            self._deliver(job, piece, is_last)

    def _deliver(self, job: Job, piece: Piece, is_last: bool) -> None:
        try:
            events = job.write_events(piece) if job.write_events else b""
        except Exception:
            # Its coroutine then cancels it, by an order that all hosts get.
            logger.exception("A chunk of a stream could not be written")
            self._send(job, Delivery(is_last=True, error=internal_error()))
            job.write_events = None
            return
        if events or is_last:
            self._send(job, Delivery(events, is_last))

    def _fail(self, core: EngineCore, job: Job, error: RequestError) -> None:
        core.abort(job.answers)
        self._send(job, Delivery(is_last=True, error=error))

    def _send(self, job: Job, delivery: Delivery) -> None:
        if job.outbox:
            self._mail.append((job.outbox, delivery))
