"""A folder of checksummed files, of bounded size, that many processes may use at once."""

import contextlib
import hashlib
import os
import secrets
import stat
import zlib
from dataclasses import dataclass
from pathlib import Path

_CHECKSUM_BYTES = hashlib.sha256().digest_size
_OTHERS_WRITE = stat.S_IWGRP | stat.S_IWOTH


class UntrustedError(Exception):
    """Another user may have written an entry, and loading it would run their code."""


@dataclass(frozen=True)
class EntryFolder:
    """Its parent is the compilation cache, whose owner is trusted as JAX trusts them."""

    path: Path
    max_bytes: int

    def read(self, key: str) -> bytes | None:
        """Returns None if the entry is missing or damaged."""
        path = self.path / key
        try:
            with path.open("rb") as file:
                self._check_writers(os.fstat(file.fileno()))
                checksum = file.read(_CHECKSUM_BYTES)
                packed = file.read()
        except OSError:
            return None
        if checksum != _checksum(key, packed):
            return None
        with contextlib.suppress(OSError):
            os.utime(path)  # eviction goes by this time
        return zlib.decompress(packed)

    def is_writable(self) -> bool:
        with contextlib.suppress(OSError):
            self.path.mkdir(parents=True, exist_ok=True)
        return os.path.isdir(self.path) and os.access(self.path, os.W_OK)

    def write(self, key: str, content: bytes) -> None:
        """Writes atomically. Of several writers of one key, the last wins."""
        packed = zlib.compress(content, level=1)
        temporary = self.path / f"{key}.{secrets.token_hex(8)}.partial"
        try:
            descriptor = os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644)
            with open(descriptor, "wb") as file:
                file.write(_checksum(key, packed))
                file.write(packed)
            temporary.replace(self.path / key)
        finally:
            temporary.unlink(missing_ok=True)
        self._evict()

    def _check_writers(self, status: os.stat_result) -> None:
        root = 0
        trusted = (root, os.geteuid(), self.path.parent.stat().st_uid)
        if status.st_uid not in trusted or status.st_mode & _OTHERS_WRITE:
            raise UntrustedError(f"another user may have written its file in {self.path}")

    def _evict(self) -> None:
        """Keeps the files that were used last. Those that a killed writer left go in their turn."""
        files = []
        for path in self.path.iterdir():
            with contextlib.suppress(OSError):  # another process has removed it
                status = path.stat()
                files.append((status.st_mtime_ns, status.st_size, path))
        total = 0
        for _, size, path in sorted(files, reverse=True):
            total += size
            if total > self.max_bytes:
                with contextlib.suppress(OSError):
                    path.unlink()


def _checksum(key: str, packed: bytes) -> bytes:
    """Covers the key too, so that a file under another entry's name counts as damaged."""
    digest = hashlib.sha256(key.encode())
    digest.update(packed)
    return digest.digest()
