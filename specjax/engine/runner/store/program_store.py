"""Stores an engine's executables, so that a later start neither traces nor compiles them.

JAX's own cache is keyed by the lowered program, so it spares only the compiling. It still serves
every program that cannot be stored here.
"""

import functools
import logging
import os
import pickle
import secrets
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import jax
from jax.experimental import serialize_executable
from jax.extend.mlir import ir
from jax.stages import Compiled

from specjax.core.parallel.devices import Devices
from specjax.engine.runner import compile_cache
from specjax.engine.runner.store import environment
from specjax.engine.runner.store.fingerprint import (
    Fingerprint,
    OpaqueError,
    fingerprint,
    without_values,
)
from specjax.engine.runner.store.folder import EntryFolder, UntrustedError
from specjax.ops.api import Platform
from specjax.ops.lowering import Lowered
from specjax.utils.errors import check_choice, summary
from specjax.utils.sources import sources_have_changed

logger = logging.getLogger("specjax")

T = TypeVar("T")

_SWITCH = "SPECJAX_STORE_PROGRAMS"
_SUBFOLDER = "specjax-programs"
_DEFAULT_MAX_BYTES = 4 * 2**30
# JAX sets LAPACK up when it lowers a call to it. Without that, such a program crashes the process.
_NEEDS_LOWERING = "@lapack_"


class _UnusableError(Exception):
    """An entry is whole, but cannot be used. To write it again would not help."""


class ProgramStore:
    """What has been computed from `modules`, `platform` and `settings`, and from nothing else.

    An entry's `name` is any value that tells it from the store's other entries.
    """

    def __init__(self, modules: Any, platform: Platform, settings: Any = ()) -> None:
        self._folder = _folder_for(platform.devices)
        if self._folder:
            machine = environment.describe_machine()
            process = jax.process_index()  # since hosts may share the folder
            self._inputs = (without_values(modules), platform, settings, machine, process)
            self._option_names = environment.option_names()

    def loader(self) -> Callable[[Any, Devices], Compiled | None]:
        """Returns a function of a name, and of the program's devices, for any thread to call."""
        prefix = self._key_prefix()

        def load(name: Any, devices: Devices) -> Compiled | None:
            try:
                return self._load(_key(prefix, name), devices)
            except _UnusableError:
                return None

        return load

    def compiler(self, name: Any, lowered: Lowered) -> Callable[[], Compiled]:
        """Returns a function that compiles and stores a program, for any thread to call.

        Call this right after the tracing. A kernel may have given way during it, which changes
        the key, so the store may hold the program after all.
        """
        key = _key(self._key_prefix(), name)

        def compile_and_store() -> Compiled:
            try:
                stored = self._load(key, lowered.platform.devices)
            except _UnusableError as error:
                logger.debug("A stored program is not used, since %s", error)
                return lowered.compile()
            if stored is not None:
                return stored
            if not self._can_write(key) or _NEEDS_LOWERING in lowered.program.as_text():
                return lowered.compile()
            compiled = _compile_afresh(lowered)
            self._write(key, name, _serialize(compiled))
            return compiled

        return compile_and_store

    def remember(self, name: Any, compute: Callable[[], T]) -> T:
        """Returns `compute()`, which must be picklable, and calls it only on a first start."""
        key = _key(self._key_prefix(), name)
        try:
            content = self._read(key)
        except _UnusableError:
            return compute()
        if content is not None:
            return pickle.loads(content)
        value = compute()
        if self._can_write(key):
            self._write(key, name, pickle.dumps(value))
        return value

    @functools.cached_property
    def _fingerprint(self) -> Fingerprint:
        return Fingerprint(self._inputs)

    def _key_prefix(self) -> str | None:
        """None if nothing can be stored. JAX's options and the trials' verdicts may change it."""
        if self._folder is None:
            return None
        try:
            options = environment.describe_options(self._option_names)
            return fingerprint((self._fingerprint.current(), options))
        except OpaqueError as error:
            logger.debug("Programs are traced at each start, since they depend on %s", error)
            self._folder = None
            return None

    def _read(self, key: str | None) -> bytes | None:
        if key is None or self._folder is None:
            return None
        try:
            return self._folder.read(key)
        except UntrustedError as error:
            raise _UnusableError(str(error)) from error

    def _load(self, key: str | None, devices: Devices) -> Compiled | None:
        if devices.is_remote:
            raise _UnusableError("other hosts run it")
        if devices.shards_span_hosts and devices.local[0].platform == "cpu":
            raise _UnusableError("all its hosts must compile it; see `compile_cache_for`")
        content = self._read(key)
        if content is None:
            return None
        if not content:
            raise _UnusableError("JAX could not serialise it")
        try:
            executable, arguments, results = pickle.loads(content)
            return serialize_executable.deserialize_and_load(
                executable, arguments, results, devices.local[0].client, devices.members
            )
        except Exception as error:
            raise _UnusableError(f"it does not load ({summary(error)})") from error

    def _can_write(self, key: str | None) -> bool:
        return key is not None and self._folder is not None and self._folder.is_writable()

    def _write(self, key: str | None, name: Any, content: bytes) -> None:
        """Writes nothing if what the key covers has changed while the content was being made."""
        if key is None or key != _key(self._key_prefix(), name) or sources_have_changed():
            return
        assert self._folder
        try:
            self._folder.write(key, content)
        except OSError as error:
            logger.warning(
                "A program cannot be stored in %s (%s), so the next start compiles it again.",
                self._folder.path,
                summary(error),
            )


def _folder_for(devices: Devices) -> EntryFolder | None:
    is_on = check_choice(_SWITCH, os.environ.get(_SWITCH) or "1", ("0", "1")) == "1"
    if not is_on or os.name != "posix" or not devices.present:
        return None
    cache = compile_cache.local_folder()
    max_bytes = jax.config.values["jax_compilation_cache_max_size"]
    if cache is None or max_bytes == 0 or sources_have_changed():
        return None
    return EntryFolder(Path(cache, _SUBFOLDER), _DEFAULT_MAX_BYTES if max_bytes < 0 else max_bytes)


def _key(prefix: str | None, name: Any) -> str | None:
    return None if prefix is None else fingerprint((prefix, name))


def _compile_afresh(lowered: Lowered) -> Compiled:
    """Neither reads JAX's cache nor adds a second copy to it.

    A CPU executable that came from that cache is serialised without its code, and fails only when
    it runs. A module's name is part of JAX's key, so a name that is new never finds one.

    On several hosts the name is left alone, since collective operations pair up only between
    programs of the same name.
    """
    if lowered.platform.devices.hosts.several:
        with compile_cache.without_writing():
            return lowered.compile()
    module: Any = lowered.program.compiler_ir()
    new_name = f"jit_program_{secrets.token_hex(8)}"
    module.operation.attributes["sym_name"] = ir.StringAttr.get(new_name, module.context)
    with compile_cache.without_writing():
        return lowered.compile()


def _serialize(compiled: Compiled) -> bytes:
    """Empty if JAX cannot do it, as for a program with a host callback."""
    try:
        return pickle.dumps(serialize_executable.serialize(compiled))
    except Exception:
        return b""
