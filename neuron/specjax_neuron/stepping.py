"""Decoding a round at a time, in the form that vLLM's transformers-neuronx models returned."""

from collections import deque
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from specjax.core.arrays import NO_TOKEN
from specjax.engine.core import EngineCore
from specjax.engine.engine import Engine
from specjax.engine.outputs.request_state import RequestState
from specjax.engine.outputs.results import Result
from specjax.utils.errors import OptionError, check_integer


@dataclass
class _Row:
    request: RequestState
    unread: deque[int] = field(default_factory=deque)  # tokens that `step` has yet to give

    def collect(self) -> None:
        self.unread += self.request.take_piece().token_ids

    @property
    def is_waiting(self) -> bool:
        return not self.unread and self.request.result is None


class Batch:
    """An engine's `max_num_seqs` rows. A row is free again once `step` has given its last token."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._steps = 1 + engine.with_core(lambda core: core.scheduler.planner.shapes.max_depth)
        self._rows: list[_Row | None] = [None] * engine.seats
        self._running: set[int] = set()

    @property
    def running(self) -> list[int]:
        """The rows that are in use."""
        return sorted(self._running)

    def add(self, prompt: Any, **options: Any) -> int:
        """Takes one prompt as `Engine.generate` does, and returns its row."""
        requests, _ = self._engine.prepare(prompt, options, "Batch.add")
        if len(requests) != 1:
            raise OptionError(
                f"A row holds one answer, but {len(requests)} were asked for. Add them singly."
            )
        if len(self._running) == len(self._rows):
            raise OptionError(
                f"All {len(self._rows)} rows are in use. Wait for one, or raise max_num_seqs."
            )
        row = min(set(range(len(self._rows))) - self._running)
        self._rows[row] = _Row(requests[0])
        self._running.add(row)
        self._engine.with_core(lambda core: core.add(requests))
        return row

    def step(self) -> tuple[np.ndarray, np.ndarray]:
        """Reads any new prompts and runs one round.

        Returns the new ids as [batch, steps], with -1 from each row's count on, and the counts.
        """
        ids = self._engine.with_core(self._next_ids)
        return ids, (ids != NO_TOKEN).sum(axis=1, dtype=np.int32)

    def _next_ids(self, core: EngineCore) -> np.ndarray:
        rows = {number: self._row(number) for number in self._running}
        for row in rows.values():
            row.collect()
        while rows and (all(row.is_waiting for row in rows.values()) or _is_prefilling(core)):
            core.step()
            for row in rows.values():
                row.collect()

        ids = np.full((len(self._rows), self._steps), NO_TOKEN, np.int32)
        for number, row in rows.items():
            for column in range(min(len(row.unread), self._steps)):
                ids[number, column] = row.unread.popleft()
            if row.request.result and not row.unread:
                self._running.remove(number)
        return ids

    def result(self, row: int) -> Result | None:
        """Of the row's latest prompt, if that has ended."""
        return self._row(row).request.result

    def cancel(self, row: int) -> None:
        request = self._row(row).request
        self._engine.with_core(lambda core: core.abort([request]))
        self._running.discard(row)

    def _row(self, number: int) -> _Row:
        row = self._rows[check_integer("row", number, 0, len(self._rows) - 1)]
        if row is None:
            raise OptionError(f"Row {number} has had no prompt. Give a row that `add` returned.")
        return row


def _is_prefilling(core: EngineCore) -> bool:
    return not all(running.is_prefilled for running in core.scheduler.running.values())
