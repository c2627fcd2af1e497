"""A job's `template`, which makes each row's prompt of its fields."""

import json
import string
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from specjax.data.rows import Cells
from specjax.utils.errors import OptionError, PromptError, show

_ADVICE = "Write a field as {name}, and a brace that is only text twice, as {{ or }}."


@dataclass(frozen=True)
class PromptTemplate:
    """Braces are as in Python's `str.format`, but all that they hold is a field's name."""

    parts: tuple[tuple[str, str | None], ...]  # each a text, and the field that follows it

    @classmethod
    def parse(cls, text: Any) -> "PromptTemplate":
        if not isinstance(text, str):
            raise OptionError(f"template must be text, but got {show(text)}.")
        try:
            parsed = list(string.Formatter().parse(text))
        except ValueError as error:
            raise OptionError(f"The template cannot be read ({error}). {_ADVICE}") from error
        for _, name, format_spec, conversion in parsed:
            if name == "" or format_spec or conversion:
                raise OptionError(f"The template has braces that hold no plain name. {_ADVICE}")
        template = cls(tuple((literal, name) for literal, name, _, _ in parsed))
        if not template.names:
            raise OptionError(f"The template names no field, so all rows would be alike. {_ADVICE}")
        return template

    @property
    def names(self) -> tuple[str, ...]:
        """Those of its fields, in lower case."""
        return tuple(name.strip().lower() for _, name in self.parts if name is not None)

    def fill(self, fields: Mapping[str, Any]) -> str:
        """A value is only ever inserted, so the braces in it mean nothing."""
        return "".join(
            literal if name is None else literal + _as_text(name, fields)
            for literal, name in self.parts
        )


def _as_text(name: str, fields: Mapping[str, Any]) -> str:
    alike = (key for key in fields if key.lower() == name.strip().lower())
    key = name if name in fields else next(alike, name)
    value = fields.get(key)
    if value is None or (isinstance(fields, Cells) and key in fields.absent):
        raise PromptError(f"The template names {show(name)}, but this row has no value for it.")
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
