"""An output that is a CSV or Parquet table. It is written whole from the job's JSON Lines."""

import csv
import itertools
import json
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from specjax.data.files import open_binary
from specjax.data.parquet import import_pyarrow
from specjax.jobs.batch.lines import OPTIONAL_KEYS
from specjax.utils.errors import OptionError, show
from specjax.utils.files import is_url, open_store, replacing

_BATCH_ROWS = 4096
# These promise a folder, or a format that a job does not write.
_MISLEADING_ENDINGS = "/", ".tsv", ".xls", ".xlsx", ".gz", ".bz2", ".xz", ".zst", ".zip"
_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")  # the last four are full-width
_NUMBER = re.compile(r"\s*[+-]?(\d+([.,]\d*)?|[.,]\d+)([eE][+-]?\d+)?\s*")
# Arrow's type for a column, after the kinds of value that it holds. The first that fits counts.
_TYPES = [
    ({"text"}, "string"),
    ({"flag"}, "bool"),
    ({"negative", "natural", "large negative", "large natural"}, "int64"),
    ({"natural", "large natural", "unsigned"}, "uint64"),
    ({"negative", "natural", "float"}, "float64"),
    ({"ids"}, "ids"),
]


class TableOutput:
    def __init__(self, name: str) -> None:
        self.name = name
        self.lines_name = f"{name}.jsonl"
        self._is_parquet = name.lower().endswith(".parquet")
        if self._is_parquet:
            import_pyarrow()

    @classmethod
    def named(cls, output: str) -> "TableOutput | None":
        """None if the output is the JSON Lines themselves."""
        if output == "-" or output.lower().endswith(_MISLEADING_ENDINGS):
            raise OptionError(
                f"The output is named {show(output)}. End it with .jsonl, .csv or .parquet."
            )
        return cls(output) if output.lower().endswith((".csv", ".parquet")) else None

    def exists(self) -> bool:
        if not is_url(self.name):
            return os.path.lexists(os.path.expanduser(self.name))
        store, path = open_store(self.name)
        store.invalidate_cache()
        return store.exists(path)

    def check_is_free(self) -> None:
        """For a job that has rows to answer, whose table would replace the one that is there."""
        if self.exists():
            raise OptionError(
                f"{self.name} exists, and a table is never overwritten. Delete it, or choose "
                "another output."
            )

    def write(self) -> None:
        """A table that is there is left alone, since its owner may have edited it."""
        if self.exists():
            return
        write = self._write_parquet if self._is_parquet else self._write_csv
        if not is_url(self.name):
            with replacing(Path(self.name).expanduser()) as temporary:
                write(temporary)
            return
        store, path = open_store(self.name)
        with tempfile.TemporaryDirectory() as folder:
            write(Path(folder, "table"))
            store.put_file(os.path.join(folder, "table"), path)

    def _lines(self) -> Iterator[dict[str, Any]]:
        with open_binary(self.lines_name) as file:
            yield from map(json.loads, file)

    def _rows(self) -> Iterator[dict[str, Any]]:
        """If any answer has an optional field, an input of that name is renamed in every row."""
        taken = {key for row in self._lines() for key in _answer_keys(row)} & OPTIONAL_KEYS
        for row in self._lines():
            clashing = taken & (row.keys() - _answer_keys(row))
            yield {_free_name(key, row) if key in clashing else key: row[key] for key in row}

    def _columns(self) -> dict[str, set[str]]:
        """The kinds of value in each column. Inputs come first, and errors last."""
        inputs: dict[str, set[str]] = {}
        answers: dict[str, set[str]] = {}
        for row in self._rows():
            answer_keys = _answer_keys(row)
            for key, value in row.items():
                kinds = (answers if key in answer_keys else inputs).setdefault(key, set())
                if value is not None:
                    kinds.add(_kind(value))
        errors = inputs.pop("error", set())
        return inputs | answers | ({"error": errors} if errors else {})

    def _write_csv(self, path: Path) -> None:
        columns = list(self._columns())
        with path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
            writer = csv.writer(file)
            writer.writerow(map(csv_cell, columns))
            for row in self._rows():
                writer.writerow(csv_cell(row.get(column)) for column in columns)

    def _write_parquet(self, path: Path) -> None:
        arrow = import_pyarrow()
        types = {column: _type_name(kinds) for column, kinds in self._columns().items()}
        special = {"ids": arrow.list_(arrow.int64())}
        schema = arrow.schema(
            (_as_text(column), special.get(name) or arrow.type_for_alias(name))
            for column, name in types.items()
        )
        rows = self._rows()
        with arrow.parquet.ParquetWriter(path, schema) as writer:
            while batch := list(itertools.islice(rows, _BATCH_ROWS)):
                arrays = [
                    [_parquet_cell(row.get(column), name) for row in batch]
                    for column, name in types.items()
                ]
                writer.write_table(arrow.table(arrays, schema=schema))


def _answer_keys(row: dict[str, Any]) -> set[str]:
    """A line has its input's fields, and then its answer's, of which the first is `text`."""
    return set(itertools.dropwhile(lambda key: key != "text", row))


def _free_name(key: str, row: dict[str, Any]) -> str:
    return _free_name(f"input_{key}", row) if key in row else key


def _kind(value: Any) -> str:
    """A float64 does not hold a large integer exactly."""
    if isinstance(value, bool):
        return "flag"
    if isinstance(value, int):
        sign = "negative" if value < 0 else "natural"
        if abs(value) <= 2**53:
            return sign
        if abs(value) < 2**63:
            return f"large {sign}"
        return "unsigned" if 0 < value < 2**64 else "other"
    if isinstance(value, list) and all(type(each) is int and abs(each) < 2**63 for each in value):
        return "ids"
    return {str: "text", float: "float"}.get(type(value), "other")


def _type_name(kinds: set[str]) -> str:
    return next((name for held, name in _TYPES if kinds <= held), "string")


def _as_text(value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text.encode(errors="backslashreplace").decode()  # JSON may hold half a surrogate pair


def _parquet_cell(value: Any, type_name: str) -> Any:
    return _as_text(value) if type_name == "string" and value is not None else value


def csv_cell(value: Any) -> str:
    """An apostrophe goes before text that a spreadsheet would run as a formula."""
    text = "" if value is None else _as_text(value)
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text
