import jax
import numpy as np
import pytest


@pytest.fixture(params=["tpu", "gpu"])
def family(request):
    """With an accelerator in JAX_PLATFORMS, its kernel runs on it, and the other is left out."""
    backend = jax.default_backend()
    if backend not in ("cpu", request.param):
        pytest.skip("The interpreters run on a CPU")
    if backend == "cpu" and request.param == "gpu" and jax.__version_info__ < (0, 12, 1):
        pytest.skip("The GPU interpreter needs JAX 0.12.1")
    return request.param


@pytest.fixture
def attention(family):
    return f"interpret-{family}" if jax.default_backend() == "cpu" else "pallas"


@pytest.fixture
def products_in_order(monkeypatch):
    """Makes the GPU interpreter's products round as a tensor core's do: by where a term lies in
    its sum, but not by the row, the column or the tile's size, as those of BLAS would.

    Returns a list that gains the size of each product's right operand.
    """
    sizes = []

    def matmul(a, b, dtype):
        sizes.append(b.size)
        return (a.T.astype(dtype, "C")[:, :, None] * b.astype(dtype, "C")[:, None]).sum(axis=0)

    monkeypatch.setattr(np, "matmul", matmul)
    return sizes
