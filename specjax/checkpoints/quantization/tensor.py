"""A quantised module's weights, as one tensor."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from specjax.checkpoints.tensors import StoredTensor, keeps_origin
from specjax.core.quantized import QuantizedMatrix, QuantSpec


@dataclass(frozen=True, kw_only=True)
class QuantizedTensor(StoredTensor):
    """`read` gives the weights in float32, and `dtype` is that of the model's other tensors.

    A choice of rows stays quantised. Any other change gives a tensor of floats.
    """

    spec: QuantSpec
    read_quantized: Callable[[], QuantizedMatrix]
    transpose: Callable[[], StoredTensor] | None = None  # for formats that are alike both ways

    @classmethod
    def of(
        cls,
        shape: tuple[int, ...],
        dtype: str,
        spec: QuantSpec,
        read_quantized: Callable[[], QuantizedMatrix],
    ) -> "QuantizedTensor":
        def read() -> np.ndarray:
            return read_quantized().dequantize()

        return cls(shape, dtype, read, spec=spec, read_quantized=read_quantized)

    @keeps_origin
    def __getitem__(self, index: Any) -> StoredTensor:
        return self.rows(index) if isinstance(index, slice) else super().__getitem__(index)

    @keeps_origin
    def rows(self, order: Any) -> StoredTensor:
        shape = (len(np.arange(self.shape[0])[order]), self.shape[1])
        return self.of(shape, self.dtype, self.spec, lambda: self.read_quantized()[order])

    @keeps_origin
    def transposed(self) -> StoredTensor:
        return self.transpose() if self.transpose else super().transposed()


def spec_of(tensor: StoredTensor) -> QuantSpec | None:
    return tensor.spec if isinstance(tensor, QuantizedTensor) else None
