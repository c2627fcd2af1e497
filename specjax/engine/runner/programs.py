"""Loads or compiles an engine's programs when they are first needed, or all at once."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from functools import partial
from typing import Any

import jax

from specjax.core.parallel.devices import Program
from specjax.decode.state import DeviceState
from specjax.engine.runner.compile_cache import compile_cache_for
from specjax.engine.runner.lowering import Lowering, is_plain_round
from specjax.engine.runner.program_keys import Kind, Phase, ProgramKey, ProgramKeys
from specjax.engine.runner.store.program_store import ProgramStore
from specjax.ops.api import Platform
from specjax.utils.progress import progress_bar
from specjax.utils.system import usable_cores

logger = logging.getLogger("specjax")

_MAX_COMPILER_THREADS = 8  # each compilation takes gigabytes
_HOST_RULE = "host rule"  # beside a key, names that round's acceptance rule in the store


def compiler_threads() -> int:
    return min(usable_cores(), _MAX_COMPILER_THREADS)


class Programs:
    def __init__(self, lowering: Lowering) -> None:
        self.lowering = lowering
        vision = lowering.abstract_target.vision
        self.keys = ProgramKeys(
            lowering.shapes,
            lowering.sizes,
            image_buckets=vision.buckets if vision else (),
            host_samples=lowering.platform.sampling_host is not None,
        )
        self.compile_seconds = 0.0
        self._store = ProgramStore(lowering.stage_models, lowering.platform, lowering.settings)
        self._compiled: dict[ProgramKey, Program] = {}
        self.result_shapes: dict[ProgramKey, Any] = {}  # over all devices, of those compiled
        self._host_rules: dict[ProgramKey, Program] = {}

    def __getitem__(self, key: ProgramKey) -> Program:
        """Takes the arguments of its function in decode/ that follow the models."""
        if key not in self._compiled:
            self.compile([key], _describe(key))
        return self._compiled[key]

    def host_rule(self, key: ProgramKey) -> Program:
        """Where the host samples, it follows the phase `key`, which scores."""
        return self._host_rules[key]

    def compile_all(self, is_cancelled: Callable[[], bool], grammars: bool) -> list[ProgramKey]:
        keys = list(dict.fromkeys([*self.keys, *(self.keys.for_grammars() if grammars else ())]))
        self.compile(keys, f"all {len(keys)} programs", is_cancelled)
        return keys

    def compile_pass(self, key: ProgramKey) -> None:
        """A pipeline's programs for one pass, so that all stages compile theirs at once."""
        self.compile(self.keys.for_pass(key), _describe(key))

    def compile_rounds(self, batch: int, context: int, is_constrained: bool) -> None:
        """All that the policy may choose for a batch, so that a change of shape never stalls."""
        description = f"the round for a batch of {batch}"
        if is_constrained:
            description += ", with grammars"
        self.compile(self.keys.for_rounds(batch, context, is_constrained), description)

    def compile(
        self,
        keys: Iterable[ProgramKey],
        description: str | None,
        is_cancelled: Callable[[], bool] = lambda: False,
    ) -> None:
        """Loads the programs that an earlier start has stored, and compiles the others."""
        missing = [key for key in keys if key not in self._compiled]
        if not missing:
            return
        with self.counted_as_compilation(), compile_cache_for(self.lowering.platform):
            missing = self._load(missing, is_cancelled)
            if missing and description:
                logger.info("Compiling %s", description)
            if missing:
                self._compile(missing, is_cancelled)

    @contextlib.contextmanager
    def counted_as_compilation(self) -> Iterator[None]:
        """Blocks may be nested."""
        before = self.compile_seconds
        began = time.perf_counter()
        yield
        self.compile_seconds = before + time.perf_counter() - began

    def _load(self, keys: list[ProgramKey], is_cancelled: Callable[[], bool]) -> list[ProgramKey]:
        """Returns the keys whose programs are not in the store."""
        load = self._store.loader()

        def load_program(key: ProgramKey) -> None:
            _stop_if(is_cancelled)
            host = self._sampling_host(key)
            host_rule = load((key, _HOST_RULE), host.devices) if host else None
            if host and host_rule is None:
                return
            compiled = load(key, self.lowering.platform.stages[key.stage])
            if compiled is not None:
                self.result_shapes[key] = compiled.out_info
                self._add(key, compiled, host_rule)

        with ThreadPoolExecutor(compiler_threads()) as pool:
            list(pool.map(load_program, keys))
        return [key for key in keys if key not in self._compiled]

    def _compile(self, keys: list[ProgramKey], is_cancelled: Callable[[], bool]) -> None:
        """Each compiles while the next is traced, unless all must first be checked."""

        def trace(key: ProgramKey) -> Callable[[], Program]:
            _stop_if(is_cancelled)
            lowered = self.lowering.lower(key)
            lowered.check(self.keys.name(key))
            # JAX 0.10 cannot give these for a compiled program that has a callback.
            self.result_shapes[key] = lowered.program.out_info
            return self._store.compiler(key, lowered)

        def run(compiler: Callable[[], Program]) -> Program:
            _stop_if(is_cancelled)
            return compiler()

        is_quick = self.lowering.platform.ahead_of_time is None
        compilers = map(trace, keys) if is_quick else list(map(trace, keys))
        with (
            ThreadPoolExecutor(compiler_threads()) as pool,
            progress_bar("Compiling", len(keys), unit=" programs", disable=is_quick) as bar,
        ):
            for key, compiled in zip(keys, pool.map(run, compilers), strict=True):
                host_rule = None
                if host := self._sampling_host(key):
                    lowered = self.lowering.lower_host_rule(key, host)
                    host_rule = run(self._store.compiler((key, _HOST_RULE), lowered))
                self._add(key, compiled, host_rule)
                bar.update()

    def _sampling_host(self, key: ProgramKey) -> Platform | None:
        """The platform that runs the acceptance rule after this program, if another one does."""
        scores = key.phase in (Phase.SCORE, Phase.SCORE_CONSTRAINED)
        return self.lowering.platform.sampling_host if scores else None

    def _add(self, key: ProgramKey, compiled: Any, host_rule: Program | None) -> None:
        if host_rule is not None:
            self._host_rules[key] = partial(host_rule, [])
        program = partial(compiled, self.lowering.modules_for(key).weights)
        if is_plain_round(key):
            program = partial(_without_drafter_state, program)
        if self.lowering.platform.devices.runs_in_turn:
            program = partial(_waited_for, program)
        self._compiled[key] = program


def _waited_for(program: Program, *arguments: Any) -> Any:
    return jax.block_until_ready(program(*arguments))


def _stop_if(is_cancelled: Callable[[], bool]) -> None:
    if is_cancelled():
        raise CancelledError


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
