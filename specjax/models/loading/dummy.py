"""Dummy weights, to compile for a config that comes without weights, or to time it."""

import math
import zlib
from collections.abc import Mapping
from functools import partial

import numpy as np

from specjax.checkpoints.hf_config import HFConfig
from specjax.checkpoints.tensors import FLOAT_TYPES, StoredTensor

# Random values repeat with this period. It is a prime, so that no two rows of a matrix are equal.
_PERIOD = 1_000_003


class _DummyTensor(StoredTensor):
    def same_values(self, other: StoredTensor) -> bool:
        return self is other


def dummy_tensors(
    shapes: Mapping[str, tuple[int, ...]], config: HFConfig
) -> dict[str, StoredTensor]:
    """Tensors of the config's type, or else bfloat16. Their values are made when they are read."""
    stated = config.get("dtype") or config.get("torch_dtype")
    dtype = next((code for code, name in FLOAT_TYPES.items() if name == stated), "BF16")
    return {
        name: _DummyTensor(shape, dtype, partial(_random, name, shape, FLOAT_TYPES[dtype]))
        for name, shape in shapes.items()
    }


def _random(name: str, shape: tuple[int, ...], dtype: str) -> np.ndarray:
    if len(shape) == 1:
        return np.full(shape, 1 if "norm" in name else 0, dtype)
    random = np.random.default_rng(zlib.crc32(name.encode()))
    values = random.standard_normal(min(math.prod(shape), _PERIOD), np.float32) * shape[-1] ** -0.5
    return np.resize(values.astype(dtype), shape)
