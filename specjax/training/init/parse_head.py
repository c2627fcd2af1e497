"""Initialises Nemotron Parse's head: a copy of one that a checkpoint has, or a new one."""

import os
from typing import Literal

import numpy as np

from specjax.checkpoints.checkpoint import Checkpoint
from specjax.drafters.mtp import parse_head
from specjax.models.loading.build import build_abstract, check_tensors
from specjax.training.init.common import FINE_TUNING_RATE, Student, new_student
from specjax.utils.errors import CheckpointError, show


def parse_head_student(
    target: Checkpoint, seed: int, start: str | os.PathLike[str] | Literal[False] | None
) -> Student:
    config = {"model_type": parse_head.MODEL_TYPE, "format_version": parse_head.FORMAT_VERSION}
    construct = parse_head.constructor(target)
    student = new_student(config, construct, target, seed, constants={})
    source = Checkpoint(start) if start else target
    tensors = {} if start is False else parse_head.head_tensors(source)
    if not tensors:
        if start:
            raise CheckpointError(f"start must hold a head, but {show(source.name)} has none.")
        return student
    check_tensors(source, tensors, build_abstract(construct)[1])
    weights = {name: tensor.read().astype(np.float32) for name, tensor in tensors.items()}
    return student._replace(weights=weights, learning_rate=FINE_TUNING_RATE)
