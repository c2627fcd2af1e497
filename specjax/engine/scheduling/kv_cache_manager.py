"""Hands out one replica's seats and pages of the KV cache, with prefix caching."""

import hashlib
import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from specjax.core.attention_metadata import SPARE_PAGE
from specjax.decode.sequence_table import SPARE_SEAT
from specjax.engine.outputs.request_state import RequestState
from specjax.models.target import Capacity


class PageKeys:
    """For each full page of a sequence, a hash of all that the page's contents depend on.

    That is `salt` (an image, say), the tokens up to the page's end, and `lookahead` more for the
    drafter's own state. The last token is never cached, so a page that holds it has no key.
    """

    def __init__(self, page_size: int, lookahead: int, salt: bytes = b"") -> None:
        self.keys: list[bytes] = []
        self._page_size = page_size
        self._lookahead = lookahead
        self._hash = hashlib.sha256(salt)
        self._hashed_tokens = 0
        self.next_length = page_size + max(lookahead, 1)  # at which another page gets its key

    def update(self, request: RequestState) -> None:
        """Adds the keys of the pages that the request has filled since the last call."""
        while request.length >= self.next_length:
            self.next_length += self._page_size
            end = (len(self.keys) + 1) * self._page_size + self._lookahead
            tokens = request.tokens_between(self._hashed_tokens, end)
            self._hash.update(np.array(tokens, np.int32).data)
            self._hashed_tokens = end
            self.keys.append(self._hash.digest())


@dataclass(eq=False)
class RunningRequest:
    """A request with its seat and pages. Only the scheduler changes it."""

    request: RequestState
    seat: int
    pages: list[int]
    replica: int = 0
    page_keys: PageKeys | None = None  # None without prefix caching
    num_cached_tokens: int = 0  # found in the prefix cache
    num_computed_tokens: int = 0  # found there, or in a chunk that has been scheduled
    num_published_pages: int = 0
    is_prefilled: bool = False  # whether its last chunk has been scheduled
    is_current: bool = True  # False once it has ended or been pre-empted
    rounds_in_flight: int = 0
    leaves_pipeline: int = 0  # the scheduler's step by which its latest batch has passed all stages
    unobserved_tokens: int = 0  # generated since the drafter was suspended
    drafter_has_gap: bool = False  # whether the drafter will never see some of its tokens


@dataclass
class KVCacheManager:
    """A page is free, in use, or idle: kept for its prefix until the room is needed.

    Freed pages are reused first, so the memory that is ever touched stays small.
    """

    capacity: Capacity
    replica: int
    max_idle_pages: int
    idle_pages: dict[int, None] = field(default_factory=dict)  # oldest first

    def __post_init__(self) -> None:
        self.free_pages = list(range(self.capacity.pages - 1, SPARE_PAGE, -1))
        self.free_seats = list(range(self.capacity.seats - 1, SPARE_SEAT, -1))
        self._reference_counts: Counter[int] = Counter()
        self._page_of_key: dict[bytes, int] = {}
        self._key_of_page: dict[int, bytes] = {}

    @property
    def num_running(self) -> int:
        return self.capacity.seats - 1 - len(self.free_seats)

    @property
    def usage(self) -> float:
        """The share of the pages that running requests hold."""
        return 1 - self._num_available_pages / (self.capacity.pages - 1)

    @property
    def _num_available_pages(self) -> int:
        return len(self.free_pages) + len(self.idle_pages)

    def cached_pages(self, keys: Sequence[bytes]) -> list[int]:
        """Those of the longest prefix that is in the cache."""
        found = itertools.takewhile(self._page_of_key.__contains__, keys)
        return [self._page_of_key[key] for key in found]

    def allocate(
        self, request: RequestState, slots: int, cached_pages: list[int]
    ) -> RunningRequest | None:
        """A seat and `slots` of the cache, which begin with `cached_pages`. None if it is full."""
        page_size = self.capacity.page_size
        in_use = sum(page not in self.idle_pages for page in cached_pages)
        needed = -(-slots // page_size) - in_use
        # Each running request keeps room for its next page, or this one would soon be pre-empted.
        if not self.free_seats or needed + self.num_running > self._num_available_pages:
            return None
        for page in cached_pages:
            self.idle_pages.pop(page, None)
        self._reference_counts.update(cached_pages)
        running = RunningRequest(
            request,
            self.free_seats.pop(),
            list(cached_pages),
            self.replica,
            num_cached_tokens=len(cached_pages) * page_size,
            num_computed_tokens=len(cached_pages) * page_size,
            num_published_pages=len(cached_pages),
        )
        self.grow(running, slots)
        return running

    def grow(self, running: RunningRequest, slots: int) -> bool:
        """False if the pages have run out."""
        while len(running.pages) * self.capacity.page_size < slots:
            if not self._num_available_pages:
                return False
            if not self.free_pages:
                self._evict()
            page = self.free_pages.pop()
            self._reference_counts[page] = 1
            running.pages.append(page)
        return True

    def publish(self, running: RunningRequest, tokens: int) -> None:
        """Puts the full pages of a request's first `tokens` in the prefix cache."""
        if running.page_keys is None:
            return
        keys = running.page_keys.keys
        pages = min(tokens // self.capacity.page_size, len(keys))
        for index in range(running.num_published_pages, pages):
            if keys[index] not in self._page_of_key:
                self._page_of_key[keys[index]] = running.pages[index]
                self._key_of_page[running.pages[index]] = keys[index]
            running.num_published_pages = index + 1

    def free(self, running: RunningRequest) -> None:
        for page in reversed(running.pages):  # so that a prefix is evicted after what follows it
            self._reference_counts[page] -= 1
            if self._reference_counts[page]:
                continue
            if page in self._key_of_page:
                self.idle_pages[page] = None
            else:
                self.free_pages.append(page)
        self.free_seats.append(running.seat)
        while len(self.idle_pages) > self.max_idle_pages:
            self._evict()

    def _evict(self) -> None:
        page = next(iter(self.idle_pages))
        del self.idle_pages[page]
        del self._page_of_key[self._key_of_page.pop(page)]
        self.free_pages.append(page)
