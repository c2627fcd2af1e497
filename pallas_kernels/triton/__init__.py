"""Kernels for NVIDIA GPUs from Ampere on, through Pallas's Triton back end."""

import warnings

# JAX says so whenever it lowers one of these kernels, and a user can do nothing about it.
warnings.filterwarnings("ignore", "The Pallas Triton backend is deprecated", DeprecationWarning)
