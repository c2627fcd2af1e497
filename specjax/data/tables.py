"""Streams the rows of a table whose cells are separated by commas, semicolons, tabs or bars."""

import ast
import csv
import itertools
import re
import warnings
from collections import Counter, deque
from collections.abc import Iterator
from typing import Any, NamedTuple

from specjax.core.errors import PromptError, show
from specjax.data.json_rows import DECODER
from specjax.data.rows import MAX_ROW_CHARACTERS, PROMPT_KEYS, Cells, Row, checked

MAX_TITLE_LINES = 20
_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"  # where there is one column, a comma is part of the prompt
_STATED_DELIMITER = re.compile(r'"?sep=(.)"?')  # as Excel reads it


class _Header(NamedTuple):
    number: int  # among the first lines
    delimiter: str
    filled: int  # how many columns have a name


def parse_cell(cell: str) -> Any:
    """A cell's value as JSON, or as pandas prints a list or a dictionary; or else its text."""
    try:
        value = DECODER.decode(cell)
    except (ValueError, RecursionError):
        value = _parse_printed(cell)
    return cell if checked(Row(0, value), cell).problem else value


def _parse_printed(cell: str) -> Any:
    if not cell.lstrip().startswith(("[", "{")):
        return cell
    try:
        with warnings.catch_warnings(action="ignore"):  # about unknown escapes
            value = ast.literal_eval(cell.strip())
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return cell
    # NumPy prints a list without commas, and Python would read its strings as one.
    return value if "".join(repr(value).split()) == "".join(cell.split()) else cell


def read_table(lines: Iterator[Row], name: str, plain: bool) -> Iterator[Row]:
    """A `plain` reading drops the leading spaces of cells, and looks for no merged rows."""
    lines = itertools.dropwhile(lambda row: row.is_blank, lines)
    first_lines = list(itertools.islice(lines, MAX_TITLE_LINES + 1))
    if not first_lines:
        return
    found = _find_header(first_lines, name)
    delimiter, header_text = found.delimiter, first_lines[found.number].value
    # Where the header has a space after each comma, that space is layout in the rows too.
    is_spaced = 0 < header_text.count(delimiter) == header_text.count(f"{delimiter} ")
    records = _records(
        itertools.chain(first_lines[found.number :], lines),
        delimiter,
        skips_spaces=is_spaced or plain,
        finds_merged_rows=not plain,
    )

    names = _column_names(next(records), name)
    for row in records:
        if row.problem:
            yield row
        elif any(map(str.strip, row.value[len(names) :])):
            problem = f"It has {len(row.value)} cells, but the header has {len(names)}."
            yield Row(row.line, problem=f"{problem} Put quotes around text with {delimiter!r}.")
        elif any(map(str.strip, row.value)):
            cells = itertools.zip_longest(names, row.value, fillvalue="")
            yield Row(row.line, Cells((column, cell) for column, cell in cells if column))


def _filled_cells(line: Row, delimiter: str) -> list[str]:
    cells = (cell.strip(' "').lower() for cell in (line.value or "").split(delimiter))
    return [cell for cell in cells if cell]


def _find_header(lines: list[Row], name: str) -> _Header:
    """The header is the first line that names a prompt's column. Lines above it are a title."""
    stated = _STATED_DELIMITER.fullmatch(lines[0].value or "")
    candidates = []
    for number, line in enumerate(lines):
        present = [each for each in _DELIMITERS if each in (line.value or "")]
        for delimiter in [stated[1]] if stated else present or [_NO_DELIMITER]:
            cells = _filled_cells(line, delimiter)
            if set(cells) & set(PROMPT_KEYS):
                candidates.append(_Header(number, delimiter, len(cells)))
                break

    if len(candidates) > 1 and candidates[0].filled == 1 < candidates[1].filled:
        between = lines[candidates[0].number + 1 : candidates[1].number]
        if not any(_filled_cells(line, candidates[1].delimiter) for line in between):
            del candidates[0]  # a title such as "Conversations"
    if candidates and not _is_inside_another_table(candidates[0], lines):
        return candidates[0]
    if lines[0].problem:
        raise PromptError(f"In the header of {name}: {lines[0].problem}")
    raise PromptError(
        f"A header in {name} must name the columns, one of them 'prompt', but the file begins with "
        f"{show(lines[0].value)}."
    )


def _is_inside_another_table(header: _Header, lines: list[Row]) -> bool:
    """Whether the line above is as wide, so that "prompt" is only the value of a cell."""
    if header.number == 0 or header.filled == 1:
        return False
    return len(_filled_cells(lines[header.number - 1], header.delimiter)) >= header.filled


def _column_names(header: Row, name: str) -> list[str]:
    if header.problem:
        raise PromptError(f"In the header of {name}: {header.problem}")
    names = [column.strip() for column in header.value]
    column, count = Counter(column.lower() for column in names if column).most_common(1)[0]
    if count > 1:
        raise PromptError(f"{name} has {count} columns named {show(column)}. Keep one.")
    return names


def _records(
    lines: Iterator[Row], delimiter: str, skips_spaces: bool, finds_merged_rows: bool
) -> Iterator[Row]:
    """A stray quote spoils only its own line: those that it swallowed are read again."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    again: deque[Row] = deque()
    taken: list[Row] = []

    def feed() -> Iterator[str]:
        while row := again.popleft() if again else next(lines, None):
            taken.append(row)
            yield f"{row.value or ''}\n"

    while True:
        taken.clear()
        reader = csv.reader(feed(), delimiter=delimiter, strict=True, skipinitialspace=skips_spaces)
        try:
            cells = next(reader, None)
        except csv.Error as error:
            problem = (
                f"Its quotes do not pair up ({error}). Put quotes around the whole cell, and "
                "double those inside it."
            )
        else:
            if cells is None:
                return
            if not (finds_merged_rows and _look_like_rows(taken, delimiter, len(cells))):
                yield next((row for row in taken if row.problem), Row(taken[0].line, cells))
                continue
            problem = (
                f"Its quote closes only in line {taken[-1].line}, but the lines up to there look "
                "like rows. Put quotes around the whole cell, and double those inside it. If those "
                "lines are one cell, put quotes around the row's other cells too."
            )
        again.extendleft(reversed(taken[1:]))
        yield Row(taken[0].line, problem=problem)


def _look_like_rows(lines: list[Row], delimiter: str, width: int) -> bool:
    """Whether lines that a pair of quotes has joined were meant as rows of their own.

    Each must have a row's cells. Prose has commas too, so there one column must also hold what
    looks like an id on every line, such as 7, 8, 9 or T-07, T-08.
    """
    texts = [line.value or "" for line in lines if not line.is_blank]
    if len(texts) < 2 or width < 2 or texts[0].count('"') != 1:
        return False
    rows = [text.split(delimiter) for text in texts]
    if any(len(cells) != width for cells in rows):
        return False
    if delimiter == "\t":
        return True
    for column in zip(*rows, strict=True):
        shapes = {re.sub(r"\d+", "0", cell) for cell in column}
        if len(shapes) == 1 and len(set(column)) == len(column):
            return True
    return False
