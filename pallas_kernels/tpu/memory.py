"""Counts the vector memory (VMEM) that a kernel needs, and sets its limit.

Without a limit the compiler allows a kernel 16 or 32 MiB, whatever the chip has.
"""

import math
from typing import Any

import jax.numpy as jnp
from jax.experimental.pallas import tpu as pltpu

from pallas_kernels.sizes import round_up

LANES = 128
PACKED_ROWS = 16  # of a tile of bfloat16, whose 8 sublanes hold two rows each
_TILE_BYTES_PER_LANE = 32
_HEADROOM = 8 << 20  # for the registers that the compiler spills, which cannot be counted


def size_of(shape: tuple[int, ...], dtype: Any) -> int:
    """The bytes of a buffer, whose last two axes are padded to whole tiles."""
    *leading, rows, columns = shape
    lane_bytes = round_up(rows * jnp.dtype(dtype).itemsize, _TILE_BYTES_PER_LANE)
    return math.prod(leading) * lane_bytes * round_up(columns, LANES)


def _capacity() -> float:
    """That of one core of the chip that is traced for. The interpreter has no bound."""
    return pltpu.get_tpu_info().vmem_capacity_bytes if pltpu.is_tpu_device() else math.inf


def objection(needed: int) -> str | None:
    if needed <= _capacity():
        return None
    return f"it needs {needed / 2**20:.0f} MiB of VMEM, and this TPU has {_capacity() / 2**20:.0f}"


def compiler_params(needed: int, *dimension_semantics: Any) -> Any:
    limit = int(min(needed + _HEADROOM, _capacity()))
    return pltpu.CompilerParams(dimension_semantics=dimension_semantics, vmem_limit_bytes=limit)
