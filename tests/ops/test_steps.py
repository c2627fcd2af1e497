"""The coarse steps of `Kernels`, where no family's test reaches: cache layouts and bfloat16."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

from specjax import SpecjaxError
from specjax.core.attention_metadata import AttentionMetadata
from specjax.ops.platforms.select import choose_platform
from specjax.ops.reference import ReferenceKernels
from specjax.ops.specs import AttentionSpec, AttentionWeights, KVCacheSpec
from tests.support.gemma4 import write_gemma4
from tests.support.passes import Model, random_text
from tests.support.qwen3_5 import write_qwen3_5

HEADS = 4
KV_HEADS = 2
KEY_DIM = 12
VALUE_DIM = 8
ROWS = 9
PAIRS = 2


def rotated(heads, radians):
    a, b, rest = np.split(heads, [PAIRS, 2 * PAIRS], axis=-1)
    cos = np.cos(radians)[:, None]
    sin = np.sin(radians)[:, None]
    return np.concatenate([a * cos - b * sin, b * cos + a * sin, rest], axis=-1)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("int8", 0.05)])
@pytest.mark.parametrize("value_in_key", [False, True])
def test_values_may_be_narrower_than_keys_or_lie_inside_them(value_in_key, dtype, tolerance):
    random = np.random.default_rng(0)
    queries = random.normal(size=(ROWS, HEADS, KEY_DIM))
    keys = random.normal(size=(ROWS, KV_HEADS, KEY_DIM))
    values = random.normal(size=(ROWS, KV_HEADS, VALUE_DIM))
    radians = random.normal(size=(ROWS, PAIRS))
    projections = [queries, keys, values]
    if value_in_key:
        values = keys[..., -VALUE_DIM:].copy()
        projections.pop()

    scores = np.einsum(
        "rhd,shd->hrs", rotated(queries, radians), rotated(keys, radians).repeat(2, 1)
    )
    weights = special.softmax(np.where(np.tri(ROWS), 0.3 * scores, -np.inf), axis=-1)
    expected = np.einsum("hrs,shd->rhd", weights, values.repeat(2, 1)).reshape(ROWS, -1)

    kernels = ReferenceKernels()
    cache = KVCacheSpec(KV_HEADS, KEY_DIM, VALUE_DIM, dtype, value_in_key)
    spec = AttentionSpec(HEADS, cache, 0.3, projections="qk" if value_in_key else "qkv")

    @jax.jit
    def attention(projected):
        table = jnp.array([[3, 1, 2]])
        start = jnp.array([0])
        count = jnp.array([ROWS])
        metadata = AttentionMetadata.causal(table, start, count, ROWS)
        angles = (jnp.cos(radians)[None], jnp.sin(radians)[None])
        kv_cache = kernels.init_kv_cache(4, 4, cache)
        return kernels.attention(projected, kv_cache, metadata, spec, AttentionWeights(), angles)

    projected = np.hstack([each.reshape(ROWS, -1) for each in projections])
    projected[-1, -1] = np.inf  # the last row's value, which must spoil no earlier row
    (found,), kv_cache = attention(projected[None])
    np.testing.assert_allclose(found[:-1], expected[:-1], atol=tolerance)
    assert np.isnan(found[-1]).any()
    assert kv_cache.entries.shape[-1] == projected.shape[-1] - HEADS * KEY_DIM


@pytest.mark.parametrize("attention", ["auto", "interpret-tpu"])
def test_other_back_ends_refuse_such_a_cache(attention):
    platform = choose_platform("cpu", {"attention": attention})
    with pytest.raises(SpecjaxError, match="keys and values of one width"):
        platform.kernels.init_kv_cache(4, platform.page_size, KVCacheSpec(2, 128, 64, "bfloat16"))


@pytest.mark.parametrize("write", [write_gemma4, write_qwen3_5])
def test_activations_in_bfloat16(write, tmp_path):
    folder = write(tmp_path)
    text = random_text(20)
    kernels = ReferenceKernels(activation_dtype=jnp.bfloat16)
    model = Model(folder, dataclasses.replace(choose_platform("reference"), kernels=kernels))
    logits, *taps = model.read([text], taps=tuple(range(model.target.depth + 1)))
    for tap in taps:
        np.testing.assert_array_equal(tap, tap.astype(jnp.bfloat16).astype(np.float32))
    exact = Model(folder).logits(text)
    assert logits.dtype == np.float32
    assert np.linalg.norm(logits[0] - exact) < 0.08 * np.linalg.norm(exact)
