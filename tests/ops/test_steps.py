"""The coarse steps of `Kernels`, where no family's test reaches: fusion, and 16-bit activations."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest

from specjax.ops.cpu.kernels import CpuKernels
from specjax.ops.kernels import Kernels
from specjax.ops.platforms.select import choose_platform
from specjax.ops.reference import ReferenceKernels
from tests.support.checkpoints import write_checkpoint
from tests.support.gemma4 import write_gemma4
from tests.support.passes import Model, random_text
from tests.support.qwen3_5 import write_qwen3_5


class Unfused(CpuKernels):
    gated_mlp = Kernels.gated_mlp
    attention = Kernels.attention

    def norm_linear(self, x, norm, projection, live, residual=None):
        return super().norm_linear(self.normalize(x, norm, live), None, projection, live, residual)


@pytest.mark.parametrize("family", ["Qwen2", "Qwen3"])
def test_the_cpus_fused_steps_keep_every_bit(family, tmp_path):
    """One family has biases, and the other norms its heads."""
    folder = write_checkpoint(tmp_path, family)
    unfused = dataclasses.replace(choose_platform("cpu"), kernels=Unfused())
    text = random_text(40)
    np.testing.assert_array_equal(Model(folder).logits(text), Model(folder, unfused).logits(text))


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
