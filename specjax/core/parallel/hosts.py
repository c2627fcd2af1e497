"""The processes that share an engine across hosts.

All run the same host code on the same requests. Process 0 decides whatever depends on timing or
randomness, so the processes need to exchange nothing else.
"""

import contextlib
import itertools
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax._src import distributed  # its client has no public name
from jax.experimental import multihost_utils

from specjax.utils.errors import OptionError, SpecjaxError, summary

# The first exchange carries each message's length in digits, and then its first bytes.
_LENGTH_BYTES = 16
_SHORT_MESSAGE = 256  # a message of more bytes than this needs a second exchange
_BLOCK_BYTES = 1 << 16  # `share` sends these, so that one program serves all lengths
_MEETING_MILLISECONDS = 24 * 3600 * 1000
_meetings = itertools.count()


@dataclass(frozen=True)
class Hosts:
    several: bool = False

    @property
    def leads(self) -> bool:
        """Whether this is process 0."""
        return not self.several or jax.process_index() == 0

    def meet(self) -> None:
        """Waits for all processes, over the coordinator's connection and not the devices' own.

        Opening those gives up after 30 seconds on CPUs, so the processes must start it together.
        """
        client: Any = distributed.global_state.client
        if self.several and client:  # a TPU slice can span hosts without a coordinator
            with self.connected():
                client.wait_at_barrier(f"specjax-{next(_meetings)}", _MEETING_MILLISECONDS)

    def gather(self, value: Any) -> list[Any]:
        """An all-gather: returns every process's `value`, which must be JSON-serialisable."""
        if not self.several:
            return [value]
        message = json.dumps(value).encode()
        length = str(len(message)).rjust(_LENGTH_BYTES).encode()
        heads = self._gather_text(length + message, _LENGTH_BYTES + _SHORT_MESSAGE)
        longest = max(int(head[:_LENGTH_BYTES]) for head in heads)
        if longest <= _SHORT_MESSAGE:
            return [json.loads(head[_LENGTH_BYTES:]) for head in heads]
        # The size is rounded up to a power of two, since each size compiles a program.
        return list(map(json.loads, self._gather_text(message, 1 << longest.bit_length())))

    def _gather_text(self, text: bytes, size: int) -> list[bytes]:
        """Every process's `text`, padded with spaces or cut to `size` bytes."""
        with self.connected():
            rows = multihost_utils.process_allgather(
                np.frombuffer(text.ljust(size), np.uint8, size)
            )
        return [row.tobytes() for row in rows]

    def decide(self, work: Callable[[], Any]) -> Any:
        """Runs `work` on process 0 only. Every process gets its result, or its error."""
        with self.all_or_none():
            result = work() if self.leads else None
        return self.gather(result)[0]

    @contextlib.contextmanager
    def all_or_none(self) -> Iterator[None]:
        """Raises on every process if the block raises on one. The block must not communicate."""
        try:
            yield
        except SpecjaxError as error:
            self.gather(str(error))
            raise
        for number, message in enumerate(self.gather(None)):
            if message is not None:
                raise SpecjaxError(f"On process {number}: {message}")

    def broadcast(self, arrays: Any) -> Any:
        """Returns process 0's arrays. The other processes must pass arrays of the same shapes."""
        with self.connected():
            return multihost_utils.broadcast_one_to_all(arrays)

    def share(self, message: bytes, length: int) -> bytes:
        """Returns process 0's message, whose `length` all processes must know."""
        blocks = []
        for start in range(0, length, _BLOCK_BYTES):
            block = message[start : start + _BLOCK_BYTES].ljust(_BLOCK_BYTES)
            blocks.append(self.broadcast(np.frombuffer(block, np.int32)).tobytes())
        return b"".join(blocks)[:length]

    def check_same(self, digest: str, what: str) -> None:
        """Raises unless all processes have the same `digest`. `what` names the thing digested."""
        digests = self.gather(digest)
        if others := [index for index, each in enumerate(digests) if each != digests[0]]:
            raise OptionError(
                f"Process {others[0]} was given other {what} than process 0. Every process must "
                "make the same calls, in the same order."
            )

    @contextlib.contextmanager
    def connected(self) -> Iterator[None]:
        """Turns the failure of a collective operation into an error that says what to do."""
        try:
            yield
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            # On CPUs, a collective operation fails with a plain ValueError.
            is_collective = isinstance(error, jax.errors.JaxRuntimeError) or "Gloo" in str(error)
            if not self.several or not is_collective:
                raise
            raise SpecjaxError(
                f"A step that the processes share has failed, probably because one of them has "
                f"stopped ({summary(error)}). Start them all again."
            ) from error
