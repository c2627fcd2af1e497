"""Gives each step of a model to its Hopper kernel.

A Llama layer is seven launches: four products, RoPE with the cache write, and two of attention.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Int

from pallas_kernels.grouping import UNUSED, group_by_expert
from pallas_kernels.hopper import attention, cache, compact, delta_rule, linear, norm
from pallas_kernels.hopper.layouts import ROWS, STRIP, THREADS
from pallas_kernels.hopper.linear import Fusion, Operands, Tiles
from pallas_kernels.hopper.tiles import Product, candidates
from specjax.core.arrays import rounded, sum_in_order
from specjax.core.attention_metadata import AttentionMetadata
from specjax.core.packing import Metadata, PackedMetadata, groups_of
from specjax.ops.kernels import cast, scaled, true_after
from specjax.ops.pallas.base import PallasKernels
from specjax.ops.pallas.cases import AttentionCase, ExpertsCase
from specjax.ops.pallas.hopper import metadata as kernel_metadata
from specjax.ops.pallas.hopper.cases import DeltaCase, NormCase
from specjax.ops.pallas.hopper.products import Gate, ProductCase
from specjax.ops.reference.attention import KVCache
from specjax.ops.reference.dense import DenseMatrix
from specjax.ops.specs import (
    SILU,
    Activation,
    Angles,
    AttentionSpec,
    AttentionWeights,
    Deltas,
    Extras,
    Heads,
    KVCacheSpec,
    Live,
    Memories,
    Norm,
    Projection,
    Routes,
    Rows,
)


@dataclass(frozen=True)
class HopperKernels(PallasKernels):
    page_size = attention.PAGE_SIZE
    exact = True
    compiler_options = (
        # XLA would skip a rounding to 16 bits where it fuses both sides, which varies by program.
        ("xla_allow_excess_precision", False),
        # A kernel that is fused with a slice cannot update its operands in place.
        ("xla_gpu_enable_dynamic_slice_fusion", False),
    )

    @classmethod
    def interpreter(cls, **options: Any) -> Any:
        return plgpu.InterpretGPUParams(**options)

    def for_weights(self, dtype: Any) -> "HopperKernels":
        """Activations have the weights' type. One product is tried now, and each kind when used."""
        kernels = replace(self, activation_dtype=jnp.dtype(dtype))
        name = jnp.dtype(dtype).name
        product = Product(1, inputs=1024, outputs=512, halves=2, quantized=False, result_bytes=2)
        case = ProductCase(product, name, name, Gate(SILU), has_norm=name == "bfloat16")
        kernels.serves(case, case.objection)
        return kernels

    def output_padding(self, outputs: int, quantized: bool) -> int:
        smallest = ROWS if quantized else 8
        return max(smallest - outputs, -outputs % 8)

    # Products and norms.

    def linear(
        self, x: Rows, matrix: DenseMatrix, live: Live, bias: Array | None, residual: Rows | None
    ) -> Rows:
        y = self._product(x, None, Projection(matrix, bias), live, jnp.float32, residual)
        return super().linear(x, matrix, live, bias, residual) if y is None else y

    def norm_linear(
        self,
        x: Rows,
        norm: Norm | None,
        projection: Projection,
        live: Live,
        residual: Rows | None = None,
    ) -> Rows:
        y = self._product(x, norm, projection, live, self.activation_dtype, residual)
        return super().norm_linear(x, norm, projection, live, residual) if y is None else y

    def gated_mlp(
        self,
        x: Rows,
        norm: Norm | None,
        gate_up: Projection,
        down: Projection,
        activation: Activation,
        live: Live,
        residual: Rows | None = None,
        scale: float = 1.0,
    ) -> Rows:
        gate = Gate(activation, scale)
        hidden = self._product(x, norm, gate_up, live, self.activation_dtype, gate=gate)
        if hidden is None:
            return super().gated_mlp(x, norm, gate_up, down, activation, live, residual, scale)
        return self.norm_linear(hidden, None, down, live, residual)

    def _product(
        self,
        x: Rows,
        norm: Norm | None,
        projection: Projection,
        live: Live,
        dtype: Any,
        residual: Rows | None = None,
        gate: Gate | None = None,
    ) -> Rows | None:
        """None if the kernel does not serve it."""
        matrix: Any = projection.matrix
        if gate and matrix.padding:  # which would lie in the second half alone
            return None
        # The kernel applies a norm's weights before its scale, which could overflow float16.
        if norm and (norm.bias is not None or matrix.dtype != jnp.bfloat16):
            x = self.normalize(x, norm, live)
            norm = None

        def padded(array: Array | None) -> Array | None:
            if array is None or not matrix.padding:
                return array
            return jnp.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, matrix.padding)])

        operands = Operands(
            x=cast(x, matrix.dtype).reshape(live.size, -1),
            matrix=matrix.values[None],
            scales=None if matrix.scales is None else matrix.scales[None],
            norm_weight=norm.weight if norm else None,
            bias=padded(projection.bias),
            residual=None
            if residual is None
            else padded(cast(residual, dtype).reshape(live.size, -1)),
        )
        fusion = Fusion(jnp.dtype(dtype), norm.epsilon if norm else 0.0, gate)
        tiles = self._tiles(ProductCase.of(operands, fusion))
        if tiles is None:
            return None
        height = linear.tile_rows(live.size, fusion, tiles)
        if live.size > height:
            by_tile = jnp.pad(live.ravel(), (-live.size % height, 0)).reshape(-1, height)
            operands = operands._replace(tile_experts=jnp.where(by_tile.any(axis=1), 0, UNUSED))
        y = linear.linear(operands, fusion, tiles, self.interpret)
        return y[:, : y.shape[1] - matrix.padding].reshape(*live.shape, -1)

    def _tiles(self, case: ProductCase) -> Tiles | None:
        loss = self.loss_of(case)
        if case.objection:
            self.trials.give_way(case.kernel, loss, case.objection)
            return None
        if self.trials.device is None:
            return candidates(case.product)[0]
        tuned = self.trials.result(case.kernel, loss, case, partial(case.tune, self.interpret))
        return tuned and Tiles(*tuned)

    def normalize(self, x: Array, norm: Norm | None, live: Live) -> Array:
        return x if norm is None else self._normalize(x, norm, self.activation_dtype)

    def rms_norm(self, x: Array, weight: Array, epsilon: float, live: Live) -> Array:
        return self._normalize(x, Norm(weight, epsilon), jnp.float32)

    def _normalize(self, x: Array, layer: Norm, dtype: Any) -> Array:
        width = x.shape[-1]
        weight, epsilon, bias = layer
        if width % THREADS == 0 and self.serves(NormCase(width, bias is not None)):
            rows = x.reshape(-1, width)
            y = norm.normalize(rows, weight, bias, epsilon, jnp.dtype(dtype), self.interpret)
            return y.reshape(x.shape)
        x = cast(x, jnp.float32)
        if bias is not None:
            x -= rounded(_sum_by_halves(x) / width)
        scale = jax.lax.rsqrt(rounded(_sum_by_halves(rounded(x * x)) / width) + epsilon)
        y = rounded(x * scale * weight)
        return cast(y if bias is None else y + bias, dtype)

    # Experts.

    def experts_objection(self, case: ExpertsCase) -> str | None:
        if case.dtype not in ("bfloat16", "float16"):
            return f"it multiplies in bfloat16 or float16, not {case.dtype}"
        if case.width % STRIP or case.inner % STRIP:
            return f"it takes sizes that are multiples of 64, not {case.width} and {case.inner}"
        return None

    def routed_experts(
        self, x: Rows, gate_up: Any, down: Any, activation: Activation, routes: Routes, live: Live
    ) -> Rows:
        if not self.fuses_experts(down, activation):
            return super().routed_experts(x, gate_up, down, activation, routes, live)
        tokens = live.size
        num_experts = len(down.values)
        experts = routes.experts.reshape(tokens, -1)
        # Twice an expert's mean load, so that most experts need one tile and are read once.
        height = min(tokens, ROWS, max(pl.next_power_of_2(2 * experts.size // num_experts), 8))
        grouped = group_by_expert(experts, live.ravel(), num_experts, height)

        def multiply(x: Array, stack: DenseMatrix, gate: Gate | None) -> Array:
            operands = Operands(x, stack.values, stack.scales, tile_experts=grouped.experts)
            fusion = Fusion(x.dtype, gate=gate, tile_rows=height)
            product = ProductCase.of(operands, fusion).product
            tiles = candidates(product._replace(rows=len(x), tile_rows=height))[0]
            return linear.linear(operands, fusion, tiles, self.interpret)

        rows = cast(x, down.dtype).reshape(tokens, -1)[grouped.tokens]
        outputs = multiply(multiply(rows, gate_up, Gate(activation)), down, None)
        weighted = rounded(outputs[grouped.rows] * routes.weights.reshape(tokens, -1, 1))
        return self.as_activation(sum_in_order(weighted, axis=1)).reshape(*live.shape, -1)

    # Attention.

    def cache_objection(self, spec: KVCacheSpec) -> str | None:
        return attention.objection(spec.key_dim, jnp.dtype(spec.dtype))

    def attention_objection(self, case: AttentionCase) -> str | None:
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
        heads, kv_cache = self._write(
            projected, kv_cache, metadata, spec, weights, angles, spec.heads
        )
        live = metadata.live
        layer = attention.Layer(spec.scale, spec.window)
        output = jax.lax.empty((live.size, spec.heads, spec.cache.key_dim), self.activation_dtype)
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
        inputs = cache.Inputs(
            projected=cast(projected, half).reshape(tokens, -1),
            slots=kernel_metadata.cache_slots(metadata),
            angles=angles and cache.join_angles(*(each.reshape(tokens, -1) for each in angles)),
            norms=tuple(norm.weight if norm else None for norm in norms),
            query_gains=None if gains is None else gains.ravel(),
        )
        kv_heads = spec.cache.heads
        heads = cache.Heads(
            queries=queries,
            kv_heads=kv_heads,
            dim=spec.cache.key_dim,
            pairs=Extras.of(weights, angles).pairs,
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

    # The gated delta rule. Its kernel holds each memory transposed, which nothing else reads.

    def fuses_delta_rule(self, key_dim: int, value_dim: int) -> bool:
        return self.serves(DeltaCase(key_dim, value_dim), delta_rule.objection(key_dim, value_dim))

    def gated_delta_rule(
        self, memories: Memories, deltas: Deltas, metadata: AttentionMetadata
    ) -> tuple[Heads, Any]:
        if not self.fuses_delta_rule(*memories.shape[2:]):
            return super().gated_delta_rule(memories, deltas, metadata)
        outputs, (trace,) = self._delta_rule(memories, deltas, metadata)
        return outputs, trace

    def gated_delta_rule_packed(
        self, memories: Memories, deltas: Deltas, metadata: PackedMetadata
    ) -> tuple[Heads, list[Any]]:
        if not self.fuses_delta_rule(*memories.shape[2:]):
            return super().gated_delta_rule_packed(memories, deltas, metadata)
        return self._delta_rule(memories, deltas, metadata)

    def _delta_rule(
        self, memories: Memories, deltas: Deltas, metadata: Metadata
    ) -> tuple[Heads, list[Any]]:
        flat = (cast(each, jnp.float32).reshape(-1, *each.shape[2:]) for each in deltas)
        tokens = delta_rule.Tokens(*flat)
        outputs = jax.lax.empty(tokens.values.shape, jnp.float32)
        for group in groups_of(metadata):
            walks = kernel_metadata.walks_to_rows(group)
            every_step = kernel_metadata.is_causal(group.metadata)
            outputs = delta_rule.read(
                outputs, _transposed(memories), tokens, walks, every_step, self.interpret
            )
        # Every update of the memories must follow every read, or XLA copies them all.
        is_read = true_after(outputs[0, 0])
        tokens = tokens._replace(queries=None)
        traces = [(tokens, jnp.where(is_read, each.offsets, -1)) for each in groups_of(metadata)]
        return outputs.reshape(deltas.values.shape), traces

    def update_state(
        self, memories: Memories, trace: Any, metadata: AttentionMetadata, kept: Live
    ) -> Memories:
        if not self.fuses_delta_rule(*memories.shape[2:]):
            return super().update_state(memories, trace, metadata, kept)
        tokens, offsets = trace
        walks = kernel_metadata.walks_through(metadata, offsets, kept)
        return _transposed(delta_rule.update(_transposed(memories), tokens, walks, self.interpret))


def _transposed(memories: Array) -> Array:
    """Swaps the sizes of the last two axes, and moves no data."""
    *lead, rows, columns = memories.shape
    return memories.reshape(*lead, columns, rows)


def _sum_by_halves(x: Array) -> Array:
    """A sum over the last axis. XLA's own changes its order with the number of rows."""
    width = pl.next_power_of_2(x.shape[-1])
    x = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, width - x.shape[-1])])
    while x.shape[-1] > 1:
        first, second = jnp.split(x, 2, axis=-1)
        x = first + second
    return x
