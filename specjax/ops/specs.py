"""What models pass to `Kernels`: the types of arrays, and descriptions of layers and weights."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from specjax.core.weights import Matrix

Live = Bool[Array, "batch rows"]  # false for rows that are padding
Rows = Float[Array, "batch rows _"]
Heads = Float[Array, "batch rows _ _"]
Angles = tuple[Float[Array, "batch rows pairs"], Float[Array, "batch rows pairs"]]  # cos, sin
Memories = Float[Array, "seats heads key value"]  # the state of a recurrent layer
Sinks = Float[Array, "heads"] | None
ExpertBiases = Float[Array, "experts outputs"] | None
KVCache = Any  # one layer's, as a pytree whose layout only its kernels know

# The projections that an attention layer has. With "qk", its values come from the keys'
# projection. With "q", it writes nothing, and reads keys and values that are already cached.
Projections = Literal["qkv", "qk", "q"]


@dataclass(frozen=True)
class KVCacheSpec:
    """What one layer caches for each token, on one device. In int8, each vector has a scale."""

    heads: int
    key_dim: int
    value_dim: int
    dtype: Any

    def __post_init__(self) -> None:
        if self.value_dim > self.key_dim or (self.is_latent and self.heads != 1):
            raise ValueError(f"Values are as wide as keys, or lie in one head's key. Got {self}.")

    @property
    def is_latent(self) -> bool:
        """Whether only a key is stored, as in multi-head latent attention.

        The value is then the last `value_dim` numbers of the key, since RoPE rotates the first.
        """
        return self.value_dim < self.key_dim

    @property
    def vectors(self) -> int:
        """How many keys and values are stored for each token."""
        return self.heads if self.is_latent else 2 * self.heads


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
    score_cap: float | None = None  # Gemma 2's: a scaled score s becomes cap * tanh(s / cap)

    def query_gains(self, positions: Int[Array, "batch rows"]) -> Float[Array, "batch rows"]:
        assert self.query_growth
        beta, period = self.query_growth
        return 1 + beta * jnp.log(1.0 + jax.lax.div(positions, jnp.int32(period)))


@dataclass(frozen=True)
class Activation:
    """How a gated MLP joins its gate and its other half, `up`.

    FATReLU zeroes a gate that does not exceed `threshold`. gpt-oss's clamped SwiGLU clamps both
    halves at `threshold`, and then gives gate * sigmoid(sharpness * gate) * (up + 1).
    """

    name: Literal["silu", "gelu_tanh", "fatrelu", "clamped_swiglu"]
    threshold: float = 0.0
    sharpness: float = 1.0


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
    # Under expert parallelism, which of them this device holds. The others are skipped.
    held: Bool[Array, "batch rows count"] | None = None

    def zero_skipped(
        self, outputs: Float[Array, "batch rows count embed"]
    ) -> Float[Array, "batch rows count embed"]:
        """A skipped expert's output may be anything, even NaN, so a weight of 0 would not do."""
        return outputs if self.held is None else jnp.where(self.held[..., None], outputs, 0)


class Deltas(NamedTuple):
    """Each row's inputs to the gated delta rule. A query or key head serves several value heads."""

    queries: Heads
    keys: Heads
    values: Heads
    log_decays: Float[Array, "batch rows heads"]
    rates: Float[Array, "batch rows heads"]
