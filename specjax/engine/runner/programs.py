"""Compiles an engine's programs when they are first needed, or all at once."""

import contextlib
import logging
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

from specjax.core.parallel.devices import Program
from specjax.core.tree_shape import Shape
from specjax.decode.round import State
from specjax.engine.runner import stages
from specjax.engine.runner.lowering import Lowered, Lowering, Step, suspended
from specjax.utils.progress import progress_bar
from specjax.utils.system import usable_cores

logger = logging.getLogger("specjax")

_MOST_AT_ONCE = 8  # each compilation takes gigabytes


class Rounds(NamedTuple):
    """All that a batch may need is compiled together, so that changing shapes never stalls."""

    by_shape: dict[Shape, Program]
    resume: Program | None


def compilers() -> int:
    """How many compilations may run at once."""
    return min(usable_cores(), _MOST_AT_ONCE)


def _with_drafter_aside(program: Program, state: State, *arguments: Any) -> Any:
    new_state, *results = program(suspended(state), *arguments)
    return new_state._replace(drafter=state.drafter, backlog=new_state.drafter), *results


class Programs(Lowering):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._compiled: dict[str, Program] = {}
        self._rounds: dict[tuple[int, int], Rounds] = {}
        self.compile_seconds = 0.0

    def initial_state(self) -> Program:
        return self.get(None, [self._state_step()])[0]

    def prefill(self, rows: int, context: int) -> Program:
        title = f"prefill for {rows} tokens at a time"
        return self.get(title, [self._prefill_step(rows, context)])[0]

    def encoder(self, bucket: int) -> Program:
        title = f"the encoder for images of up to {bucket} patches"
        return self.get(title, [self._encoder_step(bucket)])[0]

    def rounds(self, batch: int, context: int) -> Rounds:
        if (batch, context) not in self._rounds:
            shapes, steps = self._menu.for_batch(batch), self._batch_steps(batch, context)
            programs = self.get(f"the round for a batch of {batch}", steps)
            by_shape = {shape: self._round(shape, batch, context) for shape in shapes}
            self._rounds[batch, context] = Rounds(by_shape, programs[-1] if shapes[1:] else None)
        return self._rounds[batch, context]

    def _round(self, shape: Shape, batch: int, context: int) -> Program:
        program, *second = self.get(None, self._round_steps(shape, batch, context))
        if host := self._platform.sampling_host:
            question = self._first_half(shape, batch, context).results[2]
            with self.preparing():
                rule = stages.compile_rule(self._rule, host, question)
            program = stages.joined(program, rule, second[0], self._devices)
        return program if shape.size > 1 else partial(_with_drafter_aside, program)

    def compile_all(self) -> None:
        steps = self.steps()
        self.get(f"all {len(steps)} programs", steps)
        for sizes in self._round_sizes():
            self.rounds(*sizes)

    @contextlib.contextmanager
    def preparing(self) -> Iterator[None]:
        """Counts as compilation. It may be nested."""
        before, began = self.compile_seconds, time.perf_counter()
        yield
        self.compile_seconds = before + time.perf_counter() - began

    def get(self, title: str | None, steps: list[Step]) -> list[Program]:
        if missing := [step for step in steps if step.name not in self._compiled]:
            if title:
                logger.info("Compiling %s", title)
            with self.preparing():
                self._compile(missing)
        return [self._compiled[step.name] for step in steps]

    def _compile(self, steps: list[Step]) -> None:
        """Each compiles while the next is traced, unless all must first be checked."""
        ahead, options = self._platform.ahead_of_time, dict(self._platform.compiler_options)
        lowered: Iterable[Lowered] = (step.lower() for step in steps)
        if ahead:
            lowered = list(lowered)
            for step, each in zip(steps, lowered, strict=True):
                ahead.check(step.name, each.program)
        with (
            ThreadPoolExecutor(compilers()) as pool,
            progress_bar("Compiling", len(steps), unit=" programs", disable=not ahead) as bar,
        ):
            compiled = pool.map(lambda each: each.compile(options), lowered)
            for step, program in zip(steps, compiled, strict=True):
                self._compiled[step.name] = program
                bar.update()
