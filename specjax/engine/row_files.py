"""Streams the rows of a file of JSON, CSV or text, however it was saved."""

import codecs
import csv
import gzip
import io
import itertools
import json
import math
import re
import warnings
import zlib
from collections import Counter, deque
from collections.abc import Collection, Iterator
from pathlib import PurePath
from typing import Any, NamedTuple, TextIO

from specjax.core.errors import PromptError, show, summary

PROMPT_KEYS = ("prompt", "messages", "turns", "conversations")
MAX_ROW_CHARACTERS, MAX_DEPTH = 32_000_000, 64
_CHUNK = 1 << 16
_OTHER_FORMATS = {
    b"PK\x03\x04": "a workbook or a zip archive",
    b"\xd0\xcf\x11\xe0": "an Excel or Word document",
    b"PAR1": "a Parquet table",
    b"%PDF": "a PDF",
}
_JSON_SUFFIXES, _TABLE_SUFFIXES = {".json", ".jsonl", ".ndjson"}, {".csv", ".tsv"}
_LIKE_JSON = re.compile(r'\s*[\[{][\s\[{]*"')
_SEPARATORS = re.compile(r"[\s,\ufeff]*")
_NOT_UTF8 = re.compile("[\udc80-\udcff]")  # as "surrogateescape" leaves such bytes
_DECODER = json.JSONDecoder(parse_constant={"Infinity": math.inf, "-Infinity": -math.inf}.get)


class Row(NamedTuple):
    line: int
    value: Any = None
    problem: str | None = None  # why it has no value
    item: int | None = None  # its number in an array

    @property
    def place(self) -> str:
        return f"line {self.line}" if self.item is None else f"item {self.item} (line {self.line})"


class Cells(dict[str, Any]):
    """A row of a table, whose values are all text."""

    def named(self, known: Collection[str]) -> "Cells":
        """With these columns and the prompt's in lower case."""
        known = {*known, *PROMPT_KEYS}
        return Cells((k.lower() if k.lower() in known else k, cell) for k, cell in self.items())


def parse_cell(cell: str) -> Any:
    """The JSON that it holds, or else the text."""
    try:
        row = _checked(Row(0, _DECODER.decode(cell)), cell)
    except (ValueError, RecursionError):
        return cell
    return cell if row.problem else row.value


def read_rows(file: Any, name: str) -> Iterator[Row]:
    """A row that cannot be read has a `problem`. Only a file that is beyond use raises."""
    suffixes = {suffix.lower() for suffix in PurePath(name).suffixes[-2:]}
    try:
        text = _as_text(file, name)
        start = text.read(_CHUNK).lstrip()
        text.seek(0)
        if "\0" in start:
            raise PromptError(f"{name} is not text. Save it as JSON Lines, CSV or text, in UTF-8.")
        header = start.partition("\n")[0]
        if suffixes & _JSON_SUFFIXES or (_LIKE_JSON.match(start) and not _delimiter(header)):
            yield from _json_document(text, name) if _is_document(start) else _json_lines(text)
        elif suffixes & _TABLE_SUFFIXES or _delimiter(header):
            yield from _table(text, name)
        else:
            yield from (row for row in _lines(text) if row.problem or row.value.strip())
    except UnicodeError as error:
        raise PromptError(f"{name} is not text ({summary(error)}). Save it as UTF-8.") from error
    except (OSError, EOFError, zlib.error) as error:
        raise PromptError(f"The prompts {name} cannot be read ({summary(error)}).") from error


def _as_text(file: Any, name: str) -> TextIO:
    start = file.read(4)
    file.seek(0)
    if start.startswith(b"\x1f\x8b") and not isinstance(file, gzip.GzipFile):
        return _as_text(gzip.GzipFile(fileobj=file), name)
    if start in _OTHER_FORMATS:
        raise PromptError(f"{name} is {_OTHER_FORMATS[start]}. Save it as CSV or JSON Lines.")
    encoding = json.detect_encoding(start)
    is_utf8 = codecs.lookup(encoding).name.startswith("utf-8")
    return io.TextIOWrapper(file, encoding, "surrogateescape" if is_utf8 else "strict")


def _lines(text: TextIO) -> Iterator[Row]:
    for number, line in enumerate(iter(lambda: text.readline(MAX_ROW_CHARACTERS), ""), start=1):
        if len(line) == MAX_ROW_CHARACTERS and not line.endswith("\n"):
            while (rest := text.readline(_CHUNK)) and not rest.endswith("\n"):
                pass
            yield Row(number, problem=f"It has over {MAX_ROW_CHARACTERS:,} characters, the limit.")
        else:
            yield _checked(Row(number, line.removesuffix("\n").lstrip("\ufeff")), line)


def _checked(row: Row, source: str) -> Row:
    if not source.isascii() and _NOT_UTF8.search(source):
        return row._replace(value=None, problem="It is not UTF-8. Save the file as UTF-8.")
    level = [row.value] if source.count("[") + source.count("{") > MAX_DEPTH else []
    for _ in range(MAX_DEPTH):
        inside = (x.values() if isinstance(x, dict) else x for x in level if _nests(x))
        if not (level := list(itertools.chain.from_iterable(inside))):
            return row
    return row._replace(value=None, problem=f"It is nested over {MAX_DEPTH} deep, the limit.")


def _nests(value: Any) -> bool:
    return isinstance(value, dict | list)


