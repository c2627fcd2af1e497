"""Streams the rows of a table whose cells are separated by commas, semicolons, tabs or bars."""

import ast
import csv
import itertools
import re
import threading
import warnings
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from typing import Any

from specjax.data.headers import MAX_TITLE_LINES, find_header
from specjax.data.json_rows import DECODER
from specjax.data.rows import MAX_ROW_CHARACTERS, Cells, Row, checked
from specjax.utils.errors import PromptError, show

_ADVICE = "Put quotes around each such cell, and double those inside it."
_LABEL = re.compile(r"[\w.:@/-]+( [\w.-]+){0,2}")  # such as an id, a date or a category
_FIELD_LIMIT_LOCK = threading.Lock()


def parse_cell(cell: str) -> Any:
    """Parses a cell as JSON, or as a Python list or dictionary. Otherwise returns its text."""
    try:
        value = DECODER.decode(cell)
    except (ValueError, RecursionError):
        value = _parse_printed(cell)
    return cell if checked(Row(0, value), cell).problem else value


def _parse_printed(cell: str) -> Any:
    """Parses a list or a dictionary as pandas prints it. Otherwise returns the text."""
    if not cell.lstrip().startswith(("[", "{")):
        return cell
    try:
        with warnings.catch_warnings(action="ignore"):  # about unknown escapes
            value = ast.literal_eval(cell.strip())
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return cell
    # NumPy prints a list without commas, and Python would concatenate its strings. So the value
    # counts only if it prints as the same text.
    return value if "".join(repr(value).split()) == "".join(cell.split()) else cell


def read_table(
    lines: Iterator[Row],
    name: str,
    prompt_columns: Sequence[str],
    trusts_quotes: bool,
    drops_spaces: bool,
    keeps_gaps: bool,
) -> Iterator[Row]:
    """Yields each row below the header, as `Cells`. `name` is the file's.

    Unless `trusts_quotes` is set, a quoted cell is refused if its several lines look like rows.
    `drops_spaces` strips the spaces that follow each delimiter. With `keeps_gaps`, the `""` that
    marks a missing value in a table of one column is a row, unlike a spreadsheet's empty ones.
    """
    lines = itertools.dropwhile(lambda row: row.is_blank, lines)
    first_lines = list(itertools.islice(lines, MAX_TITLE_LINES + 1))
    if not first_lines:
        return
    header = find_header(first_lines, name, prompt_columns)
    delimiter = header.delimiter
    header_text = first_lines[header.number].value
    # If the header has a space after each delimiter, such spaces are no part of the cells either.
    is_spaced = 0 < header_text.count(delimiter) == header_text.count(f"{delimiter} ")
    lines = itertools.chain(first_lines[header.number :], lines)
    records = _records(
        lines, name, delimiter, skips_spaces=is_spaced or drops_spaces, trusts_quotes=trusts_quotes
    )

    names = _column_names(next(records), name)
    for row in records:
        is_gap = len(names) == 1 and row.value == [""]
        if row.problem:
            yield row
        elif any(map(str.strip, row.value[len(names) :])):
            problem = f"It has {len(row.value)} cells, but the header has {len(names)}."
            yield Row(row.line, problem=f"{problem} Put quotes around text with {delimiter!r}.")
        elif any(map(str.strip, row.value)) or (is_gap and keeps_gaps):
            yield Row(row.line, _cells(names, row.value))


def _cells(names: list[str], record: list[str]) -> Cells:
    pairs = list(itertools.zip_longest(names, record, fillvalue=""))
    cells = Cells((column, cell) for column, cell in pairs if column)
    cells.absent = names[len(record) :]
    cells.unnamed = {
        number: cell for number, (column, cell) in enumerate(pairs) if not column and cell.strip()
    }
    return cells


def _column_names(header: Row, name: str) -> list[str]:
    if header.problem:
        raise PromptError(f"In the header of {name}: {header.problem}")
    names = [column.strip() for column in header.value]
    column, count = Counter(column.lower() for column in names if column).most_common(1)[0]
    if count > 1:
        raise PromptError(f"{name} has {count} columns named {show(column)}. Keep one.")
    return names


def _records(
    lines: Iterator[Row], name: str, delimiter: str, skips_spaces: bool, trusts_quotes: bool
) -> Iterator[Row]:
    """Yields each record as a list of cells. A record with quoted line breaks has several lines.

    A quote that is never closed spoils only its own line: the lines after it are parsed again.
    """
    again: deque[Row] = deque()  # lines to parse again, before any new one
    taken: list[Row] = []  # the lines of the current record

    def feed() -> Iterator[str]:
        while True:
            row = again.popleft() if again else next(lines, None)
            if row is None:
                return
            taken.append(row)
            yield f"{row.value or ''}\n"

    while True:
        taken.clear()
        reader = csv.reader(feed(), delimiter=delimiter, strict=True, skipinitialspace=skips_spaces)
        try:
            cells = _read_record(reader)
        except csv.Error as error:
            again.extendleft(reversed(taken[1:]))
            yield Row(taken[0].line, problem=f"Its quotes do not pair up ({error}). {_ADVICE}")
            continue
        if cells is None:
            return
        if not trusts_quotes and _look_like_rows(taken, delimiter, len(cells), skips_spaces):
            raise PromptError(
                f"In {name}, a quote in line {taken[0].line} closes only in line "
                f"{taken[-1].line}, but those lines look like rows. {_ADVICE} If they are one "
                "cell, give --format quoted-csv."
            )
        bad_lines = [row for row in taken if row.problem]
        yield bad_lines[0] if bad_lines else Row(taken[0].line, cells)


def _read_record(reader: Iterator[list[str]]) -> list[str] | None:
    """The csv module's limit on a cell is process-wide, so it is raised only during the read."""
    with _FIELD_LIMIT_LOCK:
        usual_limit = csv.field_size_limit()
        csv.field_size_limit(max(usual_limit, MAX_ROW_CHARACTERS))
        try:
            return next(reader, None)
        finally:
            csv.field_size_limit(usual_limit)


def _look_like_rows(lines: list[Row], delimiter: str, width: int, is_spaced: bool) -> bool:
    """Whether lines that a pair of quotes has joined may have been meant as separate rows.

    That is so if each line has enough cells around the quoted column, and some column holds a short
    label in every line. Prose has commas too, but with a space after them.
    """
    texts = [line.value or "" for line in lines if not line.is_blank]
    if len(texts) < 2 or width < 2 or texts[0].count('"') != 1:
        return False
    # The numbers of columns before and after the quoted one.
    before = texts[0].partition('"')[0].count(delimiter)
    after = width - 1 - before
    if after < 0:
        return False
    others = []
    for text in texts:
        cells = [cell.lstrip(" ") if is_spaced else cell for cell in text.split(delimiter)]
        if len(cells) < width or (before > 0 and cells[before].startswith(" ")):
            return False
        others.append(cells[:before] + cells[len(cells) - after :])
    return any(map(_are_alike_labels, zip(*others, strict=True)))


def _are_alike_labels(cells: tuple[str, ...]) -> bool:
    """Whether all the cells are labels, and either all or none of them have digits."""
    has_digits = {any(map(str.isdigit, cell)) for cell in cells}
    return len(has_digits) == 1 and all(map(_LABEL.fullmatch, cells))
