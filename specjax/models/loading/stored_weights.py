"""Reads weights one matrix at a time, and gives each device its shard.

A tensor that is read as a JAX array stays on the devices throughout.
"""

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial

import jax
import numpy as np

from specjax.checkpoints.quantization.tensor import QuantizedTensor
from specjax.checkpoints.tensors import StoredTensor
from specjax.core.arrays import joined_copy, take_columns
from specjax.core.parallel.tensor_parallel import Axis, ShardIndex
from specjax.core.quantized import QuantizedMatrix, QuantSpec
from specjax.core.weights import Axes, Matrix
from specjax.models.loading.matrix_formats import column_format, whole_format
from specjax.ops.api import Platform


@dataclass(frozen=True)
class StoredWeights:
    tensors: Mapping[str, StoredTensor]
    platform: Platform
    dtype: np.dtype
    quant: QuantSpec | None

    def matrix(self, parts: Mapping[str, int], inputs: int, axes: Axes, experts: int = 0) -> Matrix:
        """A matrix is quantised before it is cut, so sharding changes no weight."""
        tp = self.platform.tp
        devices = self.platform.devices
        quant = whole_format((self.tensors[name] for name in parts), axes, self.quant)
        if tp.spreads_experts(axes):
            return self._whole_experts(list(parts), experts, quant)
        if not (quant or experts or tp.cuts(axes[0]) or tp.cuts(axes[1])):
            views = self._views(parts, self.dtype)
            return devices.place(lambda _: self.platform.kernels.pack_parts(views, self.dtype), 1)

        whole = self._read(parts, quant)
        pack = partial(self.platform.kernels.pack, dtype=self.dtype, experts=experts)

        if tp.cuts(axes[0]):
            rows = self._rows(parts, axes[0])
            return devices.place(lambda shard: pack(whole[rows[shard]]), tp.degree)
        if tp.cuts(axes[1]):
            shards = tp.cut(inputs, axes[1])
            return devices.place(lambda shard: pack(self._columns(whole, shards, shard)), tp.degree)
        return devices.place(lambda _: pack(whole), 1)

    def vector(self, parts: Mapping[str, int], axis: Axis = "embed") -> jax.Array:
        whole = self._joined(parts, np.dtype(np.float32))
        shards = whole[self._rows(parts, axis)] if self.platform.tp.cuts(axis) else [whole]
        return self.platform.devices.place(lambda shard: jax.device_put(shards[shard]), len(shards))

    def array(self, name: str, shape: tuple[int, ...]) -> jax.Array:
        whole = self._joined([name], self.dtype)
        return self.platform.devices.place(lambda _: jax.device_put(whole), 1)

    def _whole_experts(self, parts: list[str], experts: int, quant: QuantSpec | None) -> Matrix:
        """A host reads only the experts of its own devices."""
        tp = self.platform.tp
        parts_by_expert = np.array(parts).reshape(experts, -1)

        def make_shard(shard: int) -> Matrix:
            own = tp.experts_by_shard(experts)[shard]
            stack = self._read(parts_by_expert[own].ravel().tolist(), quant)
            return self.platform.kernels.pack(stack, dtype=self.dtype, experts=len(own))

        return self.platform.devices.place(make_shard, tp.degree)

    def _read(self, parts: Iterable[str], quant: QuantSpec | None) -> np.ndarray | QuantizedMatrix:
        return self._quantized(parts, quant) if quant else self._joined(parts, self.dtype)

    def _views(self, parts: Iterable[str], dtype: np.dtype) -> list[np.ndarray]:
        with np.errstate(over="ignore"):  # a weight too large for float16 fails its requests
            return [self.tensors[name].view().astype(dtype, copy=False) for name in parts]

    def _joined(self, parts: Iterable[str], dtype: np.dtype) -> np.ndarray:
        return joined_copy(self._views(parts, dtype))

    def _quantized(self, parts: Iterable[str], quant: QuantSpec) -> QuantizedMatrix:
        def read(name: str) -> QuantizedMatrix:
            tensor = self.tensors[name]
            if isinstance(tensor, QuantizedTensor) and tensor.spec == quant:
                return tensor.read_quantized()
            with jax.default_device(self.platform.devices.local[0]):
                return self.platform.kernels.quantize(self._views([name], self.dtype)[0], quant)

        return QuantizedMatrix.concatenate([read(name) for name in parts])

    def _columns(
        self, whole: np.ndarray | QuantizedMatrix, shards: ShardIndex, shard: int
    ) -> np.ndarray | QuantizedMatrix:
        places = shards.places[shard]
        owned = shards.owned[shard]
        if isinstance(whole, QuantizedMatrix):
            if quant := column_format(whole.spec, shards):
                return whole.columns(places, owned, quant)
            whole = whole.dequantize().astype(self.dtype)
        return take_columns(whole, places, owned)

    def _rows(self, parts: Mapping[str, int], axis: Axis) -> np.ndarray:
        """The indices [shards, rows] of each shard's rows among the concatenated `parts`."""
        starts = itertools.accumulate(parts.values(), initial=0)
        places = (self.platform.tp.cut(size, axis).places for size in parts.values())
        return np.hstack([start + each for start, each in zip(starts, places, strict=False)])
