"""The back end with Pallas attention, and the engine's option `attention` that chooses it."""

import functools
import importlib
import logging
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels.problem import AttentionMetadata as KernelMetadata
from specjax.core.attention_metadata import AttentionMetadata
from specjax.ops.api import Platform
from specjax.ops.pallas.trial import TOLERANCE, largest_error
from specjax.ops.reference import ReferenceKernels
from specjax.ops.reference.attention import KVCache
from specjax.ops.specs import Heads, KVCacheSpec, Sinks
from specjax.utils.errors import OptionError, check_choice, summary

logger = logging.getLogger("specjax")

NAMES = ("auto", "xla", "pallas", "interpret-tpu", "interpret-gpu")
_GPU_JAX = (0, 11, 2)
_GPU_INTERPRETER_JAX = (0, 12, 1)


@dataclass(frozen=True)
class PallasKernels(ReferenceKernels):
    """The reference kernels, with a Pallas kernel for each attention layer that it can serve."""

    kernel: ModuleType  # `pallas_kernels.tpu` or `pallas_kernels.gpu`
    interpret: Any = None  # the interpreter's parameters, on a CPU
    required: bool = False  # if the user named it, falling back to XLA is an error
    trial_device: Any = None  # where the kernel must match XLA's attention before it is used
    # Why layers have fallen back to XLA, so that each reason is logged once.
    objections: set[str] = field(default_factory=set, compare=False)

    def _serves(self, spec: KVCacheSpec, nodes: int = 1) -> bool:
        dtype = jnp.dtype(spec.dtype)
        if spec.is_symmetric:
            reason = self.kernel.objection(spec.heads, spec.key_dim, dtype, nodes)
        else:
            reason = (
                f"it needs keys and values of one width, not {spec.key_dim} and {spec.value_dim}"
            )
        if not reason and self.trial_device is not None:
            reason = _fault(self, spec.heads, spec.key_dim, dtype)
        if reason and reason not in self.objections:
            _fall_back(reason, self.required)
            self.objections.add(reason)
        return not reason

    def init_kv_cache(self, pages: int, page_size: int, spec: KVCacheSpec) -> KVCache:
        kv_cache = super().init_kv_cache(pages, page_size, spec)
        if not self._serves(spec):
            return kv_cache
        # The reference stores 16-bit floats as integers, but the kernel reads them as floats.
        return KVCache(jnp.zeros(kv_cache.entries.shape, spec.dtype), None)

    def attend(
        self,
        queries: Heads,
        kv_cache: KVCache,
        metadata: AttentionMetadata,
        scale: float,
        window: int | None,
        sinks: Sinks = None,
        spec: KVCacheSpec | None = None,
    ) -> Heads:
        entries = kv_cache.entries
        dim = queries.shape[-1]
        spec = spec or KVCacheSpec(entries.shape[2] // (2 * dim), dim, dim, entries.dtype)
        holds_floats = jnp.issubdtype(entries.dtype, jnp.floating)
        if holds_floats and self._serves(replace(spec, dtype=entries.dtype), metadata.nodes):
            return self.run_kernel(queries, kv_cache, metadata, scale, window, sinks)
        return super().attend(queries, kv_cache, metadata, scale, window, sinks, spec)

    def run_kernel(
        self,
        queries: Heads,
        kv_cache: KVCache,
        metadata: AttentionMetadata,
        scale: float,
        window: int | None,
        sinks: Sinks = None,
    ) -> Heads:
        """Attention by the Pallas kernel, with no check that it can serve."""
        own = KernelMetadata(*(getattr(metadata, name) for name in KernelMetadata._fields))
        entries = kv_cache.entries
        return self.kernel.attend(queries, entries, own, scale, window, sinks, self.interpret)


@functools.cache
def _fault(kernels: PallasKernels, heads: int, dim: int, dtype: Any) -> str | None:
    """Tries the kernel on its device, and says what went wrong, if anything.

    Kernels break with new compilers and chips, and a wrong one would change the answer.
    """

    def try_out() -> float:
        with jax.default_device(kernels.trial_device), jax.enable_x64(False):
            return largest_error(kernels.run_kernel, kernels.kernel.PAGE_SIZE, heads, dim, dtype)

    # The caller is inside a trace, which another thread is not.
    with ThreadPoolExecutor(1) as executor:
        trial = executor.submit(try_out)
    if isinstance(error := trial.exception(), Exception):
        return f"it failed a trial on this device ({summary(error)})"
    if trial.result() < TOLERANCE:
        return None
    return f"in a trial on this device it erred by {trial.result():.2g}"


def _fall_back(reason: str, required: bool) -> None:
    if required:
        raise OptionError(f"Pallas attention cannot be used: {reason}. Use attention='auto'.")
    logger.warning("Using XLA's attention in place of Pallas's, since %s.", reason)


def _objection(family: str, device: Any, interpreted: bool) -> str | None:
    """Why the kernel for `family` cannot run on this device and JAX, if it cannot."""
    if family == "cpu":
        return "it needs a TPU or a GPU ('interpret-tpu' and 'interpret-gpu' run on a CPU)"
    if interpreted and device.platform != "cpu":
        return "its interpreters run with platform='cpu'"
    if family != "gpu":
        return None
    if not interpreted and getattr(device, "compute_capability", None) != "9.0":
        return f"it needs a Hopper GPU, not {device.device_kind}"
    needed = _GPU_INTERPRETER_JAX if interpreted else _GPU_JAX
    if jax.__version_info__ < needed:
        return f"it needs JAX {'.'.join(map(str, needed))} or newer, not {jax.__version__}"
    return None


def with_attention(platform: Platform, name: str) -> Platform:
    """Gives a platform of plain XLA the attention that the option `attention` names."""
    check_choice("attention", name, NAMES)
    device = platform.device
    interpreted = name.startswith("interpret-")
    family = name.removeprefix("interpret-") if interpreted else device.platform
    if name == "xla" or (name == "auto" and family not in ("tpu", "gpu")):
        return platform
    if reason := _objection(family, device, interpreted):
        _fall_back(reason, required=name != "auto")
        return platform
    kernel = importlib.import_module(f"pallas_kernels.{family}")
    interpret = kernel.interpreter() if interpreted else None
    trial_device = device if platform.devices.present and not interpreted else None
    how = f"the {family.upper()} kernel's interpreter" if interpreted else "Pallas attention"
    return replace(
        platform,
        description=f"{platform.description} with {how}",
        kernels=PallasKernels(
            kernel,
            interpret,
            required=name != "auto",
            trial_device=trial_device,
            activation_dtype=platform.kernels.activation_dtype,
        ),
        page_size=kernel.PAGE_SIZE,
    )


def after_tracing(platform: Platform) -> Platform:
    """Updates the platform by whether any layer has fallen back to XLA's attention.

    Call it after the KV caches have been traced, since each layer decides there.
    """
    if not isinstance(platform.kernels, PallasKernels):
        return platform
    if platform.kernels.objections:
        description = platform.description.replace(" with ", " with its own attention in place of ")
        return replace(platform, description=description)
    # The kernel's work follows each sequence's true length, so a few wide buckets are enough.
    return replace(platform, context_buckets=(2048, 16384, 131072))
