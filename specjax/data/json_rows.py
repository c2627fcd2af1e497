"""Streams the rows of JSON Lines and of JSON documents."""

import itertools
import json
import math
import re
from collections.abc import Iterator

from specjax.data.rows import CHUNK, MAX_ROW_CHARACTERS, Row, checked
from specjax.utils.errors import PromptError, summary

# Reads NaN, which pandas writes for a missing value, as None.
DECODER = json.JSONDecoder(parse_constant={"Infinity": math.inf, "-Infinity": -math.inf}.get)
_SEPARATORS = re.compile(r"[\s,\ufeff]*")


def _complaint(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"{error.msg.removesuffix(' at')} at column {error.colno}"
    return "nested too deeply" if isinstance(error, RecursionError) else summary(error)


def json_lines(lines: Iterator[Row]) -> Iterator[Row]:
    """Parses each line as one row, so that a bad line spoils no other."""
    for row in lines:
        if row.problem:
            yield row
        elif source := row.value.strip().rstrip(","):
            try:
                yield checked(Row(row.line, DECODER.decode(source)), source)
            except (ValueError, RecursionError) as error:
                yield Row(row.line, problem=f"It is not valid JSON ({_complaint(error)}).")


class JsonDocument:
    """Streams the rows of one JSON array, or of concatenated JSON values, in any layout.

    A syntax error raises, since it hides where the next row begins. A second array raises too,
    unless `joins_arrays` is set, since each array may have been meant as one row.
    """

    def __init__(self, chunks: Iterator[str], name: str, joins_arrays: bool) -> None:
        self._chunks = chunks
        self._name = name
        self._joins_arrays = joins_arrays
        self._buffer = ""
        self._position = 0  # of the next unparsed character in the buffer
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
            self._advance(self._position + 1)
            while (first := self._next_character()) != "]":
                if not first:
                    raise PromptError(
                        f"{self._name} is not valid JSON: it ends at line {self._line}, inside its "
                        "array."
                    )
                yield self._row(next(items))
            self._advance(self._position + 1)

    def _next_character(self) -> str:
        """Skips spaces and commas, and peeks at the next character. Returns "" at the end."""
        while True:
            self._advance(_SEPARATORS.match(self._buffer, self._position).end())  # type: ignore[union-attr]
            # The buffer is refilled early, so that a number is never cut off at its end.
            if len(self._buffer) - self._position >= CHUNK // 2 or not self._read_more():
                return self._buffer[self._position : self._position + 1]

    def _row(self, item: int | None) -> Row:
        """Parses the next value, reading more of the file until the value is complete."""
        while True:
            try:
                value, end = DECODER.raw_decode(self._buffer, self._position)
                break
            except (ValueError, RecursionError) as error:
                if self._read_more():
                    continue
                line = self._line + self._buffer.count(
                    "\n", self._position, getattr(error, "pos", 0)
                )
                reason = getattr(error, "msg", None) or _complaint(error)
                raise PromptError(
                    f"{self._name} is not valid JSON at line {line} ({reason})."
                ) from error
        row = checked(Row(self._line, value, item=item), self._buffer[self._position : end])
        self._advance(end)
        return row

    def _advance(self, place: int) -> None:
        self._line += self._buffer.count("\n", self._position, place)
        self._position = place

    def _read_more(self) -> bool:
        """Returns False at the end of the file, or at the limit on a row's size.

        Each call doubles the unparsed text, so that a long row is parsed only a few times.
        """
        unread = len(self._buffer) - self._position
        if unread >= MAX_ROW_CHARACTERS:
            return False
        more = "".join(itertools.islice(self._chunks, unread // CHUNK + 1))
        if more:
            self._buffer = self._buffer[self._position :] + more
            self._position = 0
        return bool(more)
