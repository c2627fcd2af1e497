"""A new drafter made of the target's kind of layer."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from types import MappingProxyType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from specjax.checkpoints.checkpoint import Checkpoint
from specjax.checkpoints.tensors import FLOAT_TYPES
from specjax.drafters.lesson import Lesson
from specjax.drafters.protocol import Drafter
from specjax.models.layers.build_context import BuildContext
from specjax.models.layers.rope import borrowed_rope
from specjax.models.loading.load import abstract_model, stored_tables
from specjax.ops.training import unrolled
from specjax.training import trainable
from specjax.utils.errors import OptionError, check_integer, check_names, check_number, show

_MOST = {"intermediate_size": 2**20, "num_key_value_heads": 2**10, "rope_theta": 1e30}


class Student(NamedTuple):
    """A drafter in training: the tensors of its checkpoint, and how they make a drafter."""

    config: dict[str, Any]
    weights: dict[str, Any]  # those that are trained
    assemble: Callable[[Mapping[str, Any], Any], Any]  # from the weights and the products' dtype
    constants: dict[str, np.ndarray]  # saved beside them
    dtype: str = "float32"  # in which the weights are saved
    learning_rate: float = 4e-3  # unless the user gives one
    # From the first lesson, the units in which some weights are trained, as factors.
    calibrate: Callable[[Lesson], dict[str, np.ndarray]] | None = None
    units: Mapping[str, np.ndarray] = MappingProxyType({})

    def calibrated(self, lesson: Lesson) -> "Student":
        return self._replace(units=self.calibrate(lesson)) if self.calibrate else self

    def tensors(self, weights: Mapping[str, Any]) -> dict[str, Any]:
        """The trained weights as the checkpoint holds them."""
        return {n: w * self.units[n] if n in self.units else w for n, w in weights.items()}


def _checked_changes(layer: Any) -> dict[str, Any]:
    if not isinstance(layer, Mapping):
        raise OptionError(f"layer must be a dictionary, but got {show(layer)}.")
    check_names(layer, _MOST, "layer")
    changes = {
        name: (check_number if name == "rope_theta" else check_integer)(name, value, 1, _MOST[name])
        for name, value in layer.items()
    }
    unscaled = {"rope_scaling": None, "rope_parameters": None} if "rope_theta" in layer else {}
    return changes | unscaled


def new_layer_config(target: Checkpoint, layer: Any) -> dict[str, Any]:
    """The config of one Llama layer in the target's image, but for the user's `layer`."""
    config, (target_model, _) = target.config, abstract_model(target.config)
    hidden_size = target_model.hidden_size
    heads = config.integer("num_attention_heads", max(hidden_size // 64, 1))
    settings = {
        "model_type": "llama",
        "vocab_size": target_model.vocab_size,
        "hidden_size": hidden_size,
        "intermediate_size": config.integer("intermediate_size", 3 * hidden_size),
        "num_hidden_layers": 1,
        "num_attention_heads": heads,
        "num_key_value_heads": config.integer("num_key_value_heads", heads),
        "head_dim": config.integer("head_dim", hidden_size // heads),
        "hidden_act": "silu",
        "rms_norm_eps": config.number("rms_norm_eps", 1e-6),
        "tie_word_embeddings": False,
        **borrowed_rope(config),
        **_checked_changes({} if layer is None else layer),
    }
    return {key: value for key, value in settings.items() if value is not None}


def commonest_tokens(counts: np.ndarray, size: Any) -> np.ndarray:
    usual = min(len(counts), 32000 if len(counts) > 2**16 else 8192)
    size = check_integer("draft_vocab_size", usual if size is None else size, 1, len(counts))
    return np.sort(np.argsort(-counts, kind="stable")[:size]).astype(np.int32)


def reduced_head(
    target: Checkpoint, tokens: np.ndarray, store: bool = True
) -> dict[str, np.ndarray]:
    """The tensors by which speculators describes the target's rows for `tokens`."""
    head, tensors = stored_tables(target)[1], {}
    if len(tokens) < (whole := head.shape[0]):
        tensors = {"d2t": tokens - np.arange(len(tokens)), "t2d": np.isin(np.arange(whole), tokens)}
    return tensors | {"lm_head.weight": head.rows(tokens).read()} if store else tensors


def teach_copying(
    weights: Mapping[str, np.ndarray],
    name: str,
    head_dim: int,
    target: Checkpoint,
    tokens: np.ndarray,
) -> None:
    """`name` is that of an attention among the `weights`."""
    if len(tokens):
        attention = {part: weights[f"{name}.{part}.weight"] for part in ("v_proj", "o_proj")}
        start_as_copier(
            attention, head_dim, *(t.rows(tokens).read() for t in stored_tables(target))
        )


def start_as_copier(
    attention: Mapping[str, np.ndarray], head_dim: int, embedding: np.ndarray, head: np.ndarray
) -> None:
    """Makes a third of the heads vote for the tokens that they attend to.

    Many of an answer's rare words are in its context. From random weights, a layer is slow to find
    that it can copy them; from these, it need only learn where to look. `attention` has `o_proj`,
    and `v_proj`, whose first inputs are the normed embedding. Both tables have the same tokens.
    """
    values, output = attention["v_proj"], attention["o_proj"]
    read, written = embedding.astype(np.float32), head.astype(np.float32)
    read /= np.sqrt((read**2).mean(axis=1, keepdims=True) + 1e-12)
    inputs, _, outputs = np.linalg.svd((read - read.mean(axis=0)).T @ written)
    group = output.shape[1] // len(values)
    for number in range(min(math.ceil(len(values) / head_dim / 3), len(inputs) // head_dim)):
        own = slice(number * head_dim, (number + 1) * head_dim)
        values[own] = 0
        values[own, : len(inputs)] = inputs.T[own]
        output[:, own.start * group :][:, :head_dim] = outputs[own].T


def new_student(
    config: dict[str, Any],
    construct: Callable[[BuildContext], Drafter],
    target: Checkpoint,
    seed: int,
    constants: dict[str, np.ndarray],
    kernels: ModuleType = unrolled,
) -> Student:
    """It is saved in the target's precision."""
    weights = trainable.initial_weights(construct, seed)
    dtype = FLOAT_TYPES[stored_tables(target)[1].dtype]
    return Student(
        config, weights, partial(trainable.assemble, construct, kernels=kernels), constants, dtype
    )


def new_config(
    algorithm: str,
    architecture: str,
    layer: Mapping[str, Any],
    target: Checkpoint,
    draft_tokens: int,
) -> dict[str, Any]:
    verifier = {
        "name_or_path": target.address,
        "architectures": target.config.get("architectures", []),
    }
    return {
        "architectures": [architecture],
        "speculators_model_type": algorithm,
        "speculators_config": {
            "algorithm": algorithm,
            "default_proposal_method": "greedy",
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": draft_tokens}],
            "verifier": verifier,
        },
        "transformer_layer_config": dict(layer),
    }
