"""What models pass to `Kernels`: the types of arrays, and descriptions of layers and weights."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from specjax.core.weights import Matrix

Live = Bool[Array, "batch rows"]  # false for rows that are padding
Rows = Float[Array, "batch rows _"]
Heads = Float[Array, "batch rows _ _"]
Angles = tuple[Float[Array, "batch rows pairs"], Float[Array, "batch rows pairs"]]  # cos, sin
Memories = Float[Array, "seats heads key value"]  # the state of a recurrent layer
Sinks = Float[Array, "heads"] | None
KVCache = Any  # one layer's, as a pytree whose layout only its kernels know

# The projections that an attention layer has. With "qk", its values come from the keys'
# projection. With "q", it writes nothing, and reads keys and values that are already cached.
Projections = Literal["qkv", "qk", "q"]


@dataclass(frozen=True)
class QuantSpec:
    """A format of quantised weights: a weight is its stored value times its output's scale."""

    name: str  # as the option `quantize` spells it
    dtype: np.dtype  # of the stored values
    largest: int  # the stored value to which an output's largest weight is scaled

    def scales_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The shape of the scales of a matrix [..., outputs, inputs]."""
        return shape[:-1]


INT8 = QuantSpec("int8", np.dtype(np.int8), largest=127)


@dataclass(frozen=True)
class KVCacheSpec:
    """What one layer caches for each token, on one device.

    With `value_in_key`, as in multi-head latent attention, only keys are stored. A value is then
    the last `value_dim` numbers of its key, since RoPE rotates the first ones.
    In int8, each key and each value has a scale of its own.
    """

    heads: int
    key_dim: int
    value_dim: int
    dtype: Any
    value_in_key: bool = False

    def __post_init__(self) -> None:
        if self.value_in_key and self.value_dim >= self.key_dim:
            raise ValueError(f"A value that is part of its key must be narrower, but got {self}.")

    @property
    def is_symmetric(self) -> bool:
        """Whether values are stored beside their keys, and are as wide."""
        return self.key_dim == self.value_dim


@dataclass(frozen=True)
class AttentionSpec:
    """The static choices of one attention layer."""

    heads: int  # query heads on this device
    cache: KVCacheSpec
    scale: float  # of the scores
    window: int | None = None  # how many positions a token sees, itself included
    projections: Projections = "qkv"
    # Llama 4's (beta, period): queries are scaled by 1 + beta * log(1 + position // period).
    query_growth: tuple[float, int] | None = None
    output_scale: float = 1.0

    def query_gains(self, positions: Int[Array, "batch rows"]) -> Float[Array, "batch rows"]:
        assert self.query_growth
        beta, period = self.query_growth
        return 1 + beta * jnp.log(1.0 + jax.lax.div(positions, jnp.int32(period)))


@dataclass(frozen=True)
class Activation:
    """The function on a gated MLP's gate. FATReLU zeroes what does not exceed `threshold`."""

    name: Literal["silu", "gelu_tanh", "fatrelu"]
    threshold: float = 0.0


SILU = Activation("silu")
GELU_TANH = Activation("gelu_tanh")


class Norm(NamedTuple):
    """RMSNorm over the last axis or, with a bias, LayerNorm."""

    weight: Array
    epsilon: float
    bias: Array | None = None


class Projection(NamedTuple):
    matrix: Matrix
    bias: Array | None = None


class AttentionWeights(NamedTuple):
    """What an attention layer has besides its projections. The norms apply to each head."""

    q_norm: Norm | None = None
    k_norm: Norm | None = None
    v_norm: Norm | None = None
    sinks: Sinks = None


class Extras(NamedTuple):
    """What an attention layer does besides attending, said without its arrays."""

    pairs: int = 0  # that RoPE rotates in each head
    norms: tuple[bool, bool, bool] = (False, False, False)  # of queries, keys and values
    sinks: bool = False

    @classmethod
    def of(cls, weights: AttentionWeights, angles: Angles | None) -> "Extras":
        norms = (bool(weights.q_norm), bool(weights.k_norm), bool(weights.v_norm))
        return cls(angles[0].shape[-1] if angles else 0, norms, weights.sinks is not None)


class Routes(NamedTuple):
    """The experts that each token runs through, and the weights of their outputs."""

    experts: Int[Array, "batch rows count"]
    weights: Float[Array, "batch rows count"]


class Deltas(NamedTuple):
    """Each row's inputs to the gated delta rule. A query or key head serves several value heads."""

    queries: Heads
    keys: Heads
    values: Heads
    log_decays: Float[Array, "batch rows heads"]
    rates: Float[Array, "batch rows heads"]