def _json_lines(text: TextIO) -> Iterator[Row]:
    for row in _lines(text):
        if row.problem:
            yield row
        elif source := row.value.strip().rstrip(","):
            try:
                yield _checked(Row(row.line, _DECODER.decode(source)), source)
            except (ValueError, RecursionError) as error:
                yield Row(row.line, problem=f"It is not valid JSON ({_complaint(error)}).")


def _complaint(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"{error.msg.removesuffix(' at')} at column {error.colno}"
    return "nested too deeply" if isinstance(error, RecursionError) else summary(error)


def _is_array_of_rows(start: str) -> bool:
    """Token ids or chat messages in an array are one prompt."""
    return start.startswith("[") and not re.match(r'\[\s*(\d|\{\s*"(role|content)")', start)


def _is_document(start: str) -> bool:
    """Whether line ends are only layout."""
    try:
        return _is_array_of_rows(start) or "\n" in start[: _DECODER.raw_decode(start)[1]]
    except (ValueError, RecursionError):
        return start.partition("\n")[0].strip() in ("{", "[")


def _json_document(text: TextIO, name: str) -> Iterator[Row]:
    """Values one after another, or arrays of them. After an error, no later row can be found."""
    held, at, line, item, in_array = "", 0, 1, 0, False

    def read_more() -> bool:
        nonlocal held, at
        if len(held) - at >= MAX_ROW_CHARACTERS:
            return False
        more = text.read(max(len(held) - at, _CHUNK))
        held, at = (held[at:] + more, 0) if more else (held, at)
        return bool(more)

    while (len(held) - at < _CHUNK // 2 and read_more()) or at < len(held):
        end = _SEPARATORS.match(held, at).end()  # type: ignore[union-attr]
        if end == at and (held[at] == "]" if in_array else _is_array_of_rows(held[at : at + 99])):
            end, in_array = at + 1, not in_array
        if end == at:
            try:
                value, end = _DECODER.raw_decode(held, at)
            except (ValueError, RecursionError) as error:
                if read_more():
                    continue
                place = line + held.count("\n", at, getattr(error, "pos", at))
                reason = getattr(error, "msg", None) or _complaint(error)
                raise PromptError(
                    f"{name} is not valid JSON at line {place} ({reason})."
                ) from error
            item += in_array
            yield _checked(Row(line, value, item=item if in_array else None), held[at:end])
        line, at = line + held.count("\n", at, end), end
    if in_array:
        raise PromptError(f"{name} is not valid JSON: it ends at line {line}, inside its array.")


def _delimiter(header: str) -> str | None:
    """The one that makes it a header of several columns, with one for the prompt."""
    if stated := re.fullmatch(r'"?sep=(.)"?', header):  # as Excel reads it
        return stated[1]
    for delimiter in ",;\t|":
        names = [name.strip(' "').lower() for name in header.split(delimiter)]
        if len(names) > 1 and set(names) & set(PROMPT_KEYS) and not header.startswith(("{", "[")):
            return delimiter
    return None


def _table(text: TextIO, name: str) -> Iterator[Row]:
    lines = itertools.dropwhile(lambda row: not (row.problem or row.value.strip()), _lines(text))
    if not (first := next(lines, None)):
        return
    # Where there is one column, a comma is part of the prompt.
    delimiter = _delimiter(first.value or "") or "\x1f"
    stated = (first.value or "").lstrip('"').startswith("sep=")
    records = _records(lines if stated else itertools.chain([first], lines), delimiter)
    header = next(records, Row(first.line, []))
    if header.problem:
        raise PromptError(f"In the header of {name}: {header.problem}")
    names = [column.strip() for column in header.value]
    if not {column.lower() for column in names} & set(PROMPT_KEYS):
        raise PromptError(
            f"The first line of {name} must name the columns, one of them 'prompt', but it has "
            f"{show(names)}."
        )
    for column, count in Counter(filter(None, map(str.lower, names))).items():
        if count > 1:
            raise PromptError(f"{name} has {count} columns named {show(column)}. Keep one.")
    for row in records:
        if row.problem:
            yield row
        elif any(row.value[len(names) :]):
            problem = f"It has {len(row.value)} cells, but the header has {len(names)}."
            yield Row(row.line, problem=f"{problem} Put quotes around text with {delimiter!r}.")
        elif any(map(str.strip, row.value)):
            cells = itertools.zip_longest(names, row.value, fillvalue="")
            yield Row(row.line, Cells((column, cell) for column, cell in cells if column))


def _warn_of_merged_lines(line: int) -> None:
    warnings.warn(
        f"A quote in line {line} makes one row of several lines, though each has a row's tabs. "
        "If they are rows, put quotes around each such cell, and double those inside it.",
        stacklevel=1,
    )


def _records(lines: Iterator[Row], delimiter: str) -> Iterator[Row]:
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
        try:
            reader = csv.reader(feed(), delimiter=delimiter, strict=True, skipinitialspace=True)
            if (cells := next(reader, None)) is None:
                return
            if len(taken) > 1 and all(
                (r.value or "").count("\t") == len(cells) - 1 > 0 for r in taken
            ):
                _warn_of_merged_lines(taken[0].line)
            yield next((row for row in taken if row.problem), Row(taken[0].line, cells))
        except csv.Error as error:
            again.extendleft(reversed(taken[1:]))
            advice = "Put quotes around the whole cell, and double those inside it."
            yield Row(taken[0].line, problem=f"Its quotes do not pair up ({error}). {advice}")
