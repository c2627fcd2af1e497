"""A digest of specjax's own code, for caches whose entries must not outlive it."""

import functools
import hashlib
import importlib.util
from pathlib import Path


@functools.cache
def source_digest() -> str:
    digest = hashlib.sha256()
    for package in ("specjax", "pallas_kernels"):
        spec = importlib.util.find_spec(package)
        assert spec
        assert spec.origin
        for file in sorted(Path(spec.origin).parent.rglob("*.py")):
            digest.update(hashlib.sha256(file.read_bytes()).digest())
    return digest.hexdigest()
