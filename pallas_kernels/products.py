"""What the TPU's and Triton's kernels share about matrix products."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Shaped


def product(left: Array, right: Array, right_axis: int) -> Array:
    """Sums over the columns of `left` and an axis of `right`, in float32."""
    # By default, accelerators round float32 operands to fewer bits.
    precision = "highest" if left.dtype == jnp.float32 else "default"
    axes = ((1,), (right_axis,)), ((), ())
    return jax.lax.dot_general(left, right, axes, precision, preferred_element_type=jnp.float32)


def grouped_bytes(rows: Array, stack: Shaped[Array, "experts outputs inputs"], tiles: int) -> int:
    """The most that a grouped product reads: its rows, and at most one expert for each tile."""
    experts, outputs, inputs = stack.shape
    weights = min(tiles, experts) * outputs * inputs * stack.dtype.itemsize
    return rows.size * rows.dtype.itemsize + weights
