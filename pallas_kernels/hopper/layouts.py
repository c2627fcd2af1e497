"""How the Hopper kernels lay out tiles in registers and in shared memory."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

THREADS = 128  # of a warpgroup
ROWS = 64  # of a warpgroup's tile, as in one `wgmma`
STRIP = 64  # 16-bit columns in the widest swizzle
SHARED_BYTES = 227 * 1024  # the most shared memory that a block may have

TILE = plgpu.Layout.WGMMA
BY_ROW = TILE.reduce(1)
BY_COLUMN = TILE.reduce(0)


def operand(shape: tuple[int, ...], dtype: Any) -> Any:
    """Shared memory that `wgmma` can read. Copies to it take rows in multiples of 8."""
    swizzle = 128 if jnp.dtype(dtype).itemsize > 1 else STRIP
    transforms = plgpu.TilingTransform((8, STRIP)), plgpu.SwizzleTransform(swizzle)
    return plgpu.SMEM(shape, dtype, transforms=transforms)


def strips(shape: tuple[int, ...], dtype: Any) -> Any:
    """Shared memory whose rows have at most 128 bytes. Copies take any number of rows."""
    row_bytes = shape[-1] * jnp.dtype(dtype).itemsize
    transforms = (plgpu.SwizzleTransform(row_bytes),) if row_bytes >= 32 else ()
    return plgpu.SMEM(shape, dtype, transforms=transforms)


def load(ref: Any, layout: Any = TILE) -> Array:
    """A load that may have bank conflicts or partial sectors."""
    return plgpu.load(ref, layout=layout, optimized=False)


def store(ref: Any, value: Array) -> None:
    """A store that may have bank conflicts or partial sectors, as all may before JAX 0.12."""
    if hasattr(plgpu, "store"):
        plgpu.store(ref, value, optimized=False)
    else:
        ref[...] = value


def full(shape: tuple[int, ...], value: float, layout: Any = TILE) -> Array:
    return plgpu.layout_cast(jnp.full(shape, value, jnp.float32), layout)


def iota(columns: int, axis: int) -> Array:
    return plgpu.broadcasted_iota(jnp.int32, (ROWS, columns), axis, layout=TILE)


def across(by_row: Array, columns: int) -> Array:
    """A tile that repeats each row's value."""
    return plgpu.layout_cast(jax.lax.broadcast_in_dim(by_row, (ROWS, columns), [0]), TILE)


def down(by_column: Array) -> Array:
    """A tile that repeats each column's value."""
    tile = jax.lax.broadcast_in_dim(by_column, (ROWS, len(by_column)), [1])
    return plgpu.layout_cast(tile, TILE)


def split(index: Array, size: int) -> tuple[Array, Array]:
    """`divmod` of an index that is not negative."""
    return jax.lax.div(index, jnp.int32(size)), jax.lax.rem(index, jnp.int32(size))


def kernel(
    body: Callable[..., None],
    name: str,
    grid: dict[str, int],
    copies_little: bool = False,
    **options: Any,
) -> Any:
    """`plgpu.kernel`. Only warpgroup semantics can fetch other than multiples of 128 bytes.

    Lane semantics is used otherwise, since it keeps the layouts that the body states. Only the
    grid's last axis may exceed 65,535.
    """
    if jax.__version_info__ < (0, 12):
        options.pop("cost_estimate", None)
    semantics = plgpu.LoweringSemantics["Warpgroup" if copies_little else "Lane"]
    return plgpu.kernel(
        body,
        grid=tuple(grid.values()),
        grid_names=tuple(grid),
        kernel_name=name,
        compiler_params=plgpu.CompilerParams(lowering_semantics=semantics),
        **options,
    )
