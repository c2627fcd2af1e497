"""The coarse steps of `Kernels`, where no family's test reaches: activations in bfloat16."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest

from specjax.ops.platforms.select import choose_platform
from specjax.ops.reference import ReferenceKernels
from tests.support.gemma4 import write_gemma4
from tests.support.passes import Model, random_text
from tests.support.qwen3_5 import write_qwen3_5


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
