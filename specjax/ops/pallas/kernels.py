"""XLA's kernels with Pallas attention, and the choice of it."""

import dataclasses
import functools
import importlib
import logging
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels.problem import AttentionMetadata as KernelSpan
from specjax.core.attention_metadata import AttentionMetadata
from specjax.ops import reference
from specjax.ops.api import Heads, Platform, Sinks
from specjax.ops.pallas.trial import TOLERANCE, largest_error
from specjax.ops.reference.attention import KVCache
from specjax.utils.errors import OptionError, check_choice, summary

logger = logging.getLogger("specjax")

NAMES = ("auto", "xla", "pallas", "interpret-tpu", "interpret-gpu")
_GPU_JAX, _GPU_INTERPRETER_JAX = (0, 11, 2), (0, 12, 1)


@dataclass(frozen=True)
class PallasKernels:
    kernel: ModuleType
    interpret: Any = None
    required: bool = False  # whether it was asked for by name
    trial_device: Any = None  # where each geometry must match XLA's attention before it is used
    objections: set[str] = field(default_factory=set, compare=False)

    pack, embed = staticmethod(reference.pack), staticmethod(reference.embed)
    linear, swiglu = staticmethod(reference.linear), staticmethod(reference.swiglu)
    linear_by_expert = staticmethod(reference.linear_by_expert)
    rms_norm, apply_rope = staticmethod(reference.rms_norm), staticmethod(reference.apply_rope)
    write, compact_kv = staticmethod(reference.write), staticmethod(reference.compact_kv)
    gated_delta_rule, update_state = (
        staticmethod(reference.gated_delta_rule),
        staticmethod(reference.update_state),
    )
    layer_norm = staticmethod(reference.layer_norm)

    def _serves(self, heads: int, dim: int, dtype: Any, nodes: int = 1) -> bool:
        reason = self.kernel.objection(heads, dim, dtype, nodes)
        if not reason and self.trial_device is not None:
            reason = _fault(self, heads, dim, dtype)
        if reason and reason not in self.objections:
            _give_way(reason, self.required)
            self.objections.add(reason)
        return not reason

    def init_kv_cache(
        self, pages: int, page_size: int, heads: int, dim: int, dtype: Any
    ) -> KVCache:
        kv_cache = reference.init_kv_cache(pages, page_size, heads, dim, dtype)
        if not self._serves(heads, dim, jnp.dtype(dtype)):
            return kv_cache
        return KVCache(jnp.zeros(kv_cache.entries.shape, dtype), None)

    def attend(
        self,
        queries: Heads,
        kv_cache: KVCache,
        metadata: AttentionMetadata,
        scale: float,
        window: int | None,
        sinks: Sinks = None,
    ) -> Heads:
        entries, dim, nodes = kv_cache.entries, queries.shape[-1], metadata.positions.shape[1]
        declined = jnp.issubdtype(entries.dtype, jnp.integer)
        if declined or not self._serves(entries.shape[2] // (2 * dim), dim, entries.dtype, nodes):
            return reference.attend(queries, kv_cache, metadata, scale, window, sinks)
        return self.run_kernel(queries, kv_cache, metadata, scale, window, sinks)

    def run_kernel(
        self,
        queries: Heads,
        kv_cache: KVCache,
        metadata: AttentionMetadata,
        scale: float,
        window: int | None,
        sinks: Sinks = None,
    ) -> Heads:
        own = KernelSpan(*(getattr(metadata, name) for name in KernelSpan._fields))
        return self.kernel.attend(
            queries, kv_cache.entries, own, scale, window, sinks, self.interpret
        )


@functools.cache
def _fault(kernels: PallasKernels, heads: int, dim: int, dtype: Any) -> str | None:
    """Kernels break with new compilers and chips, and a wrong one would change the answer."""

    def try_out() -> float:
        with jax.default_device(kernels.trial_device), jax.enable_x64(False):
            return largest_error(kernels.run_kernel, kernels.kernel.PAGE_SIZE, heads, dim, dtype)

    with ThreadPoolExecutor(1) as outside_the_trace:
        trial = outside_the_trace.submit(try_out)
    if isinstance(error := trial.exception(), Exception):
        return f"it failed a trial on this device ({summary(error)})"
    error_size = trial.result()
    return (
        None
        if error_size < TOLERANCE
        else f"in a trial on this device it erred by {error_size:.2g}"
    )


def _give_way(reason: str, required: bool) -> None:
    if required:
        raise OptionError(f"Pallas attention cannot be used: {reason}. Use attention='auto'.")
    logger.warning("Using XLA's attention in place of Pallas's, since %s.", reason)


def _objection(family: str, device: Any, interpreted: bool) -> str | None:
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
    """`platform` is XLA's."""
    check_choice("attention", name, NAMES)
    device, interpreted = platform.device, name.startswith("interpret-")
    family = name.removeprefix("interpret-") if interpreted else device.platform
    if name == "xla" or (name == "auto" and family not in ("tpu", "gpu")):
        return platform
    if reason := _objection(family, device, interpreted):
        _give_way(reason, required=name != "auto")
        return platform
    kernel = importlib.import_module(f"pallas_kernels.{family}")
    interpret = kernel.interpreter() if interpreted else None
    trial_device = device if platform.devices.present and not interpreted else None
    how = f"the {family.upper()} kernel's interpreter" if interpreted else "Pallas attention"
    return dataclasses.replace(
        platform,
        description=f"{platform.description} with {how}",
        kernels=PallasKernels(kernel, interpret, name != "auto", trial_device),
        page_size=kernel.PAGE_SIZE,
    )


def settled(platform: Platform) -> Platform:
    """Once the pools are planned, it is known whether XLA's attention must serve any of them."""
    if not isinstance(platform.kernels, PallasKernels):
        return platform
    if platform.kernels.objections:
        description = platform.description.replace(" with ", " with its own attention in place of ")
        return dataclasses.replace(platform, description=description)
    # The kernel's work follows the live length, so a few wide buckets do.
    return dataclasses.replace(platform, context_buckets=(2048, 16384, 131072))
