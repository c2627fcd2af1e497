"""Weights as models see them, wherever they come from."""

from collections.abc import Mapping
from typing import Any, Protocol

from jaxtyping import Array, Float

from specjax.core.parallel.tensor_parallel import Axis

# A matrix's output and input axes, by which it is cut among devices.
Axes = tuple[Axis, Axis]
# Raw streams side by side, whose scales differ too widely for int8. Their matrix is never rounded.
STREAMS = "streams"


class Matrix(Protocol):
    """A pytree that holds a weight matrix in whatever layout and precision its kernels want."""

    def unpack(self) -> Float[Array, "outputs inputs"]:
        """The values in float32."""
        ...


class Weights(Protocol):
    """Hands out a checkpoint's tensors by name.

    `parts` maps names to their number of outputs; several parts are joined along that axis.
    With `experts`, the joined matrix is cut into a stack of that many. Sizes are those of the
    whole model, of which a device is given its shard.
    """

    @property
    def dtype(self) -> Any: ...

    def matrix(
        self, parts: Mapping[str, int], inputs: int, axes: Axes, experts: int = 0
    ) -> Matrix: ...

    def vector(self, parts: Mapping[str, int], axis: Axis = "embed") -> Float[Array, "size"]: ...

    def array(self, name: str, shape: tuple[int, ...]) -> Array:
        """Whole on every device, and never packed or quantised."""
