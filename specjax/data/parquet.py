"""Streams the rows of a Parquet file, with pyarrow from the extra `parquet`."""

import base64
import itertools
import json
from collections import Counter
from collections.abc import Iterator
from typing import Any, BinaryIO

from specjax.data.rows import MAX_ROW_CHARACTERS, TOO_LONG, Columns, Row, checked
from specjax.utils.errors import OptionError, PromptError, show, summary

_BATCH_ROWS = 256


def import_pyarrow() -> Any:
    try:
        import pyarrow.parquet
    except ImportError as error:
        raise OptionError("Parquet needs pyarrow. Install specjax[parquet].") from error
    return pyarrow


def read_parquet(file: BinaryIO, name: str) -> Iterator[Row]:
    """Values become those of JSON, as they will be in the output."""
    table = import_pyarrow().parquet.ParquetFile(file)
    for column, count in Counter(map(str.lower, table.schema_arrow.names)).items():
        if count > 1:
            raise PromptError(f"{name} has {count} columns named {show(column)}. Keep one.")
    batches = map(_records, table.iter_batches(_BATCH_ROWS))
    for number, record in enumerate(itertools.chain.from_iterable(batches), start=1):
        if isinstance(record, Exception):
            problem = f"One of its values cannot be read ({summary(record)})."
            yield Row(line=0, problem=problem, item=number)
            continue
        text = json.dumps(record, ensure_ascii=False, default=_as_text)
        if len(text) > MAX_ROW_CHARACTERS:
            yield Row(line=0, problem=TOO_LONG, item=number)
        else:
            yield checked(Row(line=0, value=Columns(json.loads(text)), item=number), text)


def _records(batch: Any) -> list[dict[str, Any] | Exception]:
    """Each row, or its error: Arrow holds values that Python does not, such as the year 10000."""
    try:
        columns = [column.cast(_without_nanoseconds(column.type)) for column in batch.columns]
        return batch.from_arrays(columns, batch.schema.names).to_pylist()
    except (ValueError, OverflowError) as error:
        if len(batch) == 1:
            return [error]
        return [each for row in range(len(batch)) for each in _records(batch.slice(row, 1))]


def _without_nanoseconds(kind: Any) -> Any:
    """The type with text for its times of nanoseconds, since Python's own cannot hold them."""
    arrow = import_pyarrow()

    def inner(field: Any) -> Any:
        return field.with_type(_without_nanoseconds(field.type))

    if arrow.types.is_struct(kind):
        return arrow.struct(list(map(inner, kind)))
    if arrow.types.is_list(kind):
        return arrow.list_(inner(kind.value_field))
    if arrow.types.is_large_list(kind):
        return arrow.large_list(inner(kind.value_field))
    return arrow.string() if getattr(kind, "unit", None) == "ns" else kind


def _as_text(value: Any) -> str:
    """For dates, times, decimals and bytes."""
    return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)
