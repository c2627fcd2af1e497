"""Continuous batching: a generation joins when there is room, and leaves when it ends.

Pages are taken as a sequence grows. When they run out, the newest sequence gives up its own, and
returns to the head of the queue. No one overtakes it there, so no one starves.
"""

import contextlib
import threading
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence

from specjax.engine.outputs.request_state import RequestState, SequenceOutput
from specjax.engine.runner.model_runner import ModelRunner
from specjax.engine.scheduling.kv_cache_manager import KVCacheManager, RunningRequest, page_keys
from specjax.models.target import Capacity
from specjax.utils.forks import refuse_forked_child

# On a host, an untouched page takes no memory, so idle prefixes may not fill the pool.
_IDLE_TOKENS_ON_HOST = 8192


class Scheduler:
    """Whoever waits for a generation calls `step`, which advances everyone's.

    `lookahead` is the drafter's; with None, no prefix is shared. `rope_switches` are the lengths
    past which the target turns every position differently (LongRoPE), so that its cache is stale.
    """

    def __init__(
        self,
        runner: ModelRunner,
        capacity: Capacity,
        lookahead: int | None,
        rope_switches: Sequence[int] = (),
    ) -> None:
        self.runner, self.capacity, self._lookahead = runner, capacity, lookahead
        self._rope_switches = sorted(rope_switches)
        self.waiting: deque[RequestState] = deque()
        self.running: list[RunningRequest] = []
        self._lock, self._door = threading.Lock(), threading.Lock()
        self.start_over()

    @property
    def seats(self) -> int:
        """How many sequences can run at once."""
        return (self.capacity.seats - 1) * len(self.allocators)

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """The next thread holds the door, or one that steps in a loop would keep the lock."""
        refuse_forked_child()
        with contextlib.ExitStack() as stack:
            with self._door:
                stack.enter_context(self._lock)
            yield

    def submit(self, generations: Iterable[RequestState]) -> None:
        with self.turn():
            self.waiting.extend(generations)

    def cancel(self, generations: Iterable[RequestState]) -> None:
        for generation in generations:
            generation.cancelled = True
        # The garbage collector may close a stream in the middle of a step, which then tidies up.
        if self._lock.acquire(blocking=False):
            try:
                self._retire()
            finally:
                self._lock.release()

    def step(self) -> None:
        """Prefills one chunk if any prompt needs it; otherwise runs one round."""
        with self.turn(), self.runner.hosts.connected():
            try:
                self._retire()
                self._admit()
                if reading := self._due_for_prefill():
                    self._prefill(reading)
                elif self.running:
                    self._run_round()
                self._retire()
            except BaseException:
                self.start_over()
                raise

    def start_over(self) -> None:
        """After an interruption the donated cache may be gone, but the tokens can rebuild it."""
        unfinished = [lease.generation for lease in self.running] + list(self.waiting)
        self.waiting, self.running = deque(dict.fromkeys(unfinished)), []
        platform, capacity = self.runner.platform, self.capacity
        on_host = platform.device.platform == "cpu"
        idle = _IDLE_TOKENS_ON_HOST // capacity.page_size if on_host else capacity.pages
        self.allocators = [
            KVCacheManager(capacity, n, idle) for n in range(platform.devices.replicas)
        ]
        self._postponed = 0
        self._next_keys: tuple[RequestState | None, list[bytes]] = None, []
        self.runner.reset()

    def _admit(self) -> None:
        while self.waiting:
            if not self.waiting[0].over:
                if not (lease := self._find_room(self.waiting[0])):
                    return
                self.running.append(lease)
                self._next_keys = None, []
            self.waiting.popleft()

    def _find_room(self, generation: RequestState) -> RunningRequest | None:
        """A replica reads one prompt at a time, so that the next can share its pages."""
        loads = Counter(lease.replica for lease in self.running)
        busy = {lease.replica for lease in self.running if not lease.prefilled}
        for replica in sorted(set(range(len(self.allocators))) - busy, key=loads.__getitem__):
            # Each running sequence keeps room for its next page, or it would soon be taken back.
            slots, keys, reserve = self._slots(generation), self._keys(generation), loads[replica]
            if lease := self.allocators[replica].lease(generation, slots, keys, reserve):
                return lease
        return None

    def _slots(self, generation: RequestState) -> int:
        return self.runner.slots_needed(generation.length)

    def _keys(self, generation: RequestState) -> list[bytes]:
        """They are kept while it waits at the head of the queue."""
        if self._lookahead is not None and self._next_keys[0] is not generation:
            tokens, picture = generation.prompt + generation.tokens, generation.picture
            image = picture.digest if picture else b""
            salt = repr((image, self._next_switch(generation))).encode()
            keys = page_keys(tokens, self.capacity.page_size, self._lookahead, salt)
            self._next_keys = generation, keys
        return self._next_keys[1]

    def _next_switch(self, generation: RequestState) -> int | None:
        return next((each for each in self._rope_switches if generation.length <= each), None)

    def _due_for_prefill(self) -> list[RunningRequest]:
        """Replicas step together, so a few prompts wait some rounds for others to join them."""
        reading = [lease for lease in self.running if not lease.prefilled]
        few = len(reading) + self._postponed < len(self.allocators)
        postponing = few and 0 < len(reading) < len(self.running)
        self._postponed = self._postponed + 1 if postponing else 0
        return [] if postponing else reading

    def _prefill(self, leases: Sequence[RunningRequest]) -> None:
        seconds = self.runner.prefill_chunk(leases)
        for lease in leases:
            stats = lease.generation.stats
            stats.prefill_seconds += seconds
            if lease.prefilled:
                self.allocators[lease.replica].publish(lease)
                if not lease.generation.tokens:
                    stats.shared_tokens = lease.shared

    def _make_room(self) -> None:
        for replica, allocator in enumerate(self.allocators):
            pending = deque(lease for lease in self.running if lease.replica == replica)
            while pending:
                if allocator.grow(pending[0], self._slots(pending[0].generation)):
                    pending.popleft()
                else:
                    self._preempt(pending.pop())

    def _run_round(self) -> None:
        self._make_room()
        leases = [lease for lease in self.running if lease.prefilled]
        for lease, advance in self.runner.run_round(leases, queued=bool(self.waiting)).items():
            self._advance(lease, advance)

    def _advance(self, lease: RunningRequest, advance: SequenceOutput) -> None:
        """A round ends at a RoPE switch, and the sequence's cache is then recomputed."""
        generation = lease.generation
        switch = self._next_switch(generation)
        if switch is not None:
            advance = advance._replace(tokens=advance.tokens[: switch + 1 - generation.length])
        try:
            generation.advance(advance)
        except BaseException:
            generation.finish("error", "It was interrupted while it took in a token.")
            raise
        if switch is not None and generation.length > switch and not generation.over:
            self._preempt(lease)

    def _preempt(self, lease: RunningRequest) -> None:
        self.waiting.appendleft(lease.generation)
        self._release(lease)

    def _retire(self) -> None:
        for lease in [lease for lease in self.running if lease.generation.over]:
            self._release(lease)

    def _release(self, lease: RunningRequest) -> None:
        self.running.remove(lease)
        self.allocators[lease.replica].release(lease)
