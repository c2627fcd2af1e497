"""What the H100's compiler makes of the Hopper kernels that a Llama's round does not have."""

from functools import partial

import jax
import jax.numpy as jnp
import pytest

from specjax.core.arrays import size_in_bytes
from specjax.core.attention_metadata import AttentionMetadata
from specjax.core.quantized import INT8
from specjax.jobs.compile import compilers
from specjax.jobs.compile.chips import CHIPS
from specjax.jobs.compile.job import CompileJob, absent_platform
from specjax.jobs.compile.launches import count_launches
from specjax.ops.lowering import FlatModules
from specjax.ops.reference.matrices import DenseMatrix
from specjax.ops.specs import AttentionSpec, AttentionWeights, KVCacheSpec, Norm, Projection
from tests.support.engines import lower_round
from tests.support.kernel_steps import latent_step
from tests.support.shapes import GPT_OSS, QWEN3_5_35B, write_config

pytestmark = pytest.mark.long


@pytest.fixture(autouse=True)
def compiler():
    with compilers.without_hardware():
        if jax.__version_info__ < (0, 12) or not compilers.targets("gpu", "h100", 1):
            pytest.skip("It needs CUDA's compiler, and a JAX whose kernels state what they read")
        yield


def test_a_token_reads_only_its_own_experts_and_memory(tmp_path):
    job = CompileJob(write_config(tmp_path, QWEN3_5_35B), CHIPS["cuda"], {"drafter": None})
    compiled = lower_round(job.lowering, 1, job.lowering.sizes.contexts.sizes[-1]).compile()
    launches = count_launches(compiled)
    assert (launches.conditionals, launches.whiles) == (0, 0)
    assert not [each for each in launches.launches if each.kind == "library"]

    target = job.shard.target
    used = sum(size_in_bytes(layer.mlp.stack) for layer in target.layers) * 8 // 256
    others = target.bytes_per_pass - used
    # All that is not another weight counts as experts: activations, logits and memories too.
    assert used < launches.bytes_read - others < 1.2 * used
    assert compiled.memory_analysis().temp_size_in_bytes < used / 4


@pytest.mark.parametrize(("dim", "cache", "pairs"), [(64, "int8", 0), (512, "bfloat16", 256)])
def test_prefill_compiles_with_int8_weights_and_the_extreme_heads(dim, cache, pairs):
    platform = absent_platform(CHIPS["cuda"], {})
    kernels = platform.kernels.for_weights(jnp.bfloat16)
    spec = AttentionSpec(3, KVCacheSpec(1, dim, dim, cache), scale=0.1, window=99)
    shape = jax.ShapeDtypeStruct

    def layer(_, x, values, scales, kv_cache, table, start):
        metadata = AttentionMetadata.causal(table, start, start, x.shape[1])
        projection = Projection(DenseMatrix(values, scales, x.dtype, quant=INT8))
        projected = kernels.norm_linear(x, Norm(scales[:64], 1e-6), projection, metadata.live)
        angles = (x[..., :1] * scales[:pairs],) * 2
        weights = AttentionWeights(sinks=scales[:3])
        output, kv_cache = kernels.attention(projected, kv_cache, metadata, spec, weights, angles)
        return output, kernels.compact_kv_caches([kv_cache], metadata, table)

    arguments = (
        *(shape((1, 300, 64), jnp.bfloat16), shape((5 * dim, 64), jnp.int8)),
        shape((5 * dim,), jnp.float32),
        jax.eval_shape(partial(kernels.init_kv_cache, 9, 64, spec.cache)),
        *(shape((1, 8), jnp.int32), shape((1,), jnp.int32)),
    )
    launches = count_launches(FlatModules((), platform).lower(layer, arguments).compile())
    assert {"linear", "rope_and_write", "attend_tile", "compact_kv"} <= set(launches.by_name)


def test_four_bit_weights_are_never_written_out(tmp_path):
    """The experts are in MXFP4, and attention has int4 with zero points."""
    options = {"drafter": None, "quantize": "int4", "attention": "pallas"}
    job = CompileJob(write_config(tmp_path, GPT_OSS), CHIPS["cuda"], options)
    compiled = lower_round(job.lowering, 1, job.lowering.sizes.contexts.sizes[0]).compile()
    assert count_launches(compiled).whiles == 0
    assert compiled.memory_analysis().temp_size_in_bytes < 2880 * 2880 / 2


def test_latent_attention_fits_in_shared_memory():
    platform = absent_platform(CHIPS["cuda"], {})
    step, arrays = latent_step(platform.kernels.for_weights(jnp.bfloat16), heads=16, rows=4)
    program = FlatModules((), platform).lower(lambda _, *each: step(*each), arrays)
    assert {"attend_lane", "attend_node"} <= set(count_launches(program.compile()).by_name)
