"""A new drafter made of the target's kind of layer."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from specjax.checkpoints.checkpoint import Checkpoint
from specjax.checkpoints.tensors import FLOAT_TYPES
from specjax.core.errors import check_integer
from specjax.drafters.lesson import Student
from specjax.drafters.protocol import Drafter
from specjax.models import trainable
from specjax.models.layers import Parts
from specjax.models.loading import stored_tables
from specjax.models.rope import ROPE_KEYS


def layer_settings(target: Checkpoint, intermediate_size: int | None) -> dict[str, Any]:
    """The config of one Llama layer in the target's image, for a drafter to be trained."""
    config = target.config
    hidden_size, heads = config.integer("hidden_size"), config.integer("num_attention_heads")
    if intermediate_size is not None:
        intermediate_size = check_integer("intermediate_size", intermediate_size, 1, 2**20)
    return {
        "model_type": "llama",
        "vocab_size": config.integer("vocab_size"),
        "hidden_size": hidden_size,
        "intermediate_size": intermediate_size or config.integer("intermediate_size"),
        "num_hidden_layers": 1,
        "num_attention_heads": heads,
        "num_key_value_heads": config.integer("num_key_value_heads", heads),
        "head_dim": config.integer("head_dim", hidden_size // heads),
        "hidden_act": "silu",
        "rms_norm_eps": config.number("rms_norm_eps", 1e-6),
        "tie_word_embeddings": False,
        **{key: config.get(key) for key in ROPE_KEYS if config.get(key) is not None},
    }


def new_student(
    config: dict[str, Any],
    build: Callable[[Parts], Drafter],
    target: Checkpoint,
    seed: int,
    constants: dict[str, np.ndarray],
) -> Student:
    """It is saved in the target's precision."""
    weights = trainable.initial_weights(build, seed)
    dtype = FLOAT_TYPES[stored_tables(target)[1].dtype]
    return Student(config, weights, partial(trainable.assemble, build), constants, dtype)
