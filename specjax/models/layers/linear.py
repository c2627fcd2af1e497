"""Matrix products. Every reduction goes through the platform's kernels."""

from collections.abc import Mapping

from flax import nnx
from jaxtyping import Array

from specjax.core.weights import Axes
from specjax.models.layers.build_context import BuildContext
from specjax.ops.api import Live, Rows


def scaled(x: Array, factor: float) -> Array:
    """A branch is scaled before its last product. After it, XLA might fuse the multiplication
    with the residual's addition for some rows only, which would round them differently.
    """
    return x if factor == 1 else x * factor


class Linear(nnx.Module):
    """One product for all of `outputs`, a map from the checkpoint's modules to their widths.

    If its inputs are cut among devices, their shares of the product are added up.
    """

    def __init__(
        self,
        build: BuildContext,
        outputs: Mapping[str, int],
        inputs: int,
        axes: Axes,
        bias: bool = False,
    ) -> None:
        def named(suffix: str) -> dict[str, int]:
            return {f"{name}.{suffix}": size for name, size in outputs.items()}

        self.kernels, self.tp, self.sums = build.kernels, build.tp, build.tp.cuts(axes[1])
        self.weight = nnx.data(build.weights.matrix(named("weight"), inputs, axes))
        self.bias = nnx.data(build.weights.vector(named("bias"), axes[0]) if bias else None)

    def __call__(self, x: Rows, live: Live, residual: Rows | None = None) -> Rows:
        if not self.sums:
            return self.kernels.linear(x, self.weight, live, self.bias, residual)
        product = self.tp.sum(self.kernels.linear(x, self.weight, live, None, None))
        return sum((term for term in (self.bias, residual) if term is not None), product)
