"""The platforms, and the choice of one."""

import dataclasses
import functools
import warnings
from collections.abc import Mapping
from typing import Any, cast

import jax

from specjax.core.parallel.devices import OneDevice
from specjax.core.parallel.pipeline import StageMesh, connect_stages
from specjax.ops.api import Platform
from specjax.ops.cpu import sampler as cpu_sampler
from specjax.ops.cpu.kernels import CpuKernels
from specjax.ops.cpu.library import KernelsUnavailableError, library
from specjax.ops.cpu.panels import PANEL
from specjax.ops.pallas import select as pallas
from specjax.ops.platforms.gpu_memory import start_jax_with_gpu_share
from specjax.ops.platforms.meshes import LAYOUT_OPTIONS, Layout, arrange
from specjax.ops.platforms.plugins import find_plugin, plugin_names
from specjax.ops.platforms.sizes import ACCELERATORS, for_accelerator
from specjax.ops.reference import ReferenceKernels
from specjax.ops.reference.sampling import XlaSampler
from specjax.utils.errors import OptionError, check_choice, summary
from specjax.utils.forks import refuse_forked_child

_BUILT_IN = ("auto", "cpu", "gpu", "tpu", "reference")
# XLA's rematerialization pass counts a donated cache twice, and then repeats whole
# products to save memory.
_GPU_OPTIONS = (("xla_disable_hlo_passes", "rematerialization"),)
# XLA would share a program's autotuning among the hosts, and wait a day for one that does not
# compile it, because it has found the program in its own cache.
GPU_OPTIONS_ACROSS_HOSTS = (("xla_gpu_shard_autotuning", False),)


def platform_names() -> tuple[str, ...]:
    return (*_BUILT_IN, *plugin_names())


def xla_platform(device: Any, branches: bool = True) -> Platform:
    on_cpu = device.platform == "cpu"
    platform = Platform(
        description=f"XLA on {device.device_kind}",
        devices=OneDevice(device),
        kernels=ReferenceKernels(),
        sampler=XlaSampler(branches),
        page_size=16,
        batch_buckets=tuple(2**power for power in range(11)),
        chunk_buckets=(32, 128) if on_cpu else (128, 512),
        context_buckets=tuple(512 * 4**power for power in range(6)),
        default_max_num_seqs=4 if on_cpu else 32,
        skips_padding=False,
        overlaps=not on_cpu,
        compiler_options=_GPU_OPTIONS if device.platform == "gpu" else (),
    )
    return for_accelerator(platform) if device.platform in ACCELERATORS else platform


def cpu_platform(device: Any) -> Platform:
    native = library()
    threads = "1 thread" if native.threads == 1 else f"{native.threads} threads"
    # These kernels skip padding and follow each true length, so a few wide buckets are enough.
    return dataclasses.replace(
        xla_platform(device),
        description=f"{native.instruction_set} CPU kernels on {threads}",
        kernels=CpuKernels(),
        sampler=cpu_sampler,
        page_size=PANEL,
        batch_buckets=(1, 4, 16, 64, 256),
        chunk_buckets=(128,),
        context_buckets=(16384, 131072),
        default_max_num_seqs=16,
        skips_padding=True,
        prefill_pays_by_token=True,
        exact=True,
        # Between kernels XLA has only small steps, and its threads would compete with theirs.
        compiler_options=(("xla_disable_hlo_passes", "cpu-parallel-task-assigner"),),
    )


@functools.cache
def _warn_once(reason: str) -> None:
    warnings.warn(
        f"specjax's CPU kernels are unavailable ({reason}), so XLA is used, which is slower. "
        "To get them, install a C++17 compiler and reinstall specjax.",
        RuntimeWarning,
        stacklevel=2,
    )


def platform_for(options: Mapping[str, Any]) -> Platform:
    """The platform that an engine's options name, on as many devices as they ask for.

    A `Platform` object keeps its own devices, unless the options ask for parallelism.
    """
    named = options.get("platform", "auto")
    platform = choose_platform(named, options)
    if platform is named and all(options.get(name) is None for name in LAYOUT_OPTIONS):
        return platform
    backend = platform.device.platform
    layout = Layout.read(options, jax.device_count(backend))
    check_layout(platform, layout)
    stages = arrange(backend, layout)
    if stages == platform.stages and layout.tp == platform.tp:
        return platform
    platform = dataclasses.replace(
        platform,
        description=f"{platform.description} ({layout})",
        devices=stages[-1],
        earlier_stages=stages[:-1],
        tp=layout.tp,
        overlaps=platform.overlaps or layout.pipeline_parallel > 1,
        exact=platform.exact and layout.tensor_parallel == 1,
    )
    return _across_hosts(platform, layout) if platform.devices.hosts.several else platform


def check_layout(platform: Platform, layout: Layout) -> None:
    if platform.ahead_of_time:
        platform.ahead_of_time.check_layout(layout)


def _across_hosts(platform: Platform, layout: Layout) -> Platform:
    """Connects the hosts, before any of them has had a download to fall behind with."""
    hosts = platform.devices.hosts
    hosts.meet()
    hosts.check_same(str(layout), "options of parallelism")
    for stage in platform.stages:
        stage.connect(platform.tp)
    if platform.earlier_stages:
        connect_stages(cast(tuple[StageMesh, ...], platform.stages))
    if platform.device.platform != "gpu":
        return platform
    options = (*platform.compiler_options, *GPU_OPTIONS_ACROSS_HOSTS)
    return dataclasses.replace(platform, compiler_options=options)


def choose_platform(name: str | Platform, options: Mapping[str, Any] | None = None) -> Platform:
    """The named platform on one device. The `options` are an engine's."""
    refuse_forked_child()
    if isinstance(name, Platform):
        return name
    check_choice("platform", name, platform_names())
    options = options or {}
    if plugin := find_plugin(name):
        return plugin.platform(plugin.device(options), options)
    attention = options.get("attention", "auto")
    try:
        if name != "cpu":
            start_jax_with_gpu_share()
        device = jax.local_devices(backend=None if name in ("auto", "reference") else name)[0]
    except (RuntimeError, AssertionError) as error:  # the latter for JAX_PLATFORMS without a plugin
        raise OptionError(
            f"platform={name!r} found no device ({summary(error)}). Check JAX_PLATFORMS, and "
            "install specjax[cuda] for NVIDIA GPUs or specjax[tpu] for TPUs."
        ) from error
    if name == "reference":
        plain = "xla" if attention == "auto" else attention
        return pallas.with_attention(xla_platform(device, branches=False), plain)
    if device.platform == "cpu" and attention == "auto":
        try:
            return cpu_platform(device)
        except KernelsUnavailableError as error:
            _warn_once(str(error))
    return pallas.with_attention(xla_platform(device), attention)
