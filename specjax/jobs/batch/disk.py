"""Writes a job's output to a local file.

The file's complete lines are the rows that are done, whatever the manifest beside it says.
"""

import contextlib
import os
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from specjax.checkpoints.hf_config import HFConfig
from specjax.jobs.batch.lines import count_rows
from specjax.jobs.batch.manifest import Manifest
from specjax.utils.errors import OptionError, SpecjaxError
from specjax.utils.files import lock, make_folder, replacing

_CHUNK = 1 << 20


class DiskOutput:
    """The output is locked by `claim`, and then written by `begin`, `commit` and `finish`."""

    commit_seconds = 1.0  # the least time between commits

    def __init__(self, name: str) -> None:
        path = Path(name).expanduser()
        if path.exists() and not path.is_file():
            raise OptionError(
                f"output must be a file, so that a job can resume, but {name} is not."
            )
        make_folder("output", path.parent)
        self._path = path
        self._manifest_path = path.with_name(f"{path.name}.manifest.json")
        self._is_new = not path.exists()
        if self._is_new:  # deleting the output starts the job afresh
            self._manifest_path.unlink(missing_ok=True)
        self._file = path.open("a+b", buffering=0)
        self._is_unused = False  # whether this run made the file, and has not begun a job in it
        # The size and the CRC of the committed rows, to notice a change by another program.
        self._size = 0
        self._checksum = 0

    @contextlib.contextmanager
    def _reading(self) -> Iterator[BinaryIO]:
        """Reads through the descriptor that has the lock, since SMB lets no other read the file."""
        with open(self._file.fileno(), "rb", closefd=False) as file:
            file.seek(0)
            yield file

    def _read_checksum(self) -> int:
        checksum = 0
        with self._reading() as file:
            for start in range(0, self._size, _CHUNK):
                checksum = zlib.crc32(file.read(min(_CHUNK, self._size - start)), checksum)
        return checksum

    def claim(self) -> Manifest | None:
        """Locks the file. Returns the manifest of its job, if any, with the rows recounted."""
        lock(self._file, self._path)
        if not self._manifest_path.exists():
            if self._path.stat().st_size:
                raise OptionError(
                    f"{self._path} exists, and without {self._manifest_path.name} it cannot be "
                    "resumed. Delete it, or choose another output."
                )
            self._is_unused = self._is_new
            return None
        manifest = Manifest.read(HFConfig.read(self._manifest_path, limit=None))
        with self._reading() as file:
            counts = count_rows(file, manifest.identity["shard"], str(self._path))
        manifest.rows = counts.rows
        manifest.failed = counts.failed
        self._size = counts.size
        self._checksum = self._read_checksum()
        return manifest

    def begin(self, manifest: Manifest) -> None:
        self._is_unused = False
        if not manifest.rows:
            self._size = 0
            self._checksum = 0
        self._drop_torn_line()
        self.commit(b"", manifest)

    def _drop_torn_line(self) -> None:
        """Removes what follows the committed rows. A shorter file is not padded with zeros."""
        if os.fstat(self._file.fileno()).st_size > self._size:
            self._file.truncate(self._size)

    def commit(self, lines: bytes, manifest: Manifest) -> None:
        """Appends the lines and syncs them to disk, and only then replaces the manifest."""
        self._check_in_place()
        try:
            unwritten = memoryview(lines)
            while unwritten:
                written = self._file.write(unwritten)
                unwritten = unwritten[written:]
            os.fsync(self._file.fileno())
        except OSError:
            with contextlib.suppress(OSError):
                self._drop_torn_line()
            raise
        self._size += len(lines)
        self._checksum = zlib.crc32(lines, self._checksum)
        with replacing(self._manifest_path) as temporary:
            temporary.write_bytes(manifest.encode())

    def finish(self, manifest: Manifest) -> None:
        """Raises if another program has changed the output."""
        self._drop_torn_line()
        self._check_in_place()
        if self._read_checksum() != self._checksum:
            raise self._changed("edited")

    def _check_in_place(self) -> None:
        """Raises unless the path still names the open file, and the file has the expected size."""
        if not self._path.exists():
            raise self._changed("deleted or moved")
        opened = os.fstat(self._file.fileno())
        if not os.path.samestat(opened, self._path.stat()):
            raise self._changed("replaced, perhaps by an editor,")
        if opened.st_size != self._size:
            raise self._changed("edited or truncated")

    def _changed(self, how: str) -> SpecjaxError:
        return SpecjaxError(
            f"{self._path} was {how} while the job ran. The same command goes on from the rows "
            "that the file holds now."
        )

    def close(self) -> None:
        if self._is_unused:
            self._path.unlink(missing_ok=True)
        self._file.close()
