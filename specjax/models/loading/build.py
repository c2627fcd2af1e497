"""Builds a module twice: without values, to learn what it needs, and then from its tensors."""

import logging
import math
import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from specjax.checkpoints.checkpoint import Checkpoint
from specjax.checkpoints.quantization.tensor import spec_of
from specjax.checkpoints.tensors import FLOAT_TYPES, StoredTensor
from specjax.core.parallel.tensor_parallel import EXPERT_MLP, Axis, TensorParallel
from specjax.core.quantized import QuantSpec
from specjax.core.weights import LATENT, STREAMS, Axes, Matrix, Weights
from specjax.models.layers.build_context import BuildContext
from specjax.models.loading.abstract_weights import AbstractWeights
from specjax.models.loading.matrix_formats import shard_format
from specjax.models.loading.placements import RecordedWeights
from specjax.models.loading.precision import Precision
from specjax.models.loading.stored_weights import StoredWeights
from specjax.ops.api import Platform
from specjax.ops.platforms.memory import free_memory
from specjax.ops.reference import ReferenceKernels
from specjax.ops.reference.matrices import abstract_matrix
from specjax.utils.errors import CheckpointError, NoRoomError, show, show_some

logger = logging.getLogger("specjax")

Module = TypeVar("Module")


class WeightSpecs:
    """`Weights` without values. It records the shape and axes of each tensor it is asked for."""

    def __init__(self, dtype: Any) -> None:
        self.dtype = jnp.dtype(dtype)
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.axes: dict[str, Axes] = {}
        self.matrices: list[list[str]] = []  # the tensors that each one joins

    @property
    def has_experts(self) -> bool:
        return any(EXPERT_MLP in axes for axes in self.axes.values())

    def matrix(self, parts: Mapping[str, int], inputs: int, axes: Axes, experts: int = 0) -> Matrix:
        self.shapes |= {name: (outputs, inputs) for name, outputs in parts.items()}
        self.axes |= dict.fromkeys(parts, axes)
        self.matrices.append(list(parts))
        outputs = sum(parts.values())
        shape = (experts, outputs // experts, inputs) if experts else (outputs, inputs)
        return abstract_matrix(shape, self.dtype)

    def vector(self, parts: Mapping[str, int], axis: Axis = "embed") -> Any:
        self.shapes |= {name: (size,) for name, size in parts.items()}
        return jax.ShapeDtypeStruct((sum(parts.values()),), jnp.float32)

    def array(self, name: str, shape: tuple[int, ...]) -> Any:
        self.shapes[name] = shape
        return jax.ShapeDtypeStruct(shape, self.dtype)


@dataclass(frozen=True)
class Renamed:
    """`Weights` of a checkpoint with other names. `spell` maps a module's names to its."""

    weights: Weights
    spell: Callable[[str], str]

    @property
    def dtype(self) -> Any:
        return self.weights.dtype

    def matrix(self, parts: Mapping[str, int], inputs: int, axes: Axes, experts: int = 0) -> Matrix:
        return self.weights.matrix(self._spelled(parts), inputs, axes, experts)

    def vector(self, parts: Mapping[str, int], axis: Axis = "embed") -> jax.Array:
        return self.weights.vector(self._spelled(parts), axis)

    def array(self, name: str, shape: tuple[int, ...]) -> jax.Array:
        return self.weights.array(self.spell(name), shape)

    def _spelled(self, parts: Mapping[str, int]) -> dict[str, int]:
        return {self.spell(name): size for name, size in parts.items()}


def build_abstract(
    build: Callable[[BuildContext], Module], dtype: Any = jnp.float32
) -> tuple[Module, WeightSpecs]:
    """Builds an abstract module, of shapes alone. It can be traced and compiled, but not run."""
    specs = WeightSpecs(dtype)
    return build(BuildContext(specs, ReferenceKernels(), specs.dtype)), specs


def build_from_tensors(
    build: Callable[[BuildContext], Module],
    checkpoint: Checkpoint,
    tensors: Mapping[str, StoredTensor],
    platform: Platform,
    precision: Precision,
    part: str = "",
    specs: WeightSpecs | None = None,
    target: Checkpoint | None = None,
) -> Module:
    """Builds a module on the platform's devices. It must use each of `tensors`, and no other.

    If they are only some of the checkpoint's tensors, `part` names them in the log. `specs` spares
    building the module once more to find them. A drafter that copies some from its `target` names
    it, so that the copies are updated with it.
    """
    specs = specs or build_abstract(build)[1]
    check_tensors(checkpoint, tensors, specs)

    dtype = weights_dtype(tensors, specs, precision)
    quant = precision.quant
    formats = _held_formats(checkpoint, tensors, specs, quant, platform.tp)
    needed = _size_in_bytes(specs, formats, dtype) / platform.tp.degree
    is_remote = platform.devices.is_remote
    if not is_remote and needed > (free := free_memory(platform)):
        raise NoRoomError(
            f"The weights of {show(checkpoint.name)} need {needed / 1e9:.1f} GB on each device, "
            f"but only {free / 1e9:.1f} GB is free. Use quantize='int8' or 'int4', a larger "
            "tensor_parallel or pipeline_parallel, or a smaller model."
        )
    weights: Weights = AbstractWeights(tensors, platform, dtype, quant)
    if platform.devices.present and not is_remote:
        title = f"the {part} of {checkpoint.name}" if part else checkpoint.name
        commonest = statistics.mode(formats.values())
        logger.info("Loading %s (%s)", title, commonest.name if commonest else dtype.name)
        stored = StoredWeights(tensors, platform, dtype, quant)
        weights = RecordedWeights(stored, (target or checkpoint).placements)
    cache_dtype = jnp.dtype(precision.kv_dtype or dtype)
    tp = platform.tp
    shard = None
    if tp.degree > 1:
        shard = platform.devices.place(lambda rank: np.array([rank], np.int32), tp.degree)
    kernels = platform.kernels.for_weights(dtype)
    if is_remote:  # its programs are only traced, which needs no kernel to be tried or tuned
        kernels = ReferenceKernels(activation_dtype=kernels.activation_dtype)
    return build(BuildContext(weights, kernels, cache_dtype, tp, shard))


def weights_dtype(
    tensors: Mapping[str, StoredTensor], specs: WeightSpecs, precision: Precision
) -> np.dtype:
    first_matrix = tensors[next(iter(specs.axes))]
    return jnp.dtype(precision.dtype or FLOAT_TYPES[first_matrix.dtype])


def _held_formats(
    checkpoint: Checkpoint,
    tensors: Mapping[str, StoredTensor],
    specs: WeightSpecs,
    quant: QuantSpec | None,
    tp: TensorParallel,
) -> dict[str, QuantSpec | None]:
    """The format of each matrix's tensors. It warns of those that lose their quantisation."""
    formats: dict[str, QuantSpec | None] = {}
    expanded = []
    for names in specs.matrices:
        axes = specs.axes[names[0]]
        held = shard_format((tensors[name] for name in names), axes, quant, tp)
        formats |= dict.fromkeys(names, held)
        if held is None and axes[1] not in (STREAMS, LATENT):
            expanded += [name for name in names if spec_of(tensors[name])]
    if expanded:
        logger.warning(
            "In %s, %s will be held as floats: they are fused with a matrix of another format, or "
            "tensor_parallel cuts their groups too finely. quantize='int8' makes them smaller.",
            checkpoint.name,
            show_some(expanded),
        )
    return formats


def _size_in_bytes(
    specs: WeightSpecs, formats: Mapping[str, QuantSpec | None], dtype: Any
) -> float:
    def bytes_per_weight(name: str) -> float:
        quant = formats.get(name)
        return quant.bytes_per_weight if quant else dtype.itemsize

    return sum(math.prod(shape) * bytes_per_weight(name) for name, shape in specs.shapes.items())


def check_tensors(
    checkpoint: Checkpoint, tensors: Mapping[str, StoredTensor], specs: WeightSpecs
) -> None:
    for key, tensor in tensors.items():
        if tensor.dtype == "F64":
            raise CheckpointError(
                f"{show(checkpoint.name)} holds float64 tensors. Save it as float32."
            )
        if tensor.dtype not in FLOAT_TYPES:
            raise CheckpointError(
                f"In {show(checkpoint.name)}, {show(key)} has type {tensor.dtype}, but belongs to "
                "no quantised module that config.json's quantization_config describes."
            )
    check_shapes(checkpoint, tensors, specs.shapes)


def check_shapes(
    checkpoint: Checkpoint,
    tensors: Mapping[str, StoredTensor],
    wanted: Mapping[str, tuple[int, ...]],
) -> None:
    name = show(checkpoint.name)
    advice = "Check that config.json and the weights belong to the same model."
    if unknown := {key for key in tensors.keys() - wanted.keys() if not _is_no_bias(key, tensors)}:
        raise CheckpointError(f"{name} has unknown tensors: {show_some(unknown)}. {advice}")
    if missing := wanted.keys() - tensors.keys():
        for key in sorted(missing):
            if shard := checkpoint.indexed_file(key):
                raise CheckpointError(
                    f"{shard} lacks the tensor {show(key)}, which the index says it holds. Copy or "
                    "download that file again."
                )
        raise CheckpointError(f"{name} lacks the tensors {show_some(missing)}. {advice}")
    for key, shape in wanted.items():
        if tensors[key].shape != shape:
            raise CheckpointError(
                f"In {name}, {show(key)} has shape {tensors[key].shape}, but the config implies "
                f"{shape}. {advice}"
            )


def _is_no_bias(name: str, tensors: Mapping[str, StoredTensor]) -> bool:
    """AutoGPTQ gave every module a bias, of zeros if the model has none."""
    return name.endswith(".bias") and not tensors[name].read().any()
