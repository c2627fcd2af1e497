"""A row of a file, the limits on it, and the lines that it is read from."""

import itertools
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

PROMPT_KEYS = ("prompt", "messages", "turns", "conversations")
MAX_ROW_CHARACTERS = 32_000_000
MAX_DEPTH = 64
CHUNK = 1 << 16
_UNDECODED = re.compile("[\udc80-\udcff]")  # how "surrogateescape" leaves bytes that are not UTF-8


class Row(NamedTuple):
    line: int
    value: Any = None
    problem: str | None = None  # why it has no value
    item: int | None = None  # its number in an array

    @property
    def place(self) -> str:
        return f"line {self.line}" if self.item is None else f"item {self.item} (line {self.line})"

    @property
    def is_blank(self) -> bool:
        """For a row that is one line of text."""
        return not self.problem and not self.value.strip()


class Cells(dict[str, Any]):
    """A row of a table, whose values are all text."""


def read_lines(readline: Callable[[int], str]) -> Iterator[Row]:
    """Each line without its end, blank ones included."""
    for number, line in enumerate(iter(lambda: readline(MAX_ROW_CHARACTERS), ""), start=1):
        if len(line) == MAX_ROW_CHARACTERS and not line.endswith("\n"):
            while (rest := readline(CHUNK)) and not rest.endswith("\n"):
                pass
            yield Row(number, problem=f"It has over {MAX_ROW_CHARACTERS:,} characters, the limit.")
        else:
            # Files that were joined end to end have a byte-order mark at each joint.
            yield checked(Row(number, line.removesuffix("\n").lstrip("\ufeff")), line)


def checked(row: Row, source: str) -> Row:
    """The row, or a problem if its `source` text was not UTF-8 or its value is nested too deep."""
    if not source.isascii() and _UNDECODED.search(source):
        return row._replace(value=None, problem="It is not UTF-8. Save the file as UTF-8.")
    level = [row.value] if source.count("[") + source.count("{") > MAX_DEPTH else []
    for _ in range(MAX_DEPTH):
        containers = (each for each in level if isinstance(each, dict | list))
        members = (each.values() if isinstance(each, dict) else each for each in containers)
        level = list(itertools.chain.from_iterable(members))
        if not level:
            return row
    return row._replace(value=None, problem=f"It is nested over {MAX_DEPTH} deep, the limit.")
