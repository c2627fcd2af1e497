"""Records which of a module's arrays each tensor went into, so that they can be made anew."""

import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from operator import methodcaller
from typing import Any

import jax
import numpy as np

from specjax.checkpoints.quantization.tensor import QuantizedTensor
from specjax.checkpoints.tensors import StoredTensor, Tensors
from specjax.core.arrays import library_of
from specjax.core.parallel.tensor_parallel import Axis
from specjax.core.quantized import QuantizedMatrix, QuantSpec
from specjax.core.weights import Axes, Matrix
from specjax.models.loading.matrix_formats import whole_format
from specjax.models.loading.stored_weights import StoredWeights
from specjax.utils.errors import CheckpointError, show


@dataclass(frozen=True)
class Placement:
    """One matrix, vector or array of a module, and the `parts` that it joins."""

    weights: StoredWeights
    parts: tuple[str, ...]
    make: Callable[[StoredWeights], Any]
    axes: Axes | None  # of a matrix
    arrays: list["weakref.ref[jax.Array]"]  # the leaves of what `make` gave

    @property
    def tensors(self) -> Tensors:
        return {part: self.weights.tensors[part] for part in self.parts}

    def check(self, new: Tensors) -> None:
        """Raises unless these parts would be held in the format that programs were compiled for."""
        held = self._format(self.tensors)
        given = self._format(self._filled(new))
        if given != held:
            raise CheckpointError(
                f"{show(next(iter(new)))} is held as {held.name if held else 'floats'}, but the "
                "new weights are of another format. Give a folder in the checkpoint's own format, "
                "or start the engine from floats, with quantize= if you need it."
            )

    def remake(self, new: Tensors, read_old: Callable[[], list[jax.Array]]) -> list[jax.Array]:
        """New arrays, in which the parts that `new` lacks keep their rows of the old ones."""
        arrays = self._arrays_of(self._filled(new))
        if len(new) == len(self.parts):
            return arrays
        # Only a back end knows where a row lies in its layout. So it packs a mask too.
        quant = self._format(self.tensors)
        masks = {
            part: _constant(tensor.shape, part not in new, quant)
            for part, tensor in self.tensors.items()
        }
        on_host = self.weights.platform.kernels.packs_on_host
        xp = np if on_host else library_of(*(tensor.view() for tensor in new.values()))
        return list(map(partial(_select, xp), self._arrays_of(masks), read_old(), arrays))

    def _filled(self, new: Tensors) -> Tensors:
        blanks = {part: _constant(each.shape, False, None) for part, each in self.tensors.items()}
        return blanks | new

    def _format(self, tensors: Tensors) -> QuantSpec | None:
        return self.axes and whole_format(tensors.values(), self.axes, self.weights.quant)

    def _arrays_of(self, tensors: Tensors) -> list[jax.Array]:
        return jax.tree.leaves(self.make(replace(self.weights, tensors=tensors)))


@dataclass(frozen=True)
class RecordedWeights:
    """`Weights` that note a placement for each thing that they are asked for."""

    weights: StoredWeights
    placements: list[Placement]

    @property
    def dtype(self) -> Any:
        return self.weights.dtype

    def matrix(self, parts: Mapping[str, int], inputs: int, axes: Axes, experts: int = 0) -> Matrix:
        make = methodcaller("matrix", dict(parts), inputs, axes, experts)
        return self._record(tuple(parts), make, axes)

    def vector(self, parts: Mapping[str, int], axis: Axis = "embed") -> jax.Array:
        return self._record(tuple(parts), methodcaller("vector", dict(parts), axis), None)

    def array(self, name: str, shape: tuple[int, ...]) -> jax.Array:
        return self._record((name,), methodcaller("array", name, shape), None)

    def _record(self, parts: tuple[str, ...], make: methodcaller, axes: Axes | None) -> Any:
        made = make(self.weights)
        arrays = list(map(weakref.ref, jax.tree.leaves(made)))
        self.placements.append(Placement(self.weights, parts, make, axes, arrays))
        return made


def _constant(shape: tuple[int, ...], is_set: bool, quant: QuantSpec | None) -> StoredTensor:
    """A tensor of ones or zeros. If it is quantised, all of its arrays are nonzero, or all zero."""
    value = int(is_set)
    if quant is None:
        return StoredTensor(shape, "F32", partial(np.full, shape, value, np.float32))

    def read() -> QuantizedMatrix:
        rows, inputs = shape
        codes = np.full(shape, 2 * value, np.uint8)  # which differ from their zero points
        row_scales = np.full(rows, value, np.float32)
        if not quant.group_size:
            return QuantizedMatrix(quant, codes, row_scales)
        by_group = np.full((rows, quant.groups(inputs)), value, np.int8)
        zeros = by_group if quant.has_zeros else None
        return QuantizedMatrix(quant, codes, row_scales, by_group.astype(quant.scale_type), zeros)

    return QuantizedTensor.of(shape, "F32", quant, read)


def _select(xp: Any, mask: jax.Array, old: jax.Array, new: jax.Array) -> jax.Array:
    """`old` where the mask is nonzero, and `new` elsewhere. `xp` is NumPy or `jax.numpy`."""
    selected = []
    for shards in zip(*(array.addressable_shards for array in (mask, old, new)), strict=True):
        is_kept, kept, given = (xp.asarray(shard.data) for shard in shards)
        selected.append(jax.device_put(xp.where(is_kept != 0, kept, given), shards[0].device))
    return jax.make_array_from_single_device_arrays(old.shape, old.sharding, selected)
