"""The back end for Hopper GPUs: the H100 and the H200."""

from specjax.ops.pallas.hopper.kernels import HopperKernels

__all__ = ["HopperKernels"]
