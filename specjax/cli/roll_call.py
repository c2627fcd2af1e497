"""Waits until all of a job's processes have started, and says which are missing.

JAX's coordinator does neither: it waits in silence, and then aborts the process. So process 0 first
listens on the coordinator's port itself. Each other process gives its number there, and is told who
is still missing, in lines of JSON.
"""

import asyncio
import contextlib
import json
import logging
import time
from typing import Any

from specjax.utils.errors import SpecjaxError, is_integer, summary

logger = logging.getLogger("specjax")

_POLL_SECONDS = 0.1
_FIRST_REPORT_SECONDS = 2.0
_REPORT_SECONDS = 30
_MOST_NAMED = 8  # processes in a message


class RollCall:
    def __init__(self, address: str, num_processes: int, timeout: float) -> None:
        host, _, port = address.rpartition(":")
        self._address = address
        self._host = host.strip("[]")
        self._port = int(port)
        self._num_processes = num_processes
        self._timeout = timeout
        self._began = time.monotonic()
        self._next_report = _FIRST_REPORT_SECONDS
        self._present: dict[int, asyncio.StreamWriter] = {}

    def wait_for_all(self, process_id: int, on_all_interfaces: bool) -> None:
        """Raises at the timeout. Afterwards the port is free for JAX."""
        if process_id == 0:
            asyncio.run(self._call(None if on_all_interfaces else self._host))
        else:
            asyncio.run(self._answer(process_id))

    async def _call(self, host: str | None) -> None:
        try:
            server = await asyncio.start_server(self._greet, host, self._port)
        except OSError as error:
            raise SpecjaxError(
                f"Process 0 cannot listen at {self._address} ({summary(error)}). If another job "
                "has that port, end it or choose another."
            ) from error
        try:
            while missing := [n for n in range(1, self._num_processes) if n not in self._present]:
                self._tell_all({"missing": missing})
                self._note_missing(missing)
                await asyncio.sleep(_POLL_SECONDS)
        except SpecjaxError as error:
            self._tell_all({"error": str(error)})
            raise
        finally:
            server.close()
        self._tell_all({"missing": []})
        while self._present:  # until each has read that, and has hung up
            await asyncio.sleep(_POLL_SECONDS)

    async def _greet(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Anything but a process of this job, such as a port scanner, is dropped."""
        ignored = OSError, ValueError, TypeError, KeyError, RecursionError, asyncio.CancelledError
        with contextlib.closing(writer), contextlib.suppress(*ignored):
            greeting = json.loads(await reader.readline())
            number = greeting["process"]
            if objection := self._objection(number, greeting["of"]):
                _send(writer, {"error": objection})
                return
            self._present[number] = writer
            try:
                await reader.read(1)  # which returns when it hangs up
            finally:
                del self._present[number]

    def _objection(self, number: Any, num_processes: Any) -> str | None:
        if num_processes != self._num_processes:
            return f"Process 0 was given --num-processes {self._num_processes}. Give all the same."
        if number in self._present or not (is_integer(number) and 0 < number < num_processes):
            return "Another process has joined with this --process-id. Give each its own."
        return None

    def _tell_all(self, message: dict[str, Any]) -> None:
        for writer in self._present.values():
            _send(writer, message)

    async def _answer(self, process_id: int) -> None:
        """Tries again until process 0 listens, also if that is restarted meanwhile."""
        while True:
            with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
                async with asyncio.timeout(min(self._timeout, _REPORT_SECONDS)):
                    reader, writer = await asyncio.open_connection(self._host, self._port)
                with contextlib.closing(writer):
                    _send(writer, {"process": process_id, "of": self._num_processes})
                    while missing := await self._read_missing(reader):
                        self._note_missing(missing)
                return
            self._note_missing([0])
            await asyncio.sleep(_POLL_SECONDS)

    async def _read_missing(self, reader: asyncio.StreamReader) -> list[int]:
        async with asyncio.timeout(min(self._timeout, _REPORT_SECONDS)):
            message = json.loads(await reader.readline())
        if "error" in message:
            raise SpecjaxError(message["error"])
        return message["missing"]

    def _note_missing(self, missing: list[int]) -> None:
        names = ", ".join(map(str, missing[:_MOST_NAMED]))
        if len(missing) > _MOST_NAMED:
            names += f" and {len(missing) - _MOST_NAMED} more"
        whom = f"process {names}" if len(missing) == 1 else f"processes {names}"
        waited = time.monotonic() - self._began
        if waited > self._timeout:
            raise SpecjaxError(
                f"After {self._timeout:g} s, {whom} had not joined at {self._address}. Start all "
                f"{self._num_processes} with that address, check that they can reach it, or raise "
                "--join-timeout."
            )
        if waited > self._next_report:
            logger.info("Waiting for %s to join at %s", whom, self._address)
            self._next_report = waited + _REPORT_SECONDS


def _send(writer: asyncio.StreamWriter, message: dict[str, Any]) -> None:
    writer.write(json.dumps(message).encode() + b"\n")
