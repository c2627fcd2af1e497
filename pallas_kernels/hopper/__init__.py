"""Kernels for Hopper GPUs, in Mosaic GPU. No row's result depends on the other rows."""
