"""Reads weights from their files one matrix at a time, and gives each device its shard."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass

import jax
import numpy as np

from specjax.checkpoints.tensors import StoredTensor
from specjax.core.parallel.tensor_parallel import Axis
from specjax.core.weights import STREAMS, Axes, Matrix
from specjax.ops.api import Platform
from specjax.ops.reference.dense import quantization_scales
from specjax.ops.specs import QuantSpec


@dataclass(frozen=True)
class StoredWeights:
    tensors: Mapping[str, StoredTensor]
    platform: Platform
    dtype: np.dtype
    quant: QuantSpec | None

    def matrix(self, parts: Mapping[str, int], inputs: int, axes: Axes, experts: int = 0) -> Matrix:
        whole = self._joined(parts, self.dtype)
        tp = self.platform.tp
        devices = self.platform.devices
        quant = None if STREAMS in axes else self.quant

        def pack(values: np.ndarray, scales: np.ndarray | None = None) -> Matrix:
            stacked = values.reshape(experts, -1, values.shape[1]) if experts else values
            return self.platform.kernels.pack(stacked, quant, scales)

        if tp.cuts(axes[0]):
            rows = self._rows(parts, axes[0])
            return devices.place(lambda shard: pack(whole[rows[shard]]), tp.degree)
        if not tp.cuts(axes[1]):
            return devices.place(lambda _: pack(whole), 1)

        # Shards of the inputs share the whole matrix's scales, so sharding changes no weight.
        scales = quantization_scales(whole, quant) if quant else None
        shards = tp.cut(inputs, axes[1])

        def pack_columns(shard: int) -> Matrix:
            columns = whole.take(shards.places[shard], axis=1)
            columns[:, ~shards.owned[shard]] = 0
            return pack(columns, scales)

        return devices.place(pack_columns, tp.degree)

    def vector(self, parts: Mapping[str, int], axis: Axis = "embed") -> jax.Array:
        whole = self._joined(parts, np.dtype(np.float32))
        shards = whole[self._rows(parts, axis)] if self.platform.tp.cuts(axis) else [whole]
        return self.platform.devices.place(lambda shard: jax.device_put(shards[shard]), len(shards))

    def array(self, name: str, shape: tuple[int, ...]) -> jax.Array:
        whole = self._joined({name: shape[0]}, self.dtype)
        return self.platform.devices.place(lambda _: jax.device_put(whole), 1)

    def _joined(self, parts: Mapping[str, int], dtype: np.dtype) -> np.ndarray:
        with np.errstate(over="ignore"):  # a weight too large for float16 fails its requests
            arrays = [self.tensors[name].read().astype(dtype, copy=False) for name in parts]
        return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)

    def _rows(self, parts: Mapping[str, int], axis: Axis) -> np.ndarray:
        """The indices [shards, rows] of each shard's rows among the concatenated `parts`."""
        starts = itertools.accumulate(parts.values(), initial=0)
        places = (self.platform.tp.cut(size, axis).places for size in parts.values())
        return np.hstack([start + each for start, each in zip(starts, places, strict=False)])
