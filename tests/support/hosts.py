"""Two processes on loopback, which do the same work together."""

import contextlib
import gc
import multiprocessing
import socket
from concurrent.futures import ProcessPoolExecutor

import jax


def free_address():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{free.getsockname()[1]}"


def _join(address, number, devices):
    gc.set_threshold(200_000)  # as in conftest.py
    jax.config.update("jax_num_cpu_devices", devices)
    jax.distributed.initialize(
        address, 2, number, cluster_detection_method="deactivate", coordinator_bind_address=address
    )


@contextlib.contextmanager
def two_hosts(devices=1):
    """Yields a function that runs work on both, and returns the two results."""
    address = free_address()
    spawn = multiprocessing.get_context("spawn")
    pools = [ProcessPoolExecutor(1, spawn, _join, (address, n, devices)) for n in range(2)]
    earlier = set(multiprocessing.active_children())

    def on_both(work, *arguments, **options):
        futures = [pool.submit(work, *arguments, **options) for pool in pools]
        return [future.result(timeout=200) for future in futures]

    try:
        yield on_both
    finally:  # after a failure, one may wait for the other for ever
        for process in set(multiprocessing.active_children()) - earlier:
            process.kill()
        for pool in pools:
            pool.shutdown()
