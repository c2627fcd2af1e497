"""`Kernels` on the CPU. Each row's result is independent of the others, and dead rows are free."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from specjax.core.attention_metadata import AttentionMetadata
from specjax.ops.api import Deltas, Heads, Live, Memories, Rows, Sinks
from specjax.ops.cpu.library import kernel
from specjax.ops.cpu.panels import PANEL, PanelMatrix, padded
from specjax.ops.cpu.panels import pack as pack


def _optional(array: Array | None) -> Array | np.ndarray:
    return np.zeros(0, np.float32) if array is None else _floats(array)


def _floats(array: Array) -> Array:
    return array.astype(jnp.float32)


def _ints(*arrays: Array) -> list[Array]:
    return [array.astype(jnp.int32) for array in arrays]


def _check_rows(x: Array, live: Live, width: int) -> None:
    # The kernels trust their operands, and a drafter may call them through the target.
    if x.shape[:2] != live.shape or x.shape[-1] != width or live.dtype != bool:
        raise ValueError(f"Expected rows of shape {(*live.shape, width)}, but got {x.shape}.")


def embed(matrix: PanelMatrix, tokens: Int[Array, "batch rows"]) -> Rows:
    return kernel("embed", (*tokens.shape, matrix.inputs))(
        matrix.panels,
        _optional(matrix.scales),
        *_ints(tokens),
        outputs=np.int64(matrix.outputs),
        inputs=np.int64(matrix.inputs),
    )


def linear(
    x: Rows, matrix: PanelMatrix, live: Live, bias: Array | None, residual: Rows | None
) -> Rows:
    _check_rows(x, live, matrix.inputs)
    return kernel("linear", (*live.shape, matrix.outputs))(
        *(matrix.panels, _optional(matrix.scales)),
        *(_floats(x), live, _optional(bias), _optional(residual)),
        outputs=np.int64(matrix.outputs),
        inputs=np.int64(matrix.inputs),
    )


def linear_by_expert(
    x: Rows, stack: PanelMatrix, experts: Int[Array, "batch rows"], live: Live
) -> Rows:
    _check_rows(x, live, stack.inputs)
    return kernel("linear_by_expert", (*live.shape, stack.outputs))(
        *(stack.panels, _optional(stack.scales), _floats(x), *_ints(jnp.where(live, experts, -1))),
        outputs=np.int64(stack.outputs),
        inputs=np.int64(stack.inputs),
    )


def rms_norm(x: Array, weight: Array, epsilon: float, live: Live) -> Array:
    _check_rows(x, live, len(weight))
    return kernel("rms_norm", x.shape)(
        _floats(x), live, _floats(weight), epsilon=np.float32(epsilon)
    )


def layer_norm(x: Rows, weight: Array, bias: Array, epsilon: float, live: Live) -> Rows:
    _check_rows(x, live, len(weight))
    return kernel("layer_norm", x.shape)(
        _floats(x), live, _floats(weight), _floats(bias), epsilon=np.float32(epsilon)
    )


def swiglu(x: Rows, live: Live) -> Rows:
    return kernel("swiglu", (*live.shape, x.shape[-1] // 2))(_floats(x), live)


def apply_rope(x: Heads, cos: Rows, sin: Rows, live: Live, heads: range) -> Heads:
    return kernel("rotate", (*live.shape, len(heads), x.shape[-1]))(
        *(_floats(x), live, _floats(cos), _floats(sin)),
        first=np.int64(heads.start),
        heads=np.int64(x.shape[2]),
    )


def init_kv_cache(pages: int, page_size: int, heads: int, dim: int, dtype: Any) -> Array:
    if page_size != PANEL:
        raise ValueError(f"The CPU kernels need pages of {PANEL} slots, but got {page_size}.")
    scale_bytes = 4 * (jnp.dtype(dtype) == jnp.int8)
    return kernel(
        "allocate", (pages, heads, 2, padded(dim) + scale_bytes, PANEL), dtype, fresh=True
    )()


def write(kv_cache: Array, keys: Heads, values: Heads, metadata: AttentionMetadata) -> Array:
    return kernel("write", kv_cache.shape, kv_cache.dtype, in_place=True)(
        *(kv_cache, *_ints(metadata.page_table, metadata.prefix_lengths), metadata.live),
        *(_floats(keys), _floats(values)),
        nodes=np.int64(metadata.positions.shape[1]),
    )


def compact_kv(
    kv_cache: Array, metadata: AttentionMetadata, path: Int[Array, "batch path"]
) -> Array:
    return kernel("keep", kv_cache.shape, kv_cache.dtype, in_place=True)(
        kv_cache, *_ints(metadata.page_table, metadata.prefix_lengths, path)
    )


def attend(
    queries: Heads,
    kv_cache: Array,
    metadata: AttentionMetadata,
    scale: float,
    window: int | None,
    sinks: Sinks = None,
) -> Heads:
    return kernel("attend", queries.shape)(
        *(kv_cache, *_ints(metadata.page_table, metadata.prefix_lengths), metadata.live),
        *(_floats(queries), *_ints(metadata.positions), metadata.mask, _optional(sinks)),
        nodes=np.int64(metadata.positions.shape[1]),
        window=np.int64(window or 0),
        scale=np.float32(scale),
    )


def gated_delta_rule(
    memories: Memories, deltas: Deltas, metadata: AttentionMetadata
) -> tuple[Heads, Any]:
    assert metadata.seats is not None
    operands = *_ints(metadata.seats, metadata.prefix_lengths), *map(_floats, deltas)
    outputs = kernel("recur", deltas.values.shape)(
        memories, *operands, metadata.live, metadata.mask
    )
    return outputs, (operands, outputs)


def update_state(
    memories: Memories, trace: Any, metadata: AttentionMetadata, kept: Live
) -> Memories:
    operands, outputs = trace  # the latter only orders it after the read, which spares a copy
    return kernel("remember", memories.shape, in_place=True)(memories, *operands, kept, outputs)
