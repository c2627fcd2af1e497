"""Keeps an engine busy with a stream of rows, and hands them back in order."""

from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from specjax.engine.engine import Engine
from specjax.engine.inputs.prompts import Request, derive_seed
from specjax.engine.outputs.request_state import RequestState
from specjax.engine.outputs.results import succeeded
from specjax.jobs.batch.requests import BatchRequest
from specjax.utils.errors import SpecjaxError

# How far the engine may run ahead of a slow row, in rows for each seat.
_WINDOW = 256


@dataclass(eq=False)
class _Work:
    """A row's answers are numbered sample by sample, and turn by turn within each."""

    order: BatchRequest
    options: dict[str, Any]
    answers: dict[int, RequestState] = field(default_factory=dict)
    samples_begun: int = 0
    running: int = 0

    @property
    def has_more(self) -> bool:
        return not self.order.error and self.samples_begun < self.options.get("n", 1)

    def request(self, number: int) -> Request:
        turns = self.order.turns
        turn, prompt = number % len(turns), turns[0]
        if len(turns) > 1:
            is_text = isinstance(turns[0], str)  # or it follows a system prompt
            prompt = [{"role": "user", "content": turns[0]}] if is_text else list(turns[0])
            for earlier, reply in zip(range(number - turn, number), turns[1:], strict=False):
                said = succeeded(self.answers[earlier].result).text
                prompt += [{"role": "assistant", "content": said}]
                prompt += [{"role": "user", "content": reply}]
        # Counted downwards, since the first row's seed is the job's, from which rows count upwards.
        seed = derive_seed(self.options["seed"], -number)
        return Request(prompt, **self.options | {"n": 1, "seed": seed})


class Pipeline:
    """`begun` is what an earlier process had generated, as its `Pipeline.begun` gave it."""

    def __init__(
        self,
        engine: Engine,
        orders: Iterator[BatchRequest],
        options: Mapping[str, Any],
        begun: Mapping[str, Any],
    ) -> None:
        self._engine = engine
        self._orders, self._options, self._recalled = orders, options, dict(begun)
        self._window: deque[_Work] = deque()
        self._running: dict[int, tuple[_Work, int]] = {}  # by request id
        self._last_handed_back = -1
        self.over = False
        self.tokens = self.rounds = 0  # of this process

    def begun(self) -> dict[str, Any]:
        """The answers, whole or not, of the rows that have not been handed back."""
        # A run that is killed between its rows and its manifest recalls rows that are done.
        waiting = {
            name: progress
            for name, progress in self._recalled.items()
            if int(name.partition("/")[0]) > self._last_handed_back
        }
        return waiting | {
            f"{work.order.index}/{number}": generation.progress()
            for work in self._window
            for number, generation in work.answers.items()
            if generation.tokens
        }

    def step(self) -> Iterator[tuple[BatchRequest, list[RequestState]]]:
        self._fill()
        for piece in self._engine.step():
            self.tokens += len(piece.token_ids)
            if piece.token_ids:
                self.rounds += 1
            if piece.result:
                assert piece.request_id is not None
                work, number = self._running.pop(piece.request_id)
                work.running -= 1
                self._carry_on(work, number + 1)
        while self._window and not (self._window[0].running or self._window[0].has_more):
            work = self._window.popleft()
            self._last_handed_back = work.order.index
            answers = () if work.order.error else sorted(work.answers)
            yield work.order, [work.answers[number] for number in answers]

    def _fill(self) -> None:
        """Some always wait for a seat, so that none is left empty for a round."""
        seats = self._engine.seats
        while len(self._running) < 2 * seats:
            if self._window and (work := self._window[-1]).has_more:
                work.samples_begun += 1
                first = (work.samples_begun - 1) * len(work.order.turns)
                if self._start(work, first):
                    self._carry_on(work, first + 1)
                elif work.order.error:  # which may have taken seconds, so signals get their turn
                    return
            elif len(self._window) < _WINDOW * seats and (order := next(self._orders, None)):
                seed = derive_seed(self._options["seed"], order.index)
                self._window.append(_Work(order, {**self._options, "seed": seed, **order.options}))
            else:
                self.over = not self._window
                return

    def _carry_on(self, work: _Work, number: int) -> None:
        """With the next turn, now that the answer before `number` is whole."""
        if (result := work.answers[number - 1].result) and result.error:
            return work.order.fail(result.error)
        while number % len(work.order.turns) and self._start(work, number):
            number += 1
        return None

    def _start(self, work: _Work, number: int) -> bool:
        """Whether the answer is whole already."""
        try:
            request = work.request(number)
            (generation,) = self._engine.input_processor.prepare([request], request.options)
        except SpecjaxError as error:
            work.order.fail(error)
            return False
        work.answers[number] = generation
        if progress := self._recalled.pop(f"{work.order.index}/{number}", None):
            generation.restore(progress)
        if not generation.result:
            self._running[self._engine.add_prepared([generation])] = (work, number)
            work.running += 1
            return False
        return True
