"""The Hopper back end, joined from its three groups of steps.

A Llama layer is seven launches: four products, RoPE with the cache write, and two of attention.
"""

from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.hopper import attention
from pallas_kernels.hopper.layouts import ROWS
from pallas_kernels.hopper.tiles import Product
from specjax.core.quantized import QuantSpec
from specjax.ops.pallas.hopper.attention import AttentionSteps
from specjax.ops.pallas.hopper.dense import DenseSteps
from specjax.ops.pallas.hopper.recurrent import RecurrentSteps
from specjax.ops.pallas.hopper.tuning import Gate, ProductCase
from specjax.ops.specs import SILU


@dataclass(frozen=True)
class HopperKernels(DenseSteps, AttentionSteps, RecurrentSteps):
    page_size = attention.PAGE_SIZE
    exact = True
    compiler_options = (
        # XLA would skip a rounding to 16 bits where it fuses both sides, which varies by program.
        ("xla_allow_excess_precision", False),
        # A kernel that is fused with a slice cannot update its operands in place.
        ("xla_gpu_enable_dynamic_slice_fusion", False),
    )

    @classmethod
    def interpreter(cls, **options: Any) -> Any:
        return plgpu.InterpretGPUParams(**options)

    def for_weights(self, dtype: Any) -> "HopperKernels":
        """Activations have the weights' type. One product is tried now, and each kind when used."""
        kernels = replace(self, activation_dtype=jnp.dtype(dtype))
        name = jnp.dtype(dtype).name
        product = Product(1, inputs=1024, outputs=512, halves=2, coding=None, result_bytes=2)
        case = ProductCase(product, name, name, Gate(SILU), has_norm=name == "bfloat16")
        kernels.serves(case, case.objection)
        return kernels

    def output_padding(self, outputs: int, quant: QuantSpec | None) -> int:
        smallest = ROWS if quant else 8
        return max(smallest - outputs, -outputs % 8)
