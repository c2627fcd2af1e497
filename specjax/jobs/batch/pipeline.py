"""Keeps an engine busy with a stream of rows, and returns the answered rows in input order."""

from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from specjax.data.row_prompts import conversation
from specjax.engine.engine import Engine
from specjax.engine.inputs.constraint_options import overridden
from specjax.engine.inputs.prompts import Request, derive_seed
from specjax.engine.outputs.request_state import RequestState
from specjax.engine.outputs.results import succeeded
from specjax.jobs.batch.requests import BatchRequest
from specjax.utils.errors import SpecjaxError

# Rows are returned in order, so those that follow a slow row wait in memory. This limits how many
# are held, for each seat of the engine.
_WINDOW_ROWS_PER_SEAT = 256


@dataclass(eq=False)
class _RowState:
    """The progress of one row, which needs an answer for each turn of each of its `n` samples.

    An answer's number is `sample * num_turns + turn`. Samples may run at the same time, but a turn
    starts only when the turn before it has ended.
    """

    batch_request: BatchRequest
    options: dict[str, Any]
    answers: dict[int, RequestState] = field(default_factory=dict)  # by number
    num_started_samples: int = 0
    num_running: int = 0

    @property
    def num_turns(self) -> int:
        return len(self.batch_request.turns)

    @property
    def has_samples_to_start(self) -> bool:
        if self.batch_request.error:
            return False
        return self.num_started_samples < self.options.get("n", 1)

    @property
    def is_finished(self) -> bool:
        return self.num_running == 0 and not self.has_samples_to_start

    def finished_answers(self) -> list[RequestState]:
        """The answers in order, or none if the row has failed."""
        if self.batch_request.error:
            return []
        return [self.answers[number] for number in sorted(self.answers)]

    def progress_key(self, number: int) -> str:
        """The key of an answer in the manifest's `begun`."""
        return f"{self.batch_request.index}/{number}"

    def request(self, number: int) -> Request:
        # The index is negative to keep these seeds apart from the rows'. Row 0 has the job's own
        # seed, so its answer 1 would otherwise get the seed of row 1.
        seed = derive_seed(self.options["seed"], -number)
        options: dict[str, Any] = self.options | {"n": 1, "seed": seed}
        return Request(self._prompt(number), **options)

    def _prompt(self, number: int) -> Any:
        """The row's prompt, or for a row of several turns, the conversation up to this answer."""
        turns = self.batch_request.turns
        if len(turns) == 1:
            return turns[0]
        earlier = range(number - number % self.num_turns, number)
        return conversation(turns, [succeeded(self.answers[each].result).text for each in earlier])


class Pipeline:
    """Drives `engine` through `batch_requests`. Call `step` until `is_finished`.

    `begun` holds the partial answers of an earlier run of the job, from its `Pipeline.begun`.
    """

    def __init__(
        self,
        engine: Engine,
        batch_requests: Iterator[BatchRequest],
        options: Mapping[str, Any],
        begun: Mapping[str, Any],
    ) -> None:
        self._engine = engine
        self._batch_requests = batch_requests
        self._options = options
        self._saved_progress = dict(begun)  # an entry is removed when its answer resumes
        self._window: deque[_RowState] = deque()  # the rows that are read and not yet returned
        # The row and the number of each answer that is in the engine, by request id.
        self._running: dict[int, tuple[_RowState, int]] = {}
        self._last_returned_index = -1
        self.is_finished = False
        # These two leave out the work of earlier runs.
        self.tokens = 0
        self.rounds = 0

    def begun(self) -> dict[str, Any]:
        """The progress of each answer, finished or not, whose row has not been returned."""
        progress = {}
        for key, saved in self._saved_progress.items():
            # A run that was killed after it wrote rows, but before it wrote the manifest, leaves
            # saved progress for rows that are done. That is dropped here.
            row_index = int(key.partition("/")[0])
            if row_index > self._last_returned_index:
                progress[key] = saved
        for row in self._window:
            for number, request in row.answers.items():
                if request.tokens:
                    progress[row.progress_key(number)] = request.progress()
        return progress

    def step(self) -> Iterator[tuple[BatchRequest, list[RequestState]]]:
        """Runs one engine step, and yields the rows that can now be written, with their answers."""
        self._fill()
        for piece in self._engine.step():
            self.tokens += len(piece.token_ids)
            if piece.token_ids:
                self.rounds += 1
            if piece.result:
                assert piece.request_id is not None
                row, number = self._running.pop(piece.request_id)
                row.num_running -= 1
                self._start_next_turn(row, number)
        while self._window and self._window[0].is_finished:
            row = self._window.popleft()
            self._last_returned_index = row.batch_request.index
            yield row.batch_request, row.finished_answers()

    def _fill(self) -> None:
        """Gives the engine twice as many requests as it has seats, so that no seat is idle."""
        while len(self._running) < 2 * self._engine.seats:
            if self._window and self._window[-1].has_samples_to_start:
                row = self._window[-1]
                first_number = row.num_started_samples * row.num_turns
                row.num_started_samples += 1
                has_ended = self._start(row, first_number)
                if has_ended:
                    self._start_next_turn(row, first_number)
                elif row.batch_request.error:
                    # Refusing a row can take seconds, so the caller gets to check for signals.
                    return
            elif not self._read_row():
                self.is_finished = not self._window
                return

    def _read_row(self) -> bool:
        """Adds the next row to the window. Returns False if that is full, or no row is left."""
        if len(self._window) >= _WINDOW_ROWS_PER_SEAT * self._engine.seats:
            return False
        batch_request = next(self._batch_requests, None)
        if batch_request is None:
            return False
        seed = derive_seed(self._options["seed"], batch_request.index)
        options = overridden({**self._options, "seed": seed}, batch_request.options)
        self._window.append(_RowState(batch_request, options))
        return True

    def _start_next_turn(self, row: _RowState, ended_number: int) -> None:
        """Continues the conversation of an answer that has ended, if it has more turns."""
        result = row.answers[ended_number].result
        if result and result.error:
            row.batch_request.fail(result.error)
            return
        next_sample = ended_number // row.num_turns + 1
        for number in range(ended_number + 1, next_sample * row.num_turns):
            has_ended = self._start(row, number)
            if not has_ended:
                return

    def _start(self, row: _RowState, number: int) -> bool:
        """Starts or resumes an answer. A prompt that is refused fails its row.

        Returns True if the answer has already ended, as when an earlier run finished it.
        """
        try:
            unprepared = row.request(number)
            (request,) = self._engine.input_processor.prepare([unprepared], unprepared.options)
        except SpecjaxError as error:
            row.batch_request.fail(error)
            return False
        row.answers[number] = request
        if progress := self._saved_progress.pop(row.progress_key(number), None):
            request.restore(progress)
        if request.result:
            return True
        request_id = self._engine.add_prepared([request])
        self._running[request_id] = (row, number)
        row.num_running += 1
        return False
