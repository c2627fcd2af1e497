"""Collects finished rows, and commits them to the output with the manifest."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator
from typing import Any

from specjax.core.parallel.hosts import Hosts
from specjax.jobs.batch.disk import DiskOutput
from specjax.jobs.batch.manifest import Manifest
from specjax.jobs.batch.object_store import BucketOutput
from specjax.utils.errors import SpecjaxError, summary
from specjax.utils.files import is_url

logger = logging.getLogger("specjax")

_ERRORS_SHOWN = 20
_COMMIT_SHARE = 0.05  # of the time, at most
_MOST_HELD_ROWS = 20_000


class OutputWriter:
    """Every host keeps one, and calls it alike. Only the first writes."""

    def __init__(self, name: str, hosts: Hosts) -> None:
        self._name, self._hosts = name, hosts
        self._output: Any = None
        self._lines: list[bytes] = []
        self._shown, self._next_commit = 0, 0.0

    def claim(self) -> Manifest | None:
        """Locks the output, and returns the manifest of the job that it holds."""

        def claim() -> dict[str, Any] | None:
            self._output = (BucketOutput if is_url(self._name) else DiskOutput)(self._name)
            found = self._output.claim()
            return found and vars(found)

        values = self._do(claim)
        return values and Manifest(**values)

    def take_up(self, found: Manifest | None, identity: dict[str, Any]) -> Manifest:
        """The manifest with which the job goes on. A new one has the first host's date."""

        def settle() -> dict[str, Any]:
            return vars((found or Manifest(identity)).taken_up(identity, self._name))

        self.manifest = Manifest(**self._do(settle))
        return self.manifest

    def begin(self) -> None:
        self._do(lambda: self._output.begin(self.manifest))

    def add(self, line: bytes, error: str | None) -> None:
        self._lines.append(line)
        self.manifest.rows += 1
        self.manifest.failed += bool(error)
        self._shown += bool(error)
        if error and self._shown <= _ERRORS_SHOWN and self._hosts.leads:
            last = " Further errors are only in the output." * (self._shown == _ERRORS_SHOWN)
            logger.warning("%s%s", error, last)

    @property
    def due(self) -> bool:
        return time.monotonic() >= self._next_commit or len(self._lines) >= _MOST_HELD_ROWS

    def commit(self, begun: Callable[[], dict[str, Any]]) -> None:
        def write() -> None:
            began, self.manifest.begun = time.monotonic(), begun()
            self._output.commit(b"".join(self._lines), self.manifest)
            pause = max((time.monotonic() - began) / _COMMIT_SHARE, self._output.commit_seconds)
            self._next_commit = began + pause

        self._do(write)
        self._lines = []

    def finish(self) -> None:
        self._do(lambda: self._output.finish(self.manifest))

    def close(self) -> None:
        if self._output:
            self._output.close()

    def _do(self, work: Callable[[], Any]) -> Any:
        return self._hosts.decide(self._explained()(work))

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
