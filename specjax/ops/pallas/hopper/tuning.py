"""The trial of the product kernel, which also tunes its tiles on the device."""

import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from pallas_kernels.hopper import linear
from pallas_kernels.hopper.layouts import ROWS, STRIP
from pallas_kernels.hopper.linear import Fusion, Operands, Tiles
from pallas_kernels.hopper.tiles import Product, candidates
from specjax.core.quantized import QuantSpec
from specjax.ops.pallas.cases import check_close, normal, random_matrix
from specjax.ops.pallas.trials import TrialError
from specjax.ops.reference.matrices import DenseMatrix
from specjax.ops.specs import Activation

# A product is tuned at the first of these numbers of rows that holds its own, or else the last.
_TUNED_ROWS = (ROWS, 256, 2048)
_FEW_ROWS = 8  # at which products of up to 64 rows are timed
_DISTINCT_ROWS = 7  # a trial repeats these, so that every row of every tile can be compared
_CANDIDATES = 3
# A timing reads about this many bytes of weights, so that they cannot stay in the L2 cache.
_TIMED_BYTES = 2**28
# Tuning may come after the KV cache has taken the memory. So a product whose matrix and result
# are larger than this is only checked, on some of its outputs.
_MOST_BYTES = 320 * 2**20
_CHECKED_OUTPUTS = 1024
_TIMINGS = 9
_EPSILON = 1e-6


@dataclass(frozen=True)
class Gate:
    """A gated MLP's activation and scale, in operations that a kernel has."""

    activation: Activation
    scale: float = 1.0

    def __call__(self, gate: Any, up: Any) -> Array:
        if self.activation.name == "silu":
            gate = gate / (1 + jnp.exp(-gate))
        elif self.activation.name == "gelu_tanh":
            inner = (2 / np.pi) ** 0.5 * (gate + 0.044715 * gate * gate * gate)
            gate = gate * (0.5 + 0.5 * jnp.tanh(inner))
        elif self.activation.name == "clamped_swiglu":
            limit = self.activation.threshold
            gate = jnp.minimum(gate, limit)
            gate = gate / (1 + jnp.exp(-self.activation.sharpness * gate))
            up = jnp.maximum(jnp.minimum(up, limit), -limit) + 1
        else:
            gate = jnp.where(gate > self.activation.threshold, gate, 0)
        return gate * up if self.scale == 1 else gate * up * self.scale


