import jax
import numpy as np

from specjax.core.arrays import rounded


def test_a_rounded_product_is_not_fused_with_a_sum():
    a, b, c = np.random.default_rng(0).normal(size=(3, 7, 333)).astype(np.float32)
    np.testing.assert_array_equal(jax.jit(lambda a, b, c: rounded(a * b) + c)(a, b, c), a * b + c)
