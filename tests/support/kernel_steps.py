"""Steps of `Kernels` at real sizes, each as a function and the shapes of its arguments."""

import jax
import jax.numpy as jnp
import numpy as np

from specjax.core.attention_metadata import AttentionMetadata
from specjax.ops.pallas.cases import normal, random_matrix
from specjax.ops.reference import ReferenceKernels
from specjax.ops.reference.attention import KVCache
from specjax.ops.reference.matrices import abstract_matrix
from specjax.ops.specs import SILU, AttentionSpec, AttentionWeights, KVCacheSpec, Routes

Shape = jax.ShapeDtypeStruct


def attention_step(kernels, dim, rows, window, dtype):
    """A write, attention and a commit, for 8 key heads. A window comes with sinks and a cap."""

    def step(kv_cache, queries, keys, metadata, sinks, path):
        kv_cache = kernels.write(kv_cache, keys, keys, metadata)
        spec = AttentionSpec(32, KVCacheSpec(8, dim, dim, dtype), 0.1, window, score_cap=window)
        output = kernels.attend(queries, kv_cache, metadata, spec, sinks)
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


def latent_step(kernels, heads, rows):
    """As `attention_step`, with DeepSeek-V3's cache."""
    spec = AttentionSpec(heads, KVCacheSpec(1, 576, 512, "bfloat16"), 0.1, projections="qk")

    def step(kv_cache, projected, angles, metadata, path):
        arrays = (projected, kv_cache, metadata, spec, AttentionWeights(), (angles, angles))
        output, kv_cache = kernels.attention(*arrays)
        return kernels.compact_kv_caches([kv_cache], metadata, path + (output.sum() > 0)), output

    integers = (Shape(sizes, "int32") for sizes in ((2, 64), (2,), (2, rows)))
    return step, (
        jax.eval_shape(lambda: kernels.init_kv_cache(999, 64, spec.cache)),
        Shape((2, rows, (heads + 1) * 576), "float32"),
        Shape((2, rows, 32), "float32"),
        AttentionMetadata(*integers, Shape((2, rows, rows), bool), Shape((2, rows), bool)),
        Shape((2, min(rows, 6)), "int32"),
    )


def experts_step(kernels, tokens, experts, width, inner, dtype, quant):
    """Each token has two experts."""

    def step(x, gate_up, down, routes, live):
        return kernels.routed_experts(x, gate_up, down, SILU, routes, live)

    def stack(outputs, inputs):
        return abstract_matrix((experts, outputs, inputs), dtype, quant)

    return step, (
        Shape((1, tokens, width), "float32"),
        stack(2 * inner, width),
        stack(width, inner),
        Routes(Shape((1, tokens, 2), "int32"), Shape((1, tokens, 2), "float32")),
        Shape((1, tokens), bool),
    )


def check_skipped_experts(kernels, held):
    """The route that is not held names expert 0, whose weights are NaN."""
    stacks = [random_matrix((3, size, 128), "bfloat16") for size in (256, 128)]
    x = normal(0, 1, 1, 128, dtype=kernels.activation_dtype)
    live = np.ones((1, 1), bool)
    experts = np.array([[[0, 2]]], np.int32)
    held = np.array([[held]])

    def run(kernels, stacks, routes):
        step = jax.jit(kernels.routed_experts, static_argnums=3)
        return np.float32(step(x, *stacks, SILU, routes, live))

    poisoned = [each.replace(values=jnp.asarray(each.values).at[0].set(np.nan)) for each in stacks]
    found = run(kernels, poisoned, Routes(experts, np.ones(held.shape, np.float32), held))
    expected = run(ReferenceKernels(), stacks, Routes(experts, np.float32(held)))
    np.testing.assert_allclose(found, expected, atol=3e-2)
