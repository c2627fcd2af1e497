"""Builds a model twice: from its config alone, to learn what it needs, and then from its files."""

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from specjax.checkpoints.checkpoint import Checkpoint
from specjax.checkpoints.settings import Settings
from specjax.checkpoints.tensors import FLOAT_TYPES, StoredTensor
from specjax.core.errors import CheckpointError, OptionError, check_choice, show, show_some
from specjax.core.platform import Kernels, Platform
from specjax.core.weights import Axes, Matrix
from specjax.models.families import family_of
from specjax.models.layers import Parts
from specjax.models.target import Target
from specjax.ops import reference
from specjax.ops.host import free_memory
from specjax.ops.reference.dense import DenseMatrix

logger = logging.getLogger("specjax")

_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
_DTYPE_ALIASES = {"auto": None, "f32": "float32", "bf16": "bfloat16", "f16": "float16"}


@dataclass(frozen=True)
class Precision:
    dtype: str | None = None  # None is the checkpoint's own
    quantize: bool = False

    @classmethod
    def from_options(cls, dtype: Any, quantize: Any) -> "Precision":
        if isinstance(dtype, np.dtype | type):
            dtype = dtype.name if isinstance(dtype, np.dtype) else dtype.__name__
        if isinstance(dtype, str):
            dtype = _DTYPE_ALIASES.get(dtype, dtype)
        if dtype is not None:
            check_choice("dtype", dtype, tuple(FLOAT_TYPES.values()))
        if quantize is not None:
            check_choice("quantize", quantize, ("int8",))
        return cls(dtype, quantize is not None)


class Blueprint:
    """`Weights` without values. It records the shape and axes of each tensor it is asked for."""

    def __init__(self, dtype: Any) -> None:
        self.dtype = jnp.dtype(dtype)
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.axes: dict[str, Axes] = {}

    def matrix(self, parts: Mapping[str, int], inputs: int, axes: Axes) -> Matrix:
        self.shapes |= {name: (outputs, inputs) for name, outputs in parts.items()}
        self.axes |= dict.fromkeys(parts, axes)
        values: Any = jax.ShapeDtypeStruct((sum(parts.values()), inputs), self.dtype)
        return DenseMatrix(values, None, self.dtype)

    def vector(self, parts: Mapping[str, int]) -> Any:
        self.shapes |= {name: (size,) for name, size in parts.items()}
        return jax.ShapeDtypeStruct((sum(parts.values()),), jnp.float32)


@dataclass(frozen=True)
class _StoredWeights:
    tensors: Mapping[str, StoredTensor]
    kernels: Kernels
    dtype: np.dtype
    quantize: bool

    def _joined(self, parts: Mapping[str, int]) -> np.ndarray:
        with np.errstate(over="ignore"):  # a weight too large for float16 fails its requests
            arrays = [self.tensors[name].read().astype(self.dtype, copy=False) for name in parts]
        return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)

    def matrix(self, parts: Mapping[str, int], inputs: int, axes: Axes) -> Matrix:
        return self.kernels.pack(self._joined(parts), self.quantize)

    def vector(self, parts: Mapping[str, int]) -> jax.Array:
        return jax.device_put(self._joined(parts).astype(np.float32))


def outline_model(config: Settings, dtype: Any = jnp.float32) -> tuple[Target, Blueprint]:
    """A model of shapes alone, which can be traced and compiled but not run."""
    blueprint = Blueprint(dtype)
    return family_of(config).build(config, Parts(blueprint, reference, blueprint.dtype)), blueprint


def load_model(checkpoint: Checkpoint, platform: Platform, precision: Precision) -> Target:
    """Those who share a `Checkpoint` share its weights."""
    key = platform.description, precision
    if key not in checkpoint.models:
        checkpoint.models[key] = _load(checkpoint, platform, precision)
    return checkpoint.models[key]


def _load(checkpoint: Checkpoint, platform: Platform, precision: Precision) -> Target:
    outline_model(checkpoint.config)  # refuses a bad config before the download
    config, tensors = _settle_tied_head(checkpoint)
    _, blueprint = outline_model(config)
    _check_tensors(checkpoint, tensors, blueprint)

    dtype = jnp.dtype(precision.dtype or FLOAT_TYPES[tensors[next(iter(blueprint.axes))].dtype])
    needed = sum(map(math.prod, blueprint.shapes.values())) * (precision.quantize or dtype.itemsize)
    if needed > (free := free_memory(platform.device)):
        raise OptionError(
            f"The weights of {show(checkpoint.name)} need {needed / 1e9:.1f} GB, but only "
            f"{free / 1e9:.1f} GB is free. Use quantize='int8' or a smaller model."
        )
    logger.info("Loading %s (%s)", checkpoint.name, "int8" if precision.quantize else dtype.name)
    weights = _StoredWeights(tensors, platform.kernels, dtype, precision.quantize)
    with jax.default_device(platform.device):
        return family_of(config).build(config, Parts(weights, platform.kernels, dtype))


def _settle_tied_head(checkpoint: Checkpoint) -> tuple[Settings, dict[str, StoredTensor]]:
    """A tied matrix may be stored under either name or both. If the two differ, both are used."""
    config = checkpoint.config
    tensors = {n: t for n, t in checkpoint.tensors.items() if not n.endswith("rotary_emb.inv_freq")}
    if not config.flag("tie_word_embeddings") or _HEAD not in tensors:
        return config, tensors
    head = tensors[_HEAD]
    embedding = tensors.setdefault(_EMBEDDING, head)
    if embedding is not head and not embedding.same_values(head):
        return config.with_values(tie_word_embeddings=False), tensors
    del tensors[_HEAD]
    return config, tensors


def _check_tensors(
    checkpoint: Checkpoint, tensors: Mapping[str, StoredTensor], blueprint: Blueprint
) -> None:
    name, wanted = show(checkpoint.name), blueprint.shapes
    for key, tensor in tensors.items():
        if tensor.dtype == "F64":
            raise CheckpointError(f"{name} holds float64 tensors. Save it as float32.")
        if tensor.dtype not in FLOAT_TYPES:
            raise checkpoint.already_quantised(f"{show(key)} has type {tensor.dtype}")
    advice = "Check that config.json and the weights belong to the same model."
    if unknown := tensors.keys() - wanted.keys():
        raise CheckpointError(f"{name} has unknown tensors: {show_some(unknown)}. {advice}")
    if missing := wanted.keys() - tensors.keys():
        raise CheckpointError(f"{name} lacks the tensors {show_some(missing)}. {advice}")
    for key, shape in wanted.items():
        if tensors[key].shape != shape:
            raise CheckpointError(
                f"In {name}, {show(key)} has shape {tensors[key].shape}, but the config implies "
                f"{shape}. {advice}"
            )
