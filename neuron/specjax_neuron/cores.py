"""Finds NeuronCores, or the CPU devices that simulate them."""

import contextlib
import os
from importlib import metadata
from typing import Any

import jax

from specjax.ops.platforms.meshes import Layout
from specjax.utils.errors import OptionError, is_integer, summary
from specjax_neuron import chips

GUIDE = "https://awsdocs-neuron.readthedocs-hosted.com/en/latest/setup/jax/manual.html"
INSTALL = "pip install 'jax-neuronx[stable]>=0.10.2' --extra-index-url INDEX"
MAX_SIMULATED = 256
_LEAST_PLUGIN = 3  # the least major version of libneuronxla; PyPI has an empty placeholder, 1.0
_HARMFUL = {
    "NEURON_RUN_TRIVIAL_COMPUTATION_ON_CPU": "would run the whole model on the CPU",
    "NEURON_RT_STOCHASTIC_ROUNDING_EN": "would make answers differ from run to run",
}


def check_environment() -> None:
    for name, harm in _HARMFUL.items():
        if os.environ.get(name, "").strip() not in ("", "0"):
            raise OptionError(f"{name} is set, which {harm}. Unset it.")


def _missing_plugin() -> str | None:
    """Why AWS's JAX plugin is unusable, or None if it is installed."""
    try:
        version = metadata.version("libneuronxla")
    except metadata.PackageNotFoundError:
        return "it is not installed"
    too_old = int(version.partition(".")[0]) < _LEAST_PLUGIN
    return f"libneuronxla {version} is a placeholder, or too old" if too_old else None


def check_layout(layout: Layout, mesh_sizes: tuple[int, ...]) -> None:
    if layout.pipeline_parallel > 1:
        raise OptionError(
            "Neuron has no pipeline_parallel, since AWS lists no operation that sends an array "
            "from one core to another. Use tensor_parallel."
        )
    if layout.tensor_parallel == 1 or not mesh_sizes:  # replicas of one core exchange nothing
        return
    if layout.tensor_parallel not in mesh_sizes or layout.num_devices not in mesh_sizes:
        *smaller, largest = mesh_sizes
        raise OptionError(
            f"Neuron's runtime connects {', '.join(map(str, smaller))} or {largest} cores, but the "
            f"layout {layout} takes {layout.num_devices}, in groups of {layout.tensor_parallel}. "
            "Make tensor_parallel one of those numbers, and its product with data_parallel too."
        )


def first_core() -> Any:
    try:
        core = jax.local_devices(backend="neuron")[0]
    except (RuntimeError, AssertionError) as error:
        if reason := _missing_plugin():
            raise OptionError(
                f"platform='neuron' needs AWS's JAX plugin, but {reason}. Run `{INSTALL}`, with "
                f"the address of AWS's Neuron package index from {GUIDE}. To rehearse on a CPU, "
                "use platform='neuron-sim'."
            ) from error
        raise OptionError(
            f"The Neuron plugin is installed, but JAX found no core ({summary(error)}). Check "
            f"JAX_PLATFORMS, `neuron-ls`, and the driver and runtime that {GUIDE} names."
        ) from error
    if jax.process_count() > 1:
        raise OptionError(
            "On Neuron, an engine runs in one process. Give each instance a part of the job, with "
            "`specjax batch --shard`."
        )
    return core


def host_device() -> Any:
    try:
        return jax.local_devices(backend="cpu")[0]
    except (RuntimeError, AssertionError) as error:
        raise OptionError(
            f"This needs JAX's CPU back end ({summary(error)}). Add cpu to JAX_PLATFORMS."
        ) from error


def first_simulated(tensor_parallel: Any, data_parallel: Any) -> Any:
    """Returns the first CPU device, after asking JAX for one device for each simulated core.

    JAX can add devices only if it has not started yet.
    """
    degrees = [1 if degree is None else degree for degree in (tensor_parallel, data_parallel)]
    if not all(is_integer(degree) and degree > 0 for degree in degrees):
        return host_device()  # bad degrees are refused later, when the mesh is made
    count = int(degrees[0] * degrees[1])
    if count > MAX_SIMULATED:
        raise OptionError(f"At most {MAX_SIMULATED} cores are simulated, but {count} are needed.")
    if count > max(jax.config.values["jax_num_cpu_devices"], 1):
        with contextlib.suppress(RuntimeError):
            jax.config.update("jax_num_cpu_devices", count)
    device = host_device()
    # A layout that Neuron lacks is refused first, since more CPU devices would not help it.
    check_layout(Layout(degrees[0], degrees[1]), chips.mesh_sizes(device))
    present = jax.local_device_count("cpu")
    if count > present:
        raise OptionError(
            f"{count} cores are to be simulated, but JAX has already started with {present}. Make "
            f"this engine first, or set JAX_NUM_CPU_DEVICES={count}."
        )
    return device
