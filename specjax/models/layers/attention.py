"""Grouped-query attention over the paged cache."""

import itertools
from typing import Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array

from specjax.core.packing import Metadata, groups_of, join_groups, split_by_group
from specjax.core.parallel.tensor_parallel import HeadAxis
from specjax.models.config import DecoderConfig
from specjax.models.layers.build_context import BuildContext
from specjax.models.layers.linear import Linear, scaled
from specjax.models.layers.norms import RMSNorm
from specjax.models.layers.rope import Angles
from specjax.models.target import Capacity, GroupPaths, States
from specjax.ops.api import KVCache

# Without "v", values start from the keys' projection. Without "k", it reads another layer's pool.
Projections = Literal["qkv", "qk", "q"]


class Attention(nnx.Module):
    def __init__(
        self,
        build: BuildContext,
        name: str,
        config: DecoderConfig,
        window: int | None,
        inputs: int = 0,
        projections: Projections = "qkv",
    ) -> None:
        """`inputs` is the width that it reads, if not the model's."""
        self.kernels, self.cache_dtype, self.window = build.kernels, build.cache_dtype, window
        self.config, self.writes = config, "k" in projections
        embed, dim, bias = config.hidden_size, config.head_dim, config.qkv_bias
        wide, narrow, axis = (
            config.heads * dim,
            config.kv_heads * dim,
            HeadAxis(config.kv_heads, dim),
        )
        self.heads, self.kv_heads = (build.tp.share(n, axis) // dim for n in (wide, narrow))

        sizes = {f"{name}.{n}_proj": wide if n == "q" else narrow for n in projections}
        self.gated_q_proj = nnx.data(None)
        if config.gated_attention:  # each head's query lies beside its gate
            paired = {f"{name}.q_proj": 2 * sizes.pop(f"{name}.q_proj")}
            axes = HeadAxis(config.kv_heads, 2 * dim), "embed"
            self.gated_q_proj = Linear(build, paired, embed, axes, bias)
        self.qkv_proj = Linear(build, sizes, inputs or embed, (axis, "embed"), bias)
        self.o_proj = Linear(
            build, {f"{name}.o_proj": embed}, wide, ("embed", axis), config.output_bias
        )
        self.q_norm, self.k_norm = (
            nnx.data(
                RMSNorm.of(build, f"{name}.{n}_norm", config, dim)
                if config.qk_norm and n in projections
                else None
            )
            for n in "qk"
        )

    def init_kv_cache(self, capacity: Capacity) -> KVCache:
        geometry = capacity.pages, capacity.page_size, self.kv_heads, self.config.head_dim
        return self.kernels.init_kv_cache(*geometry, self.cache_dtype) if self.writes else None

    def __call__(
        self,
        x: States,
        metadata: Metadata,
        angles: Angles,
        kv_cache: KVCache,
        residual: States | None = None,
    ) -> tuple[States, KVCache]:
        kernels, config, live, dim = self.kernels, self.config, metadata.live, self.config.head_dim
        heads, gates = self.qkv_proj(x, live).reshape(*live.shape, -1, dim), None
        if self.gated_q_proj:
            paired = self.gated_q_proj(x, live).reshape(*live.shape, -1, 2, dim)
            heads, gates = jnp.concatenate([paired[..., 0, :], heads], axis=2), paired[..., 1, :]
        edges = itertools.accumulate((0, self.heads, self.kv_heads))
        q_heads, k_heads = itertools.starmap(range, itertools.pairwise(edges))
        v_heads = range(heads.shape[2] - self.kv_heads, heads.shape[2])
        # Slicing in the kernel leaves padding rows alone, which XLA would copy.
        unturned = angles[0][..., :0], angles[1][..., :0]

        def turned(which: range, norm: RMSNorm | None) -> Array:
            if norm is None:
                return kernels.apply_rope(heads, *angles, live, which)
            normed = norm(kernels.apply_rope(heads, *unturned, live, which), live)
            return kernels.apply_rope(normed, *angles, live, range(len(which)))

        q = turned(q_heads, self.q_norm)
        if config.query_growth:
            beta, period = config.query_growth
            periods = jax.lax.div(metadata.row_positions, jnp.int32(period))
            q *= 1 + beta * jnp.log(1.0 + periods)[..., None, None]
        if self.writes:
            v = kernels.apply_rope(heads, *unturned, live, v_heads)
            if config.value_norm:
                v = kernels.rms_norm(v, jnp.ones(dim), config.norm_epsilon, live)
            k = turned(k_heads, self.k_norm)
            for group, (keys, values) in split_by_group(metadata, (k, v)):
                kv_cache = kernels.write(kv_cache, keys, values, group)
        scale = config.score_scale or dim**-0.5
        rectangles = [
            kernels.attend(queries, kv_cache, group, scale, self.window)
            for group, queries in split_by_group(metadata, q)
        ]
        mixed = join_groups(metadata, rectangles)
        if gates is not None:
            mixed *= jax.nn.sigmoid(gates)
        mixed = scaled(mixed.reshape(*live.shape, -1), config.residual_scale)
        return self.o_proj(mixed, live, residual), kv_cache

    def commit(self, kv_cache: KVCache, metadata: Metadata, paths: GroupPaths) -> KVCache:
        """Moves the keys and values of each accepted path to the slots after its prefix."""
        if not self.writes:
            return kv_cache
        for group, path in zip(groups_of(metadata), paths, strict=True):
            if path is not None and group.metadata.positions.shape[1] > 1:
                kv_cache = jax.jit(self.kernels.compact_kv)(kv_cache, group.metadata, path)
        return kv_cache
