"""Prepares a user's own drafter class for training."""

import json
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from specjax.checkpoints.checkpoint import Checkpoint
from specjax.drafters.custom import CLASS_KEY, FORMAT_VERSION, build, named_arrays
from specjax.drafters.protocol import Drafter
from specjax.training.init.common import Student
from specjax.utils.errors import OptionError, show


def check_rebuilds(drafter: Drafter, target: Checkpoint, options: Mapping[str, Any]) -> None:
    """Raises unless `options` rebuild a drafter with the same tensors, as loading will need."""
    rebuilt = build(type(drafter), target, options)
    if _shapes(drafter) != _shapes(rebuilt):
        raise OptionError(
            f"This {drafter.name} could not be loaded after training, as for_target(target, "
            f"**{show(dict(options))}) makes other tensors. Give its settings as method_options."
        )


def _shapes(drafter: Drafter) -> dict[str, tuple[int, ...]]:
    arrays, _ = named_arrays(drafter)
    return {name: jnp.shape(array) for name, array in arrays.items()}


def custom_student(drafter: Drafter, options: Mapping[str, Any]) -> Student:
    """Trains the drafter's floating-point arrays, and saves its other arrays as they are."""
    arrays, structure = named_arrays(drafter)
    weights = {
        name: array
        for name, array in arrays.items()
        if jnp.issubdtype(jnp.result_type(array), jnp.floating)
    }
    if not weights:
        raise OptionError(f"{drafter.name} has nothing to train. Hold its weights in nnx.Param.")
    try:
        stated = json.loads(json.dumps(dict(options)))
    except (TypeError, ValueError) as error:
        raise OptionError(f"The options of {drafter.name} must fit in JSON ({error}).") from error
    class_name = f"{type(drafter).__module__}:{type(drafter).__name__}"
    return Student(
        config={CLASS_KEY: class_name, "format_version": FORMAT_VERSION, "options": stated},
        weights=weights,
        assemble=lambda trained, dtype: jax.tree.unflatten(
            structure, {**arrays, **trained}.values()
        ),
        constants={name: array for name, array in arrays.items() if name not in weights},
    )
