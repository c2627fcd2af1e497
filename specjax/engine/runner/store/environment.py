"""What a compiled program depends on besides its engine: software, hardware and settings."""

import functools
import hashlib
import importlib.util
import os
import platform
import re
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import flax
import jax
import jaxlib
import numpy as np

from specjax.utils.sources import source_digest
from specjax.utils.system import usable_cores
from specjax.utils.version import __version__

# JAX's plugins, and the compilers and libraries that they bring.
_PLUGINS = re.compile(r"(jax|ml_dtypes|nvidia|libtpu|(lib)?neuron).*\.dist-info", re.IGNORECASE)
_COMPILER_VARIABLES = re.compile(
    r"XLA_FLAGS|LIBTPU_INIT_ARGS|TPU_LIBRARY_PATH|NVIDIA_TF32_OVERRIDE|CUDA_ROOT"
    r"|(MOSAIC|TRITON|NEURON_CC|JAX_PALLAS|JAX_MOSAIC)_.*"
)
# These options say where programs are kept and what is logged, and change no program.
_IDLE_OPTIONS = re.compile(r"compilation_cache|persistent_cache|explain_cache|_log_|_logging_")
_PROCESSOR_LINES = ("model name", "flags", "Features", "CPU part")


def describe_machine() -> Any:
    """The software and the processor. The devices are part of the engine's platform."""
    variables = [item for item in os.environ.items() if _COMPILER_VARIABLES.fullmatch(item[0])]
    return _software(), _hardware(), usable_cores(), sorted(variables)


def option_names() -> list[str]:
    """Those of JAX's options that are defined by now. Importing a part of JAX may define more."""
    return sorted(name for name in jax.config.values if not _IDLE_OPTIONS.search(name))


def describe_options(names: Iterable[str]) -> Any:
    """The options' values in this thread."""
    values = jax.config.values
    return [(name, repr(values[name])) for name in names]


@functools.cache
def _software() -> Any:
    versions = [module.__version__ for module in (jax, jaxlib, flax, np)]
    # The folders' names hold the versions, and are much quicker to read than their metadata.
    installed = (path.name for folder in sys.path for path in Path(folder).glob("*.dist-info"))
    plugins = sorted(set(filter(_PLUGINS.fullmatch, installed)))
    return sys.version, __version__, source_digest(), _native_library(), versions, plugins


def _native_library() -> str | None:
    module = importlib.util.find_spec("_specjax_cpu")
    if module is None or module.origin is None:
        return None
    return hashlib.sha256(Path(module.origin).read_bytes()).hexdigest()


@functools.cache
def _hardware() -> Any:
    """XLA compiles for this very processor. If Linux does not describe it, the host's name does."""
    processor = {line for line in _lines("/proc/cpuinfo") if line.startswith(_PROCESSOR_LINES)}
    driver = _lines("/proc/driver/nvidia/version")
    return platform.machine(), sorted(processor) or platform.node(), driver


def _lines(path: str) -> list[str]:
    try:
        return Path(path).read_text().splitlines()
    except OSError:
        return []
