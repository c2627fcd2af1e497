"""What all methods share in initialising a drafter: its layer's config, head and first weights."""

from collections.abc import Callable, Mapping
from functools import partial
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from specjax.checkpoints.checkpoint import Checkpoint
from specjax.checkpoints.tensors import FLOAT_TYPES
from specjax.drafters.lesson import Lesson
from specjax.drafters.protocol import Drafter
from specjax.models.layers.build_context import BuildContext
from specjax.models.layers.rope import borrowed_rope
from specjax.models.loading.load import abstract_model, stored_tables
from specjax.ops.kernels import Kernels
from specjax.ops.training.unrolled import UNROLLED
from specjax.training import trainable
from specjax.utils.errors import OptionError, check_integer, check_names, check_number, show

FINE_TUNING_RATE = 2e-4
# The keys that the `layer` option may change, with their largest values.
_LAYER_LIMITS = {"intermediate_size": 2**20, "num_key_value_heads": 2**10, "rope_theta": 1e30}


class Student(NamedTuple):
    """A drafter in training: the tensors of its checkpoint, and how to build it from them."""

    config: dict[str, Any]
    weights: dict[str, Any]  # the initial values of the trained tensors
    # Builds the drafter from its tensors and the dtype of its matrix products.
    assemble: Callable[[Mapping[str, Any], Any], Drafter]
    constants: dict[str, np.ndarray]  # tensors that are saved, but not trained
    dtype: str = "float32"  # of the saved weights
    learning_rate: float = 4e-3  # unless the user gives one
    # Computes `scales` from the first training batch.
    calibrate: Callable[[Lesson], dict[str, np.ndarray]] | None = None
    # Fixed factors for some weights: the drafter uses and saves the trained value times its factor.
    scales: Mapping[str, np.ndarray] = MappingProxyType({})
    # Arrays that `assemble` reads beside the weights, and that are not trained.
    frozen: Mapping[str, np.ndarray] = MappingProxyType({})
    generation_config: Mapping[str, Any] | None = None  # to save beside the config

    def calibrated(self, lesson: Lesson) -> "Student":
        return self._replace(scales=self.calibrate(lesson)) if self.calibrate else self

    def tensors(self, weights: Mapping[str, Any]) -> dict[str, Any]:
        """Applies `scales` to the trained weights, which gives the checkpoint's tensors."""
        return {
            name: weight * self.scales[name] if name in self.scales else weight
            for name, weight in weights.items()
        }


def _layer_overrides(layer: object) -> dict[str, Any]:
    """Checks the user's `layer` option, and returns the config keys that it sets."""
    if layer is None:
        return {}
    if not isinstance(layer, Mapping):
        raise OptionError(f"layer must be a dictionary, but got {show(layer)}.")
    check_names(layer, _LAYER_LIMITS, "layer")
    overrides: dict[str, Any] = {}
    for name, value in layer.items():
        check = check_number if name == "rope_theta" else check_integer
        overrides[name] = check(name, value, 1, _LAYER_LIMITS[name])
    if "rope_theta" in layer:
        overrides |= {"rope_scaling": None, "rope_parameters": None}
    return overrides


def new_layer_config(target: Checkpoint, layer: Mapping[str, Any] | None) -> dict[str, Any]:
    """Returns the config of one Llama layer with the target's sizes, overridden by `layer`."""
    config = target.config
    target_model, _ = abstract_model(config)
    hidden_size = target_model.hidden_size
    heads = config.integer("num_attention_heads", max(hidden_size // 64, 1))
    values = {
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
        **_layer_overrides(layer),
    }
    return {key: value for key, value in values.items() if value is not None}


def commonest_tokens(counts: np.ndarray, size: int | None) -> np.ndarray:
    """Returns the ids of the `size` most frequent tokens, in ascending order."""
    vocab_size = len(counts)
    if size is None:
        size = min(vocab_size, 32000 if vocab_size > 2**16 else 8192)
    size = check_integer("draft_vocab_size", size, 1, vocab_size)
    return np.sort(np.argsort(-counts, kind="stable")[:size]).astype(np.int32)


def reduced_head(
    target: Checkpoint, tokens: np.ndarray, store: bool = True
) -> dict[str, np.ndarray]:
    """Returns the tensors of a head of the target's rows for `tokens`, in speculators' format.

    Without `store`, only the maps between the two vocabularies are returned.
    """
    _, head = stored_tables(target)
    vocab_size = head.shape[0]
    tensors = {}
    if len(tokens) < vocab_size:
        tensors["d2t"] = tokens - np.arange(len(tokens))
        tensors["t2d"] = np.isin(np.arange(vocab_size), tokens)
    if store:
        tensors["lm_head.weight"] = head.rows(tokens).read()
    return tensors


def new_student(
    config: dict[str, Any],
    construct: Callable[[BuildContext], Drafter],
    target: Checkpoint,
    seed: int,
    constants: dict[str, np.ndarray],
    kernels: Kernels = UNROLLED,
) -> Student:
    """Returns a student with random weights, which will be saved in the target's dtype."""
    _, head = stored_tables(target)
    return Student(
        config=config,
        weights=trainable.initial_weights(construct, seed),
        assemble=partial(trainable.assemble, construct, kernels=kernels),
        constants=constants,
        dtype=FLOAT_TYPES[head.dtype],
    )


def new_config(
    algorithm: str,
    architecture: str,
    layer: Mapping[str, Any],
    target: Checkpoint,
    draft_tokens: int,
) -> dict[str, Any]:
    """Returns the keys that all configs in speculators' format have."""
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
