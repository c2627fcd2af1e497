"""The shapes that weights would have on devices that are only compiled for."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from jax import ShapeDtypeStruct

from specjax.checkpoints.tensors import StoredTensor
from specjax.core.parallel.tensor_parallel import Axis
from specjax.core.quantized import QuantSpec
from specjax.core.weights import Axes, Matrix
from specjax.models.loading.matrix_formats import shard_format
from specjax.ops.api import Platform
from specjax.ops.reference.matrices import abstract_matrix


@dataclass(frozen=True)
class AbstractWeights:
    """`Weights` that are sharded and quantised as real ones would be, but hold no values."""

    tensors: Mapping[str, StoredTensor]
    platform: Platform
    dtype: np.dtype
    quant: QuantSpec | None

    def matrix(self, parts: Mapping[str, int], inputs: int, axes: Axes, experts: int = 0) -> Matrix:
        tp = self.platform.tp
        quant = shard_format((self.tensors[name] for name in parts), axes, self.quant, tp)
        outputs = self._share(parts, axes[0])
        inputs = tp.share(inputs, axes[1])
        padding = 0 if experts else self.platform.kernels.output_padding(outputs, quant)
        shape = (experts, outputs // experts, inputs) if experts else (outputs, inputs)
        if tp.spreads_experts(axes):
            own_experts = tp.experts_by_shard(experts).shape[1]
            stack = abstract_matrix((own_experts, *shape[1:]), self.dtype, quant, padding)
            return self.platform.devices.place(lambda _: stack, tp.degree)
        return self._place(abstract_matrix(shape, self.dtype, quant, padding), *axes)

    def vector(self, parts: Mapping[str, int], axis: Axis = "embed") -> Any:
        return self._place(ShapeDtypeStruct((self._share(parts, axis),), np.float32), axis)

    def array(self, name: str, shape: tuple[int, ...]) -> Any:
        return self._place(ShapeDtypeStruct(shape, self.dtype))

    def _share(self, parts: Mapping[str, int], axis: Axis) -> int:
        """How many of the outputs one device holds."""
        counts = Counter(parts.values())  # since a stack of experts has many parts of one size
        return sum(count * self.platform.tp.share(size, axis) for size, count in counts.items())

    def _place(self, shard: Any, *axes: Axis) -> Any:
        tp = self.platform.tp
        degree = tp.degree if any(map(tp.cuts, axes)) else 1
        return self.platform.devices.place(lambda _: shard, degree)
