"""Reaches the TPU and GPU compilers, which need only a description of the chip, not the chip."""

import contextlib
import importlib.util
import logging
import math
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
from jax.experimental import topologies

logger = logging.getLogger("specjax")

_CUDA_PLUGINS = "jax_cuda12_plugin", "jax_cuda13_plugin"


class _Gpu(NamedTuple):
    """NVIDIA's figures for the SXM card."""

    major: int  # of the compute capability
    cores: int
    fpus_per_core: int
    gigahertz: float
    memory_gigabytes: int
    gigabytes_per_second: int
    l2_mebibytes: int
    shared_kibibytes: int  # for each core


_GPUS = {
    "a100": _Gpu(8, 108, 64, 1.41, 85, 2039, 40, 164),
    "h100": _Gpu(9, 132, 128, 1.98, 85, 3350, 50, 228),
    "h200": _Gpu(9, 132, 128, 1.98, 150, 4800, 50, 228),
    "b200": _Gpu(10, 148, 128, 1.965, 191, 7700, 126, 228),
}
# The slices of these TPUs have three dimensions.
_CUBIC_TPUS = ("v5p", "tpu7x")


def _target_config(model: str) -> str:
    """XLA's GpuTargetConfigProto, as text."""
    gpu = _GPUS[model]
    extension = "feature_extension: ACCELERATED_FEATURES" if gpu.major >= 9 else ""
    return f"""
        platform_name: "CUDA" device_description_str: "NVIDIA {model.upper()}"
        gpu_device_info {{
            cuda_compute_capability {{ major: {gpu.major} {extension} }}
            core_count: {gpu.cores} fpus_per_core: {gpu.fpus_per_core}
            clock_rate_ghz: {gpu.gigahertz}
            device_memory_size: {gpu.memory_gigabytes * 10**9}
            memory_bandwidth: {gpu.gigabytes_per_second * 10**9}
            l2_cache_size: {gpu.l2_mebibytes * 2**20}
            threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
            registers_per_block_limit: 65536 registers_per_core_limit: 65536
            shared_memory_per_block: 49152
            shared_memory_per_block_optin: {(gpu.shared_kibibytes - 1) * 1024}
            shared_memory_per_core: {gpu.shared_kibibytes * 1024}
            block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
        }}
    """


def tpu_topology(model: str, count: int) -> str:
    """Names a slice of at least `count` chips, and at least 2 x 2. Sides are powers of two."""
    sides = [2, 2, 1] if model in _CUBIC_TPUS else [2, 2]
    while math.prod(sides) < count:
        shortest = max(index for index, side in enumerate(sides) if side == min(sides))
        sides[shortest] *= 2
    return f"{model}:{'x'.join(map(str, sides))}"


def targets(platform: str, model: str, count: int) -> list[Any]:
    """At least `count` devices to compile for, or none if their compiler is not installed."""
    if platform == "gpu" and any(map(importlib.util.find_spec, _CUDA_PLUGINS)):
        jax.devices("cpu")  # loads the plugins
        layout = {"target_config": _target_config(model), "topology": f"1x1x{count}"}
        try:
            return topologies.get_topology_desc(model, "cuda", **layout).devices
        except NotImplementedError:
            logger.warning("JAX started without CUDA's plugin. Compile first, or in a new process.")
    if platform == "tpu" and importlib.util.find_spec("libtpu"):
        return topologies.get_topology_desc(tpu_topology(model, count), "tpu").devices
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
