"""The back end for TPUs."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp

from pallas_kernels.tpu import attention
from pallas_kernels.tpu.problem import AttentionMetadata as KernelMetadata
from specjax.core.attention_metadata import AttentionMetadata
from specjax.ops.pallas.base import PallasKernels
from specjax.ops.pallas.cases import ExpertsCase
from specjax.ops.reference.attention import KVCache
from specjax.ops.specs import AttentionSpec, Extras, Heads, KVCacheSpec, Sinks


@dataclass(frozen=True)
class TpuKernels(PallasKernels):
    @classmethod
    def interpreter(cls, **options: Any) -> Any:
        return attention.interpreter(**options)

    def cache_objection(self, spec: KVCacheSpec) -> str | None:
        return attention.objection(spec.heads, spec.key_dim, jnp.dtype(spec.dtype))

    def experts_objection(self, case: ExpertsCase) -> str | None:
        return None

    def attend(
        self,
        queries: Heads,
        kv_cache: KVCache,
        metadata: AttentionMetadata,
        scale: float,
        window: int | None,
        sinks: Sinks = None,
        spec: KVCacheSpec | None = None,
    ) -> Heads:
        assert spec
        layer = AttentionSpec(queries.shape[2], spec, scale, window)
        if not self.fuses_attention(layer, Extras(sinks=sinks is not None)):
            return super().attend(queries, kv_cache, metadata, scale, window, sinks, spec)
        own = KernelMetadata(*(getattr(metadata, name) for name in KernelMetadata._fields))
        entries = kv_cache.entries
        return attention.attend(queries, entries, own, scale, window, sinks, self.interpret)
