"""Times the cells of a grid.

The engines that are compared take turns every few tokens, so that a change in the machine's speed
affects them all alike.
"""

import contextlib
import itertools
import logging
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from specjax.checkpoints.checkpoint import Checkpoint
from specjax.drafters.factory import make_drafter
from specjax.drafters.protocol import Drafter
from specjax.engine.engine import Engine
from specjax.engine.inputs.prompts import Request, derive_seed
from specjax.engine.outputs.results import succeeded
from specjax.jobs.bench.figures import Answer, of_prompt, summarise
from specjax.jobs.bench.grid import PLAIN, Condition, Drafting, Grid
from specjax.jobs.bench.journal import Cell
from specjax.jobs.bench.profiler import Profiler
from specjax.jobs.bench.workload import Workload
from specjax.models.loading.precision import Precision
from specjax.ops.platforms.select import platform_for
from specjax.utils.errors import SpecjaxError

logger = logging.getLogger("specjax")

ALL = "all"
PLAIN_NUMBER = -1
# How many drafting engines are alive at once. They share weights, but each has its own KV cache.
_ENGINES_AT_ONCE = 4
_TURN_TOKENS = 4  # the fewest tokens that an engine generates in its turn


class Skipped(NamedTuple):
    labels: dict[str, Any]
    error: SpecjaxError


@dataclass(eq=False)
class _Contender:
    """One engine of a group, with its answers under the current condition."""

    drafting: Drafting
    profiler: Profiler = field(init=False)
    compiled_before: float = 0.0  # its seconds of compilation, before this condition
    requests: list[list[Request]] = field(default_factory=list)  # for each prompt and turn
    answers: list[Answer] = field(default_factory=list)
    error: SpecjaxError | None = None


