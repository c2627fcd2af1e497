"""Dummy weights, to compile for a config that comes without weights, or to time it."""

import math
import re
import zlib
from collections.abc import Mapping
from functools import partial

import numpy as np

from specjax.checkpoints.hf_config import HFConfig
from specjax.checkpoints.quantization.scheme import read_scheme
from specjax.checkpoints.quantization.tensor import QuantizedTensor
from specjax.checkpoints.tensors import FLOAT_TYPES, StoredTensor, stated_dtype
from specjax.core.quantized import QuantizedMatrix

# Random values repeat with this period. It is a prime, so that no two rows of a matrix are equal.
_PERIOD = 1_000_003
# The matrices that tools quantise: not the embedding, the head or a router.
_PROJECTION = re.compile(r"(_proj\w*|\.w[123])\.weight$")


class _DummyTensor(StoredTensor):
    def same_values(self, other: StoredTensor) -> bool:
        return self is other


def dummy_tensors(
    shapes: Mapping[str, tuple[int, ...]], config: HFConfig
) -> dict[str, StoredTensor]:
    """Tensors in the config's type and quantisation. Their values are made when they are read."""
    dtype = stated_dtype(config)
    scheme = read_scheme(config)

    def dummy(name: str, shape: tuple[int, ...]) -> StoredTensor:
        is_projection = len(shape) == 2 and _PROJECTION.search(name)
        spec = scheme.usual_spec(name.removesuffix(".weight")) if scheme and is_projection else None
        if spec is None:
            return _DummyTensor(shape, dtype, partial(_random, name, shape, FLOAT_TYPES[dtype]))
        spec = spec.for_inputs(shape[1])
        read = partial(QuantizedMatrix.random, spec, shape[0], shape[1], zlib.crc32(name.encode()))
        return QuantizedTensor.of(shape, dtype, spec, read)

    return {name: dummy(name, shape) for name, shape in shapes.items()}


def _random(name: str, shape: tuple[int, ...], dtype: str) -> np.ndarray:
    if len(shape) == 1:
        return np.full(shape, 1 if "norm" in name else 0, dtype)
    random = np.random.default_rng(zlib.crc32(name.encode()))
    values = random.standard_normal(min(math.prod(shape), _PERIOD), np.float32) * shape[-1] ** -0.5
    return np.resize(values.astype(dtype), shape)
