"""Finds the compiled kernels, sets them up for this processor and calls them."""

import ctypes
import functools
import importlib.util
import os
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from specjax.utils.errors import OptionError, check_choice, check_integer, show
from specjax.utils.system import usable_cores

INTERFACE_VERSION = 9
INSTRUCTION_SETS = ("avx512-vnni", "avx512", "avx2", "portable")
_HANDLERS = (
    "embed",
    "norm_linear",
    "gated_mlp",
    "linear_by_expert",
    "rms_norm",
    "layer_norm",
    "swiglu",
    "apply_rope",
    "allocate",
    "write",
    "compact_kv",
    "attend",
    "attention",
    "gated_delta_rule",
    "update_state",
    "score",
    "pick",
    "draft",
    "sample",
)


class KernelsUnavailableError(Exception):
    """The compiled CPU kernels cannot be used. The message says why."""


class Library:
    def __init__(self, path: str) -> None:
        try:
            self.native = ctypes.CDLL(path)
        except OSError as error:
            raise KernelsUnavailableError(f"they do not load: {error}") from error
        is_complete = all(hasattr(self.native, f"specjax_{name}") for name in _HANDLERS)
        if not is_complete or self.native.specjax_interface_version() != INTERFACE_VERSION:
            raise KernelsUnavailableError("they were built for another version of specjax")

        self.supported = [n for n in INSTRUCTION_SETS if self.native.specjax_supports(n.encode())]
        self.select(os.environ.get("SPECJAX_CPU_ISA") or self.supported[0])
        self.threads = _thread_count()
        self.native.specjax_set_threads(self.threads)
        for name in _HANDLERS:
            handler = jax.ffi.pycapsule(getattr(self.native, f"specjax_{name}"))
            jax.ffi.register_ffi_target(f"specjax_{name}", handler, platform="cpu")

    def select(self, instruction_set: str) -> None:
        """Switches the whole process to an instruction set.

        Weights and caches have one layout on every set, so they stay valid.
        """
        self.instruction_set = check_choice(
            "On this processor, SPECJAX_CPU_ISA", instruction_set, self.supported
        )
        self.native.specjax_select(instruction_set.encode())


def _thread_count() -> int:
    setting = os.environ.get("SPECJAX_NUM_THREADS")
    if not setting:
        return usable_cores()
    if not setting.isdecimal():
        raise OptionError(f"SPECJAX_NUM_THREADS must be an integer, but got {show(setting)}.")
    return check_integer("SPECJAX_NUM_THREADS", int(setting), 1, 1024)


@functools.cache
def library() -> Library:
    module = importlib.util.find_spec("_specjax_cpu")
    if module is None or module.origin is None:
        raise KernelsUnavailableError("they were not built when specjax was installed")
    return Library(module.origin)


def kernel(
    name: str,
    shape: tuple[int, ...],
    dtype: Any = jnp.float32,
    in_place: bool = False,
    fresh: bool = False,
) -> Callable[..., Array]:
    """The kernel as a JAX function.

    With `in_place`, it updates its first operand and returns that. With `fresh`, each call gets a
    buffer of its own: otherwise XLA merges equal calls, and then copies the one result.
    """
    call = fused_kernel(name, [jax.ShapeDtypeStruct(shape, dtype)], int(in_place), fresh)
    return lambda *operands, **attributes: call(*operands, **attributes)[0]


def fused_kernel(
    name: str, results: Sequence[jax.ShapeDtypeStruct], in_place: int = 0, fresh: bool = False
) -> Callable[..., Sequence[Array]]:
    """A kernel with several results, of which the first `in_place` are its first operands."""
    library()
    return jax.ffi.ffi_call(
        f"specjax_{name}",
        results,
        input_output_aliases={index: index for index in range(in_place)},
        has_side_effect=fresh,
    )


def absent(dtype: Any) -> jax.Array:
    """The empty operand that the kernels take for None.

    It is not NumPy's, since an empty constant under `shard_map` crashes JAX 0.11.2's compiler.
    """
    return jax.lax.full((0,), 0, dtype)
