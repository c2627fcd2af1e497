"""Continuous batching: a generation joins when there is room, and leaves when it ends."""

import threading
from collections import deque
from collections.abc import Iterable

from specjax.engine.generation import Generation
from specjax.engine.pages import Allocator, Lease
from specjax.engine.runner import Runner
from specjax.models.target import Capacity


class Scheduler:
    """Whoever waits for a generation calls `step`, which advances everyone's."""

    def __init__(self, runner: Runner, capacity: Capacity) -> None:
        self.runner, self.capacity = runner, capacity
        self.allocator = Allocator(capacity)
        self.waiting: deque[Generation] = deque()
        self.running: list[Lease] = []
        self.lock = threading.Lock()

    def submit(self, generations: Iterable[Generation]) -> None:
        with self.lock:
            self.waiting.extend(generations)

    def cancel(self, generations: Iterable[Generation]) -> None:
        for generation in generations:
            generation.cancelled = True
        # The garbage collector may close a stream in the middle of a step, which then tidies up.
        if self.lock.acquire(blocking=False):
            try:
                self._retire()
            finally:
                self.lock.release()

    def step(self) -> None:
        """Prefills one chunk if any prompt needs it; otherwise runs one round."""
        with self.lock:
            try:
                self._retire()
                self._admit()
                if lease := next((lease for lease in self.running if not lease.prefilled), None):
                    lease.generation.stats.prefill_seconds += self.runner.prefill_chunk(lease)
                elif self.running:
                    self._run_round()
                self._retire()
            except BaseException:
                self._start_over()
                raise

    def _admit(self) -> None:
        """In order of arrival, each with all the pages it can ever need."""
        while self.waiting:
            generation = self.waiting[0]
            if not generation.over:
                lease = self.allocator.lease(generation, generation.max_length + self.runner.slots)
                if lease is None:
                    return
                self.running.append(lease)
            self.waiting.popleft()

    def _run_round(self) -> None:
        advances = self.runner.run_round(self.running, queued=bool(self.waiting))
        for lease, advance in zip(self.running, advances, strict=True):
            try:
                lease.generation.advance(advance)
            except BaseException:
                lease.generation.finish("error", "It was interrupted while it took in a token.")
                raise

    def _retire(self) -> None:
        for lease in [lease for lease in self.running if lease.generation.over]:
            self.running.remove(lease)
            self.allocator.release(lease)

    def _start_over(self) -> None:
        """After an interruption the donated cache may be gone, but the tokens can rebuild it."""
        unfinished = [lease.generation for lease in self.running] + list(self.waiting)
        self.waiting, self.running = deque(dict.fromkeys(unfinished)), []
        self.allocator = Allocator(self.capacity)
        self.runner.reset()
