"""Normalisation layers. Each can be called, or hand its `spec` to a step that fuses it."""

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array

from specjax.core.parallel.tensor_parallel import HeadAxis
from specjax.models.config import DecoderConfig
from specjax.models.layers.build_context import BuildContext
from specjax.ops.specs import Live, Norm, Rows


class RMSNorm(nnx.Module):
    def __init__(
        self, build: BuildContext, name: str, size: int, epsilon: float, offset: float = 0
    ) -> None:
        """`offset` is added to the stored weights, for checkpoints that centre them on 0."""
        self.kernels = build.kernels
        self.epsilon = epsilon
        self.offset = offset
        self.weight = nnx.data(build.weights.vector({f"{name}.weight": size}))

    @classmethod
    def of(cls, build: BuildContext, name: str, config: DecoderConfig, size: int = 0) -> "RMSNorm":
        """A norm with the config's constants, as wide as the model unless a `size` is given."""
        return cls(build, name, size or config.hidden_size, config.norm_epsilon, config.norm_offset)

    @property
    def spec(self) -> Norm:
        weight = self.weight + self.offset if self.offset else self.weight
        return Norm(weight, self.epsilon)

    def __call__(self, x: Array, live: Live) -> Array:
        return self.kernels.normalize(x, self.spec, live)


class ProjectionNorm(nnx.Module):
    """An RMSNorm over all heads of a projection, which tensor parallelism has to gather first."""

    def __init__(
        self, build: BuildContext, name: str, config: DecoderConfig, size: int, axis: HeadAxis
    ) -> None:
        self.tp = build.tp
        self.size = size
        self.axis = axis
        self.shard = nnx.data(build.shard)
        self.norm = RMSNorm.of(build, name, config, size)

    def __call__(self, x: Rows, live: Live) -> Rows:
        if self.tp.degree == 1:
            return self.norm(x, live)
        shards = self.tp.cut(self.size, self.axis)
        whole = self.tp.join(x)[..., np.flatnonzero(shards.owned)]
        own_places = jnp.asarray(shards.places, jnp.int32)[self.shard][0]
        return self.norm(whole, live).take(own_places, axis=-1, mode="clip")


class LayerNorm(nnx.Module):
    def __init__(self, build: BuildContext, name: str, size: int, epsilon: float) -> None:
        self.kernels = build.kernels
        self.epsilon = epsilon
        self.weight = nnx.data(build.weights.vector({f"{name}.weight": size}))
        self.bias = nnx.data(build.weights.vector({f"{name}.bias": size}))

    @property
    def spec(self) -> Norm:
        return Norm(self.weight, self.epsilon, self.bias)

    def __call__(self, x: Rows, live: Live) -> Rows:
        return self.kernels.normalize(x, self.spec, live)


def spec_of(norm: RMSNorm | LayerNorm | None) -> Norm | None:
    return None if norm is None else norm.spec
