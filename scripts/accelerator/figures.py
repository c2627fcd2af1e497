"""The JSON file of figures. It is rewritten after each one, so that a killed run keeps them."""

import contextlib
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any


class Figures:
    """Parts that an earlier run has left in the file stay there, unless they run again."""

    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            with self._editing():
                pass
        except (OSError, ValueError) as error:
            sys.exit(f"{path} cannot hold the figures ({error}). Choose another --output.")

    def set_machine(self, machine: dict[str, Any]) -> None:
        with self._editing() as content:
            content["machine"] = machine

    def begin(self, part: str) -> None:
        with self._editing() as content:
            begun = {"status": "begun", "machine": content["machine"], "figures": {}}
            content["parts"][part] = begun

    def set(self, part: str, what: str, contender: str, value: Any) -> None:
        with self._editing() as content:
            content["parts"][part]["figures"].setdefault(what, {})[contender] = value

    def end(self, part: str, status: str, seconds: float) -> None:
        with self._editing() as content:
            content["parts"][part] |= {"status": status, "seconds": round(seconds, 1)}

    def read(self) -> dict[str, Any]:
        if not self._path.exists():
            return {"machine": None, "parts": {}}
        content = json.loads(self._path.read_text())
        if not isinstance(content, dict) or content.keys() != {"machine", "parts"}:
            raise ValueError("it holds something else")
        return content

    @contextlib.contextmanager
    def _editing(self) -> Iterator[dict[str, Any]]:
        content = self.read()
        yield content
        temporary = self._path.with_name(f".{self._path.name}.partial")
        temporary.write_text(json.dumps(content, indent=2) + "\n")
        temporary.replace(self._path)
