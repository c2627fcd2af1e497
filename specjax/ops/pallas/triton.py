"""The back end for NVIDIA GPUs other than Hopper."""

from collections.abc import Collection
from dataclasses import dataclass
from types import ModuleType
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from pallas_kernels.triton import attention, experts
from pallas_kernels.triton.limits import SMALLEST, indexable_pages
from specjax.core.quantized import INT8, QuantSpec
from specjax.ops.pallas.cases import check_close, normal, random_matrix
from specjax.ops.pallas.unfused import UnfusedKernels
from specjax.ops.reference.matrices import DenseMatrix
from specjax.ops.specs import Live, Rows

# XLA splits a product's sum into more parts the fewer rows it has, so a token's result depends on
# its batch. These keep each sum whole, and keep products from cuBLAS, which would split them too.
WHOLE_SUMS = (
    ("xla_gpu_experimental_force_split_k", 1),
    ("xla_gpu_triton_gemm_any", True),
    ("xla_gpu_cublas_fallback", False),
)


def known_options(options: tuple[tuple[str, Any], ...]) -> tuple[tuple[str, Any], ...]:
    """Those that this version of XLA has. It refuses to compile with any other."""
    nothing = jax.jit(lambda: None).lower()
    known = []
    for name, value in options:
        try:
            nothing.compile({name: value})
        except jax.errors.JaxRuntimeError:
            continue
        known.append((name, value))
    return tuple(known)


@dataclass(frozen=True)
class CodedProductCase:
    """`Kernels.linear` with quantised weights, tried on a few outputs."""

    inputs: int
    dtype: str
    quant: QuantSpec

    kernel: ClassVar[str] = "quantised products"
    loss: ClassVar[str] = "It may write each matrix out in floats, which is several times slower."

    def try_out(self, kernels: Any) -> None:
        matrix = random_matrix((128, self.inputs), self.dtype, self.quant)
        for rows in (1, 70):
            x = normal(0, 1, rows, self.inputs, dtype=self.dtype)
            found = jax.jit(kernels.linear)(x, matrix, np.ones((1, rows), bool), None, None)
            expected = np.float32(x) @ np.asarray(jax.jit(DenseMatrix.unpack)(matrix)).T
            check_close(found, expected, f"a product of {rows} rows")


@dataclass(frozen=True)
class TritonKernels(UnfusedKernels):
    attention_kernel: ClassVar[ModuleType] = attention
    experts_kernel: ClassVar[ModuleType] = experts
    decodes_weights = True
    compiler_options: ClassVar[tuple[tuple[str, Any], ...]] = known_options(WHOLE_SUMS)

    def usable_pages(self, pages: int, int8_page_sizes: Collection[int]) -> int:
        return indexable_pages(pages, int8_page_sizes)

    def output_padding(self, outputs: int, quant: QuantSpec | None) -> int:
        return 0 if quant in (None, INT8) else -outputs % SMALLEST

    def linear(
        self, x: Rows, matrix: DenseMatrix, live: Live, bias: Array | None, residual: Rows | None
    ) -> Rows:
        """XLA fuses a conversion from int8 into its product, but not the decoding of groups."""
        if matrix.quant is None or not matrix.is_coded:
            return super().linear(x, matrix, live, bias, residual)
        stack = jax.tree.map(lambda array: array[None], matrix)
        case = CodedProductCase(x.shape[-1], jnp.dtype(matrix.dtype).name, matrix.quant)
        if not self.serves(case, self.product_objection(stack)):
            return super().linear(x, matrix, live, bias, residual)
        tile = self.tile_for(live.size)
        rows = jnp.pad(x.reshape(live.size, -1), ((0, -live.size % tile), (0, 0)))
        rows = rows.reshape(-1, tile, x.shape[-1])
        y = self.multiply_tiles(rows, stack, jnp.zeros(len(rows), jnp.int32))
        outputs = y.shape[-1] - matrix.padding
        y = y.reshape(-1, y.shape[-1])[: live.size, :outputs].reshape(*live.shape, outputs)
        if bias is not None:
            y += bias
        return y if residual is None else y + residual
