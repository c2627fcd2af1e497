"""The back end for TPUs."""

from dataclasses import dataclass, replace
from functools import partial
from types import ModuleType
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from pallas_kernels.sizes import round_up
from pallas_kernels.tpu import attention, cache, experts, memory
from specjax.core.attention_metadata import SPARE_PAGE, AttentionMetadata
from specjax.core.packing import Metadata, PackedMetadata, groups_of, join_groups
from specjax.ops.pallas.cases import normal
from specjax.ops.pallas.trials import TrialError
from specjax.ops.pallas.unfused import UnfusedKernels
from specjax.ops.reference import ReferenceKernels
from specjax.ops.reference.attention import KVCache, locate, with_finite_values
from specjax.ops.specs import AttentionSpec, Extras, Heads, KVCacheSpec


@dataclass(frozen=True)
class CacheCase:
    """`Kernels.write` and `Kernels.compact_kv`, which must store the reference's very bits."""

    width: int  # of a slot
    dtype: str
    rows: int = 150  # in the larger of its two passes

    kernel: ClassVar[str] = "cache writes"
    loss: ClassVar[str] = "It scatters one row at a time, which is slower."

    def try_out(self, kernels: Any) -> None:
        page_size = kernels.page_size
        starts = np.array([page_size - 3, 0, 21], np.int32)
        pages = 2 + self.rows // page_size
        table = 1 + np.random.default_rng(0).permutation(3 * pages).astype(np.int32).reshape(3, -1)
        entries = normal(0, table.size + 1, page_size, self.width, dtype=self.dtype)
        kv_cache = KVCache(jnp.asarray(entries), None)

        for rows in (1, self.rows):
            counts = np.array([rows, 0, (rows + 1) // 2], np.int32)
            metadata = AttentionMetadata.causal(table, starts, counts, rows)
            keys, values = normal(1, 2, 3, rows, 1, self.width // 2)
            path = np.array([[0, 2, 5, rows - 1], [0, 0, 0, 0], [0, 1, 3, 0]], np.int32)
            arrays = kv_cache, keys, values, metadata, path if rows > 1 else None
            found = _write_and_commit(kernels, *arrays)
            expected = _write_and_commit(ReferenceKernels(), *arrays)
            if not np.array_equal(found, expected):
                raise TrialError(f"a pass of {rows} rows stored other values")


@partial(jax.jit, static_argnums=0)
def _write_and_commit(
    kernels: Any,
    kv_cache: KVCache,
    keys: Heads,
    values: Heads,
    metadata: AttentionMetadata,
    path: Int[Array, "batch path"] | None,
) -> Array:
    """Returns all pages but the spare one, which only the reference writes."""
    kv_cache = kernels.write(kv_cache, keys, values, metadata)
    if path is not None:
        kv_cache = kernels.compact_kv(kv_cache, metadata, path)
    return kv_cache.entries[SPARE_PAGE + 1 :]


@dataclass(frozen=True)
class TpuKernels(UnfusedKernels):
    scatters: bool = False  # whether the cache is written by XLA in any case

    attention_kernel: ClassVar[ModuleType] = attention
    experts_kernel: ClassVar[ModuleType] = experts

    def fuses_attention(self, spec: AttentionSpec, extras: Extras) -> bool:
        # The writes have a trial of their own, so that a fault in them does not cost attention too.
        if not UnfusedKernels.fuses_attention(replace(self, scatters=True), spec, extras):
            return False
        # Their trial then runs at start-up, and not while the first program is traced.
        self._serves_writes(self.slot_width(spec.cache), jnp.dtype(spec.cache.dtype))
        return True

    def slot_width(self, spec: KVCacheSpec) -> int:
        return round_up(super().slot_width(spec), memory.LANES)

    def _serves_writes(self, width: int, dtype: np.dtype) -> bool:
        # Attention has already given way for a cache that these kernels cannot address.
        if self.scatters or not cache.takes(width, dtype):
            return False
        return self.serves(CacheCase(width, dtype.name), cache.objection(width, dtype))

    def _writes(self, kv_cache: KVCache) -> bool:
        return self._serves_writes(kv_cache.entries.shape[2], kv_cache.entries.dtype)

    def write(
        self, kv_cache: KVCache, keys: Heads, values: Heads | None, metadata: AttentionMetadata
    ) -> KVCache:
        if not self._writes(kv_cache):
            return super().write(kv_cache, keys, values, metadata)
        return self._write(kv_cache, keys, values, metadata)

    def write_packed(
        self, kv_cache: KVCache, keys: Heads, values: Heads | None, metadata: PackedMetadata
    ) -> KVCache:
        if not self._writes(kv_cache):
            return super().write_packed(kv_cache, keys, values, metadata)
        return self._write(kv_cache, keys, values, metadata)

    def _write(
        self, kv_cache: KVCache, keys: Heads, values: Heads | None, metadata: Metadata
    ) -> KVCache:
        entries = kv_cache.entries
        live = metadata.live
        vectors = with_finite_values(keys, values, entries.dtype.name)
        rows = jnp.concatenate([each.reshape(live.size, -1) for each in vectors], axis=1)
        if padding := entries.shape[2] - rows.shape[1]:
            rows = jnp.pad(rows, ((0, 0), (0, padding)))
        by_group = []
        for group in groups_of(metadata):
            own = group.metadata
            nodes = jnp.arange(own.first_node, own.nodes, dtype=jnp.int32)[None]
            by_group.append(_slots(kv_cache, own, nodes, own.live))
        slots = jnp.where(live, join_groups(metadata, by_group), cache.NO_SLOT)
        return KVCache(cache.write(entries, rows, slots.ravel(), self.interpret), None)

    def compact_kv(
        self, kv_cache: KVCache, metadata: AttentionMetadata, path: Int[Array, "batch path"]
    ) -> KVCache:
        if not self._writes(kv_cache):
            return super().compact_kv(kv_cache, metadata, path)
        depths = jnp.arange(path.shape[1], dtype=jnp.int32)[None]
        moves = path > depths
        sources = _slots(kv_cache, metadata, path, moves).ravel()
        targets = _slots(kv_cache, metadata, depths, moves).ravel()
        return KVCache(cache.move(kv_cache.entries, sources, targets, self.interpret), None)


def _slots(
    kv_cache: KVCache,
    metadata: AttentionMetadata,
    nodes: Int[Array, "#batch rows"],
    used: Bool[Array, "batch rows"],
) -> Int[Array, "batch rows"]:
    """Each node's index among all slots of the cache."""
    pages, slots = locate(kv_cache, metadata, nodes, used)
    return jnp.where(used, pages * kv_cache.entries.shape[1] + slots, cache.NO_SLOT)
