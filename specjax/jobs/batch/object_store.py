"""Writes a job's output to an object store, which can neither append nor lock.

Beside the output is a folder of parts and numbered manifests, none of which is ever rewritten. The
newest complete manifest says which parts count. When the job is done, the parts are joined into the
output. In place of a lock, each run keeps updating a heartbeat file in that folder.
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

_BEAT_SECONDS = 2.0
_BEATS_MISSED = 5  # a run whose heartbeat has missed this many updates counts as dead


@contextlib.contextmanager
def _unless_missing() -> Iterator[None]:
    """Suppresses the error for a missing file, which on SMB is not a `FileNotFoundError`."""
    try:
        yield
    except OSError as error:
        if not isinstance(error, FileNotFoundError) and error.errno != errno.ENOENT:
            raise


class ObjectStoreOutput:
    """Has the methods of `DiskOutput`."""

    commit_seconds = 5.0  # the least time between commits

    def __init__(self, url: str) -> None:
        self._url = url
        self._store, self._path = open_store(url)
        self._run_id = secrets.token_hex(6)
        self._manifest_number = 0  # the highest so far
        self._heartbeat_name = f"running-{self._run_id}"
        self._closing = threading.Event()
        self._heartbeat_thread = threading.Thread(target=self._keep_beating, daemon=True)

    def _in_folder(self, name: str) -> str:
        return f"{self._path}.parts/{name}"

    def _listed(self, prefix: str) -> list[str]:
        self._store.invalidate_cache()
        names = (
            PurePosixPath(path).name for path in self._store.ls(self._in_folder(""), detail=False)
        )
        return sorted(name for name in names if name.startswith(prefix))

    def _exists(self, path: str) -> bool:
        self._store.invalidate_cache()
        return self._store.exists(path)

    def _read(self, name: str) -> bytes:
        return self._store.cat_file(self._in_folder(name))

    def _delete(self, names: list[str]) -> None:
        for name in names:
            with _unless_missing():
                self._store.rm_file(self._in_folder(name))

    def claim(self) -> Manifest | None:
        """Makes sure that no other run is writing, and returns the job's manifest, if any."""
        self._make_folder()
        try:
            self._store.pipe_file(self._in_folder(self._heartbeat_name), b"0")
        except FileNotFoundError as error:
            raise OptionError(
                f"The bucket of {self._url} does not exist. Check its name, or create it."
            ) from error
        self._heartbeat_thread.start()
        self._wait_out_others()
        manifest = self._newest_manifest()
        exists = self._exists(self._path)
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
        """Creates the folder of parts, in stores that have folders.

        In a cloud's store, `makedirs` would also create a missing bucket, so there the root of the
        path must exist already.
        """
        components = self._path.split("/")
        root = f"/{components[1]}" if self._path.startswith("/") else components[0]
        with contextlib.suppress(OSError):
            if not self._store.async_impl or self._store.exists(root):
                self._store.makedirs(self._in_folder("").rstrip("/"), exist_ok=True)

    def _check_whole(self, manifest: Manifest) -> None:
        """Raises unless the joined output still holds all the rows of the manifest."""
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
                if self._exists(self._in_folder(self._heartbeat_name)):
                    self._store.pipe_file(self._in_folder(self._heartbeat_name), str(beat).encode())

    def _other_heartbeats(self) -> dict[str, bytes]:
        beats = {}
        for name in set(self._listed("running-")) - {self._heartbeat_name}:
            with _unless_missing():
                beats[name] = self._read(name)
        return beats

    def _wait_out_others(self) -> None:
        """Raises if another run's heartbeat is still changing, and deletes those that are not.

        The files' contents are watched, not their times, since two machines' clocks may disagree.
        """
        if not (first := self._other_heartbeats()):
            return
        logger.info("Checking that the last run has stopped")
        for _ in range(_BEATS_MISSED):
            time.sleep(_BEAT_SECONDS)
            if any(
                first.get(name, beat) != beat for name, beat in self._other_heartbeats().items()
            ):
                raise OptionError(
                    f"Another run is writing to {self._url}. Wait for it, or stop it."
                )
        self._delete(list(first))

    def _newest_manifest(self) -> Manifest | None:
        for name in reversed(self._listed("manifest-")):
            self._manifest_number = max(self._manifest_number, int(name.split("-")[1]))
            try:
                values = json.loads(self._read(name))
            except ValueError:  # half written, in a store whose writes are not atomic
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
        if not self._exists(self._in_folder(self._heartbeat_name)):
            raise SpecjaxError(f"Another run has taken over {self._url}, as this one had stalled.")
        if lines:
            count = manifest.parts.get(self._run_id, 0)
            self._store.pipe_file(self._in_folder(_part_name(self._run_id, count)), lines)
            manifest.parts[self._run_id] = count + 1
        self._write_manifest(manifest)

    def _write_manifest(self, manifest: Manifest) -> None:
        self._manifest_number += 1
        name = self._manifest_name(self._manifest_number)
        self._store.pipe_file(self._in_folder(name), manifest.encode())
        self._delete([self._manifest_name(self._manifest_number - 1)])

    def _manifest_name(self, number: int) -> str:
        return f"manifest-{number:010}-{self._run_id}.json"

    def finish(self, manifest: Manifest) -> None:
        if not manifest.joined:
            logger.info("Joining the parts")
            # An interrupted upload still leaves a file, so the join goes to a temporary name.
            joining = self._in_folder(f"joining-{self._run_id}.jsonl")
            with self._store.open(joining, "wb") as whole:
                for data in self._parts(manifest):
                    whole.write(data)
            self._publish(joining)
            manifest.joined = True
            self.commit(b"", manifest)
            self._delete(self._listed("manifest-")[:-1])
        self._delete(self._listed("joining-") + self._listed("part-"))

    def _parts(self, manifest: Manifest) -> Iterator[bytes]:
        """Yields the parts in order, and then raises if they lack any of the manifest's rows."""
        rows = 0
        for run_id, count in manifest.parts.items():
            for number in range(count):
                data = b""
                with _unless_missing():
                    data = self._read(_part_name(run_id, number))
                rows += data.count(b"\n")
                yield data
        if rows != manifest.rows:
            raise SpecjaxError(
                f"The parts in {self._url}.parts hold {rows:,} rows, but the job wrote "
                f"{manifest.rows:,}. Restore them, or delete that folder to start afresh."
            )

    def _publish(self, path: str) -> None:
        """Makes the file at `path` the output, as atomically as the store allows.

        fsspec's generic `mv` reads a name as a glob pattern, so only a store's own `mv` is used.
        """
        store = self._store
        has_own_move = type(store).mv is not AbstractFileSystem.mv
        has_own_copy = type(store).cp_file is not AbstractFileSystem.cp_file
        if has_own_move and not store.async_impl:
            with _unless_missing():  # SMB cannot rename over a file that an earlier join has left
                store.rm_file(self._path)
            store.mv(path, self._path)
        elif has_own_copy or store.async_impl:
            store.cp_file(path, self._path)  # an object store shows a copy only when it is whole
        else:
            store.pipe_file(self._path, store.cat_file(path))

    def close(self) -> None:
        self._closing.set()
        if self._heartbeat_thread.is_alive():
            self._heartbeat_thread.join()
            with contextlib.suppress(Exception):  # a leftover heartbeat only delays the next run
                self._delete([self._heartbeat_name])


def _part_name(run_id: str, number: int) -> str:
    return f"part-{run_id}-{number:08}.jsonl"
