"""The arithmetic of attention for a tile of 64 queries, which all of its kernels share.

Scores stay unscaled until the peak has been subtracted. Otherwise a compiler could fuse the
scaling with the subtraction in one kernel and not in another, which would change the last bit.
Under a cap, the unscaled score is the tanh, and the cap is its scale.
"""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Bool, Float

from pallas_kernels.hopper.layouts import BY_ROW, ROWS, across, full
from pallas_kernels.problem import Layer

_MASKED = -1e30
_LOG2_E = math.log2(math.e)


class Softmax(NamedTuple):
    """An online softmax over some of the context. The output is `sums / total`."""

    sums: Float[Array, "rows width"]
    peak: Float[Array, "rows"]
    total: Float[Array, "rows"]

    @classmethod
    def empty(cls, width: int) -> "Softmax":
        return cls(full((ROWS, width), 0), full((ROWS,), _MASKED, BY_ROW), full((ROWS,), 0, BY_ROW))

    @classmethod
    def of_sinks(cls, sinks: Float[Array, "rows"], width: int, layer: Layer) -> "Softmax":
        peak = sinks * (1 / _scale_of(layer))
        return cls(full((ROWS, width), 0), peak, full((ROWS,), 1, BY_ROW))

    def with_page(
        self, queries: Any, keys: Any, values: Any, visible: Bool[Array, "rows slots"], layer: Layer
    ) -> "Softmax":
        """A row that sees nothing of the page keeps its bits, provided the values are finite."""
        slots, width = values.shape

        def multiply(product: Any) -> Array:
            plgpu.wgmma(product, queries, keys.transpose((1, 0)))
            return product[...]

        scores = pl.run_scoped(multiply, plgpu.ACC((ROWS, slots), jnp.float32))
        if layer.cap:
            scores = jnp.tanh(scores * (layer.scale / layer.cap))
        peak = jnp.maximum(self.peak, jnp.where(visible, scores, _MASKED).max(axis=1))
        weights = jnp.where(visible, _exp(scores - across(peak, slots), layer), 0)
        rescale = _exp(self.peak - peak, layer)

        def accumulate(product: Any) -> None:
            plgpu.wgmma(product, weights.astype(values.dtype), values)

        sums = pl.run_state(accumulate)(plgpu.ACC.init(self.sums * across(rescale, width)))
        return Softmax(sums, peak, self.total * rescale + weights.sum(axis=1))

    def merged(self, other: "Softmax", layer: Layer) -> "Softmax":
        """Merging an empty softmax changes no bit."""
        width = self.sums.shape[1]
        peak = jnp.maximum(self.peak, other.peak)
        weight = _exp(self.peak - peak, layer)
        other_weight = _exp(other.peak - peak, layer)
        sums = self.sums * across(weight, width) + other.sums * across(other_weight, width)
        return Softmax(sums, peak, self.total * weight + other.total * other_weight)

    def output(self) -> Float[Array, "rows width"]:
        return self.sums * across(1 / self.total, self.sums.shape[1])


def _scale_of(layer: Layer) -> float:
    return layer.cap or layer.scale


def _exp(difference: Array, layer: Layer) -> Array:
    return jnp.exp2(difference * (_scale_of(layer) * _LOG2_E))
