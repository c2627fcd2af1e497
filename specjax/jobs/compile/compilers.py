"""Reaches the TPU and GPU compilers, which need only a description of the chip, not the chip."""

import contextlib
import importlib.util
import logging
import math
import os
from collections.abc import Iterator
from typing import Any

import jax
from jax.experimental import topologies

logger = logging.getLogger("specjax")

_CUDA_PLUGINS = "jax_cuda12_plugin", "jax_cuda13_plugin"
# NVIDIA's figures for the H100 SXM, in the terms of XLA's GpuTargetConfigProto.
_H100 = """
    platform_name: "CUDA" device_description_str: "NVIDIA H100"
    gpu_device_info {
        cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
        core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
        device_memory_size: 85000000000 memory_bandwidth: 3350000000000 l2_cache_size: 52428800
        threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
        registers_per_block_limit: 65536 registers_per_core_limit: 65536
        shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
        shared_memory_per_core: 233472
        block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
    }
"""


def targets(platform: str, model: str, count: int) -> list[Any]:
    """At least `count` devices to compile for, or none if their compiler is not installed."""
    if platform == "gpu" and any(map(importlib.util.find_spec, _CUDA_PLUGINS)):
        jax.devices("cpu")  # loads the plugins
        layout = {"target_config": _H100, "topology": f"1x1x{count}"}
        try:
            return topologies.get_topology_desc(model, "cuda", **layout).devices
        except NotImplementedError:
            logger.warning("JAX started without CUDA's plugin. Compile first, or in a new process.")
    if platform == "tpu" and importlib.util.find_spec("libtpu"):
        # A TPU slice is a grid of at least four chips, with sides that are powers of two.
        power = max(math.ceil(math.log2(count)), 2)
        grid = f"{2 ** (power // 2)}x{2 ** (power - power // 2)}"
        return topologies.get_topology_desc(f"{model}:{grid}", "tpu").devices
    return []


@contextlib.contextmanager
def without_hardware() -> Iterator[None]:
    """Sets the environment in which the compilers load without their hardware.

    Otherwise libtpu would query a cloud's metadata server, and CUDA's plugin would look for its
    libraries.
    """
    variables = {
        "JAX_SKIP_CUDA_CONSTRAINTS_CHECK": "1",
        "TPU_SKIP_MDS_QUERY": "1",
        "TPU_WORKER_HOSTNAMES": "localhost",
        "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    }
    added = {name: value for name, value in variables.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            del os.environ[name]
