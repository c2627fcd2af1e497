"""Kernels for TPUs and GPUs, in Pallas. They are private to specjax."""