@dataclass(frozen=True)
class ProductCase:
    """One kind of product, at about one number of rows."""

    product: Product
    dtype: str  # of the operands
    result_dtype: str
    gate: Gate | None = None
    has_norm: bool = False
    has_bias: bool = False
    has_residual: bool = False

    kernel: ClassVar[str] = "products"
    loss: ClassVar[str] = "A layer then takes twice as many launches."

    @classmethod
    def of(cls, operands: Operands, fusion: Fusion) -> "ProductCase":
        assert fusion.gate is None or isinstance(fusion.gate, Gate)
        rows, inputs = operands.x.shape
        halves = 2 if fusion.gate else 1
        tuned_rows = next((size for size in _TUNED_ROWS if size >= rows), _TUNED_ROWS[-1])
        product = Product(
            rows=_FEW_ROWS if tuned_rows == ROWS else tuned_rows,
            inputs=inputs,
            outputs=operands.matrix.shape[1] // halves,
            halves=halves,
            coding=fusion.coding,
            result_bytes=jnp.dtype(fusion.dtype).itemsize,
        )
        parts = (operands.norm_weight, operands.bias, operands.residual)
        dtypes = (operands.x.dtype.name, jnp.dtype(fusion.dtype).name)
        return cls(product, *dtypes, fusion.gate, *(part is not None for part in parts))

    @property
    def objection(self) -> str | None:
        product = self.product
        if self.dtype not in ("bfloat16", "float16"):
            return f"it multiplies in bfloat16 or float16, not {self.dtype}"
        if product.inputs % STRIP or not candidates(product):
            return f"it has no tiles for {product.inputs} inputs and {product.outputs} outputs"
        return None

    def try_out(self, kernels: Any) -> None:
        """Tries the likeliest tiles, at decoding and prefill sizes."""
        for rows in (_FEW_ROWS, _TUNED_ROWS[1]):
            case = replace(self, product=self.product._replace(rows=rows))
            case.fastest(candidates(case.product)[:1], kernels.interpret)

    def tune(self, interpret: Any) -> Tiles:
        rows, inputs, outputs, halves, _, result_bytes, _ = self.product
        likeliest = candidates(self.product)[:_CANDIDATES]
        weight_bytes = halves * inputs * self.product.weight_bits // 8
        if outputs * (weight_bytes + rows * result_bytes) <= _MOST_BYTES:
            return self.fastest(likeliest, interpret)
        smaller = self.product._replace(outputs=min(outputs, _CHECKED_OUTPUTS))
        return replace(self, product=smaller).fastest(likeliest[:1], interpret)

    def fastest(self, tiles: list[Tiles], interpret: Any) -> Tiles:
        """The fastest of those `tiles` that give the bits of the likeliest tiles for few rows."""
        _, inputs, outputs, halves, coding, *_ = self.product
        assert coding is None or isinstance(coding, QuantSpec)
        matrix = random_matrix((1, halves * outputs, inputs), self.dtype, coding)
        few_rows = self._operands(matrix)
        fusion = Fusion(jnp.dtype(self.result_dtype), _EPSILON, self.gate, coding=coding)
        usual = candidates(self.product._replace(rows=_FEW_ROWS))[0]
        expected = np.asarray(linear.linear(few_rows, fusion, usual, interpret))
        check_close(expected, self._reference(few_rows, matrix), "a product")

        rows = np.arange(self.product.rows) % _DISTINCT_ROWS
        residual = None if few_rows.residual is None else few_rows.residual[rows]
        operands = few_rows._replace(x=few_rows.x[rows], residual=residual)
        copies = 1
        if len(tiles) > 1 and len(rows) <= ROWS:  # more rows are bound by arithmetic
            copies = min(max(_TIMED_BYTES // operands.matrix.nbytes, 1), 16)
        matrices = [jnp.copy(operands.matrix) for _ in range(copies - 1)]
        arguments = jax.device_put((operands, [operands.matrix, *matrices]))
        lowered = [_by_each.lower(*arguments, fusion, each, interpret) for each in tiles]
        with ThreadPoolExecutor() as compilers:
            programs = list(compilers.map(jax.stages.Lowered.compile, lowered))

        runs = {}
        for each, program in zip(tiles, programs, strict=True):
            if np.array_equal(program(*arguments)[0], expected[rows]):
                runs[each] = partial(program, *arguments)
        if not runs:
            raise TrialError("a product's bits depend on its tiles")
        return _fastest(runs)

    def _operands(self, matrix: DenseMatrix) -> Operands:
        _, inputs, outputs, halves, *_ = self.product
        rows = _FEW_ROWS
        residual = normal(5, rows, outputs, dtype=self.result_dtype) if self.has_residual else None
        arrays: Any = (
            normal(0, rows, inputs, dtype=self.dtype),
            matrix.values,
            matrix.scales,
            1 + normal(3, inputs, deviation=0.1) if self.has_norm else None,
            normal(4, 1, halves * outputs) if self.has_bias else None,
            residual,
        )
        return Operands(*arrays)._replace(groups=matrix.groups)

    def _reference(self, operands: Operands, matrix: DenseMatrix) -> np.ndarray:
        """On the host, since XLA would take seconds to tune a product of its own."""
        widen = partial(np.asarray, dtype=np.float32)
        x, norm_weight, bias, residual = jax.tree.map(
            widen, (operands.x, operands.norm_weight, operands.bias, operands.residual)
        )
        (weights,) = np.asarray(jax.jit(DenseMatrix.unpack)(matrix))
        if norm_weight is not None:
            x = x / np.sqrt((x * x).mean(axis=1, keepdims=True) + _EPSILON) * norm_weight
        y = x @ weights.T
        if bias is not None:
            y += bias
        if self.gate:
            y = self.gate(*np.split(y, 2, axis=1))
        return y if residual is None else y + residual


@partial(jax.jit, static_argnums=(2, 3, 4))
def _by_each(
    operands: Operands, matrices: list[Array], fusion: Fusion, tiles: Tiles, interpret: Any
) -> list[Array]:
    return [
        linear.linear(operands._replace(matrix=matrix), fusion, tiles, interpret)
        for matrix in matrices
    ]


def _fastest(runs: dict[Tiles, Any]) -> Tiles:
    """By the median of interleaved timings."""
    seconds: dict[Tiles, list[float]] = {tiles: [0.0] for tiles in runs}
    for _ in range(_TIMINGS if len(runs) > 1 else 0):
        for tiles, run in runs.items():
            began = time.perf_counter()
            jax.block_until_ready(run())
            seconds[tiles].append(time.perf_counter() - began)
    return min(runs, key=lambda tiles: statistics.median(seconds[tiles]))
