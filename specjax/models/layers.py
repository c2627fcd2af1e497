"""Layers that the families share. Every reduction goes through the platform's kernels."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array

from specjax.core.platform import Kernels, Live, Rows
from specjax.core.span import Span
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


def scaled(x: Array, factor: float) -> Array:
    """A branch is scaled before its last product. After it, XLA might fuse the multiplication
    with the residual's addition for some rows only, which would round them differently.
    """
    return x if factor == 1 else x * factor


class Linear(nnx.Module):
    """One product for all of `outputs`, a map from the checkpoint's modules to their widths."""

    def __init__(
        self, parts: Parts, outputs: Mapping[str, int], inputs: int, axes: Axes, bias: bool = False
    ) -> None:
        def named(suffix: str) -> dict[str, int]:
            return {f"{name}.{suffix}": size for name, size in outputs.items()}

        self.kernels = parts.kernels
        self.weight = nnx.data(parts.weights.matrix(named("weight"), inputs, axes))
        self.bias = nnx.data(parts.weights.vector(named("bias")) if bias else None)

    def __call__(self, x: Rows, live: Live, residual: Rows | None = None) -> Rows:
        return self.kernels.linear(x, self.weight, live, self.bias, residual)


class RMSNorm(nnx.Module):
    def __init__(self, parts: Parts, name: str, size: int, epsilon: float) -> None:
        self.kernels, self.epsilon = parts.kernels, epsilon
        self.weight = nnx.data(parts.weights.vector({f"{name}.weight": size}))

    def __call__(self, x: Array, live: Live) -> Array:
        return self.kernels.rms_norm(x, self.weight, self.epsilon, live)


def vocabulary_table(parts: Parts, name: str, tokens: int, width: int) -> Linear:
    return Linear(parts, {name: tokens}, width, ("vocab", "embed"))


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
        self.heads, self.kv_heads, self.head_dim = config.heads, config.kv_heads, config.head_dim
        embed, wide = config.hidden_size, config.heads * config.head_dim
        narrow = config.kv_heads * config.head_dim
        qkv = {f"{name}.q_proj": wide, f"{name}.k_proj": narrow, f"{name}.v_proj": narrow}
        self.qkv_proj = Linear(parts, qkv, inputs or embed, ("heads", "embed"), config.qkv_bias)
        self.o_proj = Linear(
            parts, {f"{name}.o_proj": embed}, wide, ("embed", "heads"), config.output_bias
        )
        self.q_norm, self.k_norm = (
            nnx.data(
                RMSNorm(parts, f"{name}.{norm}", self.head_dim, config.norm_epsilon)
                if config.qk_norm
                else None
            )
            for norm in ("q_norm", "k_norm")
        )

    def empty_pool(self, capacity: Capacity) -> Array:
        return self.kernels.empty_pool(
            capacity.pages, capacity.page_size, self.kv_heads, self.head_dim, self.cache_dtype
        )

    def __call__(
        self, x: States, span: Span, angles: Angles, pool: Array, residual: States
    ) -> tuple[States, Array]:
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
