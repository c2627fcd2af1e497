"""The compiled training and evaluation steps, which are data-parallel over the devices."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Bool

from specjax.core.arrays import NO_TOKEN
from specjax.drafters.lesson import Guesses, Lesson, Teacher
from specjax.training.init.common import Student
from specjax.utils.errors import OptionError, show
from specjax.utils.system import multiplies_bfloat16

_TALLEST_MATRIX = 16  # a weight with more rows per column than this is taken for an embedding


class Learner(NamedTuple):
    """The train state: the weights and the optimiser's state."""

    weights: dict[str, Array]
    optimizer: Any


def default_optimizer(learning_rate: float) -> optax.GradientTransformation:
    """Returns Muon for matrices and Adam for all else, scaled to updates of the same size."""

    def axes(weight: Array) -> optax.contrib.MuonDimensionNumbers | None:
        is_matrix = weight.ndim == 2 and len(weight) <= _TALLEST_MATRIX * weight.shape[1]
        return optax.contrib.MuonDimensionNumbers() if is_matrix else None

    muon = optax.contrib.muon(
        learning_rate,
        weight_decay=0.1,
        consistent_rms=0.2,
        adam_b2=0.95,
        muon_weight_dimension_numbers=lambda weights: jax.tree.map(axes, weights),
    )
    return optax.chain(optax.clip_by_global_norm(1.0), muon)


def accepted(lesson: Lesson, guesses: Guesses) -> tuple[Bool[Array, "batch rows depth"], Array]:
    """Returns which drafts would be accepted, and which can be judged at all.

    A draft is accepted if it and all before it equal the text. It can be judged if those tokens are
    scored.
    """
    later = [lesson.ahead(depth + 1) for depth in range(guesses.shape[-1])]
    judged = jnp.stack([each.scored for each in later], axis=-1).cumprod(axis=-1) > 0
    judged &= guesses != NO_TOKEN
    right = guesses == jnp.stack([each.following for each in later], axis=-1)
    return judged & (right.cumprod(axis=-1) > 0), judged


class _Fixed(NamedTuple):
    """Arrays that no step changes. They are arguments, or they would be compiled in."""

    teacher: Teacher
    frozen: dict[str, Any]


class Steps:
    def __init__(
        self,
        student: Student,
        teacher: Teacher,
        optimizer: optax.GradientTransformation,
        devices: Sequence[Any],
    ) -> None:
        mesh = Mesh(np.array(devices), ("batch",))
        self._replicated = NamedSharding(mesh, PartitionSpec())
        self._sharded = NamedSharding(mesh, PartitionSpec("batch"))
        in_bfloat16 = teacher.head.dtype != jnp.float32 and multiplies_bfloat16(devices[0])
        self._dtype = jnp.bfloat16 if in_bfloat16 else jnp.float32
        self._student = student
        self._optimizer = optax.with_extra_args_support(optimizer)
        teacher = teacher.replace(head=teacher.head.astype(self._dtype))
        self._fixed = jax.device_put(_Fixed(teacher, dict(student.frozen)), self._replicated)
        self._train = jax.jit(self._update, donate_argnums=0, out_shardings=self._replicated)
        self._evaluate = jax.jit(self._count_accepted)

    def first_learner(self) -> Learner:
        def start(weights: dict[str, Array]) -> Learner:
            return Learner(weights, self._optimizer.init(weights))

        return jax.jit(start, out_shardings=self._replicated)(jax.device_get(self._student.weights))

    def train(
        self, learner: Learner, lesson: Lesson, seed: int, lr_factor: float
    ) -> tuple[Learner, Array]:
        """Takes one step, whose update is scaled by `lr_factor`. Returns the loss too."""
        lesson = jax.device_put(lesson, self._sharded)
        return self._train(learner, self._fixed, lesson, np.uint32(seed), np.float32(lr_factor))

    def acceptance(self, learner: Learner, lessons: Iterable[Lesson]) -> list[float]:
        """Returns, for each depth, the share of greedy chains that would be accepted so far."""
        counts = []
        for lesson in lessons:
            lesson = jax.device_put(lesson, self._sharded)
            counts.append(np.array(self._evaluate(learner.weights, self._fixed, lesson)))
        hits, trials = np.sum(counts, axis=0)
        return (hits / np.maximum(trials, 1)).tolist()

    def _loss(
        self, weights: dict[str, Array], fixed: _Fixed, lesson: Lesson
    ) -> tuple[Array, Guesses]:
        final, taps = jax.tree.map(lambda x: x.astype(jnp.float32), (lesson.final, lesson.taps))
        drafter = self._student.assemble(self._student.tensors(weights) | fixed.frozen, self._dtype)
        given = drafter.loss(lesson.replace(final=final, taps=taps), fixed.teacher)
        shapes = [jnp.shape(each) for each in given] if isinstance(given, tuple) else []
        if len(shapes) != 2 or shapes[0] != () or shapes[1][:-1] != lesson.tokens.shape:
            raise OptionError(
                f"{type(drafter).__name__}.loss must return a scalar, and guesses of the shape "
                f"(batch, rows, depth), but returned {show(shapes or given)}."
            )
        return given

    def _update(
        self, learner: Learner, fixed: _Fixed, lesson: Lesson, seed: Array, lr_factor: Array
    ) -> tuple[Learner, Array]:
        lesson = lesson.replace(key=jax.random.key(seed))
        weights = learner.weights

        def loss_of(weights: dict[str, Array]) -> Array:
            return self._loss(weights, fixed, lesson)[0]

        loss, gradients = jax.value_and_grad(loss_of)(weights)
        updates, state = self._optimizer.update(
            gradients, learner.optimizer, weights, value=loss, grad=gradients, value_fn=loss_of
        )
        weights = optax.apply_updates(weights, jax.tree.map(lambda u: lr_factor * u, updates))
        # A gradient can be NaN though the loss is finite. Adding 0 times the weights' norm then
        # makes the loss NaN, so that the loop stops before it saves a checkpoint.
        return Learner(weights, state), loss + 0 * optax.tree.norm(weights)

    def _count_accepted(
        self, weights: dict[str, Array], fixed: _Fixed, lesson: Lesson
    ) -> list[Array]:
        _, guesses = self._loss(weights, fixed, lesson)
        return [flags.sum(axis=(0, 1)) for flags in accepted(lesson, guesses)]
