"""The shapes that weights would have on devices that are only compiled for."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from jax import ShapeDtypeStruct

from specjax.core.parallel.tensor_parallel import Axis
from specjax.core.weights import STREAMS, Axes, Matrix
from specjax.ops.api import Platform
from specjax.ops.reference.dense import DenseMatrix
from specjax.ops.specs import QuantSpec


@dataclass(frozen=True)
class AbstractWeights:
    """`Weights` that are sharded and quantised as real ones would be, but hold no values."""

    platform: Platform
    dtype: np.dtype
    quant: QuantSpec | None

    def matrix(self, parts: Mapping[str, int], inputs: int, axes: Axes, experts: int = 0) -> Matrix:
        outputs = self._share(parts, axes[0])
        inputs = self.platform.tp.share(inputs, axes[1])
        is_quantized = bool(self.quant) and STREAMS not in axes
        padding = 0 if experts else self.platform.kernels.output_padding(outputs, is_quantized)
        shape = (experts, outputs // experts, inputs) if experts else (outputs + padding, inputs)
        values = ShapeDtypeStruct(shape, self.dtype)
        scales: Any = None
        if self.quant and is_quantized:
            values = ShapeDtypeStruct(shape, self.quant.dtype)
            scales = ShapeDtypeStruct(self.quant.scales_shape(shape), np.float32)
        return self._place(DenseMatrix(values, scales, self.dtype, padding), *axes)

    def vector(self, parts: Mapping[str, int], axis: Axis = "embed") -> Any:
        return self._place(ShapeDtypeStruct((self._share(parts, axis),), np.float32), axis)

    def array(self, name: str, shape: tuple[int, ...]) -> Any:
        return self._place(ShapeDtypeStruct(shape, self.dtype))

    def _share(self, parts: Mapping[str, int], axis: Axis) -> int:
        """How many of the outputs one device holds."""
        return sum(self.platform.tp.share(size, axis) for size in parts.values())

    def _place(self, shard: Any, *axes: Axis) -> Any:
        tp = self.platform.tp
        degree = tp.degree if any(map(tp.cuts, axes)) else 1
        return self.platform.devices.place(lambda _: shard, degree)
