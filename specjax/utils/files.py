"""Writes files so that a reader, or a run that was killed, never finds half of one."""

import contextlib
import json
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from specjax.utils.errors import OptionError, SpecjaxError, show, summary


def local_folder(name: str, path: Any) -> Path:
    """Checks that the option `name` gives a local path, and returns it as an absolute one."""
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise OptionError(f"{name} must be a folder, but got {show(path)}.")
    # A `Path` made of a URL has lost one of its slashes.
    if is_url(os.fspath(path)) or re.match(r"[a-zA-Z][\w+]+:/", os.fspath(path)):
        raise OptionError(
            f"{name} must be on this machine, but {show(os.fspath(path))} is a URL. Only batch "
            "writes to a bucket, given its URL as a string."
        )
    return Path(os.path.expanduser(path)).absolute()


def make_folder(name: str, path: Any) -> Path:
    """Creates the folder that the option `name` gives, and checks that it is writable."""
    folder = local_folder(name, path)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except (OSError, ValueError) as error:
        raise OptionError(
            f"The folder {show(os.fspath(path))} cannot be written ({summary(error)}). "
            f"Choose another for {name}."
        ) from error
    return folder


def cache_folder(name: str) -> Path:
    """A folder in the user's cache, for files that specjax could compute again."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(home, "specjax", name)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Writes `path` atomically: yields a temporary path, and renames it when the block ends."""
    temporary = path.with_name(f".{path.name}.partial")
    try:
        temporary.touch()
        mode = temporary.stat().st_mode
        yield temporary
        temporary.chmod(mode)  # safetensors writes files that only their owner can read
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())
        temporary.replace(path)
    except OSError as error:
        raise SpecjaxError(
            f"{path} cannot be written ({summary(error)}). Check the free space and the "
            "permissions; what was finished before is kept."
        ) from error
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()


def lock(file: IO[Any], guarded: Path) -> None:
    """Locks an open file until it is closed or the process ends. `guarded` is for the message."""
    import filelock  # slow to import

    try:
        acquired = filelock.lock_descriptor(file.fileno(), blocking=False)
    except OSError:  # some network file systems have no locks
        return
    if not acquired:
        raise OptionError(f"Another run is writing to {guarded}. Wait for it, or stop it.")


def is_url(name: str) -> bool:
    return "://" in name


def open_store(url: str) -> tuple[Any, str]:
    """Returns the fsspec file system of a URL, and the URL's path in that file system."""
    import fsspec

    try:
        return fsspec.core.url_to_fs(url)
    except (ImportError, ValueError) as error:
        raise OptionError(
            f"{show(url)} cannot be reached ({summary(error)}). A bucket needs its package, such "
            "as gcsfs for gs:// or s3fs for s3://."
        ) from error


def as_stored(values: Any) -> Any:
    """Passes `values` through JSON, so that they can be compared with those in a manifest."""
    return json.loads(json.dumps(values, default=repr))


def write_json(path: Path, values: Any) -> None:
    with replacing(path) as temporary:
        temporary.write_text(json.dumps(values, indent=2) + "\n", "utf-8")
