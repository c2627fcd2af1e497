"""Continuous batching: decides what each step runs. It touches no device.

A step has a round for every request that is decoding, and chunks of prompts up to a token budget.
Pages are taken as a sequence grows. When the KV cache is full, the newest request is pre-empted,
returns to the head of the queue, and is recomputed when it resumes.

A batch may be scheduled while the one before is still running. Its requests may then have ended or
been pre-empted by the time that its output arrives, and that part of the output is dropped.

A pipeline has a batch in each stage. A request sits out until its batch has passed them all, and
each batch takes an equal share of the decoding requests.
"""

import heapq
import itertools
import sys
from collections import OrderedDict, deque
from collections.abc import Iterable
from dataclasses import dataclass

from specjax.decode.suspension import CATCH_UP_TOKENS
from specjax.engine.outputs.request_state import RequestState, SequenceOutput
from specjax.engine.policy.planner import Planner
from specjax.engine.scheduling.batch import (
    Chunk,
    ScheduledBatch,
    ScheduledPrefill,
    ScheduledRound,
    StepOutput,
)
from specjax.engine.scheduling.buckets import Sizes
from specjax.engine.scheduling.kv_cache_manager import KVCacheManager, PageKeys, RunningRequest
from specjax.models.target import Capacity

# A pipeline's stages keep step, so one heavy batch leaves all the others idle. Each batch therefore
# takes only this fraction of the prompts that could run, as in gLLM (arXiv 2504.14775).
_SPREAD_BATCHES = 16
_LEAST_SPREAD_TOKENS = 64


@dataclass(frozen=True)
class SchedulerConfig:
    capacity: Capacity  # of each replica
    sizes: Sizes
    max_idle_pages: int
    replicas: int = 1
    # How many tokens after a page the drafter's state in it depends on. None turns prefix caching
    # off.
    lookahead: int | None = 0
    drafter_has_pages: bool = False
    recurrent: bool = False  # whether a chunk needs the one before it to have been committed
    # The lengths past which LongRoPE turns every position differently, so that the cache is stale.
    rope_switches: tuple[int, ...] = ()

    @property
    def seats(self) -> int:
        """How many requests can run at once."""
        return (self.capacity.seats - 1) * self.replicas


