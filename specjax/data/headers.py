"""Finds a table's header and its delimiter, below any title."""

import re
from typing import NamedTuple

from specjax.data.rows import PROMPT_KEYS, Row
from specjax.utils.errors import PromptError, show

MAX_TITLE_LINES = 20
_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"  # where there is one column, a comma is part of the prompt
_STATED_DELIMITER = re.compile(r'"?sep=(.)"?')  # as Excel reads it
_NAME = re.compile(r"[\w-]+( [\w-]+){0,2}")


class Header(NamedTuple):
    number: int  # among the first lines
    delimiter: str
    names: list[str]

    @property
    def is_plain(self) -> bool:
        """Whether it has several cells, and all look like names and not like prose."""
        return len(self.names) > 1 and all(map(_NAME.fullmatch, self.names))


def find_header(lines: list[Row], name: str) -> Header:
    """The header is the first line that names a prompt's column. Lines above it are a title."""
    candidates = _candidates(lines)
    if len(candidates) > 1 and _is_title(candidates[0], candidates[1], lines):
        del candidates[0]
    if candidates and not _is_inside_another_table(candidates[0], lines):
        return candidates[0]
    if lines[0].problem:
        raise PromptError(f"In the header of {name}: {lines[0].problem}")
    raise PromptError(
        f"A header in {name} must name the columns, one of them 'prompt', but the file begins with "
        f"{show(lines[0].value)}."
    )


def _filled_cells(line: Row, delimiter: str) -> list[str]:
    cells = (cell.strip(' "').lower() for cell in (line.value or "").split(delimiter))
    return [cell for cell in cells if cell]


def _candidates(lines: list[Row]) -> list[Header]:
    stated = _STATED_DELIMITER.fullmatch(lines[0].value or "")
    candidates = []
    for number, line in enumerate(lines):
        present = [each for each in _DELIMITERS if each in (line.value or "")]
        for delimiter in [stated[1]] if stated else present or [_NO_DELIMITER]:
            cells = _filled_cells(line, delimiter)
            if set(cells) & set(PROMPT_KEYS):
                candidates.append(Header(number, delimiter, cells))
                break
    return candidates


def _is_title(first: Header, second: Header, lines: list[Row]) -> bool:
    """Whether `first` is a title that happens to hold such a word, as "Conversations" does."""
    between = lines[first.number + 1 : second.number]
    if any(_filled_cells(line, second.delimiter) for line in between):
        return False
    if len(first.names) > 1 and first.delimiter == second.delimiter:
        return False  # the second may be a row of the first
    return second.is_plain and not first.is_plain


def _is_inside_another_table(header: Header, lines: list[Row]) -> bool:
    """Whether a line above is a header as wide, so that "prompt" is only the value of a cell."""
    if len(header.names) == 1 or not _filled_cells(lines[header.number - 1], header.delimiter):
        return False
    for line in lines[: header.number]:
        cells = _filled_cells(line, header.delimiter)
        if len(cells) >= len(header.names) and all(" " not in cell for cell in cells):
            return True
    return False
