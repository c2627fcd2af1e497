"""Tensors for a config that comes without weights: to compile for it, or to time it."""

import math
import zlib
from collections.abc import Mapping
from functools import partial

import numpy as np

from specjax.checkpoints.hf_config import HFConfig
from specjax.checkpoints.tensors import FLOAT_TYPES, StoredTensor

_PERIOD = 1_000_003  # a prime, so that no two rows repeat each other


class _DummyTensor(StoredTensor):
    def same_values(self, other: StoredTensor) -> bool:
        return self is other


def dummy_tensors(
    shapes: Mapping[str, tuple[int, ...]], config: HFConfig
) -> dict[str, StoredTensor]:
    """In the config's type, or else bfloat16. Values are made only if they are read."""
    stated = config.get("dtype") or config.get("torch_dtype")
    dtype = next((code for code, name in FLOAT_TYPES.items() if name == stated), "BF16")
    return {
        name: _DummyTensor(shape, dtype, partial(_random, name, shape, FLOAT_TYPES[dtype]))
        for name, shape in shapes.items()
    }


def _random(name: str, shape: tuple[int, ...], dtype: str) -> np.ndarray:
    if len(shape) == 1:
        return np.full(shape, "norm" in name, dtype)
    random = np.random.default_rng(zlib.crc32(name.encode()))
    values = random.standard_normal(min(math.prod(shape), _PERIOD), np.float32) * shape[-1] ** -0.5
    return np.resize(values.astype(dtype), shape)