class Scheduler:
    def __init__(self, config: SchedulerConfig, planner: Planner) -> None:
        self.config = config
        self.planner = planner
        self.prefills_first = False  # whether rounds wait until no prompt is left to prefill
        # A waiting request keeps its page keys once they are computed.
        self.waiting: OrderedDict[RequestState, PageKeys | None] = OrderedDict()
        self.running: dict[RequestState, RunningRequest] = {}  # oldest first
        self.reset()

    def reset(self) -> None:
        """Forgets the KV cache. Running requests wait again, and their tokens will rebuild it."""
        unfinished = [each for each in (*self.running, *self.waiting) if each.result is None]
        self.waiting = OrderedDict.fromkeys(unfinished)
        self.running = {}
        self._step = 0  # counts the calls of `schedule`
        self._leaving: list[RunningRequest] = []  # removed, but their batch may still write
        self.managers = [
            KVCacheManager(self.config.capacity, replica, self.config.max_idle_pages)
            for replica in range(self.config.replicas)
        ]
        self.planner.reset()

    def add(self, request: RequestState) -> None:
        self.waiting[request] = None

    def remove(self, request: RequestState) -> None:
        """Frees whatever it holds."""
        self.waiting.pop(request, None)
        if running := self.running.pop(request, None):
            running.is_current = False
            self._leaving.append(running)
            self._free_those_that_left()

    def _free_those_that_left(self) -> None:
        """A stage commits a batch after later ones have passed, and would overwrite their slots."""
        leaving = self._leaving
        self._leaving = [running for running in leaving if self._is_in_pipeline(running)]
        for running in leaving:
            if not self._is_in_pipeline(running):
                self.managers[running.replica].free(running)

    def _is_in_pipeline(self, running: RunningRequest) -> bool:
        return running.leaves_pipeline > self._step

    def schedule(self) -> ScheduledBatch | None:
        """None if nothing can run before the output of an earlier batch has arrived.

        Each call moves a pipeline's batches on by a stage.
        """
        batch = self._choose_batch()
        if self.config.sizes.num_stages > 1:
            for running in batch.requests if batch else ():
                running.leaves_pipeline = self._step + self.config.sizes.num_stages
            self._step += 1
            self._free_those_that_left()
        return batch

    def _choose_batch(self) -> ScheduledBatch | None:
        decoding = [self._decoding_requests(manager) for manager in self.managers]
        constrained = [each for own in decoding for each in own if each.request.constraint]
        # A grammar's masks follow from all of an answer's tokens, so no round may go ahead.
        if any(running.rounds_in_flight for running in constrained):
            decoding = []
        sizes = self.config.sizes
        is_traced = any(each.request.params.trace for own in decoding for each in own)
        may_mix = sizes.mixes_prefill and not (self.prefills_first or constrained or is_traced)
        would_mix = any(decoding) and may_mix
        chunks = self._choose_chunks(would_mix)
        # Where a round is a pass of its own, new prompts go first, so that it runs on a full batch.
        # It still goes between the chunks of a long prompt.
        has_new_prompt = any(chunk.is_first for own in chunks for chunk in own)
        if (has_new_prompt and not sizes.mixes_prefill) or (any(chunks) and self.prefills_first):
            decoding = []

        is_mixed = any(chunks) and would_mix
        prefill = self._schedule_prefill(chunks, is_mixed) if any(chunks) else None
        round = None
        if any(decoding):
            round = self._schedule_round(decoding, is_mixed, is_constrained=bool(constrained))
        if prefill and round and is_mixed:
            context = max(prefill.context, round.context)
            return ScheduledBatch(
                prefill._replace(context=context), round._replace(context=context)
            )
        return ScheduledBatch(prefill, round) if prefill or round else None

    def update(self, batch: ScheduledBatch, output: StepOutput) -> list[RunningRequest]:
        """Takes in a step's output, and returns the requests that gained tokens or ended.

        The caller removes those that ended.
        """
        changed = []
        if batch.prefill:
            for chunk in batch.prefill.chunks:
                if chunk.running.is_current:
                    self._update_prefill(chunk, output)
                    if chunk.running.request.result:
                        changed.append(chunk.running)
        if batch.round:
            if not batch.prefill and output.shows_cost:
                self._record_cost(batch.round, output)
            # In a pipeline, a request also waits out the steps of the other batches.
            seconds = output.seconds * min(len(self.running), self.config.sizes.num_stages)
            for running, sequence in output.sequences.items():
                if running.is_current:
                    self._update_decoding(running, sequence, seconds)
                    changed.append(running)
        return changed

    def _decoding_requests(self, manager: KVCacheManager) -> list[RunningRequest]:
        """Gives each the pages that its round needs, from the oldest request to the newest."""
        sizes = self.config.sizes
        page_size = self.config.capacity.page_size
        pending = deque(each for each in self.running.values() if each.replica == manager.replica)
        due = self._due_in_pipeline(pending) if sizes.num_stages > 1 else None
        decoding = []
        while pending:
            running = pending.popleft()
            if not (_needs_round(running) if due is None else running in due):
                continue
            length = running.request.length
            has_room = length + sizes.slots_ahead <= len(running.pages) * page_size
            if has_room or manager.grow(running, sizes.slots_needed(length)):
                decoding.append(running)
            elif not any(each.replica == manager.replica for each in self._leaving):
                pending.appendleft(running)
                self._preempt(pending.pop())
        return decoding

    def _due_in_pipeline(self, of_replica: Iterable[RunningRequest]) -> set[RunningRequest]:
        """This batch's share of the decoding requests. Those that have waited longest go first."""
        decoding = list(filter(_needs_round, of_replica))
        share = -(-len(decoding) // self.config.sizes.num_stages)
        ready = [
            running
            for running in decoding
            if not self._is_in_pipeline(running)
            and not (running.request.constraint and running.rounds_in_flight)
        ]
        return set(heapq.nsmallest(share, ready, key=lambda running: running.leaves_pipeline))

    def _preempt(self, running: RunningRequest) -> None:
        self.remove(running.request)
        self.add(running.request)
        self.waiting.move_to_end(running.request, last=False)

    def _choose_chunks(self, is_mixed: bool) -> list[list[Chunk]]:
        """Prompts that have begun go on, and waiting ones are admitted while the budget lasts."""
        chunks: list[list[Chunk]] = [[] for _ in self.managers]
        begun = [running for running in self.running.values() if not running.is_prefilled]
        self._prefill_budget = self._spread_prefill(begun)
        for running in begun:
            if not (self.config.recurrent and self._is_in_pipeline(running)):
                self._add_chunk(chunks[running.replica], running)
        self._admit(chunks)

        # A pass with one prompt for each replica may have room for a longer chunk.
        if all(len(own) <= 1 and not any(c.wants_logprobs for c in own) for own in chunks):
            room = min(self.config.sizes.lone_chunk(is_mixed), self._prefill_budget)
            return [[_next_chunk(chunk.running, room) for chunk in own] for own in chunks]
        return chunks

    def _spread_prefill(self, begun: list[RunningRequest]) -> int:
        """A replica's most tokens of prompts. They are spread out only beside decoding."""
        if not self.config.sizes.spreads_prefill or len(begun) == len(self.running):
            return sys.maxsize
        next_up = itertools.islice(self.waiting, self.config.seats - len(self.running))
        backlog = sum(request.length for request in next_up)
        backlog += sum(each.request.length - each.num_computed_tokens for each in begun)
        return max(backlog // (self.config.replicas * _SPREAD_BATCHES), _LEAST_SPREAD_TOKENS)

    def _room(self, chunks: list[Chunk]) -> int:
        """How many tokens one more chunk may have."""
        shape = self.config.sizes.packed_prefill
        if len(chunks) == shape.chunks:
            return 0
        budget = min(shape.tokens, self._prefill_budget)
        return min(shape.rows, budget - sum(chunk.size for chunk in chunks))

    def _add_chunk(self, chunks: list[Chunk], running: RunningRequest) -> None:
        if room := self._room(chunks):
            chunks.append(_next_chunk(running, room))

    def _admit(self, chunks: list[list[Chunk]]) -> None:
        """Takes requests in the order of the queue, and stops at the first that finds no room.

        A request whose prefix is being prefilled for another is passed over, so that it can share
        those pages in a later step. It keeps its place, and a seat is left for it.
        """
        admitted = []
        free_seats = self.config.seats - len(self.running)
        for request in itertools.islice(self.waiting, free_seats):
            with_room = [each for each in self.managers if self._room(chunks[each.replica])]
            if not with_room:
                break
            keys = self._reusable_keys(request)
            choices = [each for each in with_room if not self._is_coming(keys, each, chunks)]
            if not choices:
                continue
            running = self._allocate(request, keys, choices)
            if running is None:
                break
            running.page_keys = self.waiting[request]
            self.running[request] = running
            self._add_chunk(chunks[running.replica], running)
            admitted.append(request)
        for request in admitted:
            del self.waiting[request]

    def _reusable_keys(self, request: RequestState) -> list[bytes]:
        """The keys of the pages that a waiting request need not compute if they are cached."""
        if self.config.lookahead is None:
            return []
        page_size = self.config.capacity.page_size
        page_keys = self.waiting[request]
        if page_keys is None:
            image = request.image.digest if request.image else b""
            salt = repr(
                (request.params.cache_salt, image, self._next_rope_switch(request))
            ).encode()
            page_keys = PageKeys(page_size, self.config.lookahead, salt)
            page_keys.update(request)
            self.waiting[request] = page_keys
        # A drafter starts each sequence from a prefill of at least one token before the root.
        reusable_tokens = max(request.length - 2, 0)
        if request.wants_prompt_logprobs:
            reusable_tokens = min(reusable_tokens, len(request.prompt_logprobs) - 1)
        return page_keys.keys[: reusable_tokens // page_size]

    def _is_coming(
        self, keys: list[bytes], manager: KVCacheManager, chunks: list[list[Chunk]]
    ) -> bool:
        """Whether a prompt in this step will fill the first of these pages that is not cached."""
        index = len(manager.cached_pages(keys))
        if index == len(keys):
            return False
        for chunk in chunks[manager.replica]:
            other = chunk.running.page_keys
            is_unpublished = index >= chunk.running.num_published_pages
            if other and is_unpublished and other.keys[index : index + 1] == [keys[index]]:
                return True
        return False

    def _allocate(
        self, request: RequestState, keys: list[bytes], managers: Iterable[KVCacheManager]
    ) -> RunningRequest | None:
        slots = self.config.sizes.slots_needed(request.length)
        for manager in sorted(managers, key=lambda each: each.num_running):
            if running := manager.allocate(request, slots, manager.cached_pages(keys)):
                if not request.tokens:
                    request.stats.shared_tokens = running.num_cached_tokens
                return running
        return None

    def _schedule_prefill(self, by_replica: list[list[Chunk]], is_mixed: bool) -> ScheduledPrefill:
        chunks = [chunk for own in by_replica for chunk in own]
        for chunk in chunks:
            running = chunk.running
            running.num_computed_tokens += chunk.size
            running.is_prefilled = chunk.is_last
            # Steps run in order, so a later one finds these pages filled.
            self.managers[running.replica].publish(running, running.num_computed_tokens)
        shape, context = self.config.sizes.prefill(
            chunks=max(map(len, by_replica)),
            rows=max(chunk.size for chunk in chunks),
            length=max(chunk.running.request.length for chunk in chunks),
            needs_states=any(chunk.wants_logprobs for chunk in chunks),
            is_mixed=is_mixed,
        )
        return ScheduledPrefill(by_replica, shape, context)

    def _schedule_round(
        self, by_replica: list[list[RunningRequest]], is_mixed: bool, is_constrained: bool
    ) -> ScheduledRound:
        sizes = self.config.sizes
        lengths = [[running.request.length for running in own] for own in by_replica]
        fullest = max(lengths, key=len)  # the replica that sets the pace
        size = sizes.batches.fit(len(fullest))
        if is_mixed:
            nodes = self.planner.shapes.for_mixed_step()[-1].size
            padded_size = sizes.mixed_batches(nodes).fit(size)
            plan = self.planner.plan_mixed(fullest, size, padded_size)
            size = padded_size
        else:
            plan = self.planner.plan(fullest, size)
        max_constrained_nodes = 0
        if is_constrained:
            requests = [running.request for own in by_replica for running in own]
            plan, max_constrained_nodes = self.planner.for_grammars(plan, requests, size)

        missed_tokens = {}
        is_plain = plan.shape.size == 1
        for own in by_replica:
            for running in own:
                running.rounds_in_flight += 1
                if is_plain:
                    running.unobserved_tokens += 1
                elif running.unobserved_tokens:
                    missed_tokens[running] = running.unobserved_tokens
                    running.drafter_has_gap |= running.unobserved_tokens > CATCH_UP_TOKENS
                    running.unobserved_tokens = 0
        longest = max(max(own, default=0) for own in lengths)
        context = sizes.contexts_of(size).fit(sizes.slots_needed(longest))
        return ScheduledRound(by_replica, size, context, plan, missed_tokens, max_constrained_nodes)

    def _update_prefill(self, chunk: Chunk, output: StepOutput) -> None:
        request = chunk.running.request
        request.stats.prefill_seconds += output.seconds
        if chunk.wants_logprobs:
            request.add_prompt_logprobs(chunk.start + 1, output.prompt_logprobs[chunk.running])
        if chunk.is_last and request.result is None and request.length >= request.max_length:
            request.finish("length")

    def _update_decoding(
        self, running: RunningRequest, sequence: SequenceOutput, seconds: float
    ) -> None:
        request = running.request
        running.rounds_in_flight -= 1
        switch = self._next_rope_switch(request) if self.config.rope_switches else None
        if switch is not None:  # later tokens were scored with the wrong factors
            sequence = sequence.first(switch + 1 - request.length)
        try:
            request.advance(sequence, seconds)
        except BaseException:  # its text and its tokens may no longer agree
            request.finish("error", "The engine failed while it took in a token.")
            raise
        if running.page_keys and request.length >= running.page_keys.next_length:
            self._publish_answer(running, running.page_keys)
        if switch is not None and request.length > switch and request.result is None:
            self._preempt(running)

    def _publish_answer(self, running: RunningRequest, page_keys: PageKeys) -> None:
        """Pages in which a suspended drafter has left a hole would spoil others' drafts."""
        drafter_is_behind = running.unobserved_tokens or running.drafter_has_gap
        if not (drafter_is_behind and self.config.drafter_has_pages):
            page_keys.update(running.request)
            self.managers[running.replica].publish(running, running.request.length)

    def _record_cost(self, round: ScheduledRound, output: StepOutput) -> None:
        fullest = max(round.by_replica, key=len)
        sequences = [output.sequences[each] for each in fullest if output.sequences[each].tokens]
        if sequences:
            self.planner.record(
                round.plan, sequences, output.seconds, output.resume_seconds, bool(self.waiting)
            )

    def _next_rope_switch(self, request: RequestState) -> int | None:
        for switch in self.config.rope_switches:
            if request.length <= switch:
                return switch
        return None


def _needs_round(running: RunningRequest) -> bool:
    """Each round in flight gives at least one token."""
    request = running.request
    return running.is_prefilled and request.length + running.rounds_in_flight < request.max_length


def _next_chunk(running: RunningRequest, room: int) -> Chunk:
    request = running.request
    start = running.num_computed_tokens
    remaining = request.length - 1 - start
    return Chunk(
        running,
        start,
        size=min(remaining, room),
        is_first=start == running.num_cached_tokens,
        is_last=remaining <= room,
        wants_logprobs=request.wants_prompt_logprobs,
    )
