"""Compiles an engine's programs when they are first needed, or all at once."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from functools import partial
from typing import Any

from specjax.core.parallel.devices import Program
from specjax.decode.state import DeviceState
from specjax.engine.runner.compile_cache import compile_cache
from specjax.engine.runner.lowering import Lowering, is_plain_round
from specjax.engine.runner.program_keys import Kind, ProgramKey, ProgramKeys, Stage
from specjax.ops.lowering import Lowered
from specjax.utils.progress import progress_bar
from specjax.utils.system import usable_cores

logger = logging.getLogger("specjax")

_MAX_COMPILER_THREADS = 8  # each compilation takes gigabytes


def compiler_threads() -> int:
    return min(usable_cores(), _MAX_COMPILER_THREADS)


class Programs:
    def __init__(self, lowering: Lowering) -> None:
        self.lowering = lowering
        vision = lowering.models.target.vision
        self.keys = ProgramKeys(
            lowering.shapes,
            lowering.sizes,
            image_buckets=vision.buckets if vision else (),
            host_samples=lowering.platform.sampling_host is not None,
        )
        self.compile_seconds = 0.0
        self._compiled: dict[ProgramKey, Program] = {}
        self._host_rules: dict[ProgramKey, Program] = {}

    def __getitem__(self, key: ProgramKey) -> Program:
        """Takes the arguments of its function in decode/ that follow the models."""
        if key not in self._compiled:
            self.compile([key], _describe(key))
        return self._compiled[key]

    def host_rule(self, key: ProgramKey) -> Program:
        """Goes between the two stages of a round where the host samples."""
        return self._host_rules[key._replace(stage=Stage.SCORE)]

    def compile_all(self, is_cancelled: Callable[[], bool]) -> None:
        keys = list(self.keys)
        self.compile(keys, f"all {len(keys)} programs", is_cancelled)

    def compile(
        self,
        keys: Iterable[ProgramKey],
        description: str | None,
        is_cancelled: Callable[[], bool] = lambda: False,
    ) -> None:
        missing = [key for key in keys if key not in self._compiled]
        if not missing:
            return
        if description:
            logger.info("Compiling %s", description)
        with self.counted_as_compilation(), compile_cache():
            self._compile(missing, is_cancelled)

    @contextlib.contextmanager
    def counted_as_compilation(self) -> Iterator[None]:
        """Blocks may be nested."""
        before = self.compile_seconds
        began = time.perf_counter()
        yield
        self.compile_seconds = before + time.perf_counter() - began

    def _compile(self, keys: list[ProgramKey], is_cancelled: Callable[[], bool]) -> None:
        """Each compiles while the next is traced, unless all must first be checked."""

        def unless_cancelled(work: Callable[[Any], Any], argument: Any) -> Any:
            if is_cancelled():
                raise CancelledError
            return work(argument)

        platform = self.lowering.platform
        lowered: Iterable[Lowered] = (unless_cancelled(self.lowering.lower, key) for key in keys)
        if platform.ahead_of_time:
            lowered = list(lowered)
            for key, each in zip(keys, lowered, strict=True):
                each.check(self.keys.name(key))
        is_quick = platform.ahead_of_time is None
        with (
            ThreadPoolExecutor(compiler_threads()) as pool,
            progress_bar("Compiling", len(keys), unit=" programs", disable=is_quick) as bar,
        ):
            executables = pool.map(partial(unless_cancelled, Lowered.compile), lowered)
            for key, compiled in zip(keys, executables, strict=True):
                if platform.sampling_host and key.stage == Stage.SCORE:
                    rule = self.lowering.lower_host_rule(key, platform.sampling_host)
                    self._host_rules[key] = partial(rule.compile(), [])
                program = partial(compiled, self.lowering.modules_for(key).weights)
                if is_plain_round(key):
                    program = partial(_without_drafter_state, program)
                self._compiled[key] = program
                bar.update()


def _without_drafter_state(program: Program, state: DeviceState, *inputs: Any) -> Any:
    new_state, *results = program(state._replace(drafter=None), *inputs)
    return new_state._replace(drafter=state.drafter), *results


def _describe(key: ProgramKey) -> str | None:
    """None for the programs that compile in a moment."""
    if key.kind == Kind.ENCODER:
        return f"the encoder for images of up to {key.patches} patches"
    if key.kind == Kind.PREFILL and key.prefill:
        return f"prefill for {key.prefill.tokens} tokens at a time"
    if key.kind == Kind.MIXED:
        return f"prefill beside the round for a batch of {key.batch}"
    return None
