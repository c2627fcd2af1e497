"""Layers that the families share. Every reduction goes through the platform's kernels."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Int

from specjax.core.arrays import rounded
from specjax.core.parallel.tensor_parallel import TensorParallel
from specjax.core.weights import Axes, Weights
from specjax.models.config import DecoderConfig
from specjax.models.target import States
from specjax.ops.api import Kernels, Live, Logits, Rows


@dataclass(frozen=True)
class BuildContext:
    """What layers are built from: weights, the kernels that run them, and the cache's type."""

    weights: Weights
    kernels: Kernels
    cache_dtype: Any
    split: TensorParallel = field(default_factory=TensorParallel)
    shard: Any = None  # each device's number in the split, as data: not every platform can ask


def scaled(x: Array, factor: float) -> Array:
    """A branch is scaled before its last product. After it, XLA might fuse the multiplication
    with the residual's addition for some rows only, which would round them differently.
    """
    return x if factor == 1 else x * factor


def capped(logits: Logits, cap: float | None) -> Logits:
    return logits if cap is None else cap * jnp.tanh(logits * (1 / cap))


class Linear(nnx.Module):
    """One product for all of `outputs`, a map from the checkpoint's modules to their widths.

    If its inputs are cut among devices, their shares of the product are added up.
    """

    def __init__(
        self,
        parts: BuildContext,
        outputs: Mapping[str, int],
        inputs: int,
        axes: Axes,
        bias: bool = False,
    ) -> None:
        def named(suffix: str) -> dict[str, int]:
            return {f"{name}.{suffix}": size for name, size in outputs.items()}

        self.kernels, self.split, self.sums = parts.kernels, parts.split, parts.split.cuts(axes[1])
        self.weight = nnx.data(parts.weights.matrix(named("weight"), inputs, axes))
        self.bias = nnx.data(parts.weights.vector(named("bias"), axes[0]) if bias else None)

    def __call__(self, x: Rows, live: Live, residual: Rows | None = None) -> Rows:
        if not self.sums:
            return self.kernels.linear(x, self.weight, live, self.bias, residual)
        product = self.split.sum(self.kernels.linear(x, self.weight, live, None, None))
        return sum((term for term in (self.bias, residual) if term is not None), product)


class RMSNorm(nnx.Module):
    def __init__(
        self, parts: BuildContext, name: str, size: int, epsilon: float, offset: float = 0
    ) -> None:
        self.kernels, self.epsilon, self.offset = parts.kernels, epsilon, offset
        self.weight = nnx.data(parts.weights.vector({f"{name}.weight": size}))

    @classmethod
    def of(cls, parts: BuildContext, name: str, config: DecoderConfig, size: int = 0) -> "RMSNorm":
        """As wide as the model, unless a `size` is given."""
        return cls(parts, name, size or config.hidden_size, config.norm_epsilon, config.norm_offset)

    def __call__(self, x: Array, live: Live) -> Array:
        weight = self.weight + self.offset if self.offset else self.weight
        return self.kernels.rms_norm(x, weight, self.epsilon, live)


class LayerNorm(nnx.Module):
    def __init__(self, parts: BuildContext, name: str, size: int, epsilon: float) -> None:
        self.kernels, self.epsilon = parts.kernels, epsilon
        self.weight = nnx.data(parts.weights.vector({f"{name}.weight": size}))
        self.bias = nnx.data(parts.weights.vector({f"{name}.bias": size}))

    def __call__(self, x: Rows, live: Live) -> Rows:
        return self.kernels.layer_norm(x, self.weight, self.bias, self.epsilon, live)


class Embedding(nnx.Module):
    """A row for each token: an embedding, a head, or both."""

    def __init__(self, parts: BuildContext, name: str, tokens: int, width: int) -> None:
        self.kernels, self.split = parts.kernels, parts.split
        self.tokens, self.held = tokens, parts.split.share(tokens, "vocab")
        rows = {f"{name}.weight": tokens}
        self.weight = nnx.data(parts.weights.matrix(rows, width, ("vocab", "embed")))
        self.shard = nnx.data(parts.shard)

    def embed(self, tokens: Int[Array, "batch rows"]) -> States:
        if self.split.degree == 1:
            return self.kernels.embed(self.weight, tokens)
        own = jnp.clip(tokens, 0, self.tokens - 1) - self.shard * self.held
        is_here = ((own >= 0) & (own < self.held))[..., None]
        return self.split.sum(jnp.where(is_here, self.kernels.embed(self.weight, own), 0))

    def __call__(self, final: States, live: Live) -> Logits:
        logits = self.kernels.linear(final, self.weight, live, None, None)
        return logits if self.split.degree == 1 else self.split.join(logits)[..., : self.tokens]


class Gate(nnx.Module):
    """The activation of a row's first half, times its second."""

    def __init__(self, parts: BuildContext, config: DecoderConfig) -> None:
        self.kernels, self.threshold, self.gelu = parts.kernels, config.gate_threshold, config.gelu

    def __call__(self, both: Rows, live: Live) -> Rows:
        gate, values = jnp.split(both, 2, axis=-1)
        if self.gelu:
            return rounded(jax.nn.gelu(gate) * values)
        if self.threshold is not None:
            return jnp.where(gate > self.threshold, gate, 0) * values
        return self.kernels.swiglu(both, live)


class GatedMLP(nnx.Module):
    def __init__(self, parts: BuildContext, name: str, config: DecoderConfig) -> None:
        embed, inner, bias = config.hidden_size, config.intermediate_size, config.mlp_bias
        self.gate, self.scale = Gate(parts, config), config.residual_scale
        gate_up = {f"{name}.gate_proj": inner, f"{name}.up_proj": inner}
        self.gate_up_proj = Linear(parts, gate_up, embed, ("mlp", "embed"), bias)
        self.down_proj = Linear(parts, {f"{name}.down_proj": embed}, inner, ("embed", "mlp"), bias)

    def __call__(self, x: States, live: Live, residual: States | None = None) -> States:
        gated = self.gate(self.gate_up_proj(x, live), live)
        return self.down_proj(scaled(gated, self.scale), live, residual)


class PlainMLP(nnx.Module):
    """Two biased products around an exact GELU."""

    def __init__(self, parts: BuildContext, name: str, width: int, inner: int) -> None:
        self.fc1 = Linear(parts, {f"{name}.fc1": inner}, width, ("mlp", "embed"), bias=True)
        self.fc2 = Linear(parts, {f"{name}.fc2": width}, inner, ("embed", "mlp"), bias=True)

    def __call__(self, x: States, live: Live, residual: States) -> States:
        x = self.fc1(x, live)
        return self.fc2(x * (0.5 + rounded(0.5 * jax.lax.erf(x * 0.5**0.5))), live, residual)
