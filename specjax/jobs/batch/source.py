"""The input of a job, which is read twice: to count and identify it, and to answer it."""

import contextlib
import hashlib
import itertools
import os
import re
from collections.abc import Iterator
from typing import Any

from specjax.core.errors import OptionError, PromptError, SpecjaxError, is_integer, show, summary
from specjax.core.files import is_url, open_store
from specjax.engine.row_files import Row, read_rows
from specjax.jobs.batch import openai
from specjax.jobs.batch.orders import Order, read_order


def read_shard(shard: Any) -> tuple[int, int]:
    pair = (0, 1) if shard is None else shard
    if isinstance(shard, str) and (found := re.fullmatch(r"(\d{1,9})/(\d{1,9})", shard)):
        pair = int(found[1]), int(found[2])
    is_pair = isinstance(pair, tuple | list) and len(pair) == 2 and all(map(is_integer, pair))
    if not is_pair or not 0 <= pair[0] < pair[1]:
        raise OptionError(f"shard must be I/N, with I from 0 to N - 1, but got {show(shard)}.")
    return int(pair[0]), int(pair[1])


class Source:
    """Shard I of N has the rows whose index leaves I when divided by N."""

    def __init__(self, name: str, shard: tuple[int, int]) -> None:
        self._name, self._shard = name, shard
        self.for_openai, count, digest = False, 0, hashlib.sha256()
        for row in self._rows(digest):
            self.for_openai, count = self.for_openai or openai.is_request(row.value), count + 1
        if not count:
            raise PromptError(f"There are no prompts in {show(name)}.")
        self.rows, self.digest = len(range(shard[0], count, shard[1])), digest.hexdigest()

    def orders(self, first: int) -> Iterator[Order]:
        """From the row with the index `first`."""
        digest = hashlib.sha256()
        for index, row in itertools.islice(
            enumerate(self._rows(digest)), first, None, self._shard[1]
        ):
            yield read_order(index, row)
        if digest.hexdigest() != self.digest:
            raise PromptError(f"{self._name} changed while the job ran. Choose another output.")

    def _rows(self, digest: Any) -> Iterator[Row]:
        with self._open() as file:
            for row in read_rows(file, self._name):
                digest.update(ascii((row.value, bool(row.problem))).encode())
                yield row

    @contextlib.contextmanager
    def _open(self) -> Iterator[Any]:
        path = os.path.expanduser(self._name)
        if path == "-" or (os.path.exists(path) and not os.path.isfile(path)):
            raise PromptError(f"input must be a file, so that a job can resume, but {path} is not.")
        try:
            store, path = open_store(path) if is_url(path) else (None, path)
            with store.open(path, "rb") if store else open(path, "rb") as file:
                yield file
        except SpecjaxError:
            raise
        except Exception as error:  # each store has errors of its own
            reason = "it does not exist" if isinstance(error, FileNotFoundError) else summary(error)
            raise PromptError(f"The prompts {self._name} cannot be read ({reason}).") from error
