"""RMSNorm and LayerNorm. A thread block takes one row, so its sums have a fixed order."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from pallas_kernels.hopper import layouts


@partial(jax.jit, static_argnames=("epsilon", "dtype", "interpret"))
def normalize(
    x: Float[Array, "rows width"],
    weight: Float[Array, "width"],
    bias: Float[Array, "width"] | None,
    epsilon: float,
    dtype: Any,
    interpret: Any = None,
) -> Float[Array, "rows width"]:
    """LayerNorm if there is a bias. The width must be a multiple of the block's threads."""
    rows, width = x.shape
    layout = plgpu.Layout.WG_STRIDED((width,), vec_size=math.gcd(width // layouts.THREADS, 4))
    load = partial(layouts.load, layout=layout)

    def normalize_row(x: Any, weight: Any, bias: Any, result: Any) -> None:
        row = jax.lax.axis_index("row")
        values = load(x.at[row]).astype(jnp.float32)
        if bias is not None:
            values -= values.sum() * (1 / width)
        values *= jax.lax.rsqrt((values * values).sum() * (1 / width) + epsilon) * load(weight)
        if bias is not None:
            values += load(bias)
        result[row] = values.astype(dtype)

    result = jax.ShapeDtypeStruct(x.shape, dtype)
    kernel = layouts.kernel(
        normalize_row, "normalize", {"row": rows}, out_type=result, interpret=interpret
    )
    return kernel(x, weight, bias)
