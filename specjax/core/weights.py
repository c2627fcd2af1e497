"""Weights as models see them, wherever they come from."""

from collections.abc import Mapping
from typing import Any, Protocol

from jaxtyping import Array, Float

from specjax.core.parallel.tensor_parallel import Axis

# The names of a matrix's output and input axes, which tell tensor parallelism how to shard it.
Axes = tuple[Axis, Axis]
# An input axis of several layers' residual streams, concatenated without a norm. Their magnitudes
# differ too widely for int8, so a matrix with this axis is never quantised.
STREAMS = "streams"
# The input axis of latent attention's products by head. They are small, and stay in floats too.
LATENT = "latent"


# A pytree that holds a weight matrix in whatever layout and precision its kernels want.
Matrix = Any


class Weights(Protocol):
    """Hands out a checkpoint's tensors by name.

    `parts` maps tensors' names to their numbers of outputs, and several are concatenated along that
    axis, as for a fused QKV projection. With `experts`, the result is reshaped to a stack of that
    many matrices. Sizes are those of the whole model; each device receives its own shard.
    """

    @property
    def dtype(self) -> Any: ...

    def matrix(
        self, parts: Mapping[str, int], inputs: int, axes: Axes, experts: int = 0
    ) -> Matrix: ...

    def vector(self, parts: Mapping[str, int], axis: Axis = "embed") -> Float[Array, "size"]: ...

    def array(self, name: str, shape: tuple[int, ...]) -> Array:
        """A tensor that is replicated on every device, and never packed or quantised."""
