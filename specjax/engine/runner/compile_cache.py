"""Sets up JAX's persistent cache, so that a second start compiles nothing.

JAX has one persistent cache for the whole process, and no public way to set it for one thread. So
its settings are changed only while specjax compiles, and are then restored for the user's programs.
"""

import contextlib
import functools
import math
import os
import tempfile
import threading
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
from jax.experimental.compilation_cache import compilation_cache

from specjax.ops.api import Platform
from specjax.utils.files import cache_folder, is_url

_FOLDER = "jax_compilation_cache_dir"
# A program that compiles in less time than this is not written to the cache.
_MIN_SECONDS = "jax_persistent_cache_min_compile_time_secs"
_JAX_MIN_SECONDS = 1.0
_OUR_MIN_SECONDS = 0.05

_lock = threading.Lock()
_open_blocks = 0
_users_settings: dict[str, Any] = {}
_silent_blocks = 0
_settings_for_writing: dict[str, Any] = {}


@contextlib.contextmanager
def compile_cache(is_on: bool = True) -> Iterator[None]:
    """Caches what any thread compiles during the block. Blocks may be nested, or overlap."""
    global _open_blocks, _users_settings
    with _lock:
        if _open_blocks == 0:
            _users_settings = _swap_settings(_our_settings() if is_on else {_FOLDER: None})
        _open_blocks += 1
    try:
        yield
    finally:
        with _lock:
            _open_blocks -= 1
            if _open_blocks == 0:
                _swap_settings(_users_settings)


@contextlib.contextmanager
def without_writing() -> Iterator[None]:
    """Inside `compile_cache`, adds nothing that any thread compiles during the block."""
    global _silent_blocks, _settings_for_writing
    with _lock:
        if _silent_blocks == 0:
            _settings_for_writing = _swap_settings({_MIN_SECONDS: math.inf})
        _silent_blocks += 1
    try:
        yield
    finally:
        with _lock:
            _silent_blocks -= 1
            if _silent_blocks == 0:
                _swap_settings(_settings_for_writing)


def compile_cache_for(platform: Platform) -> contextlib.AbstractContextManager[None]:
    """`compile_cache`, which is off for an engine on several hosts of CPUs.

    In JAX 0.12, their collective operations never meet if one host has compiled the program and
    another has loaded it.
    """
    may_hang = platform.devices.hosts.several and platform.device.platform == "cpu"
    return compile_cache(is_on=not may_hang)


def local_folder() -> str | None:
    """The cache's folder, or None if the user has turned the cache off or put it in a bucket."""
    current = jax.config.values
    folder = current[_FOLDER] or str(cache_folder("xla"))
    return folder if current["jax_enable_compilation_cache"] and not is_url(folder) else None


def _swap_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Applies `settings` to JAX, and returns the values that they replace."""
    current = jax.config.values
    replaced = {name: current[name] for name, value in settings.items() if current[name] != value}
    for name in replaced:
        jax.config.update(name, settings[name])
    if _FOLDER in replaced:
        compilation_cache.reset_cache()  # JAX reads the folder's name only once
    return replaced


def _our_settings() -> dict[str, Any]:
    """The settings to compile under. Those that the user has given to JAX take precedence."""
    folder = local_folder()
    if folder is None:
        return {}
    if not _check_writable(folder):
        # A cache that someone else has filled is still worth reading.
        return {_FOLDER: folder if os.path.isdir(folder) else None, _MIN_SECONDS: math.inf}
    if jax.config.values[_MIN_SECONDS] != _JAX_MIN_SECONDS:
        return {_FOLDER: folder}
    return {_FOLDER: folder, _MIN_SECONDS: _OUR_MIN_SECONDS}


@functools.cache
def _check_writable(folder: str) -> bool:
    """Creates the folder. If it cannot be written, warns once and returns False."""
    try:
        Path(folder).mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        warnings.warn(
            f"The compilation cache {folder} is not writable ({error.strerror}), so each start "
            "compiles again. Set JAX_COMPILATION_CACHE_DIR to a writable folder.",
            RuntimeWarning,
            stacklevel=2,
        )
        return False
    return True
