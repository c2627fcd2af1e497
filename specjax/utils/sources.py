"""A digest of specjax's own code, for caches whose entries must not outlive it."""

import functools
import hashlib
import importlib.util
from pathlib import Path

PACKAGES = ("specjax", "pallas_kernels", "specjax_neuron")


@functools.cache
def source_digest() -> str:
    digest = hashlib.sha256()
    for file in _source_files():
        digest.update(hashlib.sha256(file.read_bytes()).digest())
    return digest.hexdigest()


def sources_have_changed() -> bool:
    """Whether a file has changed since the import, so that the digest may be of other code."""
    return _stamps() != _STAMPS_AT_IMPORT


def _source_files() -> list[Path]:
    files = []
    for package in PACKAGES:
        spec = importlib.util.find_spec(package)
        if spec and spec.origin:  # a checkout that is not installed has no Neuron on its path
            files += sorted(Path(spec.origin).parent.rglob("*.py"))
    return files


def _stamps() -> list[tuple[Path, int]]:
    return [(file, file.stat().st_mtime_ns) for file in _source_files() if file.is_file()]


_STAMPS_AT_IMPORT = _stamps()
