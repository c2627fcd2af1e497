"""Normalisation layers."""

from flax import nnx
from jaxtyping import Array

from specjax.models.config import DecoderConfig
from specjax.models.layers.build_context import BuildContext
from specjax.ops.api import Live, Rows


class RMSNorm(nnx.Module):
    def __init__(
        self, build: BuildContext, name: str, size: int, epsilon: float, offset: float = 0
    ) -> None:
        self.kernels, self.epsilon, self.offset = build.kernels, epsilon, offset
        self.weight = nnx.data(build.weights.vector({f"{name}.weight": size}))

    @classmethod
    def of(cls, build: BuildContext, name: str, config: DecoderConfig, size: int = 0) -> "RMSNorm":
        """As wide as the model, unless a `size` is given."""
        return cls(build, name, size or config.hidden_size, config.norm_epsilon, config.norm_offset)

    def __call__(self, x: Array, live: Live) -> Array:
        weight = self.weight + self.offset if self.offset else self.weight
        return self.kernels.rms_norm(x, weight, self.epsilon, live)


class LayerNorm(nnx.Module):
    def __init__(self, build: BuildContext, name: str, size: int, epsilon: float) -> None:
        self.kernels, self.epsilon = build.kernels, epsilon
        self.weight = nnx.data(build.weights.vector({f"{name}.weight": size}))
        self.bias = nnx.data(build.weights.vector({f"{name}.bias": size}))

    def __call__(self, x: Rows, live: Live) -> Rows:
        return self.kernels.layer_norm(x, self.weight, self.bias, self.epsilon, live)
