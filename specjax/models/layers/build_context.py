"""What every layer is built from."""

from dataclasses import dataclass, field
from typing import Any

from specjax.core.parallel.tensor_parallel import TensorParallel
from specjax.core.weights import Weights
from specjax.ops.api import Kernels


@dataclass(frozen=True)
class BuildContext:
    """What layers are built from: weights, the kernels that run them, and the cache's type."""

    weights: Weights
    kernels: Kernels
    cache_dtype: Any
    tp: TensorParallel = field(default_factory=TensorParallel)
    shard: Any = None  # each device's number in the split, as data: not every platform can ask
