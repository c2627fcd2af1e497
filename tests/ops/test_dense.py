"""The CPU kernels that treat each token alone, on every instruction set of this processor."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest

from specjax.core.quantized import INT4, INT8, QUANTIZE, QuantizedMatrix
from specjax.ops.cpu.kernels import CpuKernels
from specjax.ops.reference import ReferenceKernels
from tests.support.quantized import CODINGS

pytestmark = pytest.mark.usefixtures("instruction_set")
kernels = CpuKernels()
reference = ReferenceKernels()
# The type of each format's products, and any quantisation. With four bits, only float32 is exact.
FORMATS = {name: (name, None) for name in ("float32", "bfloat16", "float16")}
FORMATS |= {name: ("float32", spec) for name, spec in QUANTIZE.items()}
FORMATS["int4 in bfloat16"] = "bfloat16", INT4


def normal(*shape, seed=0):
    return jnp.asarray(np.random.default_rng(seed).normal(size=shape), jnp.float32)


def held(values, name):
    dtype, quant = FORMATS[name]
    values = np.asarray(values).astype(dtype)
    return kernels.quantize(values, quant) if quant else values


def weights_of(matrix):
    return np.float64(matrix.dequantize() if isinstance(matrix, QuantizedMatrix) else matrix)


def packed(values, name, by=kernels):
    *experts, _, inputs = values.shape
    return by.pack(held(values.reshape(-1, inputs), name), FORMATS[name][0], *experts)


def on_int8_grid(x):
    """Inputs that survive being rounded in groups of 32."""
    return jnp.clip(jnp.round(x * 32), -127, 127).at[..., ::32].set(127) / 32


def all_live(x):
    return jnp.ones(x.shape[:2], bool)


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (64, 256), (75, 601)])
def test_linear_is_the_product(name, outputs, inputs):
    matrix = packed(normal(outputs, inputs), name)
    x = normal(2, 7, inputs, seed=1)
    bias = normal(outputs, seed=2)
    residual = normal(2, 7, outputs, seed=3)
    if matrix.rounds_inputs:
        x = on_int8_grid(x)
    product = np.float64(x) @ weights_of(held(normal(outputs, inputs), name)).T
    found = kernels.linear(x, matrix, all_live(x), bias, residual)
    tolerance = 5e-3 if name == "int8" else 2e-4
    np.testing.assert_allclose(found, product + bias + residual, atol=tolerance)


@pytest.mark.parametrize("name", FORMATS)
def test_packing_holds_the_values_that_the_reference_holds(name):
    values = np.array(normal(75, 50)).astype(FORMATS[name][0])
    values[3], values[4, :2] = 0, (1e-7, -6e-5)  # float16 holds these as subnormals
    expected = weights_of(held(values, name))
    for each in (kernels, reference):
        found = each.embed(packed(values, name, each), jnp.arange(75)[None])
        np.testing.assert_allclose(found[0], expected, rtol=1e-6)


def test_the_kernels_quantise_to_int4_as_the_reference_does():
    """They round ties differently, so a few weights may differ."""
    values = np.array(normal(300, 550) * jnp.exp(3 * normal(1, 550)))
    values[7] = 0
    found, expected = (each.quantize(values, INT4).dequantize() for each in (kernels, reference))
    assert np.isclose(found, expected, rtol=1e-6, atol=0).mean() > 0.999


def test_the_kernels_quantise_to_int8_as_the_reference_does():
    values = np.array(normal(300, 50)).astype("bfloat16")
    found, expected = (each.quantize(values, INT8) for each in (kernels, reference))
    np.testing.assert_array_equal(found.dequantize(), expected.dequantize())


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", CODINGS)
def test_every_coding_is_multiplied_as_its_weights_are(name, dtype):
    """The last panel, chunk and group are partial."""
    matrix = QuantizedMatrix.random(CODINGS[name], 3 * 40, 272)
    weights = weights_of(matrix).reshape(3, 40, -1)
    x = on_int8_grid(normal(1, 14, 272))
    experts = jnp.arange(14)[None] % 3
    expected = np.einsum("bri,broi->bro", np.float64(x), weights[experts])
    found = kernels.linear_by_expert(x, kernels.pack(matrix, dtype, 3), experts, all_live(x))
    np.testing.assert_allclose(found, expected, atol=2e-5)
    found = reference.linear_by_expert(x, reference.pack(matrix, dtype, 3), experts, all_live(x))
    np.testing.assert_allclose(found, expected, atol=2e-5 if dtype == "float32" else 0.02)


@pytest.mark.parametrize("name", FORMATS)
def test_each_row_meets_its_own_expert(name):
    values = np.asarray(normal(5, 75, 50)).astype(FORMATS[name][0])
    x = normal(2, 20, 50, seed=1)
    experts = jnp.abs(normal(2, 20, seed=2) * 3).astype(int) % 4
    live = normal(2, 20, seed=3) > -1
    each = [kernels.linear(x, packed(one, name), live, None, None) for one in values]
    expected = np.take_along_axis(np.stack(each), np.asarray(experts)[None, ..., None], 0)[0]
    found = kernels.linear_by_expert(x, packed(values, name), experts, live)
    np.testing.assert_array_equal(found[live], expected[live])
    found = reference.linear_by_expert(x, packed(values, name, reference), experts, live)
    np.testing.assert_allclose(found[live], expected[live], atol=0.2 if "16" in name else 5e-3)


@pytest.mark.parametrize(("name", "code", "weight"), [("gptq", 15, 7), ("mxfp4", 7, 6)])
def test_sums_of_four_bit_codes_do_not_overflow(name, code, weight):
    spec = dataclasses.replace(CODINGS[name], has_zeros=False)
    codes = np.full((1, 64), code, np.uint8)
    scales = np.ones((1, spec.groups(64))).astype(spec.scale_type)
    matrix = kernels.pack(QuantizedMatrix(spec, codes, np.ones(1, "f"), scales), "bfloat16")
    x = jnp.ones((1, 1, 64))
    np.testing.assert_allclose(
        kernels.linear(x, matrix, all_live(x), None, None), 64 * weight, 1e-6
    )


def test_int8_sums_do_not_overflow():
    x = jnp.ones((1, 1, 8192))
    found = kernels.linear(x, packed(np.ones((2, 8192)), "int8"), all_live(x), None, None)
    np.testing.assert_allclose(found, 8192, rtol=1e-5)


@pytest.mark.parametrize("name", FORMATS)
def test_a_row_does_not_depend_on_the_others(name):
    matrix = packed(normal(75, 601), name)
    x = normal(1, 150, 601, seed=1)
    together = kernels.linear(x, matrix, all_live(x), None, None)
    for count in (*range(1, 18), 33, 129):
        live = jnp.asarray(np.random.default_rng(count).permutation(150) < count)[None]
        found = kernels.linear(jnp.where(live[..., None], x, jnp.nan), matrix, live, None, None)
        np.testing.assert_array_equal(found[live], together[live])


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("fault", [np.nan, np.inf])
def test_what_is_not_finite_stays_so(name, fault):
    x = normal(1, 2, 40)
    weights = normal(5, 40)
    found = kernels.linear(
        x.at[0, 1, 37].set(fault), packed(weights, name), all_live(x), None, None
    )
    assert np.isfinite(found).tolist() == [[[True] * 5, [False] * 5]]
    found = kernels.linear(x, packed(weights.at[4, 37].set(fault), name), all_live(x), None, None)
    assert np.isfinite(found).tolist() == [[[True] * 4 + [False]] * 2]


@pytest.mark.parametrize("width", [2, 64, 70])
def test_rowwise_kernels_agree_with_the_reference(width):
    x = 30 * normal(2, 3, width)
    heads = normal(2, 3, 4, width)
    angles = normal(2, 3, width // 2)
    live = all_live(x)
    calls = [
        ("rms_norm", x, normal(width), 1e-5, live),
        ("rms_norm", heads / 1e3, normal(width), 1e-5, live),
        ("swiglu", x, live),
        ("apply_rope", heads, (jnp.cos(angles), jnp.sin(angles)), live, range(1, 3)),
        ("apply_rope", heads, None, live, range(3, 4)),
    ]
    for name, *arguments in calls:
        found, expected = (getattr(k, name)(*arguments) for k in (kernels, reference))
        np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-6, err_msg=name)
