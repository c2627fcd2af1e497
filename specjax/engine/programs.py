"""The steps of decode/round.py, compiled for each size of batch and context when first needed."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import numpy as np

from specjax.core.devices import Program
from specjax.core.platform import Platform
from specjax.core.shape import Shape
from specjax.decode.acceptance import Rule
from specjax.decode.round import Method, Models, State, decode_round, initial_state, prefill, resume
from specjax.decode.suspension import StandIn
from specjax.engine.batch import build_batch
from specjax.engine.menu import Menu
from specjax.models.target import Capacity, Pictured

logger = logging.getLogger("specjax")


class Buckets:
    """The platform's sizes that are well below `largest`, and `largest` itself."""

    def __init__(self, sizes: tuple[int, ...], largest: int) -> None:
        self.sizes = (*(size for size in sizes if size * 9 // 8 < largest), largest)

    def fit(self, size: int) -> int:
        return next((bucket for bucket in self.sizes if bucket >= size), self.sizes[-1])


class Rounds(NamedTuple):
    """All that a batch may need is compiled together, so that changing shapes never stalls."""

    by_shape: dict[Shape, Program]
    resume: Program | None


class _Flat(NamedTuple):
    """Flattening modules is slow, so it is done once and they are rebuilt inside each trace."""

    weights: list[Any]
    structure: Any

    @classmethod
    def of(cls, models: Models, platform: Platform) -> "_Flat":
        weights, structure = jax.tree.flatten(models)
        return cls(platform.devices.adopt(weights), structure)


class Lowered(NamedTuple):
    program: jax.stages.Lowered
    weights: list[Any]  # its first argument
    results: Any  # their shapes, as one device sees them

    def compile(self, options: dict[str, Any]) -> Program:
        return partial(self.program.compile(options), self.weights)


def _shape_of(value: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(jax.typeof(value).shape, jax.typeof(value).dtype)


def _suspended(state: State) -> State:
    return state._replace(drafter=state.backlog, backlog=None)


def _with_drafter_aside(program: Program, state: State, *arguments: Any) -> Any:
    new_state, *results = program(_suspended(state), *arguments)
    return new_state._replace(drafter=state.drafter, backlog=new_state.drafter), *results


class Programs:
    def __init__(
        self,
        models: Models,
        menu: Menu,
        rule: Rule,
        platform: Platform,
        capacity: Capacity,
        max_slots: int,
    ) -> None:
        self._both = _Flat.of(models, platform)
        stand_in = StandIn(models.drafter, models.target)
        self._suspended = _Flat.of(self.models._replace(drafter=stand_in), platform)
        self._menu, self._capacity = menu, capacity
        self.method = partial(Method, rule=rule, sampler=platform.sampler, trims=menu.trims)
        self._devices = platform.devices
        self._compiler_options = dict(platform.compiler_options)
        self._compiled: dict[tuple[Any, ...], list[Program]] = {}
        self.batches = Buckets(platform.batch_buckets, capacity.seats - 1)
        self.chunks = Buckets(platform.chunk_buckets, min(platform.chunk_buckets[-1], max_slots))
        self.contexts = Buckets(platform.context_buckets, max_slots)
        self.compile_seconds = 0.0
        self.vision, self._width = self.models.target.vision, models.target.hidden_size

    @property
    def models(self) -> Models:
        return jax.tree.unflatten(self._both.structure, self._both.weights)

    def initial_state(self) -> Program:
        return self.get(("state",), None, lambda: [self.lower_state()])[0]

    def prefill(self, rows: int, context: int) -> Program:
        key, title = ("prefill", rows, context), f"prefill for {rows} tokens at a time"
        return self.get(key, title, lambda: [self.lower_prefill(rows, context)])[0]

    def encoder(self, bucket: int) -> Program:
        title = f"the encoder for images of up to {bucket} patches"
        return self.get(("encoder", bucket), title, lambda: [self.lower_encoder(bucket)])[0]

    def rounds(self, batch: int, context: int) -> Rounds:
        shapes = self._menu.for_batch(batch)

        def lower() -> Iterable[Any]:
            yield from (self.lower_round(shape, batch, context) for shape in reversed(shapes))
            if len(shapes) > 1:
                yield self.lower_resume(batch, context)

        programs = self.get(("rounds", batch, context), f"the round for a batch of {batch}", lower)
        by_shape = {
            shape: program if shape.size > 1 else partial(_with_drafter_aside, program)
            for shape, program in zip(reversed(shapes), programs, strict=False)
        }
        return Rounds(by_shape, programs[-1] if len(shapes) > 1 else None)

    def lower_state(self) -> Lowered:
        return self.lower(partial(initial_state, capacity=self._capacity), (), ())

    def lower_prefill(self, rows: int, context: int) -> Lowered:
        step = partial(prefill, self.method(self._menu.shapes[-1]), rows)
        arguments = *self.blanks(1, context), np.zeros(1, np.int32), np.zeros(1, bool)
        return self.lower(step, (*arguments, self.blank_pictured(rows)), donated=(1,))

    def lower_encoder(self, bucket: int) -> Lowered:
        arguments = (self.blank_image(bucket),)
        return self.lower(lambda models, image: models.target.vision(image), arguments, ())

    def lower_resume(self, batch: int, context: int) -> Lowered:
        step = partial(resume, self.method(self._menu.for_batch(batch)[-1]))
        return self.lower(step, (*self.blanks(batch, context), np.zeros(batch, np.int32)), (1,))

    def lower_round(self, shape: Shape, batch: int, context: int) -> Lowered:
        """A plain round is not handed the drafter, since even idle arguments take time."""
        (state, sequences), flat = self.blanks(batch, context), self._both
        if shape.size == 1:
            state, flat = _suspended(state), self._suspended
        arguments = state, sequences, self.blank_costs(shape, batch)
        return self.lower(partial(decode_round, self.method(shape)), arguments, (1, 2), flat)

    def compile_all(self) -> None:
        self.initial_state()
        for bucket in self.vision.buckets if self.vision else ():
            self.encoder(bucket)
        for context in self.contexts.sizes:
            for rows in self.chunks.sizes:
                self.prefill(rows, context)
            for batch in self.batches.sizes:
                self.rounds(batch, context)

    def blanks(self, batch: int, context: int) -> tuple[State, Any]:
        """A state and a batch of the right shapes."""
        return self._state_shapes, build_batch([], batch, context, self._capacity.page_size)

    def blank_image(self, bucket: int) -> Any:
        return self.vision and self.vision.arrange(np.zeros((1, 1, 3), np.uint8), bucket)

    def blank_pictured(self, rows: int) -> Any:
        arrays: Any = np.zeros((1, rows, self._width), np.float32), np.zeros((1, rows), bool)
        return self.vision and Pictured(*arrays)

    def blank_costs(self, shape: Shape, batch: int) -> np.ndarray | None:
        trims = self._menu.trims and shape.size > 1
        return np.ones(batch * (shape.size - 1) + 1, np.float32) if trims else None

    @cached_property
    @jax.enable_x64(False)
    def _state_shapes(self) -> State:
        return jax.eval_shape(partial(initial_state, self.models, self._capacity))

    @jax.enable_x64(False)  # the caller's program may have turned it on
    def lower(
        self,
        step: Program,
        arguments: tuple[Any, ...],
        donated: tuple[int, ...],
        flat: _Flat | None = None,
    ) -> Lowered:
        """`step` takes the models, then `arguments`."""
        (weights, structure), shapes = flat or self._both, []

        def program(leaves: list[Any], *rest: Any) -> Any:
            results = step(jax.tree.unflatten(structure, leaves), *rest)
            shapes.append(jax.tree.map(_shape_of, results))
            return results

        return Lowered(
            self._devices.lower(program, weights, arguments, donated), weights, shapes[0]
        )

    @contextlib.contextmanager
    def preparing(self) -> Iterator[None]:
        """Counts as compilation. It may be nested."""
        before, began = self.compile_seconds, time.perf_counter()
        yield
        self.compile_seconds = before + time.perf_counter() - began

    def get(
        self, key: tuple[Any, ...], title: str | None, lower: Callable[[], Iterable[Lowered]]
    ) -> list[Program]:
        """Each program compiles while the next is traced."""
        if key not in self._compiled:
            if title:
                logger.info("Compiling %s", title)
            with self.preparing(), ThreadPoolExecutor() as pool:
                compiled = pool.map(lambda each: each.compile(self._compiler_options), lower())
                self._compiled[key] = list(compiled)
        return self._compiled[key]
