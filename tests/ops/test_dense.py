"""The CPU kernels that treat each token alone, on every instruction set of this processor."""

import jax.numpy as jnp
import numpy as np
import pytest

from specjax.ops.cpu.kernels import CpuKernels
from specjax.ops.reference import ReferenceKernels
from specjax.ops.specs import INT8

pytestmark = pytest.mark.usefixtures("instruction_set")
kernels = CpuKernels()
reference = ReferenceKernels()
FORMATS = {name: (name, None) for name in ("float32", "bfloat16", "float16")}
FORMATS["int8"] = "float32", INT8


def normal(*shape, seed=0):
    return jnp.asarray(np.random.default_rng(seed).normal(size=shape), jnp.float32)


def packed(values, name):
    dtype, quant = FORMATS[name]
    return kernels.pack(np.asarray(values).astype(dtype), quant)


def all_live(x):
    return jnp.ones(x.shape[:2], bool)


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (64, 256), (75, 601)])
def test_linear_is_the_product(name, outputs, inputs):
    matrix = packed(normal(outputs, inputs), name)
    x = normal(2, 7, inputs, seed=1)
    bias = normal(outputs, seed=2)
    residual = normal(2, 7, outputs, seed=3)
    product = np.asarray(x, np.float64) @ np.asarray(matrix.unpack(), np.float64).T
    found = kernels.linear(x, matrix, all_live(x), bias, residual)
    tolerance = 5e-3 if name == "int8" else 2e-4
    np.testing.assert_allclose(found, product + bias + residual, atol=tolerance)


@pytest.mark.parametrize("name", FORMATS)
def test_packing_holds_the_values_that_the_reference_holds(name):
    values = np.array(normal(75, 50)).astype(FORMATS[name][0])
    values[3], values[4, :2] = 0, (1e-7, -6e-5)  # float16 holds these as subnormals
    expected = reference.pack(values, FORMATS[name][1]).unpack()
    matrix = packed(values, name)
    tokens = jnp.array([[0, 3, 4, 74]])
    np.testing.assert_allclose(matrix.unpack(), expected, rtol=1e-6)
    np.testing.assert_allclose(kernels.embed(matrix, tokens), expected[tokens], rtol=1e-6)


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
    found = reference.linear_by_expert(x, reference.pack(values, FORMATS[name][1]), experts, live)
    np.testing.assert_allclose(found[live], expected[live], atol=0.1 if "16" in name else 5e-3)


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
