"""The operations of a model, which each back end implements.

Models call the coarse steps. Each has a default that composes the primitives, so a back end needs
only the primitives, and overrides the steps that it can fuse.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from specjax.core.arrays import MASKED, first_max, joined_copy, rounded, sum_in_order
from specjax.core.attention_metadata import AttentionMetadata
from specjax.core.packing import Metadata, PackedMetadata
from specjax.core.quantized import QuantizedMatrix, QuantSpec
from specjax.core.weights import Matrix
from specjax.ops import quantizers
from specjax.ops.specs import (
    Activation,
    Angles,
    AttentionSpec,
    AttentionWeights,
    Deltas,
    ExpertBiases,
    Extras,
    Heads,
    KVCache,
    KVCacheSpec,
    Live,
    Memories,
    Norm,
    Projection,
    Routes,
    Rows,
    Sinks,
)


def cast(x: Array, dtype: Any) -> Array:
    """`astype`, which costs nothing to trace when the type is already right."""
    return x if x.dtype == dtype else x.astype(dtype)


def scaled(x: Array, factor: float) -> Array:
    """Multiplies by a constant, unless that is 1.

    Scale a branch before its last product, not after. XLA fuses a later multiplication with the
    residual's addition for some numbers of rows only, which changes the last bit.
    """
    return x if factor == 1 else x * factor


def true_after(values: Array) -> Array:
    """True, but computed from `values`, so that XLA orders whatever uses it after them.

    There must be several, or XLA sees through it.
    """
    return jnp.where(jnp.isnan(values), 0, jnp.abs(values)).max() >= 0


@dataclass(frozen=True)
class Kernels(ABC):
    """A back end. It is static in a compiled program, and only it knows its arrays' layouts.

    The coarse steps return `activation_dtype`. The primitives take any float type, and return
    float32. Rows that are not `live` hold anything, even NaN, in inputs and results alike.
    """

    activation_dtype: Any = field(default=np.dtype(np.float32), kw_only=True)

    # Whether `pack` and `quantize` take only NumPy's arrays. Otherwise they take JAX's too.
    packs_on_host: ClassVar[bool] = False

    @property
    def lost(self) -> set[str]:
        """The kernels that have given way to XLA so far. Some do only when a program is traced."""
        return set()

    def usable_pages(self, pages: int, int8_page_sizes: Collection[int]) -> int:
        """The most pages, up to `pages`, for a KV cache whose int8 arrays have such pages."""
        return pages

    def for_weights(self, dtype: Any) -> "Kernels":
        """The kernels for a model whose products take `dtype`."""
        return self

    def output_padding(self, outputs: int, quant: QuantSpec | None) -> int:
        """How many rows of zeros `pack` adds to a matrix that is no stack of experts."""
        return 0

    def quantize(self, values: np.ndarray, spec: QuantSpec) -> QuantizedMatrix:
        return quantizers.quantize(values, spec)

    def pack_parts(self, parts: list[np.ndarray], dtype: Any) -> Matrix:
        """`pack` for the rows of all parts. They may be a file's own memory, so none is kept."""
        return self.pack(joined_copy(parts), dtype)

    # Layers ask these when they are built, so that a back end can try its kernels at start-up.

    def fuses_attention(self, spec: AttentionSpec, extras: Extras) -> bool:
        """Whether such a layer runs in an accelerator's kernel."""
        return False

    def fuses_experts(
        self, gate_up: Matrix, down: Matrix, activation: Activation, has_bias: bool
    ) -> bool:
        """Whether such routed experts run in an accelerator's kernel."""
        return False

    def fuses_delta_rule(self, key_dim: int, value_dim: int) -> bool:
        """Whether the gated delta rule with such heads runs in an accelerator's kernel."""
        return False

    # The coarse steps.

    def as_activation(self, x: Array) -> Array:
        return cast(x, self.activation_dtype)

    def normalize(self, x: Array, norm: Norm | None, live: Live) -> Array:
        if norm is None:
            return x
        if norm.bias is None:
            return self.as_activation(self.rms_norm(x, norm.weight, norm.epsilon, live))
        return self.as_activation(self.layer_norm(x, norm.weight, norm.bias, norm.epsilon, live))

    def norm_linear(
        self,
        x: Rows,
        norm: Norm | None,
        projection: Projection,
        live: Live,
        residual: Rows | None = None,
    ) -> Rows:
        """residual + projection(norm(x))."""
        x = self.normalize(x, norm, live)
        product = self.linear(x, projection.matrix, live, projection.bias, residual)
        return self.as_activation(product)

    def activate(self, gate_up: Rows, activation: Activation, live: Live) -> Rows:
        """The activation of each row's first half, times its second half."""
        if activation.name == "silu":
            return self.as_activation(self.swiglu(gate_up, live))
        gate, up = jnp.split(cast(gate_up, jnp.float32), 2, axis=-1)
        if activation.name == "gelu_tanh":
            return self.as_activation(rounded(jax.nn.gelu(gate) * up))
        if activation.name == "clamped_swiglu":
            gate = jnp.minimum(gate, activation.threshold)
            up = jnp.clip(up, -activation.threshold, activation.threshold)
            return self.as_activation(gate * jax.nn.sigmoid(activation.sharpness * gate) * (up + 1))
        return self.as_activation(jnp.where(gate > activation.threshold, gate, 0) * up)

    def softplus(self, x: Array) -> Array:
        return jax.nn.softplus(x)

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
        """residual + down(scale * activate(gate_up(norm(x))))."""
        hidden = self.activate(self.norm_linear(x, norm, gate_up, live), activation, live)
        return self.norm_linear(scaled(hidden, scale), None, down, live, residual)

    def gelu_mlp(
        self,
        x: Rows,
        norm: Norm | None,
        up: Projection,
        down: Projection,
        live: Live,
        residual: Rows | None = None,
    ) -> Rows:
        """residual + down(gelu(up(norm(x)))), with the exact GELU."""
        hidden = cast(self.norm_linear(x, norm, up, live), jnp.float32)
        hidden *= 0.5 + rounded(0.5 * jax.lax.erf(hidden * 0.5**0.5))
        return self.norm_linear(self.as_activation(hidden), None, down, live, residual)

    def top_experts(self, scores: Array, count: int) -> tuple[Array, Array]:
        """The indices and values of the best scores along the last axis, best first.

        They are found by repeated maxima, since not every platform sorts.
        """
        indices = []
        values = []
        for _ in range(count):
            best = first_max(scores)
            indices.append(best)
            values.append(scores.max(axis=-1))
            scores = jnp.where(jnp.arange(scores.shape[-1]) == best[..., None], MASKED, scores)
        return jnp.stack(indices, axis=-1), jnp.stack(values, axis=-1)

    def routed_experts(
        self,
        x: Rows,
        gate_up: Matrix,
        down: Matrix,
        activation: Activation,
        routes: Routes,
        live: Live,
        gate_up_bias: ExpertBiases = None,
    ) -> Rows:
        """The weighted sum of each row's own gated MLPs. The matrices are stacks of experts."""
        batch, rows, count = routes.experts.shape
        experts = routes.experts.reshape(batch, -1)
        weights = routes.weights.reshape(batch, -1, 1)
        x = x.repeat(count, axis=1)
        live = live.repeat(count, axis=1)
        if routes.held is not None:
            live &= routes.held.reshape(batch, -1)
        hidden = self.linear_by_expert(x, gate_up, experts, live)
        if gate_up_bias is not None:
            hidden += gate_up_bias[experts]
        hidden = self.activate(hidden, activation, live)
        outputs = self.linear_by_expert(hidden * weights, down, experts, live)
        outputs = routes.zero_skipped(outputs.reshape(batch, rows, count, -1))
        return self.as_activation(sum_in_order(outputs, axis=2))

    def linear_by_head(self, x: Heads, stack: Matrix, live: Live) -> Heads:
        """Multiplies each head by its own matrix of the stack."""
        batch, rows, heads, _ = x.shape
        numbers = jnp.tile(jnp.arange(heads, dtype=jnp.int32), (batch, rows))
        flat = x.reshape(batch, rows * heads, -1)
        products = self.linear_by_expert(flat, stack, numbers, live.repeat(heads, axis=1))
        return self.as_activation(products.reshape(batch, rows, heads, -1))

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
        """All between a layer's projections: head norms, RoPE, the cache write and attention.

        A row of `projected` is the query heads, then any key heads, then any value heads. Without
        `angles` there is no RoPE. The output is multiplied by the sigmoid of any `gates`.
        """
        live = metadata.live
        queries = self._prepare_heads(
            projected, 0, spec.heads, spec.cache.key_dim, weights.q_norm, angles, live
        )
        if spec.query_growth:
            queries *= spec.query_gains(metadata.row_positions)[..., None, None]
        if spec.projections != "q":
            kv_cache = self.cache_projections(projected, kv_cache, metadata, spec, weights, angles)

        if isinstance(metadata, PackedMetadata):
            output = self.attend_packed(queries, kv_cache, metadata, spec, weights.sinks)
        else:
            output = self.attend(queries, kv_cache, metadata, spec, weights.sinks)
        if gates is not None:
            output *= jax.nn.sigmoid(gates)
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
        """The part of `attention` that writes the cache. It skips `spec.heads` query heads."""
        cache = spec.cache
        live = metadata.live
        start = spec.heads * cache.key_dim
        keys = self._prepare_heads(
            projected, start, cache.heads, cache.key_dim, weights.k_norm, angles, live
        )
        values = None
        if not cache.is_latent:
            if spec.projections == "qkv":
                start += cache.heads * cache.key_dim
            values = self._prepare_heads(
                projected, start, cache.heads, cache.value_dim, weights.v_norm, None, live
            )
        return self.write_any(kv_cache, keys, values, metadata)

    def write_any(
        self, kv_cache: KVCache, keys: Heads, values: Heads | None, metadata: Metadata
    ) -> KVCache:
        """`write` or `write_packed`, whichever takes the metadata."""
        if isinstance(metadata, PackedMetadata):
            return self.write_packed(kv_cache, keys, values, metadata)
        return self.write(kv_cache, keys, values, metadata)

    def _prepare_heads(
        self,
        projected: Rows,
        start: int,
        count: int,
        dim: int,
        norm: Norm | None,
        angles: Angles | None,
        live: Live,
    ) -> Heads:
        """Takes `count` heads from column `start`, and applies any norm and then any RoPE."""
        heads = projected.reshape(*live.shape, -1, dim)
        # `apply_rope` does the slicing, since a back end may skip padding that XLA would copy.
        wanted = range(start // dim, start // dim + count)
        if norm is None:
            return self.apply_rope(heads, angles, live, wanted)
        if count < heads.shape[2]:
            heads = self.apply_rope(heads, None, live, wanted)
        heads = self.rms_norm(heads, norm.weight, norm.epsilon, live)
        return heads if angles is None else self.apply_rope(heads, angles, live, range(count))

    def compact_kv_caches(
        self, kv_caches: list[KVCache], metadata: AttentionMetadata, path: Int[Array, "batch path"]
    ) -> list[KVCache]:
        """`compact_kv` for all layers."""
        return [_compact_kv(self, kv_cache, metadata, path) for kv_cache in kv_caches]

    # The primitives on flat tokens. By default they gather each group's rectangle.

    def write_packed(
        self, kv_cache: KVCache, keys: Heads, values: Heads | None, metadata: PackedMetadata
    ) -> KVCache:
        for group in metadata.groups:
            own_keys, own_values = jax.tree.map(group.unpack, (keys, values))
            kv_cache = self.write(kv_cache, own_keys, own_values, group.metadata)
        return kv_cache

    def attend_packed(
        self,
        queries: Heads,
        kv_cache: KVCache,
        metadata: PackedMetadata,
        spec: AttentionSpec,
        sinks: Sinks,
    ) -> Heads:
        outputs = []
        for group in metadata.groups:
            own = group.unpack(queries)
            outputs.append(self.attend(own, kv_cache, group.metadata, spec, sinks))
        return metadata.pack(outputs)

    def gated_delta_rule_packed(
        self, memories: Memories, deltas: Deltas, metadata: PackedMetadata
    ) -> tuple[Heads, list[Any]]:
        """Returns the flat outputs, and each group's trace for `update_state`."""
        outputs = []
        traces = []
        for group in metadata.groups:
            own = jax.tree.map(group.unpack, deltas)
            output, trace = self.gated_delta_rule(memories, own, group.metadata)
            outputs.append(output)
            traces.append(trace)
        return metadata.pack(outputs), traces

    # The primitives.

    @abstractmethod
    def pack(self, matrix: np.ndarray | QuantizedMatrix, dtype: Any, experts: int = 0) -> Matrix:
        """Lays out a matrix [outputs, inputs] for products in `dtype`, which any floats have.

        With `experts`, its rows are those of a stack of that many matrices.
        """

    @abstractmethod
    def embed(self, matrix: Any, tokens: Int[Array, "batch rows"]) -> Rows:
        """The matrix's row for each token."""

    @abstractmethod
    def linear(
        self, x: Rows, matrix: Any, live: Live, bias: Array | None, residual: Rows | None
    ) -> Rows: ...

    @abstractmethod
    def linear_by_expert(
        self, x: Rows, stack: Any, experts: Int[Array, "batch rows"], live: Live
    ) -> Rows:
        """Multiplies each row by its own matrix of the stack."""

    @abstractmethod
    def rms_norm(self, x: Array, weight: Array, epsilon: float, live: Live) -> Array:
        """Normalises the last axis."""

    @abstractmethod
    def layer_norm(
        self, x: Rows, weight: Array, bias: Array, epsilon: float, live: Live
    ) -> Rows: ...

    @abstractmethod
    def swiglu(self, x: Rows, live: Live) -> Rows:
        """silu(first half) * second half."""

    @abstractmethod
    def apply_rope(self, x: Heads, angles: Angles | None, live: Live, heads: range) -> Heads:
        """Selects some heads of `x`, and rotates as many leading pairs as there are angles."""

    @abstractmethod
    def init_kv_cache(self, pages: int, page_size: int, spec: KVCacheSpec) -> KVCache: ...

    @abstractmethod
    def write(
        self, kv_cache: KVCache, keys: Heads, values: Heads | None, metadata: AttentionMetadata
    ) -> KVCache:
        """Caches the live rows, and may clear later slots. A latent cache takes no values."""

    @abstractmethod
    def attend(
        self,
        queries: Heads,
        kv_cache: KVCache,
        metadata: AttentionMetadata,
        spec: AttentionSpec,
        sinks: Sinks = None,
    ) -> Heads:
        """Paged attention. A head's sink takes its share of the softmax, and has no value."""

    @abstractmethod
    def compact_kv(
        self, kv_cache: KVCache, metadata: AttentionMetadata, path: Int[Array, "batch path"]
    ) -> KVCache:
        """Moves the nodes of `path` to the slots that follow the prefix."""

    @abstractmethod
    def gated_delta_rule(
        self, memories: Memories, deltas: Deltas, metadata: AttentionMetadata
    ) -> tuple[Heads, Any]:
        """The gated delta rule along each row's ancestors. It leaves `memories` as they are.

        Returns the outputs, and a trace from which `update_state` can apply any one path.
        """

    @abstractmethod
    def update_state(
        self, memories: Memories, trace: Any, metadata: AttentionMetadata, kept: Live
    ) -> Memories:
        """Applies the `kept` rows, which form one path in each sequence, to `memories`."""


@partial(jax.jit, static_argnums=0)
def _compact_kv(
    kernels: Kernels, kv_cache: KVCache, metadata: AttentionMetadata, path: Int[Array, "batch path"]
) -> KVCache:
    """Jitted so that it is traced once for all layers."""
    return kernels.compact_kv(kv_cache, metadata, path)
