"""Streams the rows of a Parquet file, with pyarrow from the extra `parquet`."""

import base64
import itertools
import json
from collections import Counter
from collections.abc import Iterator
from typing import Any, BinaryIO

from specjax.data.rows import MAX_ROW_CHARACTERS, TOO_LONG, Columns, Row, checked
from specjax.utils.errors import OptionError, PromptError, show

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
        text = json.dumps(record, ensure_ascii=False, default=_as_text)
        if len(text) > MAX_ROW_CHARACTERS:
            yield Row(line=0, problem=TOO_LONG, item=number)
        else:
            yield checked(Row(line=0, value=Columns(json.loads(text)), item=number), text)


def _records(batch: Any) -> list[dict[str, Any]]:
    """Arrow writes times of nanoseconds as text, since Python's own cannot hold them."""
    columns = [
        column.cast("string") if getattr(column.type, "unit", None) == "ns" else column
        for column in batch.columns
    ]
    return batch.from_arrays(columns, batch.schema.names).to_pylist()


def _as_text(value: Any) -> str:
    """For dates, times, decimals and bytes."""
    return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)
