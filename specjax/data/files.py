"""Opens a file of prompts, on this machine or in an object store, and streams its rows."""

import contextlib
import io
import itertools
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import PurePosixPath
from typing import Any, BinaryIO, TextIO

from fsspec.compression import compr

from specjax.data.json_rows import JsonDocument, json_lines
from specjax.data.parquet import read_parquet
from specjax.data.rows import CHUNK, PROMPT_KEYS, Row, read_lines
from specjax.data.tables import read_table
from specjax.utils.errors import PromptError, SpecjaxError, check_choice, summary
from specjax.utils.files import is_url, open_store
from specjax.utils.text import as_text

FORMATS = ("jsonl", "json", "csv", "quoted-csv", "text", "parquet")
_FORMAT_OF_SUFFIX = {
    **dict.fromkeys((".jsonl", ".ndjson", ".jsonlines"), "jsonl"),
    ".json": "json",
    **dict.fromkeys((".csv", ".tsv", ".tab", ".psv"), "csv"),
    **dict.fromkeys((".txt", ".text"), "text"),
    ".parquet": "parquet",
}
_COMPRESSION_OF_SUFFIX = {".gz": "gzip", ".bz2": "bz2", ".xz": "xz"}
_UNSUPPORTED_SUFFIXES = {
    ".zip": "a zip archive",
    **dict.fromkeys((".xlsx", ".xls", ".ods", ".numbers"), "a workbook"),
    **dict.fromkeys((".docx", ".doc", ".pdf"), "a document"),
}


def _file_name(name: str) -> PurePosixPath:
    """The path whose suffixes tell the format. A signed URL's query is no part of it."""
    if name.startswith(("http:", "https:")):
        name = name.partition("?")[0]
    return PurePosixPath(name)


def format_of(name: str, given: Any) -> str:
    """The format that the user gave, or else the one that the file's name ends in."""
    if given is not None:
        return check_choice("format", given, FORMATS)
    path = _file_name(name)
    if path.suffix.lower() in _COMPRESSION_OF_SUFFIX:
        path = path.with_suffix("")
    suffix = path.suffix.lower()
    if suffix in _UNSUPPORTED_SUFFIXES:
        raise PromptError(
            f"{name} is {_UNSUPPORTED_SUFFIXES[suffix]}. Save it as CSV or JSON Lines."
        )
    if suffix not in _FORMAT_OF_SUFFIX:
        raise PromptError(
            f"The name of {name} does not tell its format. End it with .jsonl, .json, .csv, .tsv, "
            f".txt or .parquet, or give --format with one of {', '.join(FORMATS)}."
        )
    return _FORMAT_OF_SUFFIX[suffix]


@contextlib.contextmanager
def open_prompts(name: str, compression: str | None = "infer") -> Iterator[TextIO]:
    """Opens a file as text, by default decompressed as its suffix says.

    Any error inside the block becomes a `PromptError`.
    """
    if compression == "infer":
        compression = _COMPRESSION_OF_SUFFIX.get(_file_name(name).suffix.lower())
    with _explained(name), open_binary(name) as file:
        yield as_text(compr[compression](file, mode="rb"), errors="surrogateescape")


def parquet_rows(name: str) -> Iterator[Row]:
    with _explained(name), open_binary(name) as file:
        yield from read_parquet(file, name)


@contextlib.contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except SpecjaxError:
        raise
    except UnicodeError as error:
        raise PromptError(f"{name} is not text ({summary(error)}). Save it as UTF-8.") from error
    except Exception as error:  # each store and each decompressor has errors of its own
        reason = "it does not exist" if isinstance(error, FileNotFoundError) else summary(error)
        raise PromptError(f"The prompts {name} cannot be read ({reason}).") from error


def open_binary(name: str) -> BinaryIO:
    if is_url(name):
        store, path = open_store(name)
        return store.open(path, "rb")
    return open(os.path.expanduser(name), "rb")


def read_rows(
    text: TextIO,
    name: str,
    format: str,
    version_1_rows: bool = False,
    plain_csv: bool = False,
    prompt_columns: Sequence[str] = PROMPT_KEYS,
) -> Iterator[Row]:
    """Yields the rows. A bad row is yielded with a `problem`, and only an unusable file raises.

    With `version_1_rows` the file has the rows that batch jobs of manifest version 1 counted. With
    `plain_csv` too, their values match the digest in such a manifest.
    """
    start = text.read(CHUNK)
    if "\0" in start:
        raise PromptError(
            f"{name} is not text. Save it as JSON Lines, CSV or text, in UTF-8. If it is gzipped, "
            "end its name with .gz."
        )
    whole = _Rewound(start, text)
    if format in ("json", "jsonl") and _is_json_document(start, format):
        yield from JsonDocument(whole.chunks(), name, joins_arrays=version_1_rows)
    elif format in ("json", "jsonl"):
        yield from json_lines(read_lines(whole.readline))
    elif format in ("csv", "quoted-csv"):
        trusts_quotes = plain_csv or format == "quoted-csv"
        yield from read_table(
            read_lines(whole.readline),
            name,
            prompt_columns,
            trusts_quotes=trusts_quotes,
            drops_spaces=plain_csv,
            keeps_gaps=not version_1_rows,
        )
    else:
        yield from (row for row in read_lines(whole.readline) if not row.is_blank)


def _is_json_document(start: str, format: str) -> bool:
    """Whether the text must be parsed as a whole, because its lines are not its rows.

    The suffix does not settle that: `jq` spreads each row of a .jsonl file over several lines, and
    pandas writes one row on each line of a .json file.
    """
    if format == "jsonl":  # looks for an opening bracket on a line of its own
        return bool(re.match(r'\s*(\[ *\n|\{ *\n\s*")', start))
    first_line = start.lstrip().partition("\n")[0].strip()
    return not (first_line.startswith("{") and first_line.endswith("}"))


class _Rewound:
    """Reads a text from its beginning after `start` has been read from it. A pipe cannot seek."""

    def __init__(self, start: str, rest: TextIO) -> None:
        self._start = io.StringIO(start)
        self._rest = rest

    def readline(self, limit: int) -> str:
        line = self._start.readline(limit)
        if line.endswith("\n"):
            return line
        return line + self._rest.readline(limit - len(line))

    def chunks(self) -> Iterator[str]:
        return itertools.chain([self._start.read()], iter(lambda: self._rest.read(CHUNK), ""))
