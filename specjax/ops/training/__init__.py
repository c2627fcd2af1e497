"""Differentiable kernels, with which drafters are trained."""
