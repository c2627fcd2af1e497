import importlib

import jax
import pytest


@pytest.fixture(params=["tpu", "gpu"])
def family(request):
    if request.param == "gpu" and jax.__version_info__ < (0, 12, 1):
        pytest.skip("The GPU interpreter needs JAX 0.12.1")
    return request.param


@pytest.fixture
def kernel(family):
    return importlib.import_module(f"pallas_kernels.{family}")
