"""Attention and its KV cache on Hopper."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from pallas_kernels.hopper import attention, cache, compact
from specjax.core.arrays import rounded
from specjax.core.attention_metadata import AttentionMetadata
from specjax.core.packing import Metadata, groups_of
from specjax.ops.kernels import cast, scaled
from specjax.ops.pallas.base import PallasKernels, latent_dim_of, layer_of
from specjax.ops.pallas.cases import AttentionCase
from specjax.ops.pallas.hopper import metadata as kernel_metadata
from specjax.ops.reference.attention import KVCache
from specjax.ops.specs import (
    Angles,
    AttentionSpec,
    AttentionWeights,
    Extras,
    Heads,
    KVCacheSpec,
    Rows,
)


class AttentionSteps(PallasKernels):
    def cache_objection(self, spec: KVCacheSpec) -> str | None:
        return attention.objection(spec.key_dim, latent_dim_of(spec), jnp.dtype(spec.dtype))

    def attention_objection(self, case: AttentionCase) -> str | None:
        if case.spec.cache.is_latent:
            return None
        group = case.spec.heads // case.spec.cache.heads
        largest = attention.LARGEST_GROUP // (1 if case.spec.cache.key_dim <= 256 else 2)
        if group > largest:
            return f"it takes up to {largest} query heads for a key head, not {group}"
        return cache.objection(case.extras.pairs)

    def attention(
        self,
        projected: Rows,
        kv_cache: KVCache,
        metadata: Metadata,
        spec: AttentionSpec,
        weights: AttentionWeights,
        angles: Angles | None,
        gates: Heads | None = None,
    ) -> tuple[Rows, KVCache]:
        if not self.fuses_attention(spec, Extras.of(weights, angles)):
            return super().attention(projected, kv_cache, metadata, spec, weights, angles, gates)
        if spec.cache.is_latent:
            heads, kv_cache = self._write_latent(projected, kv_cache, metadata, spec, angles)
        else:
            heads, kv_cache = self._write(
                projected, kv_cache, metadata, spec, weights, angles, spec.heads
            )
        live = metadata.live
        layer = layer_of(spec)
        output = jax.lax.empty((live.size, spec.heads, spec.cache.value_dim), self.activation_dtype)
        for group in groups_of(metadata):
            queries = kernel_metadata.queries_of(group)
            output = attention.attend(
                output, heads, *kv_cache, weights.sinks, queries, layer, interpret=self.interpret
            )
        if gates is not None:
            output *= jax.nn.sigmoid(cast(gates, jnp.float32)).reshape(output.shape)
        output = scaled(output.reshape(*live.shape, -1), spec.output_scale)
        return self.as_activation(output), kv_cache

    def cache_projections(
        self,
        projected: Rows,
        kv_cache: KVCache,
        metadata: Metadata,
        spec: AttentionSpec,
        weights: AttentionWeights,
        angles: Angles | None,
    ) -> KVCache:
        if not self.fuses_attention(spec, Extras.of(weights, angles)):
            return super().cache_projections(projected, kv_cache, metadata, spec, weights, angles)
        return self._write(projected, kv_cache, metadata, spec, weights, angles, queries=0)[1]

    def _write_latent(
        self,
        projected: Rows,
        kv_cache: KVCache,
        metadata: Metadata,
        spec: AttentionSpec,
        angles: Angles | None,
    ) -> tuple[Array, KVCache]:
        """As `_write`, but by XLA, since a tile of such wide heads exceeds a block's registers."""
        live = metadata.live
        heads = cast(projected, jnp.float32).reshape(*live.shape, -1, spec.cache.key_dim)
        if angles:
            cos, sin = (each[:, :, None] for each in angles)
            a, b, rest = jnp.split(heads, [cos.shape[-1], 2 * cos.shape[-1]], axis=-1)
            first = rounded(a * cos) - rounded(b * sin)
            second = rounded(b * cos) + rounded(a * sin)
            heads = jnp.concatenate([first, second, rest], axis=-1)
        queries, keys = jnp.split(heads, [spec.heads], axis=2)
        queries = cast(queries, kv_cache.entries.dtype).reshape(live.size, spec.heads, -1)
        return attention.fold_latent(queries), self.write_any(kv_cache, keys, None, metadata)

    def _write(
        self,
        projected: Rows,
        kv_cache: KVCache,
        metadata: Metadata,
        spec: AttentionSpec,
        weights: AttentionWeights,
        angles: Angles | None,
        queries: int,
    ) -> tuple[Array, KVCache]:
        """Caches the keys and values, and returns the first `queries` heads for attention."""
        tokens = metadata.live.size
        dtype = kv_cache.entries.dtype if kv_cache.scales is None else jnp.dtype(jnp.bfloat16)
        half = projected.dtype if projected.dtype.itemsize == 2 else dtype
        norms = (weights.q_norm, weights.k_norm, weights.v_norm)
        gains = spec.query_gains(metadata.row_positions) if spec.query_growth else None
        pairs = Extras.of(weights, angles).pairs
        joined = None
        if angles and pairs:
            joined = cache.join_angles(*(each.reshape(tokens, pairs) for each in angles))
        inputs = cache.Inputs(
            projected=cast(projected, half).reshape(tokens, -1),
            slots=kernel_metadata.cache_slots(metadata),
            angles=joined,
            norms=tuple(norm.weight if norm else None for norm in norms),
            query_gains=None if gains is None else gains.ravel(),
        )
        kv_heads = spec.cache.heads
        heads = cache.Heads(
            queries=queries,
            kv_heads=kv_heads,
            dim=spec.cache.key_dim,
            pairs=pairs,
            keys_at=None if spec.projections == "q" else spec.heads,
            values_at=spec.heads + (kv_heads if spec.projections == "qkv" else 0),
            epsilons=tuple(norm.epsilon if norm else 0.0 for norm in norms),
        )
        folded, *arrays = cache.write(inputs, *kv_cache, heads, dtype, self.interpret)
        return folded, KVCache(*arrays)

    def compact_kv_caches(
        self, kv_caches: list[KVCache], metadata: AttentionMetadata, path: Int[Array, "batch path"]
    ) -> list[KVCache]:
        if AttentionCase.kernel in self.trials.losses:
            return super().compact_kv_caches(kv_caches, metadata, path)
        arrays, structure = jax.tree.flatten(kv_caches)
        where = (metadata.page_table, metadata.prefix_lengths, path)
        return structure.unflatten(compact.compact(arrays, *where, self.interpret))
