"""Writes the parts of a grammar in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Mapping
from typing import Any

from specjax.engine.structured.schemas import for_llguidance

_ANY_TEXT = "/(?s:.*)/"


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


class Lark:
    """Each method returns an expression for a rule. `control_ids` are by their tokens' text."""

    def __init__(self, control_ids: Mapping[str, int]) -> None:
        self._control_ids = control_ids
        self._rules: list[str] = []

    def source(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._rules])

    def text(self, text: str) -> str:
        """Exactly this text, with the control tokens that it spells."""
        return " ".join(map(self._part, self._split(text)))

    def text_until(self, end: str) -> str:
        """Any text, and then the first `end`."""
        first, *others = self._split(end)
        if first in self._control_ids:
            return f"{_ANY_TEXT} {self.text(end)}"
        lazy = self.rule(f"{_ANY_TEXT} {quoted(first)}", "[lazy]")
        return " ".join([lazy, *map(self._part, others)])

    def json(self, schema: Mapping[str, Any]) -> str:
        return self.rule(f"%json {json.dumps(for_llguidance(schema), default=str)}")

    def rule(self, body: str, attribute: str = "") -> str:
        name = f"part_{len(self._rules)}"
        self._rules.append(f"{name}{attribute}: {body}")
        return name

    def _split(self, text: str) -> list[str]:
        spelt = sorted((each for each in self._control_ids if each in text), key=len, reverse=True)
        pattern = "|".join(map(re.escape, spelt)) or "(?!)"
        return [part for part in re.split(f"({pattern})", text) if part]

    def _part(self, part: str) -> str:
        return f"<[{self._control_ids[part]}]>" if part in self._control_ids else quoted(part)
