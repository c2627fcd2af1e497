"""What the TPU's and Triton's back ends share: kernels for attention and for grouped products.

Norms, RoPE, activations and dense products stay with XLA.
"""

from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any, ClassVar

import jax.numpy as jnp
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Int

from pallas_kernels.grouping import group_by_expert
from pallas_kernels.problem import AttentionMetadata as KernelMetadata
from pallas_kernels.sizes import power_of_two_covering
from specjax.core.arrays import sum_in_order
from specjax.core.attention_metadata import AttentionMetadata
from specjax.ops.kernels import cast
from specjax.ops.pallas.base import PallasKernels, latent_dim_of, layer_of
from specjax.ops.pallas.cases import AttentionCase, ExpertsCase
from specjax.ops.reference.attention import KVCache
from specjax.ops.reference.matrices import DenseMatrix
from specjax.ops.specs import (
    Activation,
    AttentionSpec,
    ExpertBiases,
    Extras,
    Heads,
    KVCacheSpec,
    Live,
    Projections,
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
    decodes_weights: ClassVar[bool] = False  # whether its products take all quantised formats

    @classmethod
    def interpreter(cls, **options: Any) -> Any:
        """The TPU's, which checks bounds. It can run the Triton kernels, as they mask no load."""
        return pltpu.InterpretParams(**options)

    def cache_objection(self, spec: KVCacheSpec) -> str | None:
        dtype = jnp.dtype(spec.dtype)
        return self.attention_kernel.cache_objection(spec.key_dim, latent_dim_of(spec), dtype)

    def fuses_attention(self, spec: AttentionSpec, extras: Extras) -> bool:
        # Layers that differ only in what XLA does for them share one trial.
        projections: Projections = "qk" if spec.cache.is_latent else "qkv"
        layer = replace(spec, projections=projections, query_growth=None, output_scale=1.0)
        return super().fuses_attention(layer, Extras(sinks=extras.sinks))

    def attend(
        self,
        queries: Heads,
        kv_cache: KVCache,
        metadata: AttentionMetadata,
        spec: AttentionSpec,
        sinks: Sinks = None,
    ) -> Heads:
        entries = kv_cache.entries
        layer = layer_of(spec)
        if self.fuses_attention(spec, Extras(sinks=sinks is not None)):
            objection = self.attention_kernel.objection(
                queries.shape, entries, metadata.nodes, layer
            )
            if not objection:
                own = KernelMetadata(*(getattr(metadata, name) for name in KernelMetadata._fields))
                scales = {} if kv_cache.scales is None else {"scales": kv_cache.scales}
                return self.attention_kernel.attend(
                    queries, entries, own, layer, sinks, self.interpret, **scales
                )
            self.trials.give_way(AttentionCase.kernel, self.loss_of(AttentionCase), objection)
        return super().attend(queries, kv_cache, metadata, spec, sinks)

    def fuses_experts(
        self, gate_up: DenseMatrix, down: DenseMatrix, activation: Activation, has_bias: bool
    ) -> bool:
        if (gate_up.is_coded or down.is_coded) and not self.decodes_weights:
            return False  # XLA then reads only the experts in use too, so little is lost
        # An objection may depend on the number of experts, which a case leaves out.
        objection = self.product_objection(down) or self.product_objection(gate_up)
        return self.serves(ExpertsCase.of(gate_up, down, activation, has_bias), objection)

    def product_objection(self, stack: DenseMatrix) -> str | None:
        values = stack.values
        return self.experts_kernel.objection(values.shape, values.dtype, jnp.dtype(stack.dtype))

    def multiply_tiles(self, rows: Rows, stack: DenseMatrix, experts: Int[Array, "tiles"]) -> Rows:
        """Multiplies [tiles, tile, inputs] by each tile's expert."""
        flat = cast(rows, stack.dtype).reshape(-1, rows.shape[-1])
        coded = {}
        if stack.is_coded:
            flat = jnp.pad(flat, ((0, 0), (0, stack.input_padding)))
            coded = {"coding": stack.quant, "groups": stack.groups}
        products = self.experts_kernel.grouped_product(
            flat, stack.values, experts, self.interpret, **coded
        )
        products = products.reshape(*rows.shape[:2], -1)
        if stack.scales is None:
            return products
        return products * stack.scales[jnp.maximum(experts, 0), None]

    def routed_experts(
        self,
        x: Rows,
        gate_up: DenseMatrix,
        down: DenseMatrix,
        activation: Activation,
        routes: Routes,
        live: Live,
        gate_up_bias: ExpertBiases = None,
    ) -> Rows:
        if not self.fuses_experts(gate_up, down, activation, gate_up_bias is not None):
            return super().routed_experts(x, gate_up, down, activation, routes, live, gate_up_bias)
        num_experts = len(down.values)
        experts = routes.experts.reshape(live.size, -1)
        tile = self.tile_for(-(-experts.size // num_experts))
        tiles = group_by_expert(experts, live.ravel(), num_experts, tile, routes.held)

        rows = x.reshape(live.size, -1)[tiles.tokens.reshape(-1, tile)]
        hidden = self.multiply_tiles(rows, gate_up, tiles.experts)
        if gate_up_bias is not None:
            hidden += gate_up_bias[jnp.maximum(tiles.experts, 0), None]
        hidden = self.activate(hidden, activation, jnp.ones(rows.shape[:2], bool))
        outputs = self.multiply_tiles(hidden, down, tiles.experts).reshape(len(tiles.tokens), -1)
        chosen = routes.zero_skipped(outputs[tiles.rows.reshape(routes.experts.shape)])
        return self.as_activation(sum_in_order(chosen * routes.weights[..., None], axis=2))

    def tile_for(self, rows: int) -> int:
        return power_of_two_covering(rows, _SMALLEST_TILE, self.experts_kernel.LARGEST_TILE)
