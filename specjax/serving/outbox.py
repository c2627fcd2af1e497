"""Carries what the engine has for one request to the coroutine that answers it."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from specjax.serving.errors import RequestError

MAX_UNREAD_BYTES = 1 << 20


class Delivery(NamedTuple):
    events: bytes = b""  # of a stream
    is_last: bool = False
    error: RequestError | None = None


class Outbox:
    """Only the event loop's thread uses it. `cancel` ends the request's answers."""

    def __init__(self, cancel: Callable[[], None]) -> None:
        self._cancel = cancel
        self._events = bytearray()
        self._last: Delivery | None = None
        self._has_news = asyncio.Event()
        self._is_writing = False

    def put(self, delivery: Delivery) -> None:
        if self._last:
            return
        if self._is_writing and len(self._events) > MAX_UNREAD_BYTES:
            self._cancel()
            self._events.clear()
            reason = f"The client fell over {MAX_UNREAD_BYTES:,} bytes behind. Read faster."
            delivery = Delivery(is_last=True, error=RequestError(429, reason))
        self._events += delivery.events
        if delivery.is_last:
            self._last = delivery
        self._has_news.set()

    async def drain(self, write: Callable[[bytes], Awaitable[None]]) -> None:
        """Writes the events as they come, until the answers have ended. Raises if they failed."""
        while self._events or not self._last:
            await self._has_news.wait()
            self._has_news.clear()
            if self._events:
                events = bytes(self._events)
                self._events.clear()
                self._is_writing = True
                await write(events)
                self._is_writing = False
        if self._last.error:
            raise self._last.error
