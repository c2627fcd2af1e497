"""`Kernels` on the CPU. Each row's result is independent of the others, and padding is free."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from specjax.core.attention_metadata import AttentionMetadata
from specjax.core.packing import Group, Metadata, PackedMetadata
from specjax.core.quantized import INT4, INT8, QuantizedMatrix, QuantSpec
from specjax.ops.cpu import panels
from specjax.ops.cpu.library import absent, fused_kernel, kernel
from specjax.ops.cpu.panels import PANEL, PanelMatrix, padded
from specjax.ops.kernels import Kernels, cast, scaled
from specjax.ops.specs import (
    SILU,
    Activation,
    Angles,
    AttentionSpec,
    AttentionWeights,
    Deltas,
    Heads,
    KVCacheSpec,
    Live,
    Memories,
    Norm,
    Projection,
    Rows,
    Sinks,
)

_SCALE_BYTES = 4  # of the float32 scale of each key and value in an int8 cache
_BLOCK = 64  # numbers: a multiple of every vector width


def _floats(array: Any) -> Any:
    """An operand in float32. The kernels take an empty one for None."""
    return absent(np.float32) if array is None else cast(array, jnp.float32)


def _ints(array: Any) -> Any:
    return absent(np.int32) if array is None else cast(array, jnp.int32)


def _like(array: Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(array.shape, array.dtype)


def _float_results(*shapes: tuple[int, ...]) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]


def _check_rows(x: Array, live: Live, width: int) -> None:
    # The kernels trust their operands, and a drafter may call them through the target.
    if x.shape[:2] != live.shape or x.shape[-1] != width or live.dtype != bool:
        raise ValueError(f"Expected rows of shape {(*live.shape, width)}, but got {x.shape}.")


class _Sequences(NamedTuple):
    """The sequences of one call, and where their rows lie in the activations.

    The kernels read a group's rows where they lie among the flat tokens, so nothing is gathered.
    """

    metadata: AttentionMetadata
    shape: tuple[int, ...]  # the leading axes of the call's result
    offsets: Array | None = None  # of each sequence's first row; None in a rectangle

    @classmethod
    def of_rectangle(cls, metadata: AttentionMetadata) -> "_Sequences":
        return cls(metadata, metadata.live.shape)

    @classmethod
    def of_group(cls, group: Group) -> "_Sequences":
        metadata = group.metadata
        offsets = group.offsets
        if not group.is_dense:  # too many live rows must not lead a kernel outside its arrays
            flat_index = offsets[:, None] + jnp.arange(metadata.live.shape[1])
            fits = flat_index < group.start + group.size
            metadata = metadata.replace(live=metadata.live & fits)
        return cls(metadata, (1, group.size), offsets)


class _Trace(NamedTuple):
    """What `update_state` needs of a pass of the gated delta rule."""

    deltas: Deltas
    offsets: Array | None
    outputs: Array  # not read, but it orders the update after the pass, which spares a copy


class CpuKernels(Kernels):
    """Each method passes its operands in the order in which native/handlers.cc takes them."""

    packs_on_host = True
    pack = staticmethod(panels.pack)

    def pack_parts(self, parts: list[np.ndarray], dtype: Any) -> PanelMatrix:
        if any(len(part) % PANEL for part in parts[:-1]):
            return super().pack_parts(parts, dtype)
        return panels.pack_parts(parts)

    def quantize(self, values: np.ndarray, spec: QuantSpec) -> QuantizedMatrix:
        return (
            panels.quantize(values, spec)
            if spec in (INT8, INT4)
            else super().quantize(values, spec)
        )

    # The coarse steps run their primitives in one call, with the same bits, since each call costs
    # XLA as long as a small product takes.

    def norm_linear(
        self,
        x: Rows,
        norm: Norm | None,
        projection: Projection,
        live: Live,
        residual: Rows | None = None,
    ) -> Rows:
        matrix = projection.matrix
        _check_rows(x, live, matrix.inputs)
        rows, epsilon, spare = self._rows_to_normalize(x, norm, live)
        results = _float_results((*live.shape, matrix.outputs), spare)
        product, _ = fused_kernel("norm_linear", results)(
            *rows,
            *matrix.operands,
            _floats(projection.bias),
            _floats(residual),
            matrix=matrix.layout,
            epsilon=epsilon,
        )
        return product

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
        if activation != SILU or scale != 1:
            return super().gated_mlp(x, norm, gate_up, down, activation, live, residual, scale)
        _check_rows(x, live, gate_up.matrix.inputs)
        rows, epsilon, spare = self._rows_to_normalize(x, norm, live)
        results = _float_results(
            (*live.shape, down.matrix.outputs),
            spare,
            (*live.shape, gate_up.matrix.outputs),
            (*live.shape, down.matrix.inputs),
        )
        output, *_ = fused_kernel("gated_mlp", results)(
            *rows,
            *gate_up.matrix.operands,
            *down.matrix.operands,
            _floats(gate_up.bias),
            _floats(down.bias),
            _floats(residual),
            gate_up=gate_up.matrix.layout,
            down=down.matrix.layout,
            epsilon=epsilon,
        )
        return output

    def _rows_to_normalize(
        self, x: Rows, norm: Norm | None, live: Live
    ) -> tuple[list[Any], np.float32, tuple[int, ...]]:
        """For `take_normalized`: its operands, its epsilon and the shape of its spare result."""
        if norm is None or norm.bias is not None:
            x = self.normalize(x, norm, live)
            return [_floats(x), live, _floats(None)], np.float32(0), (0,)
        _check_rows(x, live, len(norm.weight))
        return [_floats(x), live, _floats(norm.weight)], np.float32(norm.epsilon), x.shape

    def attention(
        self,
        projected: Rows,
        kv_cache: Array,
        metadata: Metadata,
        spec: AttentionSpec,
        weights: AttentionWeights,
        angles: Angles | None,
        gates: Heads | None = None,
    ) -> tuple[Rows, Array]:
        cache = spec.cache
        is_usual = spec.projections == "qkv" and not (cache.is_latent or spec.query_growth)
        has_extras = gates is not None or weights.v_norm is not None
        if isinstance(metadata, PackedMetadata) or has_extras or not is_usual:
            return super().attention(projected, kv_cache, metadata, spec, weights, angles, gates)

        live = metadata.live
        _check_rows(projected, live, (spec.heads + 2 * cache.heads) * cache.key_dim)
        queries = (*live.shape, spec.heads, cache.key_dim)
        keys = (*live.shape, cache.heads, cache.key_dim)
        results = [_like(kv_cache), *_float_results(queries, queries, keys, keys)]
        norms = (weights.q_norm, weights.k_norm)
        kv_cache, output, *_ = fused_kernel("attention", results, in_place=1)(
            kv_cache,
            *_page_operands(metadata),
            live,
            _floats(projected),
            *map(_floats, angles or (None, None)),
            *(_floats(norm.weight if norm else None) for norm in norms),
            _ints(metadata.positions),
            metadata.mask,
            _floats(weights.sinks),
            epsilon=np.float32(next((norm.epsilon for norm in norms if norm), 0)),
            **_attention_attributes(metadata, spec),
        )
        return scaled(output.reshape(*live.shape, -1), spec.output_scale), kv_cache

    def compact_kv_caches(
        self, kv_caches: list[Array], metadata: AttentionMetadata, path: Int[Array, "batch path"]
    ) -> list[Array]:
        results = list(map(_like, kv_caches))
        compact = fused_kernel("compact_kv", results, in_place=len(results))
        return list(compact(*kv_caches, *_page_operands(metadata), _ints(path)))

    # The primitives.

    def embed(self, matrix: PanelMatrix, tokens: Int[Array, "batch rows"]) -> Rows:
        return kernel("embed", (*tokens.shape, matrix.inputs))(
            *matrix.operands, _ints(tokens), matrix=matrix.layout
        )

    def linear(
        self, x: Rows, matrix: PanelMatrix, live: Live, bias: Array | None, residual: Rows | None
    ) -> Rows:
        return self.norm_linear(x, None, Projection(matrix, bias), live, residual)

    def linear_by_expert(
        self, x: Rows, stack: PanelMatrix, experts: Int[Array, "batch rows"], live: Live
    ) -> Rows:
        _check_rows(x, live, stack.inputs)
        return kernel("linear_by_expert", (*live.shape, stack.outputs))(
            *stack.operands, _floats(x), _ints(jnp.where(live, experts, -1)), matrix=stack.layout
        )

    def rms_norm(self, x: Array, weight: Array, epsilon: float, live: Live) -> Array:
        _check_rows(x, live, len(weight))
        return kernel("rms_norm", x.shape)(
            _floats(x), live, _floats(weight), epsilon=np.float32(epsilon)
        )

    def layer_norm(self, x: Rows, weight: Array, bias: Array, epsilon: float, live: Live) -> Rows:
        _check_rows(x, live, len(weight))
        return kernel("layer_norm", x.shape)(
            _floats(x), live, _floats(weight), _floats(bias), epsilon=np.float32(epsilon)
        )

    def softplus(self, x: Array) -> Array:
        """XLA rounds `log1p` differently in a loop's remainder, so it gets blocks of one size."""
        blocks = max(-(-x.size // _BLOCK), 2)  # a loop of one turn would be fused away
        numbers = jnp.pad(x.ravel(), (0, blocks * _BLOCK - x.size)).reshape(blocks, _BLOCK)
        return jax.lax.map(jax.nn.softplus, numbers).ravel()[: x.size].reshape(x.shape)

    def swiglu(self, x: Rows, live: Live) -> Rows:
        return kernel("swiglu", (*live.shape, x.shape[-1] // 2))(_floats(x), live)

    def apply_rope(self, x: Heads, angles: Angles | None, live: Live, heads: range) -> Heads:
        cos, sin = angles or (None, None)
        return kernel("apply_rope", (*live.shape, len(heads), x.shape[-1]))(
            _floats(x),
            live,
            _floats(cos),
            _floats(sin),
            first=np.int64(heads.start),
            heads=np.int64(x.shape[2]),
        )

    def init_kv_cache(self, pages: int, page_size: int, spec: KVCacheSpec) -> Array:
        if page_size != PANEL:
            raise ValueError(f"The CPU kernels need pages of {PANEL} slots, but got {page_size}.")
        width = padded(spec.key_dim)
        if jnp.dtype(spec.dtype) == jnp.int8:
            width += _SCALE_BYTES
        shape = (pages, spec.heads, spec.vectors // spec.heads, width, PANEL)
        return kernel("allocate", shape, spec.dtype, fresh=True)()

    def write(
        self, kv_cache: Array, keys: Heads, values: Heads | None, metadata: AttentionMetadata
    ) -> Array:
        return _write(kv_cache, keys, values, _Sequences.of_rectangle(metadata))

    def write_packed(
        self, kv_cache: Array, keys: Heads, values: Heads | None, metadata: PackedMetadata
    ) -> Array:
        for group in metadata.groups:
            kv_cache = _write(kv_cache, keys, values, _Sequences.of_group(group))
        return kv_cache

    def attend(
        self,
        queries: Heads,
        kv_cache: Array,
        metadata: AttentionMetadata,
        spec: AttentionSpec,
        sinks: Sinks = None,
    ) -> Heads:
        return _attend(queries, kv_cache, _Sequences.of_rectangle(metadata), spec, sinks)

    def attend_packed(
        self,
        queries: Heads,
        kv_cache: Array,
        metadata: PackedMetadata,
        spec: AttentionSpec,
        sinks: Sinks,
    ) -> Heads:
        outputs = [
            _attend(queries, kv_cache, _Sequences.of_group(group), spec, sinks)
            for group in metadata.groups
        ]
        return jnp.concatenate(outputs, axis=1)

    def compact_kv(
        self, kv_cache: Array, metadata: AttentionMetadata, path: Int[Array, "batch path"]
    ) -> Array:
        return self.compact_kv_caches([kv_cache], metadata, path)[0]

    def gated_delta_rule(
        self, memories: Memories, deltas: Deltas, metadata: AttentionMetadata
    ) -> tuple[Heads, Any]:
        outputs = _gated_delta_rule(memories, deltas, _Sequences.of_rectangle(metadata))
        return outputs, _Trace(deltas, None, outputs)

    def gated_delta_rule_packed(
        self, memories: Memories, deltas: Deltas, metadata: PackedMetadata
    ) -> tuple[Heads, list[Any]]:
        groups = [_Sequences.of_group(group) for group in metadata.groups]
        outputs = jnp.concatenate([_gated_delta_rule(memories, deltas, g) for g in groups], axis=1)
        return outputs, [_Trace(deltas, group.offsets, outputs) for group in groups]

    def update_state(
        self, memories: Memories, trace: Any, metadata: AttentionMetadata, kept: Live
    ) -> Memories:
        if trace.offsets is not None:  # as in `_Sequences.of_group`
            kept &= trace.offsets[:, None] + jnp.arange(kept.shape[1]) < trace.outputs.shape[1]
        return kernel("update_state", memories.shape, in_place=True)(
            memories,
            _ints(metadata.seats),
            _ints(metadata.prefix_lengths),
            *map(_floats, trace.deltas),
            kept,
            trace.outputs,
            _ints(trace.offsets),
        )


def _page_operands(metadata: AttentionMetadata) -> list[Array]:
    return [_ints(metadata.page_table), _ints(metadata.prefix_lengths)]


def _attention_attributes(metadata: AttentionMetadata, spec: AttentionSpec) -> dict[str, Any]:
    return {
        "nodes": np.int64(metadata.nodes),
        "window": np.int64(spec.window or 0),
        "scale": np.float32(spec.scale),
        "cap": np.float32(spec.score_cap or 0),
    }


def _write(kv_cache: Array, keys: Array, values: Array | None, sequences: _Sequences) -> Array:
    metadata = sequences.metadata
    return kernel("write", kv_cache.shape, kv_cache.dtype, in_place=True)(
        kv_cache,
        *_page_operands(metadata),
        metadata.live,
        _floats(keys),
        _floats(values),
        _ints(sequences.offsets),
        nodes=np.int64(metadata.nodes),
    )


def _attend(
    queries: Array,
    kv_cache: Array,
    sequences: _Sequences,
    spec: AttentionSpec,
    sinks: Array | None,
) -> Array:
    metadata = sequences.metadata
    return kernel("attend", (*sequences.shape, queries.shape[2], spec.cache.value_dim))(
        kv_cache,
        *_page_operands(metadata),
        metadata.live,
        _ints(sequences.offsets),
        _floats(queries),
        _ints(metadata.positions),
        metadata.mask,
        _floats(sinks),
        **_attention_attributes(metadata, spec),
    )


def _gated_delta_rule(memories: Array, deltas: Deltas, sequences: _Sequences) -> Array:
    metadata = sequences.metadata
    assert metadata.seats is not None
    return kernel("gated_delta_rule", (*sequences.shape, *deltas.values.shape[2:]))(
        memories,
        _ints(metadata.seats),
        _ints(metadata.prefix_lengths),
        *map(_floats, deltas),
        metadata.live,
        metadata.mask,
        _ints(sequences.offsets),
    )
