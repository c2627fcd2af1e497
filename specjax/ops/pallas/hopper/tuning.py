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
from specjax.ops.pallas.cases import check_close, normal, random_matrix
from specjax.ops.pallas.trials import TrialError
from specjax.ops.reference import ReferenceKernels
from specjax.ops.reference.dense import DenseMatrix
from specjax.ops.specs import Activation, Norm, Projection

# A product is tuned at the first of these numbers of rows that holds its own, or else the last.
_TUNED_ROWS = (ROWS, 256, 2048)
_FEW_ROWS = 8  # at which products of up to 64 rows are timed
_CANDIDATES = 3
# A timing reads about this many bytes of weights, so that they cannot stay in the L2 cache.
_TIMED_BYTES = 2**28
_TIMINGS = 9
_EPSILON = 1e-6


@dataclass(frozen=True)
class Gate:
    """A gated MLP's activation and scale, in operations that a kernel has."""

    activation: Activation
    scale: float = 1.0

    def __call__(self, gate: Array, up: Array) -> Array:
        if self.activation.name == "silu":
            gate = gate / (1 + jnp.exp(-gate))
        elif self.activation.name == "gelu_tanh":
            inner = (2 / np.pi) ** 0.5 * (gate + 0.044715 * gate * gate * gate)
            gate = gate * (0.5 + 0.5 * jnp.tanh(inner))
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
            quantized=operands.scales is not None,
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
        return self.fastest(candidates(self.product)[:_CANDIDATES], interpret)

    def fastest(self, tiles: list[Tiles], interpret: Any) -> Tiles:
        """The fastest of those `tiles` that give the bits of the likeliest tiles for few rows."""
        operands = self._operands()
        fusion = Fusion(jnp.dtype(self.result_dtype), _EPSILON, self.gate)
        residual = None if operands.residual is None else operands.residual[:_FEW_ROWS]
        few_rows = operands._replace(x=operands.x[:_FEW_ROWS], residual=residual)
        usual = candidates(self.product._replace(rows=_FEW_ROWS))[0]
        expected = np.asarray(linear.linear(few_rows, fusion, usual, interpret))
        reference = np.asarray(jax.jit(self._reference)(operands))
        check_close(expected, reference[:_FEW_ROWS], "a product")

        copies = np.clip(_TIMED_BYTES // operands.matrix.nbytes, 1, 16) if len(tiles) > 1 else 1
        matrices = [jnp.copy(operands.matrix) for _ in range(copies - 1)]
        arguments = jax.device_put((operands, [operands.matrix, *matrices]))
        lowered = [_by_each.lower(*arguments, fusion, each, interpret) for each in tiles]
        with ThreadPoolExecutor() as compilers:
            programs = list(compilers.map(jax.stages.Lowered.compile, lowered))

        runs = {}
        for each, program in zip(tiles, programs, strict=True):
            found = np.asarray(program(*arguments)[0])
            if np.array_equal(found[:_FEW_ROWS], expected):
                check_close(found, reference, "a product")
                runs[each] = partial(program, *arguments)
        if not runs:
            raise TrialError("a product's bits depend on its tiles")
        return _fastest(runs)

    def _operands(self) -> Operands:
        rows, inputs, outputs, halves, quantized, *_ = self.product
        matrix = random_matrix((1, halves * outputs, inputs), self.dtype, quantized)
        residual = normal(5, rows, outputs, dtype=self.result_dtype) if self.has_residual else None
        arrays: Any = (
            normal(0, rows, inputs, dtype=self.dtype),
            matrix.values,
            matrix.scales,
            1 + normal(3, inputs, deviation=0.1) if self.has_norm else None,
            normal(4, halves * outputs) if self.has_bias else None,
            residual,
        )
        return Operands(*arrays)

    def _reference(self, operands: Operands) -> Array:
        kernels = ReferenceKernels()
        x, values, scales, norm_weight, bias, residual, _ = operands
        live = jnp.ones((1, len(x)), bool)
        matrix = DenseMatrix(values[0], None if scales is None else scales[0], x.dtype)
        norm = None if norm_weight is None else Norm(norm_weight, _EPSILON)
        y = kernels.norm_linear(x[None], norm, Projection(matrix, bias), live)
        if self.gate:
            y = self.gate.scale * kernels.activate(y, self.gate.activation, live)
        return y[0] if residual is None else y[0] + residual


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
