"""Matrix products, which tensor parallelism may shard."""

from collections.abc import Mapping

from flax import nnx
from jaxtyping import Array

from specjax.core.arrays import rounded
from specjax.core.weights import Axes
from specjax.models.layers.build_context import BuildContext
from specjax.ops.kernels import scaled as scaled
from specjax.ops.specs import Live, Norm, Projection, Rows


class Linear(nnx.Module):
    """One fused product for all of `outputs`, a map from the checkpoint's modules to their widths.

    If its inputs are sharded among devices (row parallelism), their partial products are summed.
    """

    def __init__(
        self,
        build: BuildContext,
        outputs: Mapping[str, int],
        inputs: int,
        axes: Axes,
        bias: bool = False,
        bias_scale: float = 1.0,
    ) -> None:
        """A scaled branch scales this product's inputs, so its bias needs `bias_scale` too."""

        def tensors(suffix: str) -> dict[str, int]:
            return {f"{name}.{suffix}": size for name, size in outputs.items()}

        self.kernels = build.kernels
        self.tp = build.tp
        self.bias_scale = bias_scale
        self.is_row_parallel = build.tp.cuts(axes[1])
        self.weight = nnx.data(build.weights.matrix(tensors("weight"), inputs, axes))
        self.bias = nnx.data(build.weights.vector(tensors("bias"), axes[0]) if bias else None)

    def __call__(
        self, x: Rows, live: Live, residual: Rows | None = None, norm: Norm | None = None
    ) -> Rows:
        """residual + self(norm(x))."""
        own_residual = self.local_residual(residual)
        product = self.kernels.norm_linear(x, norm, self.projection, live, own_residual)
        return self.all_reduce(product, residual)

    # A fused step that ends in this product takes `projection` and `local_residual`, and its
    # result goes through `all_reduce`. So the bias and the residual are added exactly once.

    @property
    def projection(self) -> Projection:
        return Projection(self.weight, None if self.is_row_parallel else self._scaled_bias)

    @property
    def _scaled_bias(self) -> Array | None:
        if self.bias is None or self.bias_scale == 1:
            return self.bias
        return rounded(self.bias * self.bias_scale)

    def local_residual(self, residual: Rows | None) -> Rows | None:
        return None if self.is_row_parallel else residual

    def all_reduce(self, product: Rows, residual: Rows | None) -> Rows:
        if not self.is_row_parallel:
            return product
        total = self.tp.sum(product)
        if (bias := self._scaled_bias) is not None:
            total += bias
        if residual is not None:
            total += residual
        return self.kernels.as_activation(total)
