"""Keeps compiled programs on disk, so that a second start is quick."""

import functools
import os
import tempfile
import warnings
from pathlib import Path

import jax
from jax.experimental.compilation_cache import compilation_cache

from specjax.utils.files import cache_folder


@functools.cache
def enable_compile_cache() -> None:
    """JAX's own settings for the cache win over ours."""
    if not jax.config.values["jax_enable_compilation_cache"]:
        return
    chosen = jax.config.values["jax_compilation_cache_dir"]
    if chosen and "://" in chosen:
        return
    folder = chosen or str(cache_folder("xla"))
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
        # A cache that someone else has filled is still worth reading.
        jax.config.update("jax_persistent_cache_min_compile_time_secs", float("inf"))
        jax.config.update("jax_compilation_cache_dir", folder if os.path.isdir(folder) else None)
        return
    if jax.config.values["jax_persistent_cache_min_compile_time_secs"] == 1:  # JAX's default
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)
    if not chosen:
        jax.config.update("jax_compilation_cache_dir", folder)
        compilation_cache.reset_cache()  # JAX decides once, and may have decided on none
