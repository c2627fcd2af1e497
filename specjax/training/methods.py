"""Turns the `method` option into an untrained drafter, and a trained one into its files."""

import os
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from specjax.checkpoints.checkpoint import Checkpoint
from specjax.checkpoints.tensors import write_safetensors
from specjax.drafters import custom
from specjax.drafters.protocol import Drafter
from specjax.drafters.registry import BLOCK_HEADS, options_of
from specjax.training.init import assistant, block, eagle, mtp
from specjax.training.init.common import Student
from specjax.training.init.custom import check_rebuilds, custom_student
from specjax.utils.errors import OptionError, check_names, show
from specjax.utils.files import write_json

# Takes the counts of the corpus's tokens, and a seed.
StudentFactory = Callable[[np.ndarray, int], Student]

# The built-in methods. Each function takes the target, the counts of the corpus's tokens and a
# seed. Its keyword-only arguments are the `method_options`.
METHODS: dict[str, Callable[..., Student]] = {
    "mtp": mtp.mtp_student,
    "assistant": assistant.assistant_student,
    **{head.name: partial(block.block_student, head) for head in BLOCK_HEADS},
    "eagle3": eagle.eagle3_student,
    "eagle": eagle.eagle_student,
}


def read_method_options(options: Mapping[str, Any] | None, modules: int | None) -> dict[str, Any]:
    options = {} if options is None else options
    if not isinstance(options, Mapping) or not all(isinstance(name, str) for name in options):
        raise OptionError(f"method_options must be a dictionary, but got {show(options)}.")
    given = dict(options)
    if modules is not None:
        given["modules"] = modules
    # The options are saved as JSON, which has no paths.
    return {
        name: os.fspath(value) if isinstance(value, os.PathLike) else value
        for name, value in given.items()
    }


def read_method(
    method: Any, options: dict[str, Any], target: Checkpoint
) -> tuple[str, StudentFactory]:
    """Returns the method's name, and the function that makes its untrained drafter."""
    if isinstance(method, str) and method in METHODS:
        check_names(options, options_of(METHODS[method]), f"the method {method!r}")
        return method, partial(METHODS[method], target, **options)

    is_instance = isinstance(method, Drafter)
    if custom.names_a_class(method):
        method = custom.make(method, target, options)
    elif custom.is_drafter_class(method):
        method = custom.build(method, target, options)
    if not isinstance(method, Drafter):
        raise OptionError(
            f"method must be {', '.join(map(repr, METHODS))}, 'module:Class', or a Drafter or its "
            f"class, but got {show(method)}."
        )
    if type(method).loss is Drafter.loss:
        raise OptionError(
            f"{type(method).__name__} must define loss(lesson, teacher) to be trained."
        )
    student = custom_student(method, options)
    if is_instance:
        check_rebuilds(method, target, options)
    return type(method).__name__, lambda counts, seed: student


def save_drafter(folder: Path, student: Student, weights: Mapping[str, Any]) -> None:
    """Writes the config last, so that a folder with a config is complete."""
    tensors = student.tensors(weights)
    trained = {name: np.asarray(array).astype(student.dtype) for name, array in tensors.items()}
    write_safetensors(folder / "model.safetensors", trained | student.constants)
    if student.generation_config is not None:
        write_json(folder / "generation_config.json", student.generation_config)
    write_json(folder / "config.json", student.config)
