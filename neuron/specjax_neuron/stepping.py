"""Decoding a round at a time, in the form that vLLM's transformers-neuronx models returned."""

from typing import Any

import numpy as np

from specjax.core.arrays import NO_TOKEN
from specjax.engine.engine import Engine
from specjax.engine.outputs.request_state import RequestState
from specjax.engine.outputs.results import Result
from specjax.utils.errors import OptionError, check_integer


class Batch:
    """An engine's `max_num_seqs` rows. A row is free again once `step` has given its last token."""

    def __init__(self, engine: Engine) -> None:
        scheduler, self._engine = engine._scheduler, engine
        self._steps = 1 + max(shape.depth for shape in scheduler.runner.menu.shapes)
        self._rows: list[RequestState | None] = [None] * scheduler.seats
        self._given = [0] * scheduler.seats
        self._running: set[int] = set()

    @property
    def running(self) -> list[int]:
        """The rows that are in use."""
        return sorted(self._running)

    def add(self, prompt: Any, **options: Any) -> int:
        """Takes one prompt as `Engine.generate` does, and returns its row."""
        generations, _ = self._engine._prepare(prompt, options, "Batch.add")
        if len(generations) != 1:
            raise OptionError(
                f"A row holds one answer, but {len(generations)} were asked for. Add them singly."
            )
        if len(self._running) == len(self._rows):
            raise OptionError(
                f"All {len(self._rows)} rows are in use. Wait for one, or raise max_num_seqs."
            )
        row = min(set(range(len(self._rows))) - self._running)
        self._rows[row], self._given[row] = generations[0], 0
        self._running.add(row)
        self._engine._scheduler.submit(generations)
        return row

    def step(self) -> tuple[np.ndarray, np.ndarray]:
        """Reads any new prompts and runs one round.

        Returns the new ids as [batch, steps], with -1 from each row's count on, and the counts.
        """
        scheduler = self._engine._scheduler
        running = {row: self._generation(row) for row in self._running}
        while running and not any(
            each.over or len(each.tokens) > self._given[row] for row, each in running.items()
        ):
            scheduler.step()
        ids = np.full((len(self._rows), self._steps), NO_TOKEN, np.int32)
        with scheduler.turn():  # another thread may be in the middle of a round
            for row, generation in running.items():
                new = generation.tokens[self._given[row] :][: self._steps]
                ids[row, : len(new)] = new
                self._given[row] += len(new)
                if generation.over and self._given[row] == len(generation.tokens):
                    self._running.remove(row)
        return ids, (ids != NO_TOKEN).sum(axis=1, dtype=np.int32)

    def result(self, row: int) -> Result | None:
        """Of the row's latest prompt, if that has ended."""
        return self._generation(row).result

    def cancel(self, row: int) -> None:
        self._engine._cancel([self._generation(row)])
        self._running.discard(row)

    def _generation(self, row: int) -> RequestState:
        generation = self._rows[check_integer("row", row, 0, len(self._rows) - 1)]
        if generation is None:
            raise OptionError(f"Row {row} has had no prompt. Give a row that `add` returned.")
        return generation
