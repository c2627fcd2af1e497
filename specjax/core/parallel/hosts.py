"""The processes that share an engine.

All run the same host code on the same requests. Whatever depends on time or chance, process 0
decides, so they never need to exchange anything else.
"""

import contextlib
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from specjax.utils.errors import OptionError, SpecjaxError, summary

_SHORT_MESSAGE = 256  # bytes, which one exchange carries


@dataclass(frozen=True)
class Hosts:
    several: bool = False

    @property
    def leads(self) -> bool:
        return not self.several or jax.process_index() == 0

    def gather(self, value: Any) -> list[Any]:
        """Each process's value, which must fit in JSON."""
        if not self.several:
            return [value]
        message = json.dumps(value).encode()
        heads = self._gather_text(f"{len(message):16}".encode() + message, 16 + _SHORT_MESSAGE)
        longest = max(int(head[:16]) for head in heads)
        if longest <= _SHORT_MESSAGE:
            return [json.loads(head[16:]) for head in heads]
        return list(map(json.loads, self._gather_text(message, 1 << longest.bit_length())))

    def _gather_text(self, text: bytes, size: int) -> list[bytes]:
        with self.connected():
            rows = multihost_utils.process_allgather(
                np.frombuffer(text.ljust(size), np.uint8, size)
            )
        return [row.tobytes() for row in rows]

    def decide(self, work: Callable[[], Any]) -> Any:
        """Only process 0 does the work. All get its result, or its error."""
        with self.all_or_none():
            result = work() if self.leads else None
        return self.gather(result)[0]

    @contextlib.contextmanager
    def all_or_none(self) -> Iterator[None]:
        """An error on one process is raised on all. The block itself must exchange nothing."""
        try:
            yield
        except SpecjaxError as error:
            self.gather(str(error))
            raise
        for number, message in enumerate(self.gather(None)):
            if message is not None:
                raise SpecjaxError(f"On process {number}: {message}")

    def broadcast(self, arrays: Any) -> Any:
        """Process 0's arrays. The others give arrays of the same shapes."""
        with self.connected():
            return multihost_utils.broadcast_one_to_all(arrays)

    def check_same(self, digest: str, what: str) -> None:
        digests = self.gather(digest)
        if others := [index for index, each in enumerate(digests) if each != digests[0]]:
            raise OptionError(
                f"Process {others[0]} was given other {what} than process 0. Every process must "
                "make the same calls, in the same order."
            )

    @contextlib.contextmanager
    def connected(self) -> Iterator[None]:
        """Explains an exchange that fails."""
        try:
            yield
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            # On CPUs, the failure of an exchange is a plain ValueError.
            exchange = isinstance(error, jax.errors.JaxRuntimeError) or "Gloo" in str(error)
            if not self.several or not exchange:
                raise
            raise SpecjaxError(
                f"A step that the processes share has failed, probably because one of them has "
                f"stopped ({summary(error)}). Start them all again."
            ) from error
