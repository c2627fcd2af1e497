"""Brings the event loop's orders to the engine, so that all hosts follow them at the same step."""

import contextlib
import enum
import json
import queue
from typing import Any, NamedTuple

from specjax.core.parallel.hosts import Hosts

# An idle engine looks up this often, so that other hosts do not give up waiting for an exchange.
_IDLE_SECONDS = 0.2
# An exchange waits for the step that is under way, so a busy engine makes one only this often.
_STEPS_PER_EXCHANGE = 4


class Action(enum.StrEnum):
    ADD = "add"
    CANCEL = "cancel"
    EXIT = "exit"


class Order(NamedTuple):
    action: Action
    number: int = 0  # of its request
    submission: Any = None  # for the other hosts to prepare
    job: Any = None  # what the first host has prepared, which is not sent


class Orders:
    """Any thread may `put` one, and a signal's handler may set `wants_stop`."""

    def __init__(self, hosts: Hosts) -> None:
        self._hosts = hosts
        self._queue: queue.SimpleQueue[Order] = queue.SimpleQueue()
        self._steps = 0
        self.put = self._queue.put
        self.wants_stop = False  # on the first host, whether any has been asked to

    def warm_up(self) -> None:
        """Compiles the exchanges."""
        if self._hosts.several:
            self._hosts.gather(None)
            self._hosts.share(b" ", 1)

    def take(self, is_idle: bool) -> list[Order]:
        """Call it before each step."""
        if not self._hosts.several:
            return self._take_own(is_idle)
        self._steps += 1
        if not is_idle and self._steps % _STEPS_PER_EXCHANGE:
            return []
        own = self._take_own(is_idle) if self._hosts.leads else []
        message = json.dumps([order[:-1] for order in own]).encode() if own else b""
        lengths, stops = zip(*self._hosts.gather([len(message), self.wants_stop]), strict=True)
        if any(stops):
            self.wants_stop = True
        message = self._hosts.share(message, lengths[0])
        if self._hosts.leads or not message:
            return own
        return [Order(Action(action), *rest) for action, *rest in json.loads(message)]

    def _take_own(self, waits: bool) -> list[Order]:
        orders = []
        if waits:
            with contextlib.suppress(queue.Empty):
                orders.append(self._queue.get(timeout=_IDLE_SECONDS))
        return orders + [self._queue.get() for _ in range(self._queue.qsize())]
