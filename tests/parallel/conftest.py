import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest

from tests.support import meshes


@pytest.fixture(scope="session")
def four():
    """Runs work in a process that has four simulated devices."""
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, meshes.simulate_devices, (4,)) as pool:
        yield lambda work, *arguments, **options: pool.submit(work, *arguments, **options).result()
