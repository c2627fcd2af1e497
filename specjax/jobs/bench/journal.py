"""The file of a grid's finished cells, from which an interrupted grid resumes."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

from specjax.utils.errors import OptionError, show
from specjax.utils.files import lock

FILE = "unfinished.jsonl"
FORMAT_VERSION = 1


class Cell(NamedTuple):
    """Its `key` has the numbers of its drafting and its condition. Plain decoding's is -1."""

    key: tuple[int, int]
    rows: list[dict[str, Any]]
    prompt_rows: list[dict[str, Any]]


def _entries(path: Path) -> list[Any]:
    """The header and the cells. A killed run may leave a last line without its end."""
    if not path.exists():
        return []
    *lines, _ = path.read_bytes().split(b"\n")
    try:
        entries = list(map(json.loads, lines))
        version = entries[0]["format_version"] if entries else FORMAT_VERSION
    except (ValueError, TypeError, KeyError) as error:
        raise OptionError(f"{path} is damaged. Choose another folder, or empty it.") from error
    if version != FORMAT_VERSION:
        raise OptionError(f"{path} is of a later release of specjax. Resume it with that one.")
    return entries


def kept_date(folder: Path) -> str | None:
    """A chat template may print the date, so a resumed grid must use that of its first run."""
    entries = _entries(folder / FILE)
    return entries[0]["identity"]["options"].get("template_date") if entries else None


class Journal:
    def __init__(self, file: IO[bytes], path: Path, identity: dict[str, Any]) -> None:
        self._file = file
        self._path = path
        identity = json.loads(json.dumps(identity, default=str))  # as it will be read back
        header, *cells = _entries(path) or [{}]
        self.cells = [Cell(tuple(key), rows, prompt_rows) for key, rows, prompt_rows in cells]
        if not cells:
            file.truncate(0)
            self._write({"format_version": FORMAT_VERSION, "identity": identity})
            return
        for name, value in identity.items():
            if (stated := header["identity"].get(name)) != value:
                raise OptionError(
                    f"{path.parent} holds an unfinished grid with other {name}: {show(stated)}. "
                    "Run that again, or choose another folder."
                )
        file.truncate(path.read_bytes().rindex(b"\n") + 1)

    def add(self, cell: Cell) -> None:
        self._write(cell)

    def remove(self) -> None:
        self._path.unlink()

    def _write(self, entry: Any) -> None:
        self._file.write(json.dumps(entry, default=str).encode() + b"\n")
        self._file.flush()
        os.fsync(self._file.fileno())


@contextlib.contextmanager
def open_journal(folder: Path, identity: dict[str, Any]) -> Iterator[Journal]:
    """`identity` has all that the cells of two runs must share."""
    with (folder / FILE).open("ab") as file:
        lock(file, folder)
        yield Journal(file, folder / FILE, identity)
