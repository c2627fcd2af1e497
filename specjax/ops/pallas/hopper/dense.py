"""Products, norms and experts on Hopper."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array

from pallas_kernels.grouping import UNUSED, group_by_expert
from pallas_kernels.hopper import linear, norm
from pallas_kernels.hopper.layouts import ROWS, STRIP, THREADS
from pallas_kernels.hopper.linear import Fusion, Operands, Tiles
from pallas_kernels.hopper.tiles import candidates
from specjax.core.arrays import rounded, sum_by_halves, sum_in_order
from specjax.ops.kernels import cast
from specjax.ops.pallas.base import PallasKernels
from specjax.ops.pallas.cases import ExpertsCase
from specjax.ops.pallas.hopper.cases import HeadsCase, NormCase, stack_objection
from specjax.ops.pallas.hopper.tuning import Gate, ProductCase
from specjax.ops.reference.matrices import DenseMatrix
from specjax.ops.specs import (
    Activation,
    ExpertBiases,
    Heads,
    Live,
    Norm,
    Projection,
    Routes,
    Rows,
)

# Up to this many weights, inputs that fill no strip are padded at each use, which copies them.
_SMALL_MATRIX = 2**18
# The tiles of rows in use that experts' products are laid out for, in decoding and in prefill.
_FEW_TILES = 8
_MANY_TILES = 256


class DenseSteps(PallasKernels):
    def linear(
        self, x: Rows, matrix: DenseMatrix, live: Live, bias: Array | None, residual: Rows | None
    ) -> Rows:
        y = self._product(x, None, Projection(matrix, bias), live, jnp.float32, residual)
        return super().linear(x, matrix, live, bias, residual) if y is None else y

    def norm_linear(
        self,
        x: Rows,
        norm: Norm | None,
        projection: Projection,
        live: Live,
        residual: Rows | None = None,
    ) -> Rows:
        y = self._product(x, norm, projection, live, self.activation_dtype, residual)
        return super().norm_linear(x, norm, projection, live, residual) if y is None else y

    def gated_mlp(
        self,
        x: Rows,
        norm: Norm | None,
        gate_up: Projection,
        down: Projection,
        activation: Activation,
        live: Live,
        residual: Rows | None = None,
        scale: float = 1.0,
    ) -> Rows:
        gate = Gate(activation, scale)
        hidden = self._product(x, norm, gate_up, live, self.activation_dtype, gate=gate)
        if hidden is None:
            return super().gated_mlp(x, norm, gate_up, down, activation, live, residual, scale)
        return self.norm_linear(hidden, None, down, live, residual)

    def _product(
        self,
        x: Rows,
        norm: Norm | None,
        projection: Projection,
        live: Live,
        dtype: Any,
        residual: Rows | None = None,
        gate: Gate | None = None,
    ) -> Rows | None:
        """None if the kernel does not serve it."""
        matrix: Any = projection.matrix
        if gate and matrix.padding:  # which would lie in the second half alone
            return None
        missing = matrix.input_padding
        if not matrix.is_coded and matrix.values.size <= _SMALL_MATRIX:
            missing = -x.shape[-1] % STRIP
        # The kernel applies a norm's weights before its scale, which could overflow float16.
        if norm and (norm.bias is not None or matrix.dtype != jnp.bfloat16 or missing):
            x = self.normalize(x, norm, live)
            norm = None
        if missing:
            x = jnp.pad(x, ((0, 0), (0, 0), (0, missing)))
        if missing and not matrix.is_coded:
            matrix = matrix.replace(values=jnp.pad(matrix.values, ((0, 0), (0, missing))))

        def padded(array: Array | None) -> Array | None:
            if array is None or not matrix.padding:
                return array
            return jnp.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, matrix.padding)])

        stack, bias = jax.tree.map(lambda array: array[None], (matrix, padded(projection.bias)))
        operands = Operands(
            x=cast(x, matrix.dtype).reshape(live.size, -1),
            matrix=stack.values,
            scales=stack.scales,
            groups=stack.groups,
            norm_weight=norm.weight if norm else None,
            bias=bias,
            residual=None
            if residual is None
            else padded(cast(residual, dtype).reshape(live.size, -1)),
        )
        fusion = Fusion(jnp.dtype(dtype), norm.epsilon if norm else 0.0, gate, coding=matrix.quant)
        tiles = self._tiles(ProductCase.of(operands, fusion))
        if tiles is None:
            return None
        height = linear.tile_rows(live.size, fusion, tiles)
        if live.size > height:
            by_tile = jnp.pad(live.ravel(), (-live.size % height, 0)).reshape(-1, height)
            operands = operands._replace(tile_experts=jnp.where(by_tile.any(axis=1), 0, UNUSED))
        y = linear.linear(operands, fusion, tiles, self.interpret)
        return y[:, : y.shape[1] - matrix.padding].reshape(*live.shape, -1)

    def _tiles(self, case: ProductCase) -> Tiles | None:
        loss = self.loss_of(case)
        if case.objection:
            self.trials.give_way(case.kernel, loss, case.objection)
            return None
        if self.trials.device is None:
            return candidates(case.product)[0]
        tuned = self.trials.result(case.kernel, loss, case, partial(case.tune, self.interpret))
        return tuned and Tiles(*tuned)

    def normalize(self, x: Array, norm: Norm | None, live: Live) -> Array:
        return x if norm is None else self._normalize(x, norm, self.activation_dtype)

    def rms_norm(self, x: Array, weight: Array, epsilon: float, live: Live) -> Array:
        return self._normalize(x, Norm(weight, epsilon), jnp.float32)

    def _normalize(self, x: Array, layer: Norm, dtype: Any) -> Array:
        width = x.shape[-1]
        weight, epsilon, bias = layer
        if width % THREADS == 0 and self.serves(NormCase(width, bias is not None)):
            rows = x.reshape(-1, width)
            y = norm.normalize(rows, weight, bias, epsilon, jnp.dtype(dtype), self.interpret)
            return y.reshape(x.shape)
        x = cast(x, jnp.float32)
        if bias is not None:
            x -= rounded(sum_by_halves(x) / width)
        scale = jax.lax.rsqrt(rounded(sum_by_halves(rounded(x * x)) / width) + epsilon)
        y = rounded(x * scale * weight)
        return cast(y if bias is None else y + bias, dtype)

    def experts_objection(self, case: ExpertsCase) -> str | None:
        return stack_objection(case.dtype, case.width, case.inner)

    def routed_experts(
        self,
        x: Rows,
        gate_up: DenseMatrix,
        down: DenseMatrix,
        activation: Activation,
        routes: Routes,
        live: Live,
        gate_up_bias: ExpertBiases = None,
    ) -> Rows:
        if not self.fuses_experts(gate_up, down, activation, gate_up_bias is not None):
            return super().routed_experts(x, gate_up, down, activation, routes, live, gate_up_bias)
        tokens = live.size
        num_experts = len(down.values)
        experts = routes.experts.reshape(tokens, -1)
        # Twice an expert's mean load, so that most experts need one tile and are read once.
        height = min(tokens, ROWS, max(pl.next_power_of_2(2 * experts.size // num_experts), 8))
        grouped = group_by_expert(experts, live.ravel(), num_experts, height, routes.held)

        rows = cast(x, down.dtype).reshape(tokens, -1)[grouped.tokens]
        hidden = self._by_tile(rows, gate_up, grouped.experts, Gate(activation), gate_up_bias)
        outputs = self._by_tile(hidden, down, grouped.experts)
        chosen = routes.zero_skipped(outputs[grouped.rows.reshape(routes.experts.shape)])
        weighted = rounded(chosen * routes.weights[..., None])
        return self.as_activation(sum_in_order(weighted, axis=2))

    def linear_by_head(self, x: Heads, stack: DenseMatrix, live: Live) -> Heads:
        """Each head is an expert that every token chooses."""
        case = HeadsCase.of(stack)
        if not self.serves(case, case.objection):
            return super().linear_by_head(x, stack, live)
        tokens = live.size
        heads = x.shape[2]
        height = min(tokens, ROWS)
        by_head = cast(x, stack.dtype).reshape(tokens, heads, -1).swapaxes(0, 1)
        by_head = jnp.pad(by_head, ((0, 0), (0, -tokens % height), (0, 0)))
        owners = jnp.arange(heads, dtype=jnp.int32).repeat(pl.cdiv(tokens, height))
        products = self._by_tile(by_head.reshape(-1, x.shape[-1]), stack, owners)
        products = products.reshape(*by_head.shape[:2], -1)[:, :tokens].swapaxes(0, 1)
        return self.as_activation(products.reshape(*live.shape, heads, -1))

    def _by_tile(
        self,
        x: Array,
        stack: DenseMatrix,
        experts: Array,
        gate: Gate | None = None,
        bias: ExpertBiases = None,
    ) -> Array:
        """Multiplies each tile of rows by the matrix that `experts` names for it."""
        height = len(x) // len(experts)
        if stack.input_padding:
            x = jnp.pad(x, ((0, 0), (0, stack.input_padding)))
        operands = Operands(
            x, stack.values, stack.scales, bias=bias, tile_experts=experts, groups=stack.groups
        )
        fusion = Fusion(x.dtype, gate=gate, tile_rows=height, coding=stack.quant)
        product = ProductCase.of(operands, fusion).product
        # There are only two choices of tiles, so that the trial meets both.
        if height == ROWS:
            product = product._replace(rows=_MANY_TILES * ROWS, tile_rows=ROWS)
        else:
            product = product._replace(rows=_FEW_TILES, tile_rows=1)
        return linear.linear(operands, fusion, candidates(product)[0], self.interpret)
