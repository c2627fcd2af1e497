"""Tries each kernel on its device before it is trusted, and remembers what came of it.

Kernels break with new compilers and chips, and a wrong one would change the answer.
"""

import contextlib
import hashlib
import json
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import jaxlib

from specjax.utils.errors import OptionError, SpecjaxError, summary
from specjax.utils.files import cache_folder, replacing
from specjax.utils.sources import source_digest

logger = logging.getLogger("specjax")

ATTENTION = "attention"
ALL_KERNELS = "kernels"


class TrialError(Exception):
    """A kernel ran, and its result was wrong."""


class Trials:
    """The verdicts on one platform's kernels.

    Attributes:
        losses: The kernels that have given way to XLA.
    """

    def __init__(self, device: Any, required: bool) -> None:
        """Without a `device`, nothing is tried. If `required`, losing attention is an error."""
        self.device = device
        self.required = required
        self.losses: set[str] = set()
        self._results: dict[str, Any] = {}

    def __repr__(self) -> str:
        is_tried = self.device is not None
        return f"Trials(tried={is_tried}, required={self.required}, lost={sorted(self.losses)})"

    def passes(self, kernel: str, loss: str, subject: Any, trial: Callable[[], object]) -> bool:
        """Whether `trial` runs without raising. The repr of `subject` says what it tries."""
        if self.device is None:
            return True

        def passed() -> bool:
            trial()
            return True

        return self.result(kernel, loss, subject, passed) is not None

    def result(self, kernel: str, loss: str, subject: Any, trial: Callable[[], Any]) -> Any:
        """What `trial` returns, which must be JSON, or None if it raises.

        A failure is not stored on disk, since it may be due to a passing lack of memory.
        """
        name = repr(subject)
        if name not in self._results:
            path = self._path(name)
            try:
                self._results[name] = json.loads(path.read_bytes())
            except (OSError, ValueError):
                self._results[name] = self._run(kernel, loss, trial, path)
        return self._results[name]

    def give_way(self, kernel: str, loss: str, reason: str) -> None:
        """Says, once for each kernel, that XLA takes its place and what the `loss` is."""
        if self.required and kernel in (ATTENTION, ALL_KERNELS):
            raise OptionError(f"Pallas {kernel} cannot be used: {reason}. Use attention='auto'.")
        if kernel not in self.losses:
            self.losses.add(kernel)
            logger.warning(
                "Using XLA's %s in place of Pallas's, since %s. %s", kernel, reason, loss
            )

    def _path(self, name: str) -> Path:
        software = (jax.__version__, jaxlib.__version__, self.device.client.platform_version)
        key = repr((name, self.device.device_kind, software, source_digest()))
        return cache_folder("kernels") / f"{hashlib.sha256(key.encode()).hexdigest()}.json"

    def _run(self, kernel: str, loss: str, trial: Callable[[], Any], path: Path) -> Any:
        def on_device() -> Any:
            with jax.default_device(self.device), jax.enable_x64(False):
                return trial()

        logger.info("Trying the kernel for %s", kernel)
        # The caller is inside a trace, which another thread is not.
        with ThreadPoolExecutor(1) as executor:
            outcome = executor.submit(on_device)
        if isinstance(error := outcome.exception(), Exception):
            self.give_way(kernel, loss, f"it failed a trial on this device ({summary(error)})")
            return None
        with contextlib.suppress(OSError, SpecjaxError):  # the next start then tries again
            path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(path) as temporary:
                temporary.write_text(json.dumps(outcome.result()))
        return outcome.result()
