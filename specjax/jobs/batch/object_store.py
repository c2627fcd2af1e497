"""Output to a store that can neither append nor lock.

Beside the output is a folder of parts and numbered manifests, none of which is ever rewritten. The
newest whole manifest says which parts count. In place of a lock, each process keeps a heartbeat.
"""

import contextlib
import errno
import io
import itertools
import json
import logging
import secrets
import threading
import time
from collections.abc import Iterator
from pathlib import PurePosixPath

from fsspec import AbstractFileSystem

from specjax.checkpoints.hf_config import HFConfig
from specjax.jobs.batch.lines import count_rows
from specjax.jobs.batch.manifest import Manifest
from specjax.utils.errors import OptionError, SpecjaxError
from specjax.utils.files import open_store

logger = logging.getLogger("specjax")

_BEAT_SECONDS, _BEATS_MISSED = 2.0, 5


@contextlib.contextmanager
def _unless_missing() -> Iterator[None]:
    """Passes over a file that does not exist. SMB's error for one is no `FileNotFoundError`."""
    try:
        yield
    except OSError as error:
        if not isinstance(error, FileNotFoundError) and error.errno != errno.ENOENT:
            raise


class BucketOutput:
    commit_seconds = 5.0

    def __init__(self, url: str) -> None:
        self._url, (self._store, self._path) = url, open_store(url)
        self._token, self._manifests = secrets.token_hex(6), 0
        self._own_beat = f"running-{self._token}"
        self._closing = threading.Event()
        self._heart = threading.Thread(target=self._keep_beating, daemon=True)

    def _at(self, name: str) -> str:
        return f"{self._path}.parts/{name}"

    def _listed(self, prefix: str) -> list[str]:
        self._store.invalidate_cache()
        names = (PurePosixPath(path).name for path in self._store.ls(self._at(""), detail=False))
        return sorted(name for name in names if name.startswith(prefix))

    def _exists(self, path: str) -> bool:
        self._store.invalidate_cache()
        return self._store.exists(path)

    def _read(self, name: str) -> bytes:
        return self._store.cat_file(self._at(name))

    def _delete(self, names: list[str]) -> None:
        for name in names:
            with _unless_missing():
                self._store.rm_file(self._at(name))

    def claim(self) -> Manifest | None:
        self._make_folder()
        try:
            self._store.pipe_file(self._at(self._own_beat), b"0")
        except FileNotFoundError as error:
            raise OptionError(
                f"The bucket of {self._url} does not exist. Check its name, or create it."
            ) from error
        self._heart.start()
        self._wait_out_others()
        manifest, exists = self._newest_manifest(), self._exists(self._path)
        if manifest is None and exists:
            raise OptionError(
                f"{self._url} exists, and has no manifest beside it. Delete it, or choose another "
                "output."
            )
        if manifest and manifest.joined:
            if not exists:  # deleting the output starts the job afresh
                return None
            self._check_whole(manifest)
        return manifest

    def _make_folder(self) -> None:
        """Only some stores have folders. One that has buckets would create a missing one too."""
        root = "/".join(self._path.split("/")[: 2 if self._path.startswith("/") else 1])
        with contextlib.suppress(OSError):
            if not self._store.async_impl or self._store.exists(root):
                self._store.makedirs(self._at("").rstrip("/"), exist_ok=True)

    def _check_whole(self, manifest: Manifest) -> None:
        try:
            with self._store.open(self._path, "rb") as whole:
                lines = io.BufferedReader(whole)
                rows = count_rows(lines, manifest.identity["shard"], self._url).rows
        except OptionError:
            rows = None
        if rows != manifest.rows:
            raise OptionError(
                f"{self._url} no longer holds the {manifest.rows:,} rows that the job wrote. "
                "Delete it to answer them again, or choose another output."
            )

    def _keep_beating(self) -> None:
        for beat in itertools.count(1):
            if self._closing.wait(_BEAT_SECONDS):
                return
            with contextlib.suppress(Exception):  # the next commit reports a store that is down
                if self._exists(self._at(self._own_beat)):
                    self._store.pipe_file(self._at(self._own_beat), str(beat).encode())

    def _other_beats(self) -> dict[str, bytes]:
        beats = {}
        for name in set(self._listed("running-")) - {self._own_beat}:
            with _unless_missing():
                beats[name] = self._read(name)
        return beats

    def _wait_out_others(self) -> None:
        """Watches for a change, since the clocks of two machines may disagree."""
        if not (first := self._other_beats()):
            return
        logger.info("Checking that the last run has stopped")
        for _ in range(_BEATS_MISSED):
            time.sleep(_BEAT_SECONDS)
            if any(first.get(name, beat) != beat for name, beat in self._other_beats().items()):
                raise OptionError(
                    f"Another run is writing to {self._url}. Wait for it, or stop it."
                )
        self._delete(list(first))

    def _newest_manifest(self) -> Manifest | None:
        for name in reversed(self._listed("manifest-")):
            self._manifests = max(self._manifests, int(name.split("-")[1]))
            try:
                values = json.loads(self._read(name))
            except ValueError:  # torn, in a store whose writes are not atomic
                continue
            return Manifest.read(HFConfig(values, f"{self._url}.parts/{name}"))
        return None

    def begin(self, manifest: Manifest) -> None:
        stale = self._listed("manifest-")
        if not manifest.rows:
            with _unless_missing():
                self._store.rm_file(self._path)
        self._write_manifest(manifest)
        self._delete(stale)

    def commit(self, lines: bytes, manifest: Manifest) -> None:
        if not self._exists(self._at(self._own_beat)):
            raise SpecjaxError(f"Another run has taken over {self._url}, as this one had stalled.")
        if lines:
            count = manifest.parts.get(self._token, 0)
            self._store.pipe_file(self._at(_part(self._token, count)), lines)
            manifest.parts[self._token] = count + 1
        self._write_manifest(manifest)

    def _write_manifest(self, manifest: Manifest) -> None:
        self._manifests += 1
        new, old = (f"manifest-{self._manifests - age:010}-{self._token}.json" for age in (0, 1))
        self._store.pipe_file(self._at(new), manifest.encode())
        self._delete([old])

    def finish(self, manifest: Manifest) -> None:
        if not manifest.joined:
            logger.info("Joining the parts")
            # A file is stored even if writing it is interrupted, so it gets its name afterwards.
            joining = self._at(f"joining-{self._token}.jsonl")
            with self._store.open(joining, "wb") as whole:
                for data in self._parts(manifest):
                    whole.write(data)
            self._publish(joining)
            manifest.joined = True
            self.commit(b"", manifest)
            self._delete(self._listed("manifest-")[:-1])
        self._delete(self._listed("joining-") + self._listed("part-"))

    def _parts(self, manifest: Manifest) -> Iterator[bytes]:
        rows = 0
        for token, count in manifest.parts.items():
            for number in range(count):
                data = b""
                with _unless_missing():
                    data = self._read(_part(token, number))
                rows += data.count(b"\n")
                yield data
        if rows != manifest.rows:
            raise SpecjaxError(
                f"The parts in {self._url}.parts hold {rows:,} rows, but the job wrote "
                f"{manifest.rows:,}. Restore them, or delete that folder to start afresh."
            )

    def _publish(self, path: str) -> None:
        """fsspec's general `mv` reads a name as a pattern, so only a store's own rename is used."""
        store = self._store
        if not store.async_impl and type(store).mv is not AbstractFileSystem.mv:
            with _unless_missing():  # SMB renames nothing over what an earlier join has left
                store.rm_file(self._path)
            store.mv(path, self._path)
        elif type(store).cp_file is not AbstractFileSystem.cp_file or store.async_impl:
            store.cp_file(path, self._path)  # an object store shows a copy only when it is whole
        else:
            store.pipe_file(self._path, store.cat_file(path))

    def close(self) -> None:
        self._closing.set()
        if self._heart.is_alive():
            self._heart.join()
            with contextlib.suppress(Exception):  # a heartbeat that has stopped only delays
                self._delete([self._own_beat])


def _part(token: str, number: int) -> str:
    return f"part-{token}-{number:08}.jsonl"
