"""A training run's folder: its lock, and the settings that a resumed run must keep."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from specjax.checkpoints.hf_config import HFConfig
from specjax.utils.errors import OptionError, show
from specjax.utils.files import lock, write_json

FORMAT_VERSION = 2  # version 1 has no preset
CHECKPOINTS = "checkpoints"
_FILE = "run.json"


class TrainingStart(NamedTuple):
    """The size of the corpus when training began. A resumed run uses only these shards."""

    shards: int
    seconds: float  # that this run had spent on the corpus


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    with (folder / ".lock").open("a") as file:
        lock(file, folder)
        yield


def _has_checkpoint(folder: Path) -> bool:
    return any(path.name.isdigit() for path in (folder / CHECKPOINTS).glob("*"))


def kept_preset(folder: Path, method: object) -> dict[str, Any] | None:
    """The preset that a run's checkpoints were made with, or None if it has no checkpoint."""
    if not _has_checkpoint(folder) or not (folder / _FILE).exists():
        return None
    stated = HFConfig.read(folder / _FILE)
    if stated.section("settings").get("method") != method:
        return None  # `RunRecord` refuses another method, and a user's own has no preset
    return dict(stated.section("preset").values)


class RunRecord:
    """The file run.json. It refuses to resume checkpoints with other settings."""

    def __init__(
        self, folder: Path, fixed: dict[str, Any], preset: dict[str, Any], earlier_seconds: float
    ) -> None:
        """`fixed` has the settings on which the checkpoints depend, besides the method's `preset`.

        `earlier_seconds` is the time that other runs have spent on the corpus.
        """
        self._path = folder / _FILE
        fixed = json.loads(json.dumps(fixed, default=list))  # as it will be read back
        if not self._path.exists():
            values = {"format_version": FORMAT_VERSION, "settings": fixed, "preset": preset}
            write_json(self._path, values | {"earlier_seconds": earlier_seconds})
        self._stated = HFConfig.read(self._path)
        self._stated.check_version(FORMAT_VERSION)
        stated = self._stated.section("settings")
        if not _has_checkpoint(folder):  # nothing depends on the settings yet
            self._update(format_version=FORMAT_VERSION, settings=fixed, preset=preset, shards=None)
            return
        changed = [name for name, value in fixed.items() if stated.get(name) != value]
        if changed:
            name = changed[0]
            raise OptionError(
                f"{folder.parent} was trained with {name}={show(stated.get(name))}, not "
                f"{show(fixed[name])}. Choose another out; data=... lets it reuse the answers."
            )

    @property
    def earlier_seconds(self) -> float:
        return float(self._stated.get("earlier_seconds", 0))

    @property
    def start(self) -> TrainingStart | None:
        if self._stated.get("shards") is None:
            return None
        return TrainingStart(self._stated.integer("shards"), self._stated.number("data_seconds"))

    def begin_training(self, shards: int, corpus_seconds: float) -> TrainingStart:
        own_seconds = corpus_seconds - self.earlier_seconds
        self._update(shards=shards, data_seconds=max(own_seconds, 1e-3))
        return TrainingStart(shards, own_seconds)

    def _update(self, **values: Any) -> None:
        self._stated = self._stated.with_values(**values)
        write_json(self._path, self._stated.values)
