"""The steps of decode/round.py, lowered for each size of batch and context."""

import itertools
import re
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import numpy as np

from specjax.core.parallel.devices import Program
from specjax.core.tree_shape import Shape
from specjax.decode.acceptance import AcceptResult, Rule
from specjax.decode.round import (
    Models,
    RoundConfig,
    State,
    decode_round,
    initial_state,
    prefill,
    resume,
)
from specjax.decode.suspension import HiddenStateBuffer
from specjax.engine.policy.draft_shapes import DraftShapes
from specjax.engine.runner import stages
from specjax.engine.runner.buckets import Sizes
from specjax.engine.runner.input_batch import build_batch
from specjax.models.target import Capacity, ImageEmbeddings
from specjax.ops.api import Platform
from specjax.utils.errors import OptionError, summary

_UNKNOWN_PLATFORM = re.compile(r"not found for platform|not supported on|require devices")


class _Flat(NamedTuple):
    """Flattening modules is slow, so it is done once and they are rebuilt inside each trace."""

    weights: list[Any]
    structure: Any

    @classmethod
    def of(cls, models: Models, platform: Platform) -> "_Flat":
        weights, structure = jax.tree.flatten(models)
        return cls(platform.devices.replicate(weights), structure)


class Lowered(NamedTuple):
    program: jax.stages.Lowered
    weights: list[Any]  # its first argument
    results: Any  # their shapes, as one device sees them

    def compile(self, options: dict[str, Any]) -> Program:
        return partial(self.program.compile(options), self.weights)


class Step(NamedTuple):
    name: str
    lower: Callable[[], Lowered]
    shape: Shape | None = None  # if it runs the target on a tree
    tokens: int = 0  # that its batch can hold


def _shape_of(value: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(jax.typeof(value).shape, jax.typeof(value).dtype)


def suspended(state: State) -> State:
    return state._replace(drafter=state.backlog, backlog=None)


class Lowering:
    """Lists an engine's programs, and traces each for its sizes."""

    def __init__(
        self,
        models: Models,
        menu: DraftShapes,
        rule: Rule,
        platform: Platform,
        capacity: Capacity,
        max_length: int,
    ) -> None:
        self._both = _Flat.of(models, platform)
        stand_in = HiddenStateBuffer(models.drafter, models.target)
        self._suspended = _Flat.of(self.models._replace(drafter=stand_in), platform)
        self._menu, self._capacity = menu, capacity
        self.method = partial(RoundConfig, rule=rule, sampler=platform.sampler, trims=menu.trims)
        self._platform, self._devices, self._rule = platform, platform.devices, rule
        self._first_halves: dict[tuple[Shape, int, int], Lowered] = {}
        self.sizes = Sizes(platform, capacity.seats - 1, max_length, menu.slots)
        self.vision, self._width = self.models.target.vision, models.target.hidden_size

    @property
    def models(self) -> Models:
        return jax.tree.unflatten(self._both.structure, self._both.weights)

    def steps(self) -> list[Step]:
        """Every program that the devices may be given."""
        return [
            self._state_step(),
            *map(self._encoder_step, self.vision.buckets if self.vision else ()),
            *(self._prefill_step(*sizes) for sizes in self.sizes.prefills),
            *(step for sizes in self._round_sizes() for step in self._batch_steps(*sizes)),
        ]

    def _round_sizes(self) -> Iterator[tuple[int, int]]:
        return itertools.product(self.sizes.batches.sizes, self.sizes.contexts.sizes)

    def _state_step(self) -> Step:
        return Step("state", self.lower_state)

    def _encoder_step(self, bucket: int) -> Step:
        return Step(f"encoder-patches{bucket}", partial(self.lower_encoder, bucket))

    def _prefill_step(self, rows: int, context: int) -> Step:
        lower = partial(self.lower_prefill, rows, context)
        return Step(f"prefill-context{context}-rows{rows}", lower)

    def _batch_steps(self, batch: int, context: int) -> list[Step]:
        """The largest first, since it takes longest."""
        shapes, resume = self._menu.for_batch(batch), partial(self.lower_resume, batch, context)
        steps = [step for each in shapes[::-1] for step in self._round_steps(each, batch, context)]
        return steps + [Step(f"resume-context{context}-batch{batch}", resume)] * (len(shapes) > 1)

    def _round_steps(self, shape: Shape, batch: int, context: int) -> list[Step]:
        sizes, tokens = (shape, batch, context), batch * context
        name = f"round-context{context}-batch{batch}-nodes{shape.size}"
        if alike := [each for each in self._menu.shapes if each.size == shape.size][1:]:
            name += f"-{alike.index(shape) + 2}" if shape in alike else ""
        if not self._platform.sampling_host:
            return [Step(name, partial(self.lower_round, *sizes), shape, tokens)]
        return [
            Step(f"{name}-score", partial(self._first_half, *sizes), shape, tokens),
            Step(f"{name}-commit", partial(self._second_half, *sizes)),
        ]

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
        flat, *blanks = self._round_blanks(shape, batch, context)
        arguments = *blanks, self.blank_costs(shape, batch)
        return self.lower(partial(decode_round, self.method(shape)), arguments, (1, 2), flat)

    def _first_half(self, shape: Shape, batch: int, context: int) -> Lowered:
        if (key := (shape, batch, context)) not in self._first_halves:
            flat, *blanks = self._round_blanks(*key)
            step = partial(stages.first_half, self.method(shape))
            self._first_halves[key] = self.lower(step, tuple(blanks), (1,), flat)
        return self._first_halves[key]

    def _second_half(self, shape: Shape, batch: int, context: int) -> Lowered:
        flat, _, sequences = self._round_blanks(shape, batch, context)
        state, scored, _ = self._first_half(shape, batch, context).results
        arguments = state, sequences, scored, AcceptResult(sequences.lengths, sequences.lengths)
        step = partial(stages.second_half, self.method(shape))
        return self.lower(step, arguments, (1, 2), flat)

    def _round_blanks(self, shape: Shape, batch: int, context: int) -> tuple[_Flat, State, Any]:
        """A plain round is not handed the drafter, since even idle arguments take time."""
        state, sequences = self.blanks(batch, context)
        if shape.size == 1:
            return self._suspended, suspended(state), sequences
        return self._both, state, sequences

    def blanks(self, batch: int, context: int) -> tuple[State, Any]:
        """A state and a batch of the right shapes."""
        return self._state_shapes, build_batch([], batch, context, self._capacity.page_size)

    def blank_image(self, bucket: int) -> Any:
        return self.vision and self.vision.arrange(np.zeros((1, 1, 3), np.uint8), bucket)

    def blank_pictured(self, rows: int) -> Any:
        arrays: Any = np.zeros((1, rows, self._width), np.float32), np.zeros((1, rows), bool)
        return self.vision and ImageEmbeddings(*arrays)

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

        try:
            lowered = self._devices.lower(program, weights, arguments, donated)
        except (NotImplementedError, ValueError) as error:
            # JAX lowers callbacks and kernels only for the platforms that it knows.
            if not self._platform.ahead_of_time or not _UNKNOWN_PLATFORM.search(str(error)):
                raise
            raise OptionError(
                f"A program cannot run on this platform, since it has a callback or a kernel "
                f"({summary(error)}). Choose another drafter."
            ) from error
        return Lowered(lowered, weights, shapes[0])
