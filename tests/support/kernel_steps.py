"""Steps of `Kernels` at real sizes, each as a function and the shapes of its arguments."""

import jax
import jax.numpy as jnp

from specjax.core.attention_metadata import AttentionMetadata
from specjax.ops.reference.attention import KVCache
from specjax.ops.reference.dense import DenseMatrix
from specjax.ops.specs import SILU, Routes

Shape = jax.ShapeDtypeStruct


def attention_step(kernels, dim, rows, window, dtype):
    """A write, attention and a commit, for 8 key heads. With a window, there are sinks too."""

    def step(kv_cache, queries, keys, metadata, sinks, path):
        kv_cache = kernels.write(kv_cache, keys, keys, metadata)
        output = kernels.attend(queries, kv_cache, metadata, 0.1, window, sinks)
        return kernels.compact_kv(kv_cache, metadata, path + (output.sum() > 0)), output

    scales = Shape((999, 64, 16), "float32") if dtype == "int8" else None
    integers = (Shape(sizes, "int32") for sizes in ((2, 64), (2,), (2, rows)))
    return step, (
        KVCache(Shape((999, 64, 16 * dim), dtype), scales),
        Shape((2, rows, 32, dim), "float32"),
        Shape((2, rows, 8, dim), "float32"),
        AttentionMetadata(*integers, Shape((2, rows, rows), bool), Shape((2, rows), bool)),
        Shape((32,), "float32") if window else None,
        Shape((2, min(rows, 6)), "int32"),
    )


def experts_step(kernels, tokens, experts, width, inner, dtype, quantized):
    """Each token has two experts."""

    def step(x, gate_up, down, routes, live):
        return kernels.routed_experts(x, gate_up, down, SILU, routes, live)

    def stack(outputs, inputs):
        values = Shape((experts, outputs, inputs), "int8" if quantized else dtype)
        scales = Shape((experts, outputs), "float32") if quantized else None
        return DenseMatrix(values, scales, jnp.dtype(dtype))

    return step, (
        Shape((1, tokens, width), "float32"),
        stack(2 * inner, width),
        stack(width, inner),
        Routes(Shape((1, tokens, 2), "int32"), Shape((1, tokens, 2), "float32")),
        Shape((1, tokens), bool),
    )
