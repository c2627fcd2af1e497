"""A row of an input file, the limits on its size, and the lines that it is read from."""

import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

PROMPT_KEYS = ("prompt", "messages", "turns", "conversations")
MAX_ROW_CHARACTERS = 32_000_000
TOO_LONG = f"It has over {MAX_ROW_CHARACTERS:,} characters, the limit."
MAX_DEPTH = 64
CHUNK = 1 << 16  # the characters that are read at a time
# The characters that the "surrogateescape" error handler makes of bytes that are not UTF-8.
_UNDECODED = re.compile("[\udc80-\udcff]")


class Row(NamedTuple):
    line: int  # 0 in a file that has no lines
    value: Any = None
    problem: str | None = None  # why the row could not be read, in which case it has no value
    item: int | None = None  # its number in a JSON array or a Parquet file, from 1

    @property
    def place(self) -> str:
        if self.item and not self.line:
            return f"row {self.item}"
        return f"line {self.line}" if self.item is None else f"item {self.item} (line {self.line})"

    @property
    def is_blank(self) -> bool:
        """Whether the line is only white space. The row's value must be a line of text."""
        return not self.problem and not self.value.strip()


class Columns(dict[str, Any]):
    """A row of a table."""


class Cells(Columns):
    """A row of a table whose values are all text."""

    absent: Sequence[str] = ()  # the columns after the end of a short row, whose values are empty
    unnamed: Mapping[int, str] = {}  # by column number, the filled cells under an empty header


def read_lines(readline: Callable[[int], str]) -> Iterator[Row]:
    """Yields each line as a row, without its line feed. Blank lines are included."""
    for number, line in enumerate(iter(lambda: readline(MAX_ROW_CHARACTERS), ""), start=1):
        if len(line) == MAX_ROW_CHARACTERS and not line.endswith("\n"):
            _skip_rest_of_line(readline)
            yield Row(number, problem=TOO_LONG)
        else:
            # Files that were joined end to end have a byte-order mark at each joint.
            yield checked(Row(number, line.removesuffix("\n").lstrip("\ufeff")), line)


def _skip_rest_of_line(readline: Callable[[int], str]) -> None:
    rest = readline(CHUNK)
    while rest and not rest.endswith("\n"):
        rest = readline(CHUNK)


def checked(row: Row, source: str) -> Row:
    """Gives the row a `problem` if its `source` text was not UTF-8, or it is nested too deeply."""
    if not source.isascii() and _UNDECODED.search(source):
        return row._replace(value=None, problem="It is not UTF-8. Save the file as UTF-8.")
    brackets = source.count("[") + source.count("{")  # a quick upper bound on the depth
    if brackets > MAX_DEPTH and _is_too_deep(row.value):
        return row._replace(value=None, problem=f"It is nested over {MAX_DEPTH} deep, the limit.")
    return row


def _is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH):
        containers = (each for each in level if isinstance(each, dict | list))
        members = (each.values() if isinstance(each, dict) else each for each in containers)
        level = list(itertools.chain.from_iterable(members))
    return bool(level)
