"""Finds a table's header line and its delimiter. Lines of title may come before the header."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from specjax.data.rows import Row
from specjax.utils.errors import PromptError, show

MAX_TITLE_LINES = 20
_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"  # for a table of one column, where a comma is part of the prompt
_STATED_DELIMITER = re.compile(r'"?sep=(.)"?')  # Excel's first line, which names the delimiter
_NAME = re.compile(r"[\w-]+( [\w-]+){0,2}")


class Header(NamedTuple):
    number: int  # its index in the lines given to `find_header`
    delimiter: str
    names: list[str]

    @property
    def is_plain(self) -> bool:
        """Whether it has several cells, and all look like names and not like prose."""
        return len(self.names) > 1 and all(map(_NAME.fullmatch, self.names))


def find_header(lines: list[Row], name: str, prompt_columns: Sequence[str]) -> Header:
    """Returns the first of `lines` that names one of `prompt_columns`. `name` is the file's."""
    candidates = _candidates(lines, prompt_columns)
    if len(candidates) > 1 and _is_title(candidates[0], candidates[1], lines):
        del candidates[0]
    if candidates and not _is_inside_another_table(candidates[0], lines):
        return candidates[0]
    if lines[0].problem:
        raise PromptError(f"In the header of {name}: {lines[0].problem}")
    raise PromptError(
        f"A header in {name} must name the columns, one of them {prompt_columns[0]!r}, but the "
        f"file begins with {show(lines[0].value)}. In a batch job, --template names the columns "
        "that make a prompt."
    )


def _filled_cells(line: Row, delimiter: str) -> list[str]:
    """The line's cells that are not empty, in lower case and without quotes."""
    cells = (cell.strip(' "').lower() for cell in (line.value or "").split(delimiter))
    return [cell for cell in cells if cell]


def _candidates(lines: list[Row], prompt_columns: Sequence[str]) -> list[Header]:
    """Each line that names a prompt column, with the first delimiter under which it does."""
    stated = _STATED_DELIMITER.fullmatch(lines[0].value or "")
    candidates = []
    for number, line in enumerate(lines):
        if stated:
            delimiters = [stated[1]]
        else:
            delimiters = [each for each in _DELIMITERS if each in (line.value or "")]
        for delimiter in delimiters or [_NO_DELIMITER]:
            cells = _filled_cells(line, delimiter)
            if set(cells) & set(prompt_columns):
                candidates.append(Header(number, delimiter, cells))
                break
    return candidates


def _is_title(first: Header, second: Header, lines: list[Row]) -> bool:
    """Whether `first` is only a title, such as "Conversations", above the true header `second`."""
    between = lines[first.number + 1 : second.number]
    if any(_filled_cells(line, second.delimiter) for line in between):
        return False
    if len(first.names) > 1 and first.delimiter == second.delimiter:
        return False  # `second` may be a row of the table that `first` heads
    return second.is_plain and not first.is_plain


def _is_inside_another_table(header: Header, lines: list[Row]) -> bool:
    """Whether an earlier line is the true header, and "prompt" only the value of a cell."""
    if len(header.names) == 1 or not _filled_cells(lines[header.number - 1], header.delimiter):
        return False
    for line in lines[: header.number]:
        cells = _filled_cells(line, header.delimiter)
        if len(cells) >= len(header.names) and all(" " not in cell for cell in cells):
            return True
    return False
