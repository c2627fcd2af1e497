"""The compiled steps of training. The batch is split over the devices, and the weights repeated."""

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

_TALLEST_MATRIX = 16  # rows for each column


class Learner(NamedTuple):
    weights: dict[str, Array]
    optimizer: Any


def default_optimizer(learning_rate: float) -> optax.GradientTransformation:
    """Muon for matrices, and Adam for tables of tokens and the rest, with updates of one size."""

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
    """Which drafts the text bears out along with all before them, and which it can judge."""
    later = [lesson.ahead(depth + 1) for depth in range(guesses.shape[-1])]
    judged = jnp.stack([each.scored for each in later], axis=-1).cumprod(axis=-1) > 0
    judged &= guesses != NO_TOKEN
    right = guesses == jnp.stack([each.following for each in later], axis=-1)
    return judged & (right.cumprod(axis=-1) > 0), judged


class Steps:
    def __init__(
        self,
        student: Student,
        teacher: Teacher,
        optimizer: optax.GradientTransformation,
        devices: Sequence[Any],
    ) -> None:
        mesh = Mesh(np.array(devices), ("batch",))
        self._everywhere = NamedSharding(mesh, PartitionSpec())
        self._split = NamedSharding(mesh, PartitionSpec("batch"))
        narrow = teacher.head.dtype != jnp.float32 and multiplies_bfloat16(devices[0])
        self._dtype = jnp.bfloat16 if narrow else jnp.float32
        self._student, self._optimizer = student, optax.with_extra_args_support(optimizer)
        teacher = teacher.replace(head=teacher.head.astype(self._dtype))
        self._teacher = jax.device_put(teacher, self._everywhere)
        self._train = jax.jit(self._update, donate_argnums=0, out_shardings=self._everywhere)
        self._judge = jax.jit(self._count_accepted)

    def first_learner(self) -> Learner:
        def start(weights: dict[str, Array]) -> Learner:
            return Learner(weights, self._optimizer.init(weights))

        return jax.jit(start, out_shardings=self._everywhere)(jax.device_get(self._student.weights))

    def train(
        self, learner: Learner, lesson: Lesson, seed: int, pace: float
    ) -> tuple[Learner, Array]:
        """`pace` scales the update."""
        lesson = jax.device_put(lesson, self._split)
        return self._train(learner, self._teacher, lesson, np.uint32(seed), np.float32(pace))

    def acceptance(self, learner: Learner, lessons: Iterable[Lesson]) -> list[float]:
        """The shares of rows after which a chain would be accepted to each depth."""
        hits, trials = sum(
            np.array(self._judge(learner.weights, self._teacher, jax.device_put(each, self._split)))
            for each in lessons
        )  # type: ignore[misc]
        return (hits / np.maximum(trials, 1)).tolist()

    def _loss(
        self, weights: dict[str, Array], teacher: Teacher, lesson: Lesson
    ) -> tuple[Array, Guesses]:
        final, taps = jax.tree.map(lambda x: x.astype(jnp.float32), (lesson.final, lesson.taps))
        drafter = self._student.assemble(self._student.tensors(weights), self._dtype)
        given = drafter.loss(lesson.replace(final=final, taps=taps), teacher)
        shapes = [jnp.shape(each) for each in given] if isinstance(given, tuple) else []
        if len(shapes) != 2 or shapes[0] or shapes[1][:-1] != lesson.tokens.shape:
            raise OptionError(
                f"{type(drafter).__name__}.loss must return a scalar, and guesses of the shape "
                f"(batch, rows, depth), but returned {show(shapes or given)}."
            )
        return given

    def _update(
        self, learner: Learner, teacher: Teacher, lesson: Lesson, seed: Array, pace: Array
    ) -> tuple[Learner, Array]:
        lesson, weights = lesson.replace(key=jax.random.key(seed)), learner.weights

        def loss_of(weights: dict[str, Array]) -> Array:
            return self._loss(weights, teacher, lesson)[0]

        loss, gradients = jax.value_and_grad(loss_of)(weights)
        updates, state = self._optimizer.update(
            gradients, learner.optimizer, weights, value=loss, grad=gradients, value_fn=loss_of
        )
        weights = optax.apply_updates(weights, jax.tree.map(lambda u: pace * u, updates))
        # A gradient can fail where its loss has not, and must not reach a checkpoint either.
        return Learner(weights, state), loss + 0 * optax.tree.norm(weights)

    def _count_accepted(
        self, weights: dict[str, Array], teacher: Teacher, lesson: Lesson
    ) -> list[Array]:
        _, guesses = self._loss(weights, teacher, lesson)
        return [flags.sum(axis=(0, 1)) for flags in accepted(lesson, guesses)]
