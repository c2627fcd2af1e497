"""Builds a module from trainable arrays, which are named as in its checkpoint."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from specjax.core.parallel.tensor_parallel import Axis
from specjax.core.weights import Axes, Matrix
from specjax.models.layers.build_context import BuildContext
from specjax.models.loading.build import Module, build_abstract
from specjax.ops.api import Kernels
from specjax.ops.reference.matrices import DenseMatrix
from specjax.ops.training.unrolled import UNROLLED


@dataclass(frozen=True)
class _Arrays:
    """A `Weights` source that serves arrays as they are, so that gradients flow to them."""

    arrays: Mapping[str, Array]
    dtype: Any

    def matrix(self, parts: Mapping[str, int], inputs: int, axes: Axes, experts: int = 0) -> Matrix:
        joined = self.vector(parts)
        if experts:
            joined = joined.reshape(experts, -1, inputs)
        return DenseMatrix(joined, None, self.dtype)

    def vector(self, parts: Mapping[str, int], axis: Axis = "embed") -> Array:
        return jnp.concatenate([self.arrays[name] for name in parts])

    def array(self, name: str, shape: tuple[int, ...]) -> Array:
        return self.arrays[name]


def assemble(
    construct: Callable[[BuildContext], Module],
    weights: Mapping[str, Array],
    dtype: Any,
    kernels: Kernels = UNROLLED,
) -> Module:
    """Builds the module from `weights`. Its matrix products run in `dtype`."""
    return construct(BuildContext(_Arrays(weights, dtype), kernels, dtype))


def initial_weights(construct: Callable[[BuildContext], Any], seed: int) -> dict[str, np.ndarray]:
    """Draws random weights, with norms at 1 and biases at 0.

    The last projection of each residual branch is small, so that a layer starts close to the
    identity.
    """
    random = np.random.default_rng(seed)

    def draw(name: str, shape: tuple[int, ...]) -> np.ndarray:
        if len(shape) == 1:
            return np.full(shape, 0 if name.endswith("bias") else 1, np.float32)
        gain = 0.1 if name.endswith(("o_proj.weight", "down_proj.weight")) else 0.7
        return random.standard_normal(shape, np.float32) * np.float32(gain / shape[1] ** 0.5)

    _, specs = build_abstract(construct)
    return {name: draw(name, shape) for name, shape in specs.shapes.items()}
