"""Kernels and a sampler in plain `jax.numpy`. They define what other back ends must compute."""

from specjax.ops.reference.attention import attend
from specjax.ops.reference.kernels import ReferenceKernels

__all__ = ["ReferenceKernels", "attend"]
