"""What the TPU's and Triton's back ends share: kernels for attention and for grouped products.

Norms, RoPE, activations and dense products stay with XLA.
"""

from dataclasses import dataclass
from types import ModuleType
from typing import Any, ClassVar

import jax.numpy as jnp
from jax.experimental.pallas import tpu as pltpu

from pallas_kernels.grouping import group_by_expert
from pallas_kernels.problem import AttentionMetadata as KernelMetadata
from pallas_kernels.sizes import power_of_two_covering
from specjax.core.arrays import sum_in_order
from specjax.core.attention_metadata import AttentionMetadata
from specjax.ops.kernels import cast
from specjax.ops.pallas.base import PallasKernels
from specjax.ops.pallas.cases import AttentionCase, ExpertsCase
from specjax.ops.reference.attention import KVCache
from specjax.ops.reference.dense import DenseMatrix
from specjax.ops.specs import (
    Activation,
    AttentionSpec,
    Extras,
    Heads,
    KVCacheSpec,
    Live,
    Routes,
    Rows,
    Sinks,
)

_SMALLEST_TILE = 16


@dataclass(frozen=True)
class UnfusedKernels(PallasKernels):
    """A subclass names its two modules of `pallas_kernels`."""

    attention_kernel: ClassVar[ModuleType]
    experts_kernel: ClassVar[ModuleType]

    @classmethod
    def interpreter(cls, **options: Any) -> Any:
        """The TPU's, which checks bounds. It can run the Triton kernels, as they mask no load."""
        return pltpu.InterpretParams(**options)

    def cache_objection(self, spec: KVCacheSpec) -> str | None:
        dtype = jnp.dtype(spec.dtype)
        return self.attention_kernel.cache_objection(spec.heads, spec.key_dim, dtype)

    def fuses_attention(self, spec: AttentionSpec, extras: Extras) -> bool:
        # Layers that differ only in what XLA does for them share one trial.
        layer = AttentionSpec(spec.heads, spec.cache, spec.scale, spec.window)
        return super().fuses_attention(layer, Extras(sinks=extras.sinks))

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
        entries = kv_cache.entries
        _, _, heads, dim = queries.shape
        spec = spec or KVCacheSpec(entries.shape[2] // (2 * dim), dim, dim, entries.dtype)
        layer = AttentionSpec(heads, spec, scale, window)
        if self.fuses_attention(layer, Extras(sinks=sinks is not None)):
            objection = self.attention_kernel.objection(queries.shape, entries, metadata.nodes)
            if not objection:
                own = KernelMetadata(*(getattr(metadata, name) for name in KernelMetadata._fields))
                scales = {} if kv_cache.scales is None else {"scales": kv_cache.scales}
                return self.attention_kernel.attend(
                    queries, entries, own, scale, window, sinks, self.interpret, **scales
                )
            self.trials.give_way(AttentionCase.kernel, self.loss_of(AttentionCase), objection)
        return super().attend(queries, kv_cache, metadata, scale, window, sinks, spec)

    def fuses_experts(self, down: Any, activation: Activation) -> bool:
        # An objection may depend on the number of experts, which a case leaves out.
        experts, width, inner = down.values.shape
        dtypes = down.values.dtype, jnp.dtype(down.dtype)
        objection = self.experts_kernel.objection((experts, width, inner), *dtypes)
        objection = objection or self.experts_kernel.objection((experts, 2 * inner, width), *dtypes)
        return self.serves(ExpertsCase.of(down, activation), objection)

    def routed_experts(
        self,
        x: Rows,
        gate_up: Any,
        down: Any,
        activation: Activation,
        routes: Routes,
        live: Live,
    ) -> Rows:
        if not self.fuses_experts(down, activation):
            return super().routed_experts(x, gate_up, down, activation, routes, live)
        num_experts = len(down.values)
        experts = routes.experts.reshape(live.size, -1)
        average = -(-experts.size // num_experts)
        tile = power_of_two_covering(average, _SMALLEST_TILE, self.experts_kernel.LARGEST_TILE)
        tiles = group_by_expert(experts, live.ravel(), num_experts, tile)

        def multiply(rows: Rows, stack: DenseMatrix) -> Rows:
            """Takes and returns [tiles, tile, _]."""
            flat = cast(rows, stack.dtype).reshape(len(tiles.tokens), -1)
            products = self.experts_kernel.grouped_product(
                flat, stack.values, tiles.experts, self.interpret
            )
            products = products.reshape(*rows.shape[:2], -1)
            if stack.scales is None:
                return products
            return products * stack.scales[jnp.maximum(tiles.experts, 0), None]

        rows = x.reshape(live.size, -1)[tiles.tokens.reshape(-1, tile)]
        hidden = self.activate(multiply(rows, gate_up), activation, jnp.ones(rows.shape[:2], bool))
        outputs = multiply(hidden, down).reshape(len(tiles.tokens), -1)
        chosen = outputs[tiles.rows.reshape(routes.experts.shape)]
        return self.as_activation(sum_in_order(chosen * routes.weights[..., None], axis=2))
