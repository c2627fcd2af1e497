"""Layers that the families share. Every reduction goes through the platform's kernels."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Int

from specjax.core.platform import Kernels, Live, Logits, Pool, Rows
from specjax.core.span import Span
from specjax.core.split import HeadAxis, Split
from specjax.core.weights import Axes, Weights
from specjax.models.config import DecoderConfig
from specjax.models.rope import Angles
from specjax.models.target import Capacity, States


@dataclass(frozen=True)
class Parts:
    """What layers are built from: weights, the kernels that run them, and the cache's type."""

    weights: Weights
    kernels: Kernels
    cache_dtype: Any
    split: Split = field(default_factory=Split)


def scaled(x: Array, factor: float) -> Array:
    """A branch is scaled before its last product. After it, XLA might fuse the multiplication
    with the residual's addition for some rows only, which would round them differently.
    """
    return x if factor == 1 else x * factor


class Linear(nnx.Module):
    """One product for all of `outputs`, a map from the checkpoint's modules to their widths.

    If its inputs are cut among devices, their shares of the product are added up.
    """

    def __init__(
        self, parts: Parts, outputs: Mapping[str, int], inputs: int, axes: Axes, bias: bool = False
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
    def __init__(self, parts: Parts, name: str, size: int, epsilon: float) -> None:
        self.kernels, self.epsilon = parts.kernels, epsilon
        self.weight = nnx.data(parts.weights.vector({f"{name}.weight": size}))

    def __call__(self, x: Array, live: Live) -> Array:
        return self.kernels.rms_norm(x, self.weight, self.epsilon, live)


class Table(nnx.Module):
    """A row for each token: an embedding, a head, or both."""

    def __init__(self, parts: Parts, name: str, tokens: int, width: int) -> None:
        self.kernels, self.split = parts.kernels, parts.split
        self.tokens, self.held = tokens, parts.split.share(tokens, "vocab")
        rows = {f"{name}.weight": tokens}
        self.weight = nnx.data(parts.weights.matrix(rows, width, ("vocab", "embed")))

    def embed(self, tokens: Int[Array, "batch rows"]) -> States:
        if self.split.degree == 1:
            return self.kernels.embed(self.weight, tokens)
        own = jnp.clip(tokens, 0, self.tokens - 1) - self.split.shard * self.held
        is_here = ((own >= 0) & (own < self.held))[..., None]
        return self.split.sum(jnp.where(is_here, self.kernels.embed(self.weight, own), 0))

    def __call__(self, final: States, live: Live) -> Logits:
        logits = self.kernels.linear(final, self.weight, live, None, None)
        return logits if self.split.degree == 1 else self.split.join(logits)[..., : self.tokens]


class GatedMLP(nnx.Module):
    def __init__(self, parts: Parts, name: str, config: DecoderConfig) -> None:
        embed, inner, bias = config.hidden_size, config.intermediate_size, config.mlp_bias
        self.kernels, self.scale = parts.kernels, config.residual_scale
        self.threshold = config.gate_threshold
        gate_up = {f"{name}.gate_proj": inner, f"{name}.up_proj": inner}
        self.gate_up_proj = Linear(parts, gate_up, embed, ("mlp", "embed"), bias)
        self.down_proj = Linear(parts, {f"{name}.down_proj": embed}, inner, ("embed", "mlp"), bias)

    def __call__(self, x: States, live: Live, residual: States) -> States:
        both = self.gate_up_proj(x, live)
        if self.threshold is None:
            gated = self.kernels.swiglu(both, live)
        else:
            gate, values = jnp.split(both, 2, axis=-1)
            gated = jnp.where(gate > self.threshold, gate, 0) * values
        return self.down_proj(scaled(gated, self.scale), live, residual)


class Attention(nnx.Module):
    def __init__(
        self, parts: Parts, name: str, config: DecoderConfig, window: int | None, inputs: int = 0
    ) -> None:
        """`inputs` is the width that it reads, if not the model's."""
        self.kernels, self.cache_dtype, self.window = parts.kernels, parts.cache_dtype, window
        self.scale, self.query_growth = config.residual_scale, config.query_growth
        embed, self.head_dim = config.hidden_size, config.head_dim
        wide, narrow = config.heads * self.head_dim, config.kv_heads * self.head_dim
        axis = HeadAxis(config.kv_heads, self.head_dim)
        self.heads = parts.split.share(wide, axis) // self.head_dim
        self.kv_heads = parts.split.share(narrow, axis) // self.head_dim
        qkv = {f"{name}.q_proj": wide, f"{name}.k_proj": narrow, f"{name}.v_proj": narrow}
        self.qkv_proj = Linear(parts, qkv, inputs or embed, (axis, "embed"), config.qkv_bias)
        self.o_proj = Linear(
            parts, {f"{name}.o_proj": embed}, wide, ("embed", axis), config.output_bias
        )
        self.q_norm, self.k_norm = (
            nnx.data(
                RMSNorm(parts, f"{name}.{norm}", self.head_dim, config.norm_epsilon)
                if config.qk_norm
                else None
            )
            for norm in ("q_norm", "k_norm")
        )

    def empty_pool(self, capacity: Capacity) -> Pool:
        return self.kernels.empty_pool(
            capacity.pages, capacity.page_size, self.kv_heads, self.head_dim, self.cache_dtype
        )

    def __call__(
        self, x: States, span: Span, angles: Angles, pool: Pool, residual: States
    ) -> tuple[States, Pool]:
        kernels, live = self.kernels, span.live
        heads = self.qkv_proj(x, live).reshape(*live.shape, -1, self.head_dim)
        edges = itertools.accumulate((0, self.heads, self.kv_heads, self.kv_heads))
        q_heads, k_heads, v_heads = itertools.starmap(range, itertools.pairwise(edges))
        # Slicing in the kernel leaves padding rows alone, which XLA would copy.
        unturned = angles[0][..., :0], angles[1][..., :0]

        def turned(which: range, norm: RMSNorm | None) -> Array:
            if norm is None:
                return kernels.rotate(heads, *angles, live, which)
            normed = norm(kernels.rotate(heads, *unturned, live, which), live)
            return kernels.rotate(normed, *angles, live, range(len(which)))

        q, k = turned(q_heads, self.q_norm), turned(k_heads, self.k_norm)
        if self.query_growth:
            beta, period = self.query_growth
            q *= 1 + beta * jnp.log1p(span.row_positions // period)[..., None, None]
        v = kernels.rotate(heads, *unturned, live, v_heads)
        pool = kernels.write(pool, k, v, span)
        mixed = kernels.attend(q, pool, span, self.head_dim**-0.5, self.window)
        return self.o_proj(scaled(mixed.reshape(*live.shape, -1), self.scale), live, residual), pool
