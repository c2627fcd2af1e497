"""What every layer is built from."""

from dataclasses import dataclass, field
from typing import Any

from specjax.core.parallel.tensor_parallel import TensorParallel
from specjax.core.weights import Weights
from specjax.ops.api import Kernels


@dataclass(frozen=True)
class BuildContext:
    """A source of weights, the kernels that will run them, the KV cache's type and the sharding."""

    weights: Weights
    kernels: Kernels
    cache_dtype: Any
    tp: TensorParallel = field(default_factory=TensorParallel)
    # Each device's tensor-parallel rank, as an array, since not every platform has `axis_index`.
    shard: Any = None
    stage_layers: range | None = None  # in a pipeline, those that this stage holds
