"""Each kernel passes JAX's lowering for its hardware, which checks layouts and shared memory."""

import functools

import jax
import numpy as np
import pytest
from jax.sharding import AbstractDevice, AbstractMesh

from pallas_kernels.tpu.problem import AttentionMetadata
from specjax.jobs.compile.chips import CHIPS

TARGETS = {"tpu": ("tpu-v5e", "tpu", "tpu_custom_call"), "gpu": ("cuda", "cuda", "mosaic_gpu")}


@pytest.mark.long
@pytest.mark.parametrize(
    ("dim", "rows", "window"),
    [(64, 1, None), (128, 512, None), (256, 9, 100), (448, 1, None), (512, 33, 100)],
)
def test_it_lowers(family, kernel, dim, rows, window):
    name, platform, call = TARGETS[family]
    shape = jax.ShapeDtypeStruct
    integers = (shape(sizes, np.int32) for sizes in ((2, 64), (2,), (2, rows)))
    metadata = AttentionMetadata(*integers, shape((2, rows, rows), bool), shape((2, rows), bool))
    arrays = shape((2, rows, 8, dim), np.float32), shape((99, 64, 4 * dim), "bfloat16"), metadata
    attend = jax.jit(functools.partial(kernel.attend, scale=0.1, window=window))
    device = AbstractDevice(CHIPS[name].device_kind, 1, CHIPS[name].platform)
    with jax.sharding.use_abstract_mesh(AbstractMesh((), (), abstract_device=device)):
        traced = attend.trace(*arrays, sinks=window and shape((8,), np.float32))
        assert call in traced.lower(lowering_platforms=(platform,)).as_text()
