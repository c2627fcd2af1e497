"""A job's input file.

It is read three times: to compute its digest, to answer it, and to check that it is unchanged.
"""

import hashlib
import itertools
import os
import re
from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from specjax.data.fields import FieldRules, refuse_doubtful
from specjax.data.files import open_prompts, parquet_rows, read_rows
from specjax.data.rows import PROMPT_KEYS, Row
from specjax.jobs.batch import openai_rows
from specjax.jobs.batch.requests import BatchRequest, read_batch_request
from specjax.utils.errors import OptionError, PromptError, is_integer, show


def read_shard(shard: Any) -> tuple[int, int]:
    """Reads the option `shard`, "I/N" or a pair, as the shard's index and the number of shards."""
    pair = (0, 1) if shard is None else shard
    if isinstance(shard, str) and (found := re.fullmatch(r"(\d{1,9})/(\d{1,9})", shard)):
        pair = int(found[1]), int(found[2])
    is_pair = isinstance(pair, tuple | list) and len(pair) == 2 and all(map(is_integer, pair))
    if not is_pair or not 0 <= pair[0] < pair[1]:
        raise OptionError(f"shard must be I/N, with I from 0 to N - 1, but got {show(shard)}.")
    return int(pair[0]), int(pair[1])


@dataclass(frozen=True)
class InputFile:
    name: str
    format: str
    compression: str | None = "infer"
    version_1_rows: bool = False
    prompt_columns: tuple[str, ...] = PROMPT_KEYS

    def rows(self, plain_csv: bool = False) -> Iterator[Row]:
        path = os.path.expanduser(self.name)
        if path == "-" or (os.path.exists(path) and not os.path.isfile(path)):
            raise PromptError(f"input must be a file, so that a job can resume, but {path} is not.")
        if self.format == "parquet":
            yield from parquet_rows(self.name)
            return
        with open_prompts(self.name, self.compression) as text:
            yield from read_rows(
                text, self.name, self.format, self.version_1_rows, plain_csv, self.prompt_columns
            )


def _content(row: Row) -> bytes:
    """What a row's answer depends on. The file's encoding and layout do not affect it."""
    return ascii((row.value, bool(row.problem))).encode()


def digest_rows(rows: Iterator[Row]) -> str:
    digest = hashlib.sha256()
    for row in rows:
        digest.update(_content(row))
    return digest.hexdigest()


class InputShard:
    """One shard of an input file. Shard I of N has the rows whose index modulo N is I."""

    def __init__(self, file: InputFile, shard: tuple[int, int], rules: FieldRules) -> None:
        self._file = file
        self._shard_index, self._num_shards = shard
        self._rules = rules
        # A hash of each of the shard's rows, so that an edited row is noticed and not answered.
        self._hashes = array("q")
        self.for_openai = False  # whether any row is an OpenAI batch request
        self.digest = digest_rows(self._surveyed_rows())

    @property
    def rows(self) -> int:
        return len(self._hashes)

    def _surveyed_rows(self) -> Iterator[Row]:
        """Yields all rows, while it hashes the shard's and looks at the fields."""
        doubtful: dict[str, None] = {}
        unseen = set(self._rules.template.names if self._rules.template else ())
        index = None
        for index, row in enumerate(self._file.rows()):
            if openai_rows.is_request(row.value):
                self.for_openai = True
            else:
                doubtful |= dict.fromkeys(self._rules.doubtful(row.value))
                if unseen:
                    unseen -= {key.lower() for key in self._rules.carried(row.value)}
            if index % self._num_shards == self._shard_index:
                self._hashes.append(hash(_content(row)))
            yield row
        if index is None:
            raise PromptError(f"There are no prompts in {show(self._file.name)}.")
        if unseen and not self.for_openai:
            raise PromptError(
                f"The template names {show(min(unseen))}, but no row of {self._file.name} has it."
            )
        refuse_doubtful(list(doubtful), self._file.name)

    def requests(self, done: int, openai_temperature: float) -> Iterator[BatchRequest]:
        """The requests of the shard's rows, without the first `done`."""
        start = self._shard_index + done * self._num_shards
        rows = itertools.islice(enumerate(self._file.rows()), start, None, self._num_shards)
        for expected in self._hashes[done:]:
            index, row = next(rows, (0, None))
            if row is None or hash(_content(row)) != expected:
                raise self._changed()
            yield read_batch_request(index, row, self._rules, openai_temperature)

    def check_unchanged(self) -> None:
        """Reads the file anew, since an editor may have replaced the one that `requests` opened."""
        if digest_rows(self._file.rows()) != self.digest:
            raise self._changed()

    def _changed(self) -> PromptError:
        return PromptError(
            f"{self._file.name} changed while the job ran. The output has answers only to the "
            "earlier file: restore that to resume, or choose another output."
        )
