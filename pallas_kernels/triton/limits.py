"""What Triton requires of a kernel, and the parameters that choose it."""

import math
from collections.abc import Collection
from typing import Any

import jax.numpy as jnp
from jax.experimental.pallas import triton as pltriton

SMALLEST = 16  # side of a product's operands; every side is a power of two


def offset_objection(shape: tuple[int, ...], dtype: Any) -> str | None:
    """Pallas indexes arrays of up to 4 GiB with signed 32-bit offsets, which int8 can overflow."""
    if jnp.dtype(dtype).itemsize == 1 and 2**31 < math.prod(shape) <= 2**32:
        return "it cannot index an int8 array of 2 to 4 GiB"
    return None


def indexable_pages(pages: int, int8_page_sizes: Collection[int]) -> int:
    """The most pages, up to `pages`, with which `offset_objection` refuses no array."""
    for size in sorted(int8_page_sizes, reverse=True):
        if offset_objection((pages, size), jnp.int8):
            return indexable_pages(2**31 // size, int8_page_sizes)
    return pages


def call_options(interpret: Any) -> dict[str, Any]:
    """Arguments of `pallas_call`. An interpreter refuses Triton's parameters."""
    if interpret:
        return {"interpret": interpret}
    return {"compiler_params": pltriton.CompilerParams(num_warps=4, num_stages=3)}
