"""The reference kernels, kept to the types that AWS lists."""

import jax.numpy as jnp

from specjax.ops.reference import ReferenceKernels, attention
from specjax.ops.specs import KVCacheSpec


class NeuronKernels(ReferenceKernels):
    def init_kv_cache(self, pages: int, page_size: int, spec: KVCacheSpec) -> attention.KVCache:
        """Holds 16-bit floats as they are, since AWS's list has no 16-bit integers."""
        kv_cache = attention.init_kv_cache(pages, page_size, spec)
        return kv_cache._replace(entries=jnp.zeros(kv_cache.entries.shape, spec.dtype))
