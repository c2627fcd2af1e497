"""Output to a file. The file is the truth: its whole lines are the rows that are done."""

import contextlib
import os
from pathlib import Path

from specjax.checkpoints.settings import Settings
from specjax.core.errors import OptionError
from specjax.core.files import lock, make_folder, replacing
from specjax.jobs.batch.lines import read_beginning
from specjax.jobs.batch.manifest import Manifest


class DiskOutput:
    commit_seconds = 1.0

    def __init__(self, name: str) -> None:
        path = Path(name).expanduser()
        if path.exists() and not path.is_file():
            raise OptionError(
                f"output must be a file, so that a job can resume, but {name} is not."
            )
        make_folder("output", path.parent)
        self._path, self._manifest_path = path, path.with_name(f"{path.name}.manifest.json")
        if not path.exists():  # deleting the output starts the job afresh
            self._manifest_path.unlink(missing_ok=True)
        self._file, self._size = path.open("ab", buffering=0), 0

    def claim(self) -> Manifest | None:
        lock(self._file, self._path)
        if not self._manifest_path.exists():
            if self._path.stat().st_size:
                raise OptionError(
                    f"{self._path} exists, and without {self._manifest_path.name} it cannot be "
                    "resumed. Delete it, or choose another output."
                )
            return None
        manifest = Manifest.read(Settings.read(self._manifest_path, limit=None))
        manifest.rows = manifest.failed = 0
        with self._path.open("rb") as file:
            for line in file:
                if not line.endswith(b"\n") or b"\0" in line:  # torn, or lost with the power
                    break
                index, failed = read_beginning(line)
                if index != manifest.next_index:
                    raise OptionError(
                        f"Line {manifest.rows + 1} of {self._path} is not as the job wrote it. "
                        "Delete the lines from there on to resume, or choose another output."
                    )
                manifest.rows, manifest.failed = manifest.rows + 1, manifest.failed + failed
                self._size += len(line)
        return manifest

    def begin(self, manifest: Manifest) -> None:
        self._size *= manifest.rows > 0
        self._file.truncate(self._size)
        self.commit(b"", manifest)

    def commit(self, lines: bytes, manifest: Manifest) -> None:
        try:
            left = memoryview(lines)
            while left:
                left = left[self._file.write(left) :]
            os.fsync(self._file.fileno())
        except OSError:
            with contextlib.suppress(OSError):
                self._file.truncate(self._size)
            raise
        self._size += len(lines)
        with replacing(self._manifest_path) as temporary:
            temporary.write_bytes(manifest.encode())

    def finish(self, manifest: Manifest) -> None:
        self._file.truncate(self._size)

    def close(self) -> None:
        self._file.close()
