"""Streams the rows of JSON Lines and of JSON documents."""

import itertools
import json
import math
import re
from collections.abc import Iterator

from specjax.data.rows import CHUNK, MAX_ROW_CHARACTERS, Row, checked
from specjax.utils.errors import PromptError, summary

# pandas writes NaN for a missing value, which becomes None.
DECODER = json.JSONDecoder(parse_constant={"Infinity": math.inf, "-Infinity": -math.inf}.get)
_SEPARATORS = re.compile(r"[\s,\ufeff]*")


def _complaint(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"{error.msg.removesuffix(' at')} at column {error.colno}"
    return "nested too deeply" if isinstance(error, RecursionError) else summary(error)


def json_lines(lines: Iterator[Row]) -> Iterator[Row]:
    """A row on each line, so a bad one fails alone."""
    for row in lines:
        if row.problem:
            yield row
        elif source := row.value.strip().rstrip(","):
            try:
                yield checked(Row(row.line, DECODER.decode(source)), source)
            except (ValueError, RecursionError) as error:
                yield Row(row.line, problem=f"It is not valid JSON ({_complaint(error)}).")


class JsonDocument:
    """An array of rows, or rows one after another, laid out in any way.

    A syntax error hides where the next row begins, so it raises. So does a second array, which may
    mean that each array is one row, unless `joins_arrays`.
    """

    def __init__(self, chunks: Iterator[str], name: str, joins_arrays: bool) -> None:
        self._chunks = chunks
        self._name = name
        self._joins_arrays = joins_arrays
        self._held = ""
        self._at = 0  # in what is held
        self._line = 1

    def __iter__(self) -> Iterator[Row]:
        items = itertools.count(1)
        has_array = False
        while first := self._next_character():
            if first != "[":
                yield self._row(None)
                continue
            if has_array and not self._joins_arrays:
                raise PromptError(
                    f"{self._name} has a second array at line {self._line}. Join the arrays or, if "
                    "each line is a row, give --format jsonl."
                )
            has_array = True
            self._advance(self._at + 1)
            while (first := self._next_character()) != "]":
                if not first:
                    raise PromptError(
                        f"{self._name} is not valid JSON: it ends at line {self._line}, inside its "
                        "array."
                    )
                yield self._row(next(items))
            self._advance(self._at + 1)

    def _next_character(self) -> str:
        """Skips spaces and commas. Empty at the end of the file."""
        while True:
            self._advance(_SEPARATORS.match(self._held, self._at).end())  # type: ignore[union-attr]
            # Some text stays in hand, so that a number is never cut in two.
            if len(self._held) - self._at >= CHUNK // 2 or not self._read_more():
                return self._held[self._at : self._at + 1]

    def _row(self, item: int | None) -> Row:
        while True:
            try:
                value, end = DECODER.raw_decode(self._held, self._at)
                break
            except (ValueError, RecursionError) as error:
                if self._read_more():
                    continue
                line = self._line + self._held.count("\n", self._at, getattr(error, "pos", 0))
                reason = getattr(error, "msg", None) or _complaint(error)
                raise PromptError(
                    f"{self._name} is not valid JSON at line {line} ({reason})."
                ) from error
        row = checked(Row(self._line, value, item=item), self._held[self._at : end])
        self._advance(end)
        return row

    def _advance(self, place: int) -> None:
        self._line += self._held.count("\n", self._at, place)
        self._at = place

    def _read_more(self) -> bool:
        """Doubles what is held, so that a long row is parsed only a few times."""
        unread = len(self._held) - self._at
        if unread >= MAX_ROW_CHARACTERS:
            return False
        more = "".join(itertools.islice(self._chunks, unread // CHUNK + 1))
        if more:
            self._held = self._held[self._at :] + more
            self._at = 0
        return bool(more)
