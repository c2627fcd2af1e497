"""Hands out one replica's cache pages and seats. Prompts that start alike share pages."""

import hashlib
import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from specjax.core.attention_metadata import SPARE_PAGE
from specjax.engine.outputs.request_state import RequestState
from specjax.models.target import Capacity

SPARE_SEAT = 0


@dataclass(eq=False)
class RunningRequest:
    """A running generation's share of a replica."""

    generation: RequestState
    seat: int
    pages: list[int]
    replica: int = 0
    keys: Sequence[bytes] = field(default_factory=list)  # of the pages that others may share
    shared: int = 0  # tokens that it found in the cache
    cached: int = 0  # tokens in the cache so far, while it is prefilled
    prefilled: bool = False
    unobserved: int = 0  # tokens that came while the drafter was suspended
    image_rows: np.ndarray | None = None  # while they are prefilled


def page_keys(tokens: list[int], page_size: int, lookahead: int, salt: bytes = b"") -> list[bytes]:
    """For each whole page, a digest of all that its contents depend on.

    `salt` stands for what they depend on besides the tokens, such as an image.
    The root and the token before it are left out, since a prefill must start each sequence.
    """
    data, digest, keys, start = np.array(tokens, np.int32), hashlib.sha256(salt), [], 0
    for end in range(page_size, len(tokens) - max(lookahead, 2) + 1, page_size):
        digest.update(data[start : end + lookahead].data)
        keys.append(digest.digest())
        start = end + lookahead
    return keys


class KVCacheManager:
    """A page is free, in use, or idle: kept for its prefix until the room is needed.

    Freed pages are reused first, so the memory that is ever touched stays small.
    """

    def __init__(self, capacity: Capacity, replica: int, most_idle: int) -> None:
        self._page_size, self._replica, self._most_idle = capacity.page_size, replica, most_idle
        self.free_pages = list(range(capacity.pages - 1, SPARE_PAGE, -1))
        self.free_seats = list(range(capacity.seats - 1, SPARE_SEAT, -1))
        self.idle_pages: dict[int, None] = {}  # oldest first
        self._users: Counter[int] = Counter()
        self._page_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def _available(self) -> int:
        return len(self.free_pages) + len(self.idle_pages)

    def lease(
        self, generation: RequestState, slots: int, keys: Sequence[bytes], reserve: int
    ) -> RunningRequest | None:
        """None unless there is a seat, and `reserve` pages would be left."""
        found = [
            self._page_of[key] for key in itertools.takewhile(self._page_of.__contains__, keys)
        ]
        needed = -(-slots // self._page_size) - sum(page not in self.idle_pages for page in found)
        if not self.free_seats or needed + reserve > self._available:
            return None
        for page in found:
            self.idle_pages.pop(page, None)
        self._users.update(found)
        shared = len(found) * self._page_size
        lease = RunningRequest(
            generation, self.free_seats.pop(), found, self._replica, keys, shared, shared
        )
        self.grow(lease, slots)
        return lease

    def grow(self, lease: RunningRequest, slots: int) -> bool:
        """False if the pages have run out."""
        while len(lease.pages) * self._page_size < slots:
            if not self._available:
                return False
            if not self.free_pages:
                self._evict()
            lease.pages.append(self.free_pages.pop())
            self._users[lease.pages[-1]] = 1
        return True

    def publish(self, lease: RunningRequest) -> None:
        """Offers the pages of a finished prefill to later prompts."""
        for key, page in zip(lease.keys, lease.pages, strict=False):
            if key not in self._page_of:
                self._page_of[key], self._key_of[page] = page, key

    def release(self, lease: RunningRequest) -> None:
        for page in reversed(lease.pages):  # so that a prefix outlasts what follows it
            self._users[page] -= 1
            if self._users[page]:
                continue
            if page in self._key_of:
                self.idle_pages[page] = None
            else:
                self.free_pages.append(page)
        self.free_seats.append(lease.seat)
        while len(self.idle_pages) > self._most_idle:
            self._evict()

    def _evict(self) -> None:
        page = next(iter(self.idle_pages))
        del self.idle_pages[page], self._page_of[self._key_of.pop(page)]
        self.free_pages.append(page)
