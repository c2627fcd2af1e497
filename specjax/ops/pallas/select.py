"""The engine's option `attention`, which chooses the Pallas back end of an accelerator."""

import importlib
from dataclasses import replace
from typing import Any

import jax

from specjax.ops.api import Kernels, Platform
from specjax.ops.pallas.base import PallasKernels
from specjax.ops.pallas.cases import AttentionCase
from specjax.ops.pallas.trials import ALL_KERNELS, Trials
from specjax.ops.platforms.sizes import for_paged_attention
from specjax.utils.errors import check_choice

NAMES = ("auto", "xla", "pallas", "interpret-tpu", "interpret-gpu")
_INTERPRETED = {"interpret-tpu": "tpu", "interpret-gpu": "hopper"}
# Each is in the module of its family's name, which imports Pallas and so is loaded only on use.
_CLASSES = {"tpu": "TpuKernels", "hopper": "HopperKernels", "triton": "TritonKernels"}
_GPU_JAX = (0, 11, 2)
_GPU_INTERPRETER_JAX = (0, 12, 1)
_ALL_LOST = "They are slower, and an answer may depend on the batch and the drafter."


def _family(device: Any) -> str:
    if device.platform != "gpu":
        return device.platform
    return "hopper" if getattr(device, "compute_capability", None) == "9.0" else "triton"


def _objection(family: str, device: Any, interpreted: bool) -> str | None:
    """Why the kernels of `family` cannot run on this device and JAX, if they cannot."""
    if family not in _CLASSES:
        return "it needs a TPU or a GPU ('interpret-tpu' and 'interpret-gpu' run on a CPU)"
    if interpreted and device.platform != "cpu":
        return "its interpreters run with platform='cpu'"
    needed = _GPU_INTERPRETER_JAX if interpreted else _GPU_JAX
    if family != "tpu" and jax.__version_info__ < needed:
        version = ".".join(map(str, needed))
        return f"it needs JAX {version} or newer, and so Python 3.12, not JAX {jax.__version__}"
    return None


def with_attention(platform: Platform, name: str) -> Platform:
    """Gives a platform of plain XLA the kernels that the option `attention` names."""
    check_choice("attention", name, NAMES)
    device = platform.device
    interpreted = name in _INTERPRETED
    family = _INTERPRETED.get(name) or _family(device)
    if name == "xla" or (name == "auto" and family not in _CLASSES):
        return platform
    is_tried = platform.devices.present and not interpreted
    trials = Trials(device if is_tried else None, required=name != "auto")
    if reason := _objection(family, device, interpreted):
        trials.give_way(ALL_KERNELS, _ALL_LOST, reason)
        return platform

    module = importlib.import_module(f"specjax.ops.pallas.{family}")
    kernels_class = getattr(module, _CLASSES[family])
    interpret = kernels_class.interpreter() if interpreted else None
    sampler = importlib.import_module("specjax.ops.pallas.sampler")
    how = f"the {device.platform.upper()} kernels"
    if interpreted:
        how = f"the {name.removeprefix('interpret-').upper()} kernels' interpreter"
    return replace(
        platform,
        description=f"{platform.description} with {how}",
        kernels=kernels_class(trials, interpret),
        sampler=sampler.sampler_for(family, trials, interpret),
        page_size=kernels_class.page_size,
        exact=kernels_class.exact,
        compiler_options=(*platform.compiler_options, *kernels_class.compiler_options),
    )


def after_trials(platform: Platform, target_kernels: Kernels) -> Platform:
    """Sizes the platform for its attention kernel, unless that gave way as the layers were built.

    The target has kernels of its own if an earlier engine has loaded its weights.
    """
    is_lost = AttentionCase.kernel in platform.kernels.lost | target_kernels.lost
    if is_lost or not isinstance(platform.kernels, PallasKernels):
        return platform
    return for_paged_attention(platform)


def describe(platform: Platform, target_kernels: Kernels) -> str:
    """The platform's description, with the kernels that have given way to XLA so far."""
    lost = " and ".join(sorted(platform.kernels.lost | target_kernels.lost))
    return f"{platform.description}, but its own {lost}" if lost else platform.description
