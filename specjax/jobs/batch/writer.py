"""Collects finished rows, and commits them to the output with the manifest."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator
from typing import Any

from specjax.core.parallel.hosts import Hosts
from specjax.jobs.batch.disk import DiskOutput
from specjax.jobs.batch.manifest import Manifest
from specjax.jobs.batch.object_store import ObjectStoreOutput
from specjax.jobs.batch.table_output import TableOutput
from specjax.utils.errors import SpecjaxError, summary
from specjax.utils.files import is_url

logger = logging.getLogger("specjax")

_ERRORS_SHOWN = 20
_COMMIT_SHARE = 0.05  # commits are spaced so that they take at most this share of the time
_MOST_HELD_ROWS = 20_000  # but a commit is due as soon as this many rows are waiting


class OutputWriter:
    """Every host has a writer and makes the same calls to it, but only process 0 writes."""

    _output: DiskOutput | ObjectStoreOutput  # set by `claim`, on process 0 only

    def __init__(self, name: str, table: TableOutput | None, hosts: Hosts) -> None:
        self._name = table.lines_name if table else name
        self._table = table
        self._hosts = hosts
        self._cleanup = contextlib.ExitStack()
        self._lines: list[bytes] = []  # not yet committed
        self._errors = 0  # in this run
        self._next_commit = 0.0

    def claim(self) -> Manifest | None:
        """Locks the output, and returns the manifest of the job that it holds."""

        def claim() -> dict[str, Any] | None:
            output_class = ObjectStoreOutput if is_url(self._name) else DiskOutput
            self._output = output_class(self._name)
            self._cleanup.callback(self._output.close)
            found = self._output.claim()
            return None if found is None else vars(found)

        values = self._on_first_host(claim)
        return None if values is None else Manifest(**values)

    def take_up(self, found: Manifest | None, identity: dict[str, Any]) -> Manifest:
        """Chooses the manifest to go on with: `found`, or a new one with process 0's date."""

        def choose() -> dict[str, Any]:
            manifest = Manifest(identity) if found is None else found
            return vars(manifest.taken_up(identity, self._name))

        self.manifest = Manifest(**self._on_first_host(choose))
        return self.manifest

    def check_table_is_free(self) -> None:
        if self._table:
            self._on_first_host(self._table.check_is_free)

    def begin(self) -> None:
        self._on_first_host(lambda: self._output.begin(self.manifest))

    def add(self, line: bytes, error: str | None) -> None:
        """Holds a row's line until the next commit. The first few errors are logged too."""
        self._lines.append(line)
        self.manifest.rows += 1
        if not error:
            return
        self.manifest.failed += 1
        self._errors += 1
        if self._errors == _ERRORS_SHOWN:
            error += " Further errors are only in the output."
        if self._errors <= _ERRORS_SHOWN and self._hosts.leads:
            logger.warning("%s", error)

    @property
    def due(self) -> bool:
        """Whether it is time to commit."""
        return time.monotonic() >= self._next_commit or len(self._lines) >= _MOST_HELD_ROWS

    def commit(self, begun: Callable[[], dict[str, Any]]) -> None:
        """Writes the held lines and the manifest. `begun` gives the manifest's partial answers."""

        def write() -> None:
            began = time.monotonic()
            self.manifest.begun = begun()
            self._output.commit(b"".join(self._lines), self.manifest)
            pause = max((time.monotonic() - began) / _COMMIT_SHARE, self._output.commit_seconds)
            self._next_commit = began + pause

        self._on_first_host(write)
        self._lines = []

    def finish(self) -> None:
        self._on_first_host(lambda: self._output.finish(self.manifest))
        if self._table:
            self._on_first_host(self._table.write)

    def close(self) -> None:
        self._cleanup.close()

    def _on_first_host(self, work: Callable[[], Any]) -> Any:
        """Runs `work` on process 0, and gives its result or its error to every host."""

        def explained_work() -> Any:
            with self._explained():
                return work()

        return self._hosts.decide(explained_work)

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except SpecjaxError:
            raise
        except Exception as error:  # each store has errors of its own
            raise SpecjaxError(
                f"{self._name} cannot be written ({type(error).__name__}: {summary(error)}). Check "
                "the free space and the permissions; then the same command resumes."
            ) from error
