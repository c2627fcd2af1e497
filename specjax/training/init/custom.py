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
    """Loading builds the class anew, from these options alone."""
    given, rebuilt = (
        {name: jnp.shape(array) for name, array in named_arrays(each)[0].items()}
        for each in (drafter, build(type(drafter), target, options))
    )
    if given != rebuilt:
        raise OptionError(
            f"This {drafter.name} could not be loaded after training, as for_target(target, "
            f"**{show(dict(options))}) makes other tensors. Give its settings as method_options."
        )


def custom_student(drafter: Drafter, options: Mapping[str, Any]) -> Student:
    """Its arrays of floats are trained."""
    arrays, structure = named_arrays(drafter)
    weights = {n: a for n, a in arrays.items() if jnp.issubdtype(jnp.result_type(a), jnp.floating)}
    if not weights:
        raise OptionError(f"{drafter.name} has nothing to train. Hold its weights in nnx.Param.")
    try:
        stated = json.loads(json.dumps(dict(options)))
    except (TypeError, ValueError) as error:
        raise OptionError(f"The options of {drafter.name} must fit in JSON ({error}).") from error
    name = f"{type(drafter).__module__}:{type(drafter).__name__}"
    return Student(
        {CLASS_KEY: name, "format_version": FORMAT_VERSION, "options": stated},
        weights,
        lambda trained, dtype: jax.tree.unflatten(structure, {**arrays, **trained}.values()),
        {name: array for name, array in arrays.items() if name not in weights},
    )
