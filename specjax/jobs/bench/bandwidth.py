"""How fast the device reads its memory."""

import time

import jax
import jax.numpy as jnp
import numpy as np

from specjax.ops.api import Platform

_SHAPE = 32768, 4096  # 512 MB, beyond any cache


def measure_bandwidth(platform: Platform) -> float:
    """The best rate, in bytes a second, of a one-row product, whose arithmetic is negligible."""
    with jax.default_device(platform.device):
        matrix = platform.kernels.pack(np.broadcast_to(np.float32(1), _SHAPE), np.float32)
        row = jnp.ones((1, 1, _SHAPE[1]), jnp.float32)
        live = jnp.ones((1, 1), bool)
    product = jax.jit(platform.kernels.linear)
    seconds = []
    for _ in range(60):
        began = time.perf_counter()
        product(row, matrix, live, None, None).block_until_ready()
        seconds.append(time.perf_counter() - began)
    return 4 * _SHAPE[0] * _SHAPE[1] / min(seconds)
