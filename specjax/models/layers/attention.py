"""Grouped-query attention over the paged KV cache."""

from typing import Any

import jax.numpy as jnp
from flax import nnx

from specjax.core.packing import Metadata
from specjax.core.parallel.tensor_parallel import HeadAxis
from specjax.models.config import DecoderConfig
from specjax.models.layers.build_context import BuildContext
from specjax.models.layers.linear import Linear
from specjax.models.layers.norms import ProjectionNorm, RMSNorm, spec_of
from specjax.models.target import Capacity, States
from specjax.ops.kernels import Kernels
from specjax.ops.specs import (
    Angles,
    AttentionSpec,
    AttentionWeights,
    Extras,
    Heads,
    KVCache,
    KVCacheSpec,
    Live,
    Norm,
    Projections,
    Rows,
)


class PagedAttention(nnx.Module):
    """What all layers with a paged KV cache have in common."""

    kernels: Kernels
    spec: AttentionSpec

    @property
    def owns_cache(self) -> bool:
        """False for a layer that reads the KV cache of another."""
        return self.spec.projections != "q"

    def init_kv_cache(self, capacity: Capacity) -> KVCache:
        if not self.owns_cache:
            return None
        return self.kernels.init_kv_cache(capacity.pages, capacity.page_size, self.spec.cache)


class Attention(PagedAttention):
    def __init__(
        self,
        build: BuildContext,
        name: str,
        config: DecoderConfig,
        window: int | None,
        inputs: int = 0,
        projections: Projections = "qkv",
    ) -> None:
        """`inputs` is the width of the states that it reads, if that is not the model's."""
        embed = config.hidden_size
        dim = config.head_dim
        q_size = config.heads * dim
        kv_size = config.kv_heads * dim
        axis = HeadAxis(config.kv_heads, dim)

        self.kernels = build.kernels
        self.config = config
        kv_heads = build.tp.share(kv_size, axis) // dim
        self.spec = AttentionSpec(
            heads=build.tp.share(q_size, axis) // dim,
            cache=KVCacheSpec(kv_heads, key_dim=dim, value_dim=dim, dtype=build.cache_dtype),
            scale=config.score_scale or dim**-0.5,
            window=window,
            projections=projections,
            query_growth=config.query_growth,
            output_scale=config.residual_scale,
            score_cap=config.score_cap,
        )

        sizes = {f"{name}.{n}_proj": q_size if n == "q" else kv_size for n in projections}
        self.gated_q_proj = nnx.data(None)
        if config.gated_attention:  # q_proj holds each head's query beside its gate
            paired = {f"{name}.q_proj": 2 * sizes.pop(f"{name}.q_proj")}
            axes = (HeadAxis(config.kv_heads, 2 * dim), "embed")
            self.gated_q_proj = Linear(build, paired, embed, axes, config.qkv_bias)
        self.qkv_proj = Linear(build, sizes, inputs or embed, (axis, "embed"), config.qkv_bias)
        outputs = {f"{name}.o_proj": embed}
        self.o_proj = Linear(
            build, outputs, q_size, ("embed", axis), config.output_bias, config.residual_scale
        )

        self.q_norm = nnx.data(None)
        self.k_norm = nnx.data(None)
        if config.qk_norm:
            self.q_norm = RMSNorm.of(build, f"{name}.q_norm", config, dim)
            if self.owns_cache:
                self.k_norm = RMSNorm.of(build, f"{name}.k_norm", config, dim)
        self.whole_norms: nnx.List[ProjectionNorm] = nnx.List()
        if config.whole_qk_norm:
            self.whole_norms.append(ProjectionNorm(build, f"{name}.q_norm", config, q_size, axis))
            self.whole_norms.append(ProjectionNorm(build, f"{name}.k_norm", config, kv_size, axis))
        self.sinks: Any = nnx.data(None)
        if config.sinks:
            self.sinks = build.weights.vector({f"{name}.sinks": config.heads}, axis._replace(dim=1))
        norms = (config.qk_norm, config.qk_norm, config.value_norm)
        extras = Extras(len(config.rope.frequencies), norms, config.sinks)
        self.kernels.fuses_attention(self.spec, extras)

    @property
    def weights(self) -> AttentionWeights:
        v_norm = None
        if self.config.value_norm:
            v_norm = Norm(jnp.ones(self.config.head_dim), self.config.norm_epsilon)
        return AttentionWeights(spec_of(self.q_norm), spec_of(self.k_norm), v_norm, self.sinks)

    def __call__(
        self,
        x: States,
        metadata: Metadata,
        angles: Angles | None,
        kv_cache: KVCache,
        residual: States | None = None,
        norm: Norm | None = None,
    ) -> tuple[States, KVCache]:
        """Returns residual + attention(norm(x)), and the cache with the rows of this pass."""
        projected, gates = self._project(x, norm, metadata.live)
        if self.whole_norms:
            projected = self._normalize_whole(projected, metadata.live)
        output, kv_cache = self.kernels.attention(
            projected, kv_cache, metadata, self.spec, self.weights, angles, gates
        )
        return self.o_proj(output, metadata.live, residual), kv_cache

    def _project(self, x: States, norm: Norm | None, live: Live) -> tuple[Rows, Heads | None]:
        """Queries, keys and values side by side, and any gates."""
        if self.gated_q_proj is None:
            return self.qkv_proj(x, live, norm=norm), None
        x = self.kernels.normalize(x, norm, live)
        paired = self.gated_q_proj(x, live).reshape(*live.shape, -1, 2, self.config.head_dim)
        queries = paired[..., 0, :].reshape(*live.shape, -1)
        return jnp.concatenate([queries, self.qkv_proj(x, live)], axis=-1), paired[..., 1, :]

    def _normalize_whole(self, projected: Rows, live: Live) -> Rows:
        q_size = self.spec.heads * self.config.head_dim
        kv_size = self.spec.cache.heads * self.config.head_dim
        queries, keys, values = jnp.split(projected, [q_size, q_size + kv_size], axis=-1)
        q_norm, k_norm = self.whole_norms
        return jnp.concatenate([q_norm(queries, live), k_norm(keys, live), values], axis=-1)
