"""The back end for NVIDIA GPUs other than Hopper."""

from collections.abc import Collection
from dataclasses import dataclass
from types import ModuleType
from typing import Any, ClassVar

import jax

from pallas_kernels.triton import attention, experts
from pallas_kernels.triton.limits import indexable_pages
from specjax.ops.pallas.unfused import UnfusedKernels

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
class TritonKernels(UnfusedKernels):
    attention_kernel: ClassVar[ModuleType] = attention
    experts_kernel: ClassVar[ModuleType] = experts
    compiler_options: ClassVar[tuple[tuple[str, Any], ...]] = known_options(WHOLE_SUMS)

    def usable_pages(self, pages: int, int8_page_sizes: Collection[int]) -> int:
        return indexable_pages(pages, int8_page_sizes)
