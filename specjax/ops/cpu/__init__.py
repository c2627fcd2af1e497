"""C++ kernels for the CPU, called through `jax.ffi`. Their source is in `native/`."""