class CellRunner:
    """Holds the model, the prompts and the options that all cells share."""

    def __init__(
        self,
        target: Checkpoint,
        workload: Workload,
        engine_options: dict[str, Any],
        options: dict[str, Any],
    ) -> None:
        self.platform = platform_for(engine_options)
        self._target = target
        self._workload = workload
        self._engine_options = engine_options
        self._options = options
        self._drafters: dict[tuple[int, bool], Drafter] = {}

    def check(self, grid: Grid) -> None:
        """Refuses, before any timing, a drafter that does not load and a grid that cannot run."""
        for drafting in grid.draftings:
            self._load_drafter(drafting)
        errors = []
        for drafting in grid.draftings or [PLAIN]:
            try:
                self._profiler(drafting, batch_size=1)
            except SpecjaxError as error:
                errors.append(error)
            else:
                return
        raise errors[0]

    def _load_drafter(self, drafting: Drafting) -> Drafter:
        """Cells share a drafter's weights, whose format may depend on the rule."""
        may_quantize = drafting.rule.reproduces_plain
        key = (id(drafting.drafter), may_quantize)
        if key not in self._drafters:
            precision = Precision.from_options(self._engine_options)
            self._drafters[key] = make_drafter(
                drafting.drafter, self._target, self.platform, precision, may_quantize
            )
        return self._drafters[key]

    def run(
        self, grid: Grid, done: Collection[tuple[int, int]], bandwidth: float
    ) -> Iterator[Cell | Skipped]:
        """Yields each cell that is not `done`, as it ends."""
        # A grid without drafters still has one group, in which plain decoding runs alone.
        starts = range(0, max(len(grid.draftings), 1), _ENGINES_AT_ONCE)
        by_size = itertools.groupby(enumerate(grid.conditions), lambda pair: pair[1].batch_size)
        for _, numbered in by_size:
            conditions = dict(numbered)
            for start in starts:
                group = dict(enumerate(grid.draftings[start : start + _ENGINES_AT_ONCE], start))
                # Every group runs plain decoding as its own baseline, and the first reports it.
                numbers = [*group] if start else [PLAIN_NUMBER, *group]
                wanted = set(itertools.product(numbers, conditions)) - set(done)
                if wanted:
                    yield from self._run_group(group, conditions, wanted, bandwidth)

    def _run_group(
        self,
        group: dict[int, Drafting],
        conditions: dict[int, Condition],
        wanted: set[tuple[int, int]],
        bandwidth: float,
    ) -> Iterator[Cell | Skipped]:
        """`wanted` has the keys of the cells to run: a drafting's number, and a condition's."""
        contenders = {number: _Contender(each) for number, each in group.items()}
        plain = contenders[PLAIN_NUMBER] = _Contender(PLAIN)
        for place, condition in conditions.items():
            reported = {n: contenders[n] for n in sorted(contenders) if (n, place) in wanted}
            if not reported:
                continue
            running = [plain, *(each for each in reported.values() if each is not plain)]
            for contender in running:
                self._prepare(contender, condition.batch_size)
            if not plain.error:
                self._answer_prompts([each for each in running if not each.error], condition)
            for number, contender in reported.items():
                labels = contender.drafting.labels() | condition._asdict()
                if error := plain.error or contender.error:
                    yield Skipped(labels, error)
                else:
                    yield self._cell((number, place), labels, contender, plain, bandwidth)

    def _prepare(self, contender: _Contender, batch_size: int) -> None:
        """An engine that has failed may hold unfinished requests, so it is built anew."""
        needs_engine = contender.error or not hasattr(contender, "profiler")
        contender.error = None
        with _noting_errors(contender):
            if needs_engine:
                contender.profiler = self._profiler(contender.drafting, batch_size)
            contender.compiled_before = contender.profiler.compile_seconds

    def _cell(
        self,
        key: tuple[int, int],
        labels: dict[str, Any],
        own: _Contender,
        plain: _Contender,
        bandwidth: float,
    ) -> Cell:
        labels = labels | {"drafter_kind": own.profiler.engine.drafter}
        compiled = {"compile_seconds": own.profiler.compile_seconds - own.compiled_before}
        rows, prompt_rows = self._rows(own, plain, bandwidth)
        return Cell(
            key, [labels | row | compiled for row in rows], [labels | row for row in prompt_rows]
        )

    def _profiler(self, drafting: Drafting, batch_size: int) -> Profiler:
        options: dict[str, Any] = {
            "max_num_seqs": batch_size,
            "drafter": self._load_drafter(drafting),
            "num_speculative_tokens": drafting.num_speculative_tokens,
            "tree": drafting.tree,
            "acceptance": drafting.rule,
        }
        return Profiler(Engine(self._target, **self._engine_options, **options))

    def _answer_prompts(self, contenders: list[_Contender], condition: Condition) -> None:
        """Prompts repeat only to fill a single batch, since a drafter may remember answers."""
        batch_size, temperature, seed = condition
        count = max(len(self._workload.tasks), batch_size)
        for contender in contenders:
            contender.profiler.reset()
            contender.answers = [Answer() for _ in range(count)]
            contender.requests = [[] for _ in range(count)]
        for start in range(0, count, batch_size):
            message = "Prompt %d of %d (temperature %g, seed %d)"
            logger.info(message, start + 1, count, temperature, seed)
            batch = range(start, min(start + batch_size, count))
            while self._answer_a_turn(contenders, batch, condition):
                pass

    def _answer_a_turn(
        self, contenders: list[_Contender], batch: range, condition: Condition
    ) -> bool:
        """Each engine continues its own conversations. Returns whether any had a turn left."""
        submitted = []
        for contender in contenders:
            with _noting_errors(contender):
                requests = self._next_requests(contender, batch, condition.seed)
                if requests and not (contender.error or contenders[0].error):
                    options = {"temperature": condition.temperature, **self._options}
                    tallies = contender.profiler.submit(list(requests.values()), **options)
                    submitted.append((contender, requests, tallies))
        _take_turns([each for each, *_ in submitted], max(_TURN_TOKENS, condition.batch_size))
        for contender, requests, tallies in submitted:
            if contender.error:
                continue
            with _noting_errors(contender):
                for index, state in zip(requests, tallies, strict=True):
                    contender.answers[index].results.append(succeeded(state.result))
                    contender.answers[index].tallies.append(tallies[state])
                    contender.requests[index].append(requests[index])
        return bool(submitted)

    def _next_requests(self, contender: _Contender, batch: range, seed: int) -> dict[int, Request]:
        requests = {}
        for index in batch:
            texts = [result.text for result in contender.answers[index].results]
            found = self._workload.request(index % len(self._workload.tasks), texts)
            if found:
                own_seed = derive_seed(seed, index + len(texts) * len(contender.answers))
                requests[index] = Request(found.prompt, seed=own_seed, **found.options)
        return requests

    def _rows(
        self, own: _Contender, plain: _Contender, bandwidth: float
    ) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
        """Returns the rows of all prompts and of each category, and the row of each prompt."""
        if not own.drafting.rule.lossless:
            for contender in (own, plain):
                self._score_answers(contender, plain.profiler.engine)
        tasks = list(itertools.islice(itertools.cycle(self._workload.tasks), len(own.answers)))
        by_category: dict[str, list[int]] = {}
        for index, task in enumerate(tasks):
            # A user's category called "all" is quoted, to tell it from the total.
            label = f'"{ALL}"' if task.category == ALL else task.category
            by_category.setdefault(label, []).append(index)
        subsets = {ALL: list(range(len(tasks))), **(by_category if len(by_category) > 1 else {})}

        rows = []
        for category, indices in subsets.items():
            answers = [own.answers[index] for index in indices]
            baseline = [plain.answers[index] for index in indices]
            rows.append({"category": category} | summarise(answers, baseline, bandwidth))
        prompt_rows = [
            {"prompt": task.origin, "category": task.category} | of_prompt(answer, baseline)
            for task, answer, baseline in zip(tasks, own.answers, plain.answers, strict=True)
        ]
        return rows, prompt_rows

    def _score_answers(self, contender: _Contender, engine: Engine) -> None:
        """Has the target read each answer. That comes after the timing, so as not to slow it."""
        changes = self._options.get("generation_config")
        for answer, requests in zip(contender.answers, contender.requests, strict=True):
            if answer.logprob is not None:
                continue
            answer.logprob = 0.0
            for request, result in zip(requests, answer.results, strict=True):
                whole = Request([*request.prompt, *result.token_ids], **request.options)
                read: Any = engine.generate(
                    [whole], prompt_logprobs=0, max_new_tokens=0, generation_config=changes
                )
                entries: Any = succeeded(read[0]).prompt_logprobs
                answer.logprob += sum(each.logprob for each in entries[-len(result.token_ids) :])


@contextlib.contextmanager
def _noting_errors(contender: _Contender) -> Iterator[None]:
    """One engine's error ends its cell, and not the others'."""
    try:
        yield
    except SpecjaxError as error:
        contender.error = contender.error or error


def _take_turns(contenders: Sequence[_Contender], turn_tokens: int) -> None:
    """Runs every engine to the end of its batch. The one with the fewest tokens goes next."""
    while busy := [each for each in contenders if each.profiler.is_busy and not each.error]:
        furthest_behind = min(busy, key=lambda each: each.profiler.progress)
        with _noting_errors(furthest_behind):
            furthest_behind.profiler.run_for(turn_tokens)
